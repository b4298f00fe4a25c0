"""Distillation: threads label random inputs with a teacher, while the main one trains a student.

With --stock, each compile rewinds the generator under the other threads, so the student silently
gets some batches twice. The last line of output counts them.

    python trainer.py
"""

import argparse
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor, nn

import torch_threadsafe_compile

FEATURES, CLASSES, BATCH_SIZE = 64, 10, 512
PREFETCH = 16


def network(width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(FEATURES, width), nn.GELU(), nn.Linear(width, CLASSES))


def labelled_batches(
    teacher: Callable[[Tensor], Tensor], count: int, threads: int
) -> Iterator[tuple[Tensor, Tensor]]:
    @torch.no_grad()
    def make_batch() -> tuple[Tensor, Tensor]:
        inputs = torch.randn(BATCH_SIZE, FEATURES)
        return inputs, teacher(inputs)

    with ThreadPoolExecutor(threads) as pool:
        ahead = deque(pool.submit(make_batch) for _ in range(min(PREFETCH, count)))
        for number in range(count):
            if number + PREFETCH < count:
                ahead.append(pool.submit(make_batch))
            yield ahead.popleft().result()


def train(steps: int, threads: int, backend: str) -> None:
    torch.manual_seed(0)
    teacher, student = network(4096), network(128)
    optimizer = torch.optim.AdamW(student.parameters(), lr=3e-3)

    @torch.compile(backend=backend)
    def loss_of(inputs: Tensor, labels: Tensor) -> Tensor:
        return nn.functional.mse_loss(student(inputs), labels)

    batches = labelled_batches(torch.compile(teacher, backend=backend), steps, threads)
    seen = set()
    for step, (inputs, labels) in enumerate(batches, 1):
        loss = loss_of(inputs, labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        seen.add(tuple(inputs[0].tolist()))
        if step in (1, steps) or step % 50 == 0:
            print(f"step {step}: loss {loss.item():.4f}")
    print(f"{steps - len(seen)} of {steps} batches were repeats")


def main() -> None:
    parser = argparse.ArgumentParser(description="Distil a wide network into a narrow one.")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--threads", type=int, default=2, help="that run the teacher")
    parser.add_argument("--backend", default="inductor", help="aot_eager needs no C++ compiler")
    parser.add_argument("--stock", action="store_true", help="leave torch unpatched")
    options = parser.parse_args()
    if not options.stock:
        torch_threadsafe_compile.enable()
    train(options.steps, options.threads, options.backend)


if __name__ == "__main__":
    main()
