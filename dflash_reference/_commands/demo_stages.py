"""The demo's stages: the target answers prompts, a drafter learns those and is measured."""

import functools
import itertools
import logging
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from .._base.devices import cpu_has_fast_bfloat16, resolve_device, resolve_dtype
from .._base.errors import InputError, writing
from .._base.metrics import Evaluation
from .._data.chat import CUT_OFF
from .._data.messages import Message
from .._data.rows import Conversation
from .._data.sources import Source
from .._decoding.answering import AnswerWithStates, write_answers
from .._drafters.architectures import new_weights
from .._drafters.dflash2.config import DFlash2Config
from .._formats.saving import save_drafter
from .._regenerate.journal import as_line
from .._report.console import ProgressDisplay
from .._settings.config_file import read_config_file
from .._settings.fields import DType
from .._settings.training import TrainConfig
from .._target.info import TargetInfo
from .._target.model import Target
from .._target.placement import Placement
from .._training.drafter_shape import drafter_config
from .._training.folder import RunFolder
from .._training.plan import choose_hardware
from .._training.sources import live_sources
from .._training.tokens import tokenize_to_store
from .evaluate import evaluate
from .regenerate import regenerate
from .train import train_on

_log = logging.getLogger(__name__)

GPU_RECIPE = Path(__file__).with_name("demo_recipe.toml")
SAMPLING: dict[str, Any] = {"answers": 8, "temperature": 0.6, "max_new_tokens": 160}
_ANSWER_TOKENS = 128  # on the CPU
CPU_RECIPE: dict[str, Any] = {
    "architecture": "dflash2",
    "layers": 1,
    "block_size": 6,
    "anchors": 44,
    "chunk_slots": 6 * 44,  # a sample at a time, as dense attention grows with the square
    "position_weights": "dpace",
    "labels": "target",
    "vocabulary": "seen",
    "optimizer": "muon",
    "batch_size": 8,
    "learning_rate": 1.2e-2,
    "weight_decay": 0.25,
    "epochs": 7,
    "keep_gib": 4.0,
    "target_devices": ["cpu"] * 2,
    "drafter_devices": ["cpu"] * 2,
}
_SELECTOR_RANK = 32
_TAP_DEPTHS = (0.47, 0.8, 0.93)  # as shares of the target's depth
_MAX_PROMPT_TOKENS = 512
# Fixed amounts of work, not a time limit, so that the result depends on the seed alone.
_PROMPTS, _HELD_OUT = {"cpu": 400, "cuda": 3000}, {"cpu": 4, "cuda": 16}
_HELD_OUT_TOKENS = {"cpu": 64, "cuda": 256}


