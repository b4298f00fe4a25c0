"""The command line: arguments and exit codes only."""

import argparse
import sys

from ._launch import CannotLaunch, run_python

_DOCTOR_EPILOG = """\
exit codes:
  0  no race remains, and every patch is applied or not needed
  1  a race fails with the library, or a patch is unsupported, untested or skipped
  2  no race can be tried: torch.compile is off or fails in one thread, one of our variables
     is wrong, or Python runs with -O. The cause goes to stderr, and there is no JSON

keys of the JSON object:
  format_version  1
  ok              whether the exit code is 0
  versions        by name; null for what is not installed
  patches         {patch: {state, reason}}
  probes          {race: {patch, verdict, stock, library}}. Each side has ok, summary,
                  failure (a traceback), output (with stacks, after a hang or crash) and
                  stats (null after a failure)
  left_out        {race: reason}

The names of races may change between releases. Outside Linux, the doctor takes minutes.
"""


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m torch_threadsafe_compile",
        description="Keep one thread's tracing and compiling from disturbing PyTorch in others.",
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    run = commands.add_parser(
        "run",
        prog=f"{parser.prog} run",
        usage="%(prog)s (SCRIPT | -m MODULE) [ARGS ...]",
        help="run a script or module with the library on",
        description="Run a program as python would, with the library on in it and in its workers.",
    )
    commands.add_parser(
        "doctor",
        help="show each patch's status, and try races with and without the library",
        description="Show versions and each patch's status, then try two-thread races\n"
        "with and without the library.",
        epilog=_DOCTOR_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    ).add_argument("--json", action="store_true", help="print the findings as JSON")

    # What follows `run` is Python's to parse. argparse would take some of it, such as `--`.
    if arguments[:1] == ["run"] and arguments[1:2] not in (["-h"], ["--help"]):
        if not arguments[1:]:
            run.error("name a script, or a module after -m")
        try:
            return run_python(arguments[1:])
        except CannotLaunch as error:
            run.exit(2, f"{run.prog}: error: {error}\n")
    options = parser.parse_args(arguments)

    from ._proof import doctor

    return doctor.main(as_json=options.json)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
