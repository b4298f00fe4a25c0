"""A hyper-parameter search in a thread pool. Each trial seeds, and ends as it would alone.

The trials use dropout, activation checkpointing and a compiled loss. They run one after the other
and then all at once, and the last line of output counts those whose weights came out the same.
With --stock, the trials draw each other's random numbers.

    python search.py
"""

import argparse
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import torch_threadsafe_compile

FEATURES, WIDTH, BATCH_SIZE = 16, 128, 256
TRIALS = [(0, 1e-2, 0.1), (1, 1e-2, 0.3), (2, 1e-3, 0.1), (3, 1e-3, 0.3)]


def noisy_loss(predicted: Tensor, inputs: Tensor) -> Tensor:
    labels = inputs.sin().sum(1, keepdim=True)
    return nn.functional.mse_loss(predicted, labels + 0.1 * torch.randn_like(labels))


def trial(seed: int, rate: float, dropout: float, steps: int, backend: str) -> tuple[float, Tensor]:
    """Return the last loss, and the weights."""
    torch.manual_seed(seed)
    model = nn.Sequential(
        nn.Linear(FEATURES, WIDTH), nn.GELU(), nn.Dropout(dropout), nn.Linear(WIDTH, 1)
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate)
    loss_of = torch.compile(noisy_loss, backend=backend)
    for _ in range(steps):
        inputs = torch.randn(BATCH_SIZE, FEATURES)
        loss = loss_of(checkpoint(model, inputs, use_reentrant=False), inputs)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return loss.item(), nn.utils.parameters_to_vector(model.parameters()).detach()


def search(threads: int, steps: int, backend: str) -> list[tuple[float, Tensor]]:
    torch.compiler.reset()
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(lambda settings: trial(*settings, steps, backend), TRIALS))


def main() -> None:
    parser = argparse.ArgumentParser(description="Search in threads, and compare with serial runs.")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--backend", default="inductor", help="aot_eager needs no C++ compiler")
    parser.add_argument("--stock", action="store_true", help="leave torch unpatched")
    options = parser.parse_args()
    if not options.stock:
        torch_threadsafe_compile.enable()
    serial, threaded = (search(n, options.steps, options.backend) for n in (1, len(TRIALS)))
    for (_, rate, dropout), (alone, _), (loss, _) in zip(TRIALS, serial, threaded, strict=True):
        print(f"rate {rate}, dropout {dropout}: loss {loss:.6f} (alone: {alone:.6f})")
    same = sum(torch.equal(a[1], b[1]) for a, b in zip(serial, threaded, strict=True))
    print(f"{same} of {len(TRIALS)} trials equal their serial runs")


if __name__ == "__main__":
    main()
