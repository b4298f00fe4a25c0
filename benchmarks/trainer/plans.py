"""Plans of runs on made-up samples, so that a benchmark gets the defaults that `train` chooses."""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from common import DEVICE, Size, qwen3_config, save_tokenizer

from dflash_reference import TrainConfig
from dflash_reference._data.sources import Source
from dflash_reference._target.info import TargetInfo
from dflash_reference._training.plan import Plan, choose_hardware, make_plan
from dflash_reference._training.tokens import tokenize_to_store

_FRAME = 3  # tokens: the prompt, and two ends of turn


def spread_lengths(size: Size, samples: int) -> list[int]:
    """Spread lengths evenly on a log scale, from a 64th of the longest."""
    answers = np.geomspace(size.tokens // 64, size.tokens - _FRAME, samples)
    return [int(length) + _FRAME for length in answers]


def plan_for(size: Size, folder: Path, lengths: Sequence[int], **settings: Any) -> Plan:
    """Plan a run for the target in `folder`, whose tokens are bytes."""
    data, random = folder / "data.jsonl", np.random.default_rng(0)
    texts = (bytes(random.integers(97, 123, each - _FRAME, np.uint8)).decode() for each in lengths)
    data.write_text("".join(json.dumps({"prompt": "?", "answer": text}) + "\n" for text in texts))
    config = TrainConfig(
        target=folder,
        data=data,
        out=folder,
        dtype="bfloat16",
        learning_rate=1e-5,
        max_length=size.tokens,
        anchors=size.anchors,
        allow_slow_kernels=True,
        **settings,
    )
    hardware = choose_hardware(config, info := TargetInfo(folder))
    samples = tokenize_to_store(Source(data), info, hardware.max_length)
    return make_plan(config, info, hardware, samples, continued=size.drafter)


def plan_of_one_step(size: Size, **settings: Any) -> Plan:
    """Plan one step on one sample, for a drafter whose target is never loaded."""
    settings = {"target_devices": ["cpu"], "drafter_devices": [str(DEVICE)], **settings}
    with tempfile.TemporaryDirectory() as name:
        qwen3_config(size).save_pretrained(name)
        save_tokenizer(folder := Path(name))
        return plan_for(size, folder, [size.tokens], steps=1, batch_size=1, **settings)
