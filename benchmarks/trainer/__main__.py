"""The trainer's stages one by one, against plain PyTorch and transformers in the same run.

    python benchmarks/trainer [--only PART ...]

It needs one GPU of 80 GB. Without one it runs at a toy size, and its figures mean nothing.
"""

import argparse
import tempfile
from pathlib import Path

import common
import decoding
import drafter
import pipeline
import target

import torch_threadsafe_compile
from dflash_reference._target.diagnosis import describe, diagnose

_PARTS = ("drafter", "target", "pipeline", "decoding")


def main() -> None:
    parser = argparse.ArgumentParser(description="Benchmark the trainer.")
    parser.add_argument("--only", nargs="+", choices=_PARTS, default=_PARTS)
    arguments = parser.parse_args()

    torch_threadsafe_compile.enable()
    print(describe(diagnose()))
    if not common.ON_GPU:
        print("\nThere is no GPU, so sizes are toys, and FP8 is left out.")
    ceiling = common.matmul_rate()
    print(f"\nSustained bf16 matrix products: {ceiling / 1e12:.0f} TFLOP/s")
    for part in arguments.only:
        common.free_memory()
        with tempfile.TemporaryDirectory() as name:
            if part == "drafter":
                drafter.compare_steps(ceiling)
            elif part == "target":
                target.compare_targets(ceiling, Path(name))
            elif part == "pipeline":
                pipeline.compare_pipelines(Path(name))
            elif part == "decoding":
                decoding.compare_decoding(Path(name))


if __name__ == "__main__":
    main()
