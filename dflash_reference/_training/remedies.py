"""What to tell the user when a run fails."""

import torch

from .._base.errors import InputError, RunError

_MEMORY_REMEDIES = {
    "target": "lower --max-length, --queue-gib or --keep-gib, or give drafters their own GPUs",
    "drafter": "lower --chunk-slots, give --checkpointing, or add --drafter-devices",
}


def remedy_for(error: BaseException) -> str | None:
    """For an error that does not hold its own."""
    if isinstance(error, FloatingPointError):
        return (
            "If it recurs at once, move the newest checkpoint away, to go on from an earlier one."
        )
    if not isinstance(error, Exception) or isinstance(error, InputError | RunError):
        return None
    is_memory = isinstance(error, MemoryError | torch.OutOfMemoryError)
    if not is_memory and not any(
        text in str(error) for text in ("out of memory", "allocate memory")
    ):
        return "Remedy: correct the cause above. `dflash-reference doctor` checks the GPUs."
    notes = " ".join(getattr(error, "__notes__", ()))
    stages = [stage for stage in _MEMORY_REMEDIES if f"thread {stage}-" in notes]
    general = "lower --queue-gib or --keep-gib for host memory, and --chunk-slots for a GPU's"
    return f"Remedy: memory ran out, so {_MEMORY_REMEDIES[stages[0]] if stages else general}."
