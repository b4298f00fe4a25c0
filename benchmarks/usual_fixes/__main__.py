"""The usual fixes for torch.compile in threads, beside stock torch and the library.

    python benchmarks/usual_fixes               # what each fix does in each situation
    python benchmarks/usual_fixes --attention   # per-block SDPA's cost, on a GPU if there is one

docs/library/measurements.md explains the rows and columns. Each cell has a process of its own.
"Waits" means until the other thread's compile or trace ends.
"""

import argparse
import platform
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from fixes import FIXES
from situations import SITUATIONS, outcome

from torch_threadsafe_compile._proof.processes import in_fresh_process


def processor() -> str:
    details = Path("/proc/cpuinfo")
    named = details.exists() and re.search(r"model name\s*: (.+)", details.read_text())
    return named[1] if named else platform.machine()


def print_table(hardware: str, columns: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print(f"torch {torch.__version__}, Python {platform.python_version()}, {hardware}\n")
    print("| " + " | ".join(columns) + " |\n" + "|---" * len(columns) + "|")
    for row in rows:
        print("| " + " | ".join(row) + " |", flush=True)


def print_outcomes(fixes: Sequence[str], situations: Sequence[str]) -> None:
    errors: dict[str, list[str]] = {}

    def cell(fix: str, situation: str) -> str:
        word, error = in_fresh_process(outcome, fix, situation)
        if error:
            errors.setdefault(error, []).append(f"{fix}/{situation}")
        return word

    columns = ["Fix", *(SITUATIONS[name].label for name in situations)]
    rows = ([FIXES[fix].label, *(cell(fix, name) for name in situations)] for fix in fixes)
    print_table(processor(), columns, rows)
    for error, cells in errors.items():
        print(f"\n{', '.join(cells)}:\n    {error}")


def print_attention_costs() -> None:
    import attention  # only this part needs the trainer's packages

    on_gpu = torch.cuda.is_available()
    shape = attention.REFERENCE if on_gpu else attention.TOY
    print(shape, "forward and backward" if on_gpu else "forward only")
    rows = attention.compare(shape, torch.device("cuda" if on_gpu else "cpu"))
    print_table(torch.cuda.get_device_name() if on_gpu else processor(), attention.COLUMNS, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--fixes", nargs="+", choices=FIXES, default=list(FIXES))
    parser.add_argument("--situations", nargs="+", choices=SITUATIONS, default=list(SITUATIONS))
    parser.add_argument("--attention", action="store_true", help="time per-block SDPA instead")
    options = parser.parse_args()
    if options.attention:
        print_attention_costs()
    else:
        print_outcomes(options.fixes, options.situations)


if __name__ == "__main__":
    main()
