"""The command line: parse, call one function, print."""

import argparse
import contextlib
import dataclasses
import itertools
import json
import logging
import os
import shlex
import sys
import threading
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from . import _export_command as exporting
from ._api import evaluate, generate, train
from ._config import check_setting
from ._data.sources import Source, sources_of
from ._errors import InputError, RunError, Terminated
from ._flags import StorePaths, add_device_flags, add_drafter_flags, add_setting_flags, config_from
from ._launch import Launch
from ._metrics import Evaluation
from ._regenerate import command as regeneration
from ._runtime.watchdog import stacks_if_frozen

_DEMO_TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
_DEMO_PROMPTS = Path(__file__).with_name("demo_prompts.jsonl")
_TRAIN_EXTRA = {
    *("anyio", "datasets", "httpx2", "huggingface_hub", "jinja2", "numpy", "pyarrow", "rich"),
    *("safetensors", "transformers"),
}
_PROMPT_SETTINGS = ("subset", "messages_column", "prompt_column", "text_column")
_DATA_SETTINGS = (
    *("target", "data", "split", *_PROMPT_SETTINGS, "response_column", "skip_malformed"),
    *("max_length", "thinking", "trust_remote_code", "validation_data", "validation_split"),
)


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would break when a later release adds a flag.
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="dflash-reference", description="Train and try DFlash drafters.")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)

    def command(name: str, run: Any, about: str) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=about, description=about)
        subparser.set_defaults(run=run)
        return subparser

    add = command("demo", _demo, "train and measure a small drafter in a few minutes").add_argument
    add("--data", default=_DEMO_PROMPTS, help="file of prompts (default: built in)")
    add("--out", type=Path, help="folder for the results (default: a new one under runs/)")
    add("--target", default=_DEMO_TARGET, help="hub name or folder (default: %(default)s)")
    add("--seed", type=int, default=0, help="fixes the weights, the order and the anchors")
    add("--allow-slow-kernels", action="store_true", help="as for train")

    regeneration.add_flags(
        command("regenerate", regeneration.run, "have the target rewrite a dataset's answers")
    )

    training = command("train", _train, "train a drafter for a target model")
    showing = command("data", _data, "show what training would make of the data")
    for each, names in ((training, None), (showing, _DATA_SETTINGS)):
        each.add_argument(
            "--config", metavar="FILE", help="TOML file of settings; flags override it"
        )
        add_setting_flags(each, names)
    showing.add_argument("--sample", type=int, default=1, metavar="N", help="show the Nth sample")
    showing.add_argument("--json", dest="as_json", action="store_true", help="print JSON alone")

    generating = command("generate", _generate, "answer a prompt by speculative decoding")
    generating.add_argument("prompt")
    _add_decoding_flags(generating, max_new_tokens=256, seed=None)

    evaluating = command("eval", _eval, "compare speculative and plain decoding")
    _add_decoding_flags(evaluating, max_new_tokens=64, seed=0)
    evaluating.add_argument(
        "--data",
        required=True,
        action=StorePaths,
        nargs="+",
        metavar="PATH",
        help="held-out prompts",
    )
    evaluating.add_argument("--split", help="of a dataset or folder (default: validation or test)")
    add_setting_flags(evaluating, _PROMPT_SETTINGS)
    evaluating.add_argument("--limit", type=int, metavar="N", help="use the first N prompts only")
    evaluating.add_argument("--json", dest="as_json", action="store_true", help="print JSON alone")
    evaluating.add_argument("--report", metavar="FILE", help="write an HTML report there")

    exporting.add_flags(command("export", _export, "write a drafter in another reader's format"))

    command("doctor", _doctor, "check the GPUs and the kernels that hybrid targets need")
    return parser


def _add_decoding_flags(
    parser: argparse.ArgumentParser, max_new_tokens: int, seed: int | None
) -> None:
    add = parser.add_argument
    add_drafter_flags(add)
    add(
        "--max-new-tokens",
        type=int,
        default=max_new_tokens,
        metavar="N",
        help="default: %(default)s",
    )
    add_device_flags(add)
    add("--thinking", action=argparse.BooleanOptionalAction, help="default: as in training")
    add("--temperature", type=float, default=0.0, metavar="X", help="default: 0, which is greedy")
    add("--top-p", type=float, metavar="X", help="sample from this share of the probability")
    add("--top-k", type=int, metavar="N", help="sample from the N likeliest tokens")
    add("--seed", type=int, default=seed, metavar="N", help="fixes what is sampled")
    add(
        "--cuda-graphs",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="replay decoding steps on a GPU (default: on)",
    )
    add_setting_flags(parser, ["trust_remote_code"])


