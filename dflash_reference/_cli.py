"""The command line: parse, call one function, print."""

import argparse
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

from ._api import evaluate, generate, train
from ._config import DTYPES, TrainConfig, check_setting, flag
from ._config_file import read_config_file
from ._data.readers import read_conversations
from ._errors import InputError
from ._metrics import Evaluation, check_unused

_DEMO_TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
_DEMO_PROMPTS = Path(__file__).with_name("demo_prompts.jsonl")
_TRAIN_EXTRA = {"jinja2", "numpy", "rich", "safetensors", "transformers"}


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
    add("--data", default=_DEMO_PROMPTS, help="JSONL file of prompts (default: built in)")
    add("--out", type=Path, help="folder for the results (default: a new one under runs/)")
    add("--target", default=_DEMO_TARGET, help="hub name or folder (default: %(default)s)")
    add("--seed", type=int, default=0, help="fixes the weights, the order and the anchors")
    add("--allow-slow-kernels", action="store_true", help="as for train")

    _add_train_flags(command("train", _train, "train a drafter for a target model"))

    generating = command("generate", _generate, "answer a prompt by speculative decoding")
    generating.add_argument("prompt")
    _add_decoding_flags(generating, max_new_tokens=256)

    evaluating = command("eval", _eval, "compare speculative and plain decoding")
    _add_decoding_flags(evaluating, max_new_tokens=64)
    evaluating.add_argument("--data", required=True, help="JSONL file of held-out prompts")
    evaluating.add_argument("--limit", type=int, metavar="N", help="use the first N prompts only")
    evaluating.add_argument("--json", dest="as_json", action="store_true", help="print JSON alone")

    command("doctor", _doctor, "check the GPUs and the kernels that hybrid targets need")
    return parser


def _add_train_flags(parser: argparse.ArgumentParser) -> None:
    def integers(text: str) -> list[int]:
        return list(map(int, text.split(",")))

    parsing: dict[object, dict[str, Any]] = {
        int | None: {"type": int, "metavar": "N"},
        float | None: {"type": float, "metavar": "X"},
        bool | None: {"action": argparse.BooleanOptionalAction},
        Sequence[int] | None: {"type": integers, "metavar": "N,N"},
        Sequence[str] | None: {"type": lambda text: text.split(","), "metavar": "DEVICE,DEVICE"},
    }
    parser.add_argument("--config", metavar="FILE", help="TOML file of settings; flags override it")
    for field in dataclasses.fields(TrainConfig):
        annotation: Any = field.type
        options = dict(parsing.get(annotation | None, {}), help=field.metadata["about"])
        if "choices" in field.metadata:
            options["choices"] = field.metadata["choices"]
        if field.default is dataclasses.MISSING:
            options["help"] += " (required)"
        elif field.default is not None:
            options["help"] += f" (default: {field.default})"
        parser.add_argument(flag(field.name), default=argparse.SUPPRESS, **options)


def _add_decoding_flags(parser: argparse.ArgumentParser, max_new_tokens: int) -> None:
    add = parser.add_argument
    add("--drafter", required=True, help="a drafter's folder, such as runs/demo/drafter")
    add(
        "--max-new-tokens",
        type=int,
        default=max_new_tokens,
        metavar="N",
        help="default: %(default)s",
    )
    add("--target", help="hub name or folder (default: the one that the drafter remembers)")
    add("--device", help="cpu or cuda:N (default: the first GPU, if there is one)")
    add("--dtype", choices=DTYPES, help="default: float32 on the CPU, bfloat16 on CUDA")


def _demo(
    data: str | Path, out: Path | None, target: str, seed: int, allow_slow_kernels: bool
) -> None:
    check_setting("seed", seed, minimum=0)
    if out is None:
        names = itertools.chain(["demo"], (f"demo-{number}" for number in itertools.count(2)))
        out = next(folder for name in names if not (folder := Path("runs", name)).exists())
    out = Path(os.path.expanduser(out))
    check_unused(out)
    conversations = read_conversations(data, need_answers=False)

    from ._demo import run_demo

    drafter, evaluation = run_demo(conversations, out, target, seed, allow_slow_kernels)
    _print_evaluation(evaluation)
    prompt = "A baker sells 12 loaves for $3 each. How much does the baker earn?"
    command = [sys.executable, "-m", __package__, "generate", "--drafter", str(drafter), prompt]
    print(f"\nThe drafter is in {drafter}. Try it:\n  {shlex.join(command)}")


def _train(config: str | None, **flags: Any) -> None:
    settings = {} if config is None else read_config_file(config)
    if flags.keys() & {"steps", "epochs"}:  # either flag replaces either key
        settings |= {"steps": None, "epochs": None}
    settings |= flags
    if missing := [flag(name) for name in ("target", "data", "out") if name not in settings]:
        raise InputError(f"the following arguments are required: {', '.join(missing)}")
    checked = TrainConfig(**settings)

    from ._progress import ProgressDisplay

    with ProgressDisplay("step") as display:
        drafter = train(checked, on_step=display.step)
    print(f"The drafter is in {drafter}")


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


def _doctor() -> int:
    from ._doctor import describe, diagnose

    found = diagnose()
    print(describe(found))
    return 0 if found.is_healthy else 1


def _print_evaluation(result: Evaluation) -> None:
    print(f"acceptance_length  {result.acceptance_length:.2f}  tokens per verification pass")
    print(f"speedup            {result.speedup:.2f}  times plain greedy decoding")
    print(
        f"identical          {result.identical:.2f}  of {result.prompts} outputs equal plain greedy"
    )


def run(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status."""
    try:
        settings = vars(_parser().parse_args(arguments))
        return settings.pop("run")(**settings) or 0
    except InputError as error:
        print("error:", *str(error).splitlines(), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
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
    log.setLevel(logging.INFO)
    status = run()
    if status == 141 or (status and threading.active_count() > 1):
        # An orderly exit would flush the broken pipe, or wait for a compile that nobody needs.
        sys.stderr.flush()
        os._exit(status)
    sys.exit(status)
