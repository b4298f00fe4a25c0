"""How busy each command keeps a GPU, as ratios to peers and to an older checkout, from one run.

    python benchmarks/speed --target FOLDER --train FILE --test FILE --baseline CHECKOUT
        [--speculators FOLDER] [--specforge FOLDER] [--only PART ...] [--also="FLAGS"] ...

It is sized for one GPU of 80 GB or more, 16 cores, and a target like SmolLM2-135M. Without a GPU it
runs at a toy size, and its figures mean nothing.
"""

import argparse
import signal
import sys
import tempfile
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "trainer"))  # for table

from machine import Failed, Machine
from parts import PARTS, Job, Parts
from rows import Table


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("benchmarks/speed", description=__doc__.partition("\n")[0])

    def add_path(flag: str, metavar: str, about: str) -> None:
        parser.add_argument(flag, type=Path, metavar=metavar, help=about)

    add = parser.add_argument
    add_path("--target", "FOLDER", "a small model with real weights")
    add_path("--train", "FILE", "prompts to regenerate; without that part, answers to train on")
    add_path("--test", "FILE", "held-out prompts")
    add_path("--baseline", "CHECKOUT", "an older checkout, for regenerate and train")
    add_path("--speculators", "FOLDER", "the unpacked wheel of speculators 0.9.0")
    add_path("--specforge", "FOLDER", "the unpacked wheel of SpecForge 0.2.0")
    add_path("--logs", "FOLDER", "for each job's output, the answers, and figures.json")
    add("--only", nargs="+", choices=PARTS, default=PARTS, metavar="PART", help=", ".join(PARTS))
    add("--architectures", nargs="+", default=[], metavar="NAME", help="time their steps too")
    add("--run-flags", metavar="FLAGS", help="of the runs whose acceptance is measured")
    add("--also", action="append", default=[], metavar="FLAGS", help="one more such run")
    add("--whole-baseline", action="store_true", help="such a run of the baseline too; it is slow")
    add("--seconds", type=float, default=325, help="end the jobs that are left after this long")
    options = parser.parse_args()

    needs = {"regenerate": ["target", "train"], "train": ["target", "train", "test"]}
    for part in needs.keys() & options.only:
        for name in needs[part]:
            if not (getattr(options, name) and getattr(options, name).exists()):
                parser.error(f"the part {part} needs a --{name} that exists")
    if options.whole_baseline and not options.baseline:
        parser.error("--whole-baseline needs --baseline")
    for name in ("baseline", "speculators", "specforge"):
        package = "dflash_reference" if name == "baseline" else name
        if (folder := getattr(options, name)) and not (folder / package).is_dir():
            parser.error(f"--{name} {folder} has no folder {package}")
    return options


def run_jobs(jobs: list[Job], machine: Machine, table: Table) -> list[str]:
    """Run all jobs side by side, and return a line for each that failed."""
    failures = []

    def run(job: Job) -> None:
        try:
            job.work()
        except Exception as error:
            cause = str(error) if isinstance(error, Failed) else traceback.format_exc()
            failures.append(line := f"FAILED: {job.name}: {cause}")
            table.note(line)
        finally:
            machine.reserve(job.name, 0)

    with ThreadPoolExecutor(len(jobs)) as threads:
        for job in jobs:
            machine.reserve(job.name, job.gib)
            threads.submit(run, job)
    return failures


def main() -> int:
    options = parse_options()
    logs = options.logs or Path(tempfile.mkdtemp(prefix="speed-logs-"))
    logs.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        machine = Machine(logs, Path(scratch), options.seconds)
        table = Table(logs / "figures.json")
        for number in (signal.SIGINT, signal.SIGTERM):  # the jobs' process groups do not get them
            signal.signal(number, lambda *_: setattr(machine, "deadline", 0))
        parts = Parts(options, machine, table)
        for part in PARTS:
            if part in options.only:
                getattr(parts, part)()
        table.note(f"Started {len(parts.jobs)} jobs, whose logs are in {logs}")
        failures = run_jobs(parts.jobs, machine, table)
        table.note("Done")
        table.print_whole(machine.gpu_name or "No GPU: the sizes are toys")
        print("", *failures, sep="\n")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
