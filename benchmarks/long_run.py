"""What a long run depends on: reading many rows, restarting, flat memory and checkpoints.

    python benchmarks/long_run.py [--only PART ...] [--rows N ...] [--steps N]

The target is small and random, with one token for each byte. Memory figures need Linux.
"""

import argparse
import csv
import json
import multiprocessing
import os
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

from trainer.table import print_row

from dflash_reference import TrainConfig, train
from dflash_reference._base.disk_cache import FOLDER_VARIABLE
from dflash_reference._data.sources import Source

_PARTS = ("data", "restart", "memory", "saving")


def main() -> None:
    parser = argparse.ArgumentParser(description="Benchmark what a long run depends on.")
    parser.add_argument("--only", nargs="+", choices=_PARTS, default=_PARTS)
    parser.add_argument("--rows", nargs="+", type=int, default=[100_000, 1_000_000])
    parser.add_argument("--steps", type=int, default=5000)
    arguments = parser.parse_args()
    for part in arguments.only:
        with tempfile.TemporaryDirectory() as name:
            os.environ[FOLDER_VARIABLE] = str(Path(name, "cache"))
            if part == "data":
                _compare_reading(Path(name), arguments.rows)
            elif part == "restart":
                _compare_restarts(Path(name), [100, *arguments.rows])
            elif part == "memory":
                _in_new_process(_follow_memory, Path(name), arguments.steps)
            else:
                _in_new_process(_compare_saving, Path(name))


def _in_new_process(function: Callable[..., Any], *arguments: object) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _mib(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) // 1024


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _rows(count: int) -> Iterator[dict[str, str]]:
    for number in range(count):
        steps = " ".join(f"Then add {number * step % 997}." for step in range(4 + number % 16))
        yield {"question": f"What is the total for order {number}?", "answer": steps}


def _write_rows(path: Path, count: int) -> Path:
    if path.suffix == ".parquet":
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(_rows(count))), path)
        return path
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            writer = csv.DictWriter(file, ["question", "answer"])
            writer.writeheader()
            writer.writerows(_rows(count))
        elif path.suffix == ".json":
            json.dump(list(_rows(count)), file)
        else:
            file.writelines(json.dumps(row) + "\n" for row in _rows(count))
    return path


def _save_target(folder: Path, width: int) -> Path:
    import transformers
    from trainer.common import save_tokenizer

    transformers.logging.disable_progress_bar()
    shape = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": 3}
    config = transformers.LlamaConfig(vocab_size=264, num_attention_heads=width // 32, **shape)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    save_tokenizer(folder)
    return folder


def _parse_only(path: Path) -> float:
    with path.open() as file:
        return _seconds(lambda: all(map(json.loads, file)))


def _check(path: Path) -> tuple[float, int]:
    return _seconds(Source(path).check), _mib("VmHWM")


def _train_no_steps(path: Path, target: Path, out: Path) -> tuple[float, int]:
    config = TrainConfig(target=target, data=path, out=out, steps=0)
    return _seconds(lambda: train(config)), _mib("VmHWM")


def _compare_reading(folder: Path, counts: list[int]) -> None:
    target = _save_target(folder / "target", 64)
    print_row("Work", "Rows", "Seconds", "Over a bare json.loads of each line", "Peak MiB")
    for count in counts:
        lines = _write_rows(folder / "rows.jsonl", count)
        baseline = _in_new_process(_parse_only, lines)
        results = {
            f"Check {suffix}": _in_new_process(
                _check, _write_rows(lines.with_suffix(suffix), count)
            )
            for suffix in (".jsonl", ".json", ".csv", ".parquet")
        }
        results["All of start-up"] = _in_new_process(
            _train_no_steps, lines, target, folder / str(count)
        )
        for name, (seconds, peak) in results.items():
            print_row(name, f"{count:,}", f"{seconds:.1f}", f"{seconds / baseline:.1f}", peak)


def _first_step(config: TrainConfig) -> tuple[float, int]:
    """Train, and return the time of day and the peak memory at the end of the first step."""
    readings = []
    train(config, on_step=lambda _: readings.append((time.time(), _mib("VmHWM"))))
    return readings[0]


def _compare_restarts(folder: Path, counts: list[int]) -> None:
    """Time a new process up to its first step: with an empty cache, and then resuming."""
    target, restarts = _save_target(folder / "target", 64), []
    print()
    print_row("Rows", "Start, seconds", "Restart", "Over the first row", "Restart's peak MiB")
    for count in counts:
        data, seconds = _write_rows(folder / "rows.jsonl", count), []
        for steps in (1, 2):
            out = folder / str(count)
            config = TrainConfig(
                target=target, data=data, out=out, steps=steps, resume=steps > 1, report=False
            )
            start = time.time()
            end, peak = _in_new_process(_first_step, config)
            seconds.append(end - start)
        restarts.append(seconds[1])
        figures = (*seconds, restarts[-1] - restarts[0])
        print_row(f"{count:,}", *(f"{figure:.1f}" for figure in figures), peak)


def _follow_memory(folder: Path, steps: int) -> None:
    data, readings = _write_rows(folder / "rows.jsonl", 1000), []
    config = TrainConfig(
        target=_save_target(folder / "target", 64),
        data=data,
        out=folder / "run",
        steps=steps,
        target_devices=["cpu"] * 2,
        drafter_devices=["cpu"] * 2,
        save_every=100,
        validation_data=data,
        validation_prompts=2,
        validate_every=100,
    )
    train(config, on_step=lambda _: readings.append(_mib("VmRSS")))
    fifth = steps // 5
    peaks = [max(readings[at : at + fifth]) for at in range(0, 5 * fifth, fifth)]
    print()
    print_row("Up to step", "Peak MiB", "Over the first")
    for number, peak in enumerate(peaks, start=1):
        print_row(number * fifth, peak, f"{peak / peaks[0]:.3f}")


def _compare_saving(folder: Path) -> None:
    """Each checkpoint is written before training goes on, so that both parts are timed alone."""
    from dflash_reference._training.checkpoints import Checkpointer

    start, pauses, writes = Checkpointer.start, [], []

    def timed_start(saver: Checkpointer, *arguments: Any) -> None:
        pauses.append(_seconds(lambda: start(saver, *arguments)))
        writes.append(_seconds(saver.finish))

    config = TrainConfig(
        target=_save_target(folder / "target", 1024),
        data=_write_rows(folder / "rows.jsonl", 100),
        out=folder / "run",
        steps=7,
        layers=5,
        save_every=1,
    )
    with mock.patch.object(Checkpointer, "start", timed_start):
        train(config)
    size = max(path.stat().st_size for path in folder.glob("run/checkpoints/*/*")) / 2**30
    pause, write = statistics.median(pauses), statistics.median(writes)
    print()
    print_row("Checkpoint GiB", "Pause, seconds", "Writing, seconds", "Pause over both")
    print_row(f"{size:.2f}", f"{pause:.2f}", f"{write:.2f}", f"{pause / (pause + write):.2f}")


if __name__ == "__main__":
    main()
