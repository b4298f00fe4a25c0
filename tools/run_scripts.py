"""Run self-checking scripts on several torch releases, also under other version strings.

    python tools/run_scripts.py --python .venv-*/bin/python -- 'races/a.py --library' 'b.py'

A script passes with exit code 0, and is skipped with 77. Each release imports torch once, and forks
for each script. With --unseen, each release runs as if its fingerprints were not recorded.
"""

import argparse
import json
import multiprocessing.connection
import os
import runpy
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
SKIPPED = 77
VERSIONS = {"own": "{}", "vendor": "{}a0+nv26.05", "future": "3.7.0.dev20310101"}


def run_in_child(command: str, version: str, output: Path) -> None:
    import torch

    release = torch.__version__.partition("+")[0]
    if version != "own":
        torch.version.__version__ = VERSIONS[version].format(release)
        torch.__version__ = type(torch.__version__)(torch.version.__version__)
    with output.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.argv = shlex.split(command)
    sys.path.insert(0, str(Path(sys.argv[0]).parent))
    runpy.run_path(sys.argv[0], run_name="__main__")


def forget(release: str, folder: str) -> None:
    """Put a copy of the library first on the path, without this release's fingerprints."""
    name = "torch_threadsafe_compile"
    record = Path(shutil.copytree(ROOT / name, Path(folder, name)), "fingerprints.json")
    functions = json.loads(record.read_text())
    for fingerprints in functions.values():
        for releases in fingerprints.values():
            releases[:] = [it for it in releases if not release.startswith(f"{it}.")]
    record.write_text(json.dumps(functions))
    sys.path.insert(0, folder)
    os.environ |= {"PYTHONPATH": folder, "XDG_CACHE_HOME": folder}
    subprocess.run([sys.executable, "-P", "-c", f"import torch._dynamo, {name}.auto"], check=True)


def run_here(options: argparse.Namespace) -> int:
    import torch._inductor.compile_fx
    import torch.export._trace

    scratch, failures = tempfile.TemporaryDirectory(), 0
    if options.unseen:
        forget(torch.__version__, scratch.name)
    for version in options.versions:
        waiting, running, codes = list(options.scripts), {}, []
        while waiting or running:
            while waiting and len(running) < options.jobs:
                output, command = Path(tempfile.mkstemp()[1]), waiting.pop(0)
                arguments = command, version, output
                child = multiprocessing.get_context("fork").Process(
                    None, run_in_child, args=arguments
                )
                child.start()
                running[child.sentinel] = child, command, output
            for sentinel in multiprocessing.connection.wait(running):
                child, command, output = running.pop(sentinel)
                child.join()
                codes.append(child.exitcode)
                if child.exitcode not in (0, SKIPPED):
                    print(f"FAILED {command} ({child.exitcode})\n{output.read_text()[-600:]}")
                output.unlink()
        failed = len(codes) - codes.count(0) - codes.count(SKIPPED)
        failures += failed
        counts = f"{codes.count(0)} passed, {codes.count(SKIPPED)} skipped, {failed} failed"
        print(f"torch {torch.__version__}, {version} version string: {counts}", flush=True)
    return bool(failures)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("scripts", nargs="+", help="each with its arguments, in quotes")
    parser.add_argument("--python", nargs="+", help="one for each release (default: this one)")
    parser.add_argument("--versions", nargs="+", choices=VERSIONS, default=list(VERSIONS))
    parser.add_argument("--unseen", action="store_true", help="forget the release's fingerprints")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    options = parser.parse_args()
    if not options.python:
        return run_here(options)
    arguments = [f"--jobs={options.jobs}", *["--unseen"] * options.unseen]
    arguments += ["--versions", *options.versions, "--", *options.scripts]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    codes = [subprocess.call([it, __file__, *arguments], env=environment) for it in options.python]
    return any(codes)


if __name__ == "__main__":
    sys.exit(main())
