"""`demo`: train and measure a small drafter in a few minutes."""

import itertools
import os
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._data.sources import Source
from .._settings.fields import Settings, setting, setting_of
from .._settings.training import TrainConfig
from .evaluate import print_evaluation
from .flags import command, flags_of

_PROMPTS = Path(__file__).with_name("demo_prompts.jsonl")


@dataclass(frozen=True)
class DemoConfig(Settings):
    data: str | Path = setting(_PROMPTS, "file of prompts", shown="built in")
    out: str | None = setting(None, "folder for the results", shown="a new one under runs/")
    target: str = setting_of(TrainConfig, "target", "HuggingFaceTB/SmolLM2-135M-Instruct")
    seed: int = setting_of(TrainConfig, "seed")
    allow_slow_kernels: bool = setting_of(TrainConfig, "allow_slow_kernels")


@command("demo", "train and measure a small drafter in a few minutes", flags_of(DemoConfig))
def main(**flags: Any) -> None:
    config = DemoConfig(**flags)
    names = itertools.chain(["demo"], (f"demo-{number}" for number in itertools.count(2)))
    unused = (folder for name in names if not (folder := Path("runs", name)).exists())
    out, source = Path(os.path.expanduser(config.out or next(unused))), Source(config.data)

    from .demo_stages import run_demo

    drafter, result = run_demo(source, out, config.target, config.seed, config.allow_slow_kernels)
    print_evaluation(result)
    prompt = "A baker sells 12 loaves for $3 each. How much does the baker earn?"
    words = [sys.executable, "-m", "dflash_reference", "generate", "--drafter", str(drafter)]
    print(f"\nThe drafter is in {drafter}. Try it:\n  {shlex.join([*words, prompt])}")
