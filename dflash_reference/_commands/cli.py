"""The command line: parse, call one function, print."""

import argparse
import codecs
import contextlib
import io
import logging
import os
import sys
import threading
import traceback
from collections.abc import Sequence
from typing import NoReturn, cast

from .._base.errors import InputError, RunError, Terminated
from .._base.launch import Launch
from . import data, demo, doctor, evaluate, export, generate, regenerate, train
from .flags import add_flags

_COMMANDS = demo, regenerate, train, data, generate, evaluate, export, doctor
_TRAIN_EXTRA = {
    *("anyio", "datasets", "httpx2", "huggingface_hub", "jinja2", "numpy", "pyarrow"),
    *("rich", "safetensors", "tomli_w", "accelerate", "transformers"),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")


def _parser() -> argparse.ArgumentParser:
    # An abbreviation that works today would break when a later release adds a flag.
    parser = _Parser("dflash-reference", allow_abbrev=False)
    parser.description = "Train and try DFlash drafters."
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, about, fields, function in (module.main for module in _COMMANDS):
        subparser = commands.add_parser(name, help=about, description=about, allow_abbrev=False)
        subparser.set_defaults(main=function)
        add_flags(subparser, fields)
    return parser


def _print_with_notes(message: str, error: BaseException) -> None:
    with contextlib.suppress(OSError):  # the log may be on the disk that is full
        print(message, *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)


def run(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status."""
    try:
        settings = vars(_parser().parse_args(arguments))
        return settings.pop("main")(**settings) or 0
    except InputError as error:
        print("error:", *str(error).splitlines(), file=sys.stderr)
        return 2
    except (KeyboardInterrupt, Terminated) as error:
        _print_with_notes("interrupted", error)
        return cast(int, error.code) if isinstance(error, Terminated) else 130
    except (RunError, FloatingPointError) as error:
        _print_with_notes(f"error: {error}", error)
        return 1
    except BrokenPipeError:  # the reader, such as head, has seen enough
        return 141
    except Exception as error:
        missing = str(error.name).partition(".")[0] if type(error) is ModuleNotFoundError else None
        if missing in _TRAIN_EXTRA:
            remedy = "install this package with its train extra, as in: pip install '.[train]'"
            print(f"error: {missing} is missing: {remedy}", file=sys.stderr)
            return 2
        traceback.print_exception(error)
        return 1


def _print_any_text() -> None:
    """Escape what the locale cannot encode. ASCII means that none is set, so UTF-8 is used."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            encoding = "utf-8" if codecs.lookup(stream.encoding).name == "ascii" else None
            stream.reconfigure(encoding=encoding, errors="backslashreplace")


def main() -> NoReturn:
    _print_any_text()
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    log = logging.getLogger("dflash_reference")
    log.addHandler(logging.StreamHandler())
    launch = Launch.of_this_process()
    log.setLevel(logging.INFO if launch.is_leader else logging.WARNING)
    status = run()
    if status == 141 or (status and (threading.active_count() > 1 or launch.size > 1)):
        # An orderly exit would flush the broken pipe, or wait for a compile or another process.
        with contextlib.suppress(OSError):
            sys.stderr.flush()
        os._exit(status)
    sys.exit(status)