def run_demo(
    data: Source, out: Path, target_name: str, seed: int, allow_slow_kernels: bool
) -> tuple[Path, Evaluation]:
    device = resolve_device(None)
    unseen, report = out / "held_out.jsonl", out / "report.html"
    config = TrainConfig(
        target=target_name,
        data=out / "answers.jsonl",
        out=out,
        seed=seed,
        target_devices=[str(device)],
        drafter_devices=[str(device)],
        allow_slow_kernels=allow_slow_kernels,
        report=False,
    )
    with RunFolder(out).claimed(resume=False):
        rows = _PROMPTS[device.type] + _HELD_OUT[device.type]
        chosen = list(itertools.islice(data.read(need_answers=False), rows))
        held_out = min(_HELD_OUT[device.type], max(len(chosen) // 5, 1))
        info = TargetInfo(target_name)
        info.check_can_have_drafter()
        info.check_kernels([device], allow_slow_kernels)
        prompts = _prompts(info, chosen, held_out, device)
        _write_rows(unseen, ((each, each.prompt) for each in chosen[-held_out:]))

        _log.info("1/3 The target answers %d prompts", len(prompts))
        answers: list[AnswerWithStates] = []
        if device.type == "cuda":
            config = _answer_on_gpu(config, chosen[:-held_out])
        else:
            config, answers = _answer_on_cpu(config, chosen[:-held_out], info, prompts)

    _log.info("2/3 A drafter learns those answers")
    sources = functools.partial(live_sources, known=answers)
    with ProgressDisplay("step") as display:
        drafter = train_on(sources, config, display.step)

    _log.info("3/3 Decoding %d held-out prompts with and without the drafter", held_out)
    with ProgressDisplay("prompt") as display:
        result = evaluate(
            drafter,
            unseen,
            max_new_tokens=_HELD_OUT_TOKENS[device.type],
            dtype="float32",  # in bfloat16, the two ways of decoding would break ties differently
            on_prompt=display.count,
            report=report,
        )
    return drafter, result


def _answer_on_gpu(config: TrainConfig, conversations: list[Conversation]) -> TrainConfig:
    """Sample several answers for each prompt, and return the recipe that trains on them."""
    prompts = Path(config.out, "prompts.jsonl")
    _write_rows(prompts, ((each, each.prompt) for each in conversations))
    with ProgressDisplay("answer") as display:
        result = regenerate(
            config.target,
            prompts,
            str(config.data),
            seed=config.seed,
            allow_slow_kernels=config.allow_slow_kernels,
            on_row=display.count,
            **SAMPLING,
        )
    _log.info("%s", result)
    recipe: dict[str, Any] = read_config_file(GPU_RECIPE) | {"target": config.target}
    return replace(config, **recipe)


def _answer_on_cpu(
    config: TrainConfig,
    conversations: list[Conversation],
    info: TargetInfo,
    prompts: list[list[int]],
) -> tuple[TrainConfig, list[AnswerWithStates]]:
    """Answer greedily and keep the hidden states, and return the recipe that trains on them."""
    cpu = torch.device("cpu")
    dtype: DType = "bfloat16" if cpu_has_fast_bfloat16() else "float32"
    target = Target.load(info, Placement(cpu, resolve_dtype(dtype, cpu)))
    taps, limits = late_taps(info.config.num_hidden_layers), [_ANSWER_TOKENS] * len(prompts)
    with ProgressDisplay("answer") as display:
        answers = write_answers(target, prompts, limits, taps, display.count)
    messages = (_messages(info, *each) for each in zip(conversations, answers, strict=True))
    _write_rows(Path(str(config.data)), zip(conversations, messages, strict=True))
    width = info.config.hidden_size // 2  # in so short a run, steps are worth more than width
    config = replace(config, **CPU_RECIPE, dtype=dtype, taps=taps, intermediate_size=width)
    _save_untrained(config, target, untrained := Path(config.out, "untrained"))
    return replace(config, init=untrained), answers


def _prompts(
    info: TargetInfo, conversations: list[Conversation], held_out: int, device: torch.device
) -> list[list[int]]:
    """Tokenize the prompts to train on, and check the held-out ones too."""
    if len(conversations) < 2:
        raise InputError("the demo needs at least two prompts: one to train on, one to hold out")
    if text := next((each for each in conversations if each.text is not None), None):
        raise InputError(f"{text.source}: the demo needs prompts, and this is plain text")
    for conversation in conversations[-held_out:]:
        info.prompt_ids(conversation, _HELD_OUT_TOKENS[device.type])
    prompts = [info.prompt_ids(each, _ANSWER_TOKENS) for each in conversations[:-held_out]]
    for conversation, prompt in zip(conversations, prompts, strict=False):
        if len(prompt) > _MAX_PROMPT_TOKENS:
            raise InputError(
                f"{conversation.source}: the demo takes prompts of up to {_MAX_PROMPT_TOKENS} "
                f"tokens, and this has {len(prompt)}; use train for longer ones"
            )
    return prompts


def late_taps(depth: int) -> tuple[int, ...]:
    """Choose taps among the late layers, which know most about what comes next."""
    return tuple(sorted({max(min(round(share * depth), depth - 2), 0) for share in _TAP_DEPTHS}))


def _messages(
    info: TargetInfo, conversation: Conversation, answer: AnswerWithStates
) -> list[Message]:
    """Return the prompt and its answer. Earlier answers are not the target's, so only context."""
    asked = replace(conversation, messages=conversation.prompt)
    context = [
        turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in asked.messages
    ]
    if answer.is_cut:
        return [*context, info.chat.as_answer(asked, answer.prompt, answer.ids, None) | CUT_OFF]
    return [*context, info.chat.as_answer(asked, answer.prompt, answer.ids[:-1], answer.ids[-1])]


def _save_untrained(config: TrainConfig, target: Target, folder: Path) -> None:
    """Save the first weights, with narrow tables and attention, for which `train` has no flags."""
    hardware = choose_hardware(config, target.info)
    samples = tokenize_to_store(Source(config.data), target.info, hardware.max_length)
    shape = drafter_config(config, hardware.recipe, target.info, samples)
    assert isinstance(shape, DFlash2Config)
    heads = shape.num_key_value_heads
    shape = replace(shape, selector_rank=_SELECTOR_RANK, num_attention_heads=heads)
    weights = new_weights(shape, config.seed, target.embed_and_head.head)
    save_drafter(folder, shape, weights, target.info, torch.float32)


def _write_rows(path: Path, rows: Iterable[tuple[Conversation, list[Message]]]) -> None:
    """Write each row's messages, with its conversation's tools, as JSONL."""
    with writing(str(path)), path.open("wb") as file:
        for conversation, messages in rows:
            tools = {"tools": conversation.tools} if conversation.tools else {}
            file.write(as_line({"messages": messages, **tools}))
