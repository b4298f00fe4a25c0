"""Train from an empty compile cache: threaded with and without enable(), and one thread a stage.

    python benchmarks/cold_start.py --data train.jsonl

The target is a hybrid Qwen3.5 with random weights. Each variant runs in its own process, and all
its threads share one device. Speed is a ratio to the variant with one thread a stage.
"""

import argparse
import faulthandler
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers

import torch_threadsafe_compile
from dflash_reference import TrainConfig, train

# Target threads, drafter threads, and whether the trainer's enable() does anything.
VARIANTS = {"one-each": (1, 1, True), "threaded": (2, 3, True), "without-enable": (2, 3, False)}


def save_target(folder: Path, tokenizer_name: str) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_name)
    config = transformers.Qwen3_5TextConfig(
        vocab_size=len(tokenizer),
        hidden_size=1024,
        intermediate_size=3584,
        num_hidden_layers=8,  # two runs of three GatedDeltaNet layers and a full one
        num_attention_heads=8,
        num_key_value_heads=2,
        head_dim=256,
        linear_num_key_heads=16,
        linear_num_value_heads=16,
    )
    torch.manual_seed(0)
    transformers.Qwen3_5ForCausalLM(config).bfloat16().save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def run_variant(options: argparse.Namespace) -> None:
    targets, drafters, with_library = VARIANTS[options.variants[0]]
    if not with_library:
        torch_threadsafe_compile.enable = lambda **_: None
    faulthandler.dump_traceback_later(options.time_limit, exit=True)  # a deadlock shows its stacks
    config = TrainConfig(
        target=options.inside.parent / "target",
        data=options.data,
        out=options.inside,
        steps=options.steps,
        batch_size=6,
        target_devices=[options.device] * targets,
        drafter_devices=[options.device] * drafters,
        compile=True,
    )
    train(config)


def measure(variant: str, out: Path) -> tuple[str, float | None]:
    """Return how the run ended, and its median tokens/s over the second half if it finished."""
    caches = {"TORCHINDUCTOR_CACHE_DIR": f"{out}/inductor", "TRITON_CACHE_DIR": f"{out}/triton"}
    command = [sys.executable, *sys.argv, "--variants", variant, "--inside", str(out)]
    result = subprocess.run(command, env=os.environ | caches, stderr=subprocess.PIPE, text=True)
    metrics = out / "metrics.jsonl"
    rows = list(map(json.loads, metrics.read_text().splitlines())) if metrics.exists() else []
    if result.returncode:
        print(result.stderr, file=sys.stderr)
        errors = [line for line in result.stderr.splitlines() if "Error" in line.partition(":")[0]]
        cause = "hung" if "Timeout (" in result.stderr else (errors or ["crashed"])[-1][:200]
        return f"FAILED after {len(rows)} steps: {cause}", None
    first, last = (statistics.mean(row["loss"] for row in part) for part in (rows[:10], rows[-10:]))
    outcome = (
        f"{len(rows)} steps in {rows[-1]['elapsed_seconds']:.0f} s, "
        f"loss {first:.3f} to {last:.3f} (means of ten steps)"
    )
    return outcome, statistics.median(row["tokens_per_second"] for row in rows[len(rows) // 2 :])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--time-limit", type=int, default=600, help="seconds for each variant")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.inside:
        run_variant(options)
        return

    hardware = "CPU" if options.device == "cpu" else torch.cuda.get_device_name(options.device)
    print(f"{hardware}, torch {torch.__version__}, transformers {transformers.__version__}")
    speeds = {}
    with tempfile.TemporaryDirectory() as folder:
        save_target(Path(folder, "target"), options.tokenizer)
        for variant in options.variants:
            outcome, speed = speeds[variant] = measure(variant, Path(folder, variant))
            if speed:
                outcome += f", then {speed:,.0f} tokens/s"
                if baseline := speeds.get("one-each", (None, None))[1]:
                    outcome += f" ({speed / baseline:.2f}x)"
            print(f"{variant}: {outcome}", flush=True)


if __name__ == "__main__":
    main()
