"""Compares what `train --dry-run` predicts with a real run, on a random target of a real shape.

python benchmarks/dry_run.py qwen3-1.7b [flags of train]
"""

import json
import re
import sys
import tempfile
import threading
from pathlib import Path

sys.path.append(str(Path(__file__).with_name("trainer")))  # for common and table

import numpy as np
import torch
import transformers
from common import GIB, random_model, save_tokenizer
from table import print_head, print_row

from dflash_reference._commands import cli
from dflash_reference._commands.train import dry_run
from dflash_reference._settings.config_file import read_config_file
from dflash_reference._settings.training import TrainConfig

# Width, MLP, layers, query heads, key heads, head size, vocabulary, and the longest sample.
SHAPES = {
    "smollm2-135m": (576, 1536, 30, 9, 3, 64, 49152, 400),
    "qwen3-1.7b": (2048, 6144, 28, 16, 8, 128, 151936, 1500),
    "qwen3-8b": (4096, 12288, 36, 32, 8, 128, 151936, 3000),
}
_KEYS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_KEYS += ("num_key_value_heads", "head_dim", "vocab_size")


def write_inputs(folder: Path, name: str) -> None:
    *sizes, longest = SHAPES[name]
    shape = dict(zip(_KEYS, sizes, strict=True))
    config = transformers.Qwen3Config(**shape, tie_word_embeddings=name != "qwen3-8b")
    random_model(config).save_pretrained(folder / "target")
    save_tokenizer(folder / "target")
    random = np.random.default_rng(0)
    with (folder / "data.jsonl").open("w") as file:
        for length in random.integers(longest // 8, longest, 400):
            answer = bytes(random.integers(97, 123, length, dtype=np.uint8)).decode()
            print(json.dumps({"prompt": "?", "answer": answer}), file=file)


def host_bytes() -> int:
    """Resident memory, less the clean pages of mapped files, which the kernel can take back."""
    status = Path("/proc/self/status").read_text()
    return 1024 * sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s*(\d+)", status)))


def measure(folder: Path, flags: list[str]) -> None:
    out, peaks, done = folder / "run", [0], threading.Event()

    def watch() -> None:
        while not done.wait(0.05):
            peaks[0] = max(peaks[0], host_bytes())

    threading.Thread(target=watch, daemon=True).start()
    files = ["--target", folder / "target", "--data", folder / "data.jsonl", "--out", out]
    if cli.run(["train", *map(str, files), "--steps", "12", "--no-report", *flags]):
        sys.exit(1)
    done.set()
    settings = read_config_file(out / "resolved-config.toml")
    torch.cuda.empty_cache()
    expected = dry_run(TrainConfig(**settings | {"dry_run": True, "save_every": 0}))
    print(expected)
    rows = {"Disk": (expected.disk, sum(each.stat().st_size for each in out.rglob("*")))}
    for device, parts in expected.memory.items():
        is_gpu = device.type == "cuda"
        rows[str(device)] = parts, torch.cuda.max_memory_allocated(device) if is_gpu else peaks[0]
        if is_gpu:  # which holds the pools of CUDA graphs
            rows[f"{device}, reserved"] = parts, torch.cuda.max_memory_reserved(device)
    print_head(" ".join(sys.argv[1:]), "Place", "Predicted GiB", "Measured GiB", "Ratio")
    for place, (parts, measured) in rows.items():
        predicted = sum(parts.values())
        sizes = (f"{size / GIB:.2f}" for size in (predicted, measured))
        print_row(place, *sizes, f"{predicted / measured:.2f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        # In a process of its own, so that building the target does not count as the run's memory.
        context = torch.multiprocessing.get_context("spawn")
        writer = context.Process(target=write_inputs, args=(Path(scratch), sys.argv[1]))
        writer.start()
        writer.join()
        measure(Path(scratch), sys.argv[2:])
