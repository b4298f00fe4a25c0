"""The demo's stages: the target answers prompts, a drafter learns those and is measured."""

import functools
import itertools
import json
import logging
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from .._base.devices import has_fast_bfloat16, make_current, resolve_device, resolve_dtype
from .._base.errors import InputError, writing
from .._base.metrics import Evaluation
from .._data.chat import CUT_OFF
from .._data.messages import Message
from .._data.rows import Conversation
from .._data.sources import Source
from .._decoding.answering import AnswerWithStates, write_answers
from .._drafters.config import DrafterConfig
from .._formats.saving import save_drafter
from .._report.console import ProgressDisplay
from .._settings.fields import DType
from .._settings.training import TrainConfig
from .._target.info import TargetInfo
from .._target.model import Target
from .._target.placement import Placement
from .._training.first_weights import first_weights
from .._training.folder import RunFolder
from .._training.plan import choose_hardware, make_plan
from .._training.sources import live_sources
from .._training.tokens import tokenize_to_store
from .evaluate import evaluate
from .train import train_on

_log = logging.getLogger(__name__)

SHAPE: dict[str, Any] = {"layers": 1, "block_size": 5}
_HELD_OUT = 4
_ANSWER_TOKENS = 64
_TAP_DEPTHS = (0.47, 0.8, 0.93)  # as shares of the target's depth
_MAX_PROMPT_TOKENS = 512
# Fixed amounts of work, not a time limit, so that the result depends on the seed alone.
_PROMPT_COUNTS, _EPOCHS = {"bfloat16": 1024, "float32": 448}, 3


def run_demo(
    data: Source, out: Path, target_name: str, seed: int, allow_slow_kernels: bool
) -> tuple[Path, Evaluation]:
    device = resolve_device(None)
    dtype: DType = "bfloat16" if has_fast_bfloat16(device) else "float32"
    if dtype == "float32":
        _log.warning(
            "This CPU has no fast bfloat16, so the demo uses fewer prompts and learns less."
        )
    rows = _PROMPT_COUNTS[dtype] + _HELD_OUT
    unseen, report = out / "held_out.jsonl", out / "report.html"
    with RunFolder(out).claimed(resume=False):
        chosen = list(itertools.islice(data.read(need_answers=False), rows))
        held_out = min(_HELD_OUT, max(len(chosen) // 5, 1))
        info = TargetInfo(target_name)
        info.check_kernels([device], allow_slow_kernels)
        prompts = _prompts(info, chosen, held_out)

        _log.info("1/3 The target answers %d prompts", len(prompts))
        make_current(device)
        target = Target.load(info, Placement(device, resolve_dtype(dtype, device)))
        taps, limits = late_taps(info.config.num_hidden_layers), [_ANSWER_TOKENS] * len(prompts)
        with ProgressDisplay("answer") as display:
            answers = write_answers(target, prompts, limits, taps, display.count)
        messages = ([_message(info, answer)] for answer in answers)
        _write_rows(out / "answers.jsonl", zip(chosen[:-held_out], messages, strict=True))
        _write_rows(unseen, ((each, []) for each in chosen[-held_out:]))

        config = TrainConfig(
            target=target_name,
            data=out / "answers.jsonl",
            out=out,
            seed=seed,
            target_devices=[str(device)] * 2,
            drafter_devices=[str(device)] * 2,
            epochs=_EPOCHS,
            dtype=dtype,
            batch_size=2,
            learning_rate=1e-3,
            taps=taps,
            anchors=_ANSWER_TOKENS,
            position_weights="dpace",
            labels="target",
            vocabulary="seen",
            keep_gib=4.0,
            allow_slow_kernels=allow_slow_kernels,
            report=False,
            **SHAPE,
        )
        _save_untrained(config, target, out / "untrained")
        del target  # training loads its own

    _log.info("2/3 Two drafter threads learn those answers")
    sources = functools.partial(live_sources, known=answers)
    with ProgressDisplay("step") as display:
        drafter = train_on(sources, replace(config, init=out / "untrained"), display.step)

    _log.info("3/3 Decoding %d held-out prompts with and without the drafter", held_out)
    with ProgressDisplay("prompt") as display:
        # In bfloat16, rounding would break ties differently in the two ways of decoding.
        result = evaluate(drafter, unseen, dtype="float32", on_prompt=display.count, report=report)
    return drafter, result


def _prompts(info: TargetInfo, conversations: list[Conversation], held_out: int) -> list[list[int]]:
    """Tokenize the prompts to train on, and check the held-out ones too."""
    if len(conversations) < 2:
        raise InputError("the demo needs at least two prompts: one to train on, one to hold out")
    if text := next((each for each in conversations if each.text is not None), None):
        raise InputError(f"{text.source}: the demo needs prompts, and this is plain text")
    prompts = [info.prompt_ids(conversation, _ANSWER_TOKENS) for conversation in conversations]
    for conversation, prompt in zip(conversations[:-held_out], prompts, strict=False):
        if len(prompt) > _MAX_PROMPT_TOKENS:
            raise InputError(
                f"{conversation.source}: the demo takes prompts of up to {_MAX_PROMPT_TOKENS} "
                f"tokens, and this has {len(prompt)}; use train for longer ones"
            )
    return prompts[:-held_out]


def late_taps(depth: int) -> tuple[int, ...]:
    """Choose taps among the late layers, which know most about what comes next."""
    return tuple(sorted({max(min(round(share * depth), depth - 2), 0) for share in _TAP_DEPTHS}))


def narrowed(shape: DrafterConfig) -> DrafterConfig:
    """Narrow the MLP: on this little data, more steps are worth more than width."""
    return replace(shape, intermediate_size=min(shape.intermediate_size, shape.hidden_size))


def _message(info: TargetInfo, answer: AnswerWithStates) -> Message:
    ids = answer.ids if answer.is_cut else answer.ids[:-1]
    text = info.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
    return {"role": "assistant", "content": text, **(CUT_OFF if answer.is_cut else {})}


def _save_untrained(config: TrainConfig, target: Target, folder: Path) -> None:
    hardware = choose_hardware(config, target.info)
    samples = tokenize_to_store(Source(config.data), target.info, hardware.max_length)
    plan = make_plan(config, target.info, hardware, samples)
    shape = narrowed(plan.drafter)
    weights = first_weights(shape, config.seed, target, plan.samples)
    save_drafter(folder, shape, weights, target.info, torch.float32)


def _write_rows(path: Path, rows: Iterable[tuple[Conversation, list[Message]]]) -> None:
    """Write each conversation's prompt, and the messages that follow it, as JSONL."""
    with writing(str(path)), path.open("w", encoding="utf-8") as file:
        for conversation, more in rows:
            tools = {"tools": conversation.tools} if conversation.tools else {}
            print(json.dumps({"messages": conversation.prompt + more, **tools}), file=file)
