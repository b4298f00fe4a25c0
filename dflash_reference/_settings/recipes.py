"""The defaults that depend on the type of device."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Recipe:
    layers: int
    taps: int
    block_size: int
    anchors: int
    max_length: int
    batch_size: int
    epochs: int
    learning_rate: float
    position_weights: str
    chunk_slots: int
    target_tokens: int  # to pack into one forward pass of the target, unless a sample is longer


RECIPES = {
    # The DFlash paper's, with D-PACE. The batch divides evenly among 1, 2, 3, 4 or 6 threads.
    "cuda": Recipe(
        layers=5,
        taps=5,
        block_size=16,
        anchors=512,
        max_length=3072,
        batch_size=12,
        epochs=6,
        learning_rate=6e-4,
        position_weights="dpace",
        chunk_slots=16384,
        target_tokens=16384,
    ),
    "cpu": Recipe(
        layers=1,
        taps=3,
        block_size=4,
        anchors=32,
        max_length=1024,
        batch_size=4,
        epochs=1,
        learning_rate=1e-3,
        position_weights="decay",
        chunk_slots=512,
        target_tokens=0,
    ),
}
