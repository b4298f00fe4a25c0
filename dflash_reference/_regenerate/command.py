"""The `regenerate` command."""

import argparse
import functools
from typing import Any

from .._errors import RunError
from .._flags import StorePaths, add_device_flags, add_setting_flags
from .api import regenerate
from .settings import MAX_NEW_TOKENS, InProcess, Served

_DATA_SETTINGS = (
    *("subset", "split", "messages_column", "prompt_column", "response_column", "text_column"),
    *("skip_malformed", "thinking", "trust_remote_code", "allow_slow_kernels"),
)


def add_flags(parser: argparse.ArgumentParser) -> None:
    """A flag that is not given is absent from the result."""

    def group(title: str) -> Any:
        add = parser.add_argument_group(title).add_argument
        return functools.partial(add, default=argparse.SUPPRESS)

    whole, real = {"type": int, "metavar": "N"}, {"type": float, "metavar": "X"}
    paths = {"action": StorePaths, "nargs": "+", "metavar": "PATH"}

    add = group("input and output")
    add("--target", required=True, help="hub name or folder of the target model")
    add("--data", required=True, **paths, help="files, folders, globs or hub datasets")
    add("--out", required=True, metavar="FILE", help="JSONL to write; the same command resumes")
    add("--limit", **whole, help="use the first N rows only")
    add_setting_flags(parser, _DATA_SETTINGS)

    add = group("decoding")
    add("--max-new-tokens", **whole, help=f"for each answer (default: {MAX_NEW_TOKENS})")
    add("--temperature", **real, help="default: 0, which is greedy")
    add("--top-p", **real, help="sample from the likeliest tokens that sum to X")
    add("--top-k", **whole, help="sample from the N likeliest tokens")
    add("--seed", **whole, help="fixes the samples (default: 0)")

    add = group("in this process")
    add("--batch-size", **whole, help=f"prompts at once (default: {InProcess.batch_size})")
    add_device_flags(add)

    add = group("through an OpenAI-compatible server")
    add("--server", metavar="URL", help="as http://HOST:PORT/v1; a key goes in DFLASH_API_KEY")
    add("--model", help="the name that it serves the target by (default: --target)")
    add("--concurrency", **whole, help=f"requests at once (default: {Served.concurrency})")
    add("--timeout", **real, help=f"seconds for each request (default: {Served.timeout:g})")
    add("--retries", **whole, help=f"further tries of a request (default: {Served.retries})")


def run(**settings: Any) -> None:
    from .._progress import ProgressDisplay

    with ProgressDisplay("row") as display:
        result = regenerate(**settings, on_row=display.count)
    print(result, flush=True)
    if result.rewritten:
        print(f"The answers are in {result.out}", flush=True)
    if result.remaining:
        raise RunError(f"{result.remaining:,} row(s) remain. Remedy: run the same command again")
