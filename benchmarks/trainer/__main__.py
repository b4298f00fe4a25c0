"""The trainer's speed and memory, as ratios to baselines from the same run.

    python benchmarks/trainer [--specforge FOLDER] [--text FILE] [--only PART ...]

It needs one GPU of 80 GB. Without one it runs at a toy size, and its figures mean nothing.
"""

import argparse
import tempfile
from pathlib import Path

import common
import decoding
import drafter
import fp8
import pipeline
import target

import torch_threadsafe_compile
from dflash_reference._target.diagnosis import describe, diagnose

_PARTS = ("drafter", "target", "graphs", "fp8", "pipeline", "decoding")


def main() -> None:
    parser = argparse.ArgumentParser(description="Benchmark the trainer.")
    add = parser.add_argument
    add("--specforge", type=Path, metavar="FOLDER", help="the unpacked wheel of SpecForge 0.2.0")
    add("--text", type=Path, metavar="FILE", help="JSONL of real conversations, for FP8's loss")
    add("--only", nargs="+", choices=_PARTS, default=_PARTS)
    arguments = parser.parse_args()
    if arguments.specforge and not (arguments.specforge / "specforge").is_dir():
        parser.error(f"{arguments.specforge} has no folder specforge: unzip the wheel into it")

    torch_threadsafe_compile.enable()
    print(describe(diagnose()))
    if not common.ON_GPU:
        print("\nThere is no GPU, so sizes are toys, and CUDA graphs and FP8's loss are left out.")
    ceiling = common.matmul_rate()
    print(f"\nSustained bf16 matrix products: {ceiling / 1e12:.0f} TFLOP/s")
    for part in arguments.only:
        common.free_memory()
        with tempfile.TemporaryDirectory() as name:
            if part == "drafter":
                drafter.compare_steps(ceiling, arguments.specforge)
            elif part == "target":
                target.compare_targets(ceiling, Path(name))
            elif part == "pipeline":
                pipeline.compare_pipelines(Path(name))
            elif part == "decoding":
                decoding.compare_decoding(Path(name))
            elif part == "graphs" and common.ON_GPU:
                drafter.compare_cuda_graphs()
            elif part == "fp8" and common.ON_GPU and arguments.text:
                fp8.compare_fp8(arguments.text, Path(name))
            elif common.ON_GPU:
                print("\nFP8's loss is left out: it needs --text.")


if __name__ == "__main__":
    main()