def _demo(
    data: str | Path, out: Path | None, target: str, seed: int, allow_slow_kernels: bool
) -> None:
    check_setting("seed", seed, minimum=0)
    if out is None:
        names = itertools.chain(["demo"], (f"demo-{number}" for number in itertools.count(2)))
        out = next(folder for name in names if not (folder := Path("runs", name)).exists())
    out = Path(os.path.expanduser(out))
    source = Source(data)

    from ._demo import run_demo

    drafter, evaluation = run_demo(source, out, target, seed, allow_slow_kernels)
    _print_evaluation(evaluation)
    prompt = "A baker sells 12 loaves for $3 each. How much does the baker earn?"
    command = [sys.executable, "-m", __package__, "generate", "--drafter", str(drafter), prompt]
    print(f"\nThe drafter is in {drafter}. Try it:\n  {shlex.join(command)}")


def _train(config: str | None, **flags: Any) -> None:
    checked = config_from(config, flags)

    from ._progress import ProgressDisplay

    is_leader = Launch.of_this_process().is_leader
    with stacks_if_frozen(checked.stall_seconds), ProgressDisplay("step") as display:
        drafter = train(checked, on_step=display.step if is_leader else None)
    if is_leader:
        print(f"The drafter is in {drafter}")


def _data(config: str | None, sample: int, as_json: bool, **flags: Any) -> None:
    check_setting("sample", sample, minimum=1)
    checked = config_from(config, {**flags, "out": "unused"})
    source, _ = sources_of(checked)
    source.check()

    from ._data.summary import summarize
    from ._devices import drafter_kind
    from ._target import TargetInfo
    from ._training.plan import RECIPES

    target = TargetInfo(checked.target, checked.trust_remote_code, checked.thinking)
    max_length = checked.max_length or RECIPES[drafter_kind(checked.drafter_devices)].max_length
    summary = summarize(source, target.chat, target.longest_sample(max_length), sample)
    print(json.dumps(summary.as_json()) if as_json else summary.as_text())


def _generate(**settings: Any) -> None:
    for text in generate(**settings):
        print(text, end="", flush=True)
    print()


def _eval(as_json: bool, **settings: Any) -> None:
    if as_json:
        print(json.dumps(dataclasses.asdict(evaluate(**settings))))
        return

    from ._progress import ProgressDisplay

    with ProgressDisplay("prompt") as display:
        evaluation = evaluate(**settings, on_prompt=display.count)
    _print_evaluation(evaluation)
    if settings["report"]:
        print(f"The report is in {settings['report']}")


def _export(**settings: Any) -> None:
    print(f"The drafter is in {exporting.export(**settings)}. Its README.md says how to serve it.")


def _doctor() -> int:
    from ._doctor import describe, diagnose

    found = diagnose()
    print(describe(found))
    return 0 if found.is_healthy else 1


def _print_evaluation(result: Evaluation) -> None:
    print(f"acceptance_length  {result.acceptance_length:.2f}  tokens per verification pass")
    print(f"speedup            {result.speedup:.2f}  times plain decoding")
    if (share := result.identical) is not None:
        print(f"identical          {share:.2f}  of {result.prompts} outputs equal plain greedy")


def _print_with_notes(message: str, error: BaseException) -> None:
    with contextlib.suppress(OSError):  # the log may be on the disk that is full
        print(message, *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)


def run(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status."""
    try:
        settings = vars(_parser().parse_args(arguments))
        return settings.pop("run")(**settings) or 0
    except InputError as error:
        print("error:", *str(error).splitlines(), file=sys.stderr)
        return 2
    except (KeyboardInterrupt, Terminated) as error:
        _print_with_notes("interrupted", error)
        return error.status if isinstance(error, Terminated) else 130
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


def main() -> NoReturn:
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    log = logging.getLogger(__package__)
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
