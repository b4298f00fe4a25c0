"""The demo: the target answers prompts, a drafter learns those answers, and is measured."""

import itertools
import json
import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from ._api import evaluate, train
from ._config import DType, TrainConfig
from ._data.rows import Conversation, Message
from ._data.sources import Source
from ._devices import has_fast_bfloat16, make_current, resolve_device, resolve_dtype
from ._errors import InputError, writing
from ._metrics import Evaluation
from ._progress import ProgressDisplay
from ._run.folder import RunFolder
from ._target import Target, TargetInfo

_log = logging.getLogger(__name__)

_HELD_OUT = 6
_ANSWER_TOKENS = 80
_ANSWER_BATCH = 128
_MAX_PROMPT_TOKENS = 512


@dataclass(frozen=True)
class _Size:
    """Fixed amounts of work, not a time limit, so that the result depends on the seed alone."""

    dtype: DType
    prompts: int
    epochs: int


_WITH_FAST_BFLOAT16 = _Size("bfloat16", prompts=384, epochs=7)
_WITHOUT = _Size("float32", prompts=272, epochs=7)


def run_demo(
    data: Source,
    out: Path,
    target_name: str,
    seed: int,
    allow_slow_kernels: bool,
) -> tuple[Path, Evaluation]:
    device = resolve_device(None)
    size = _WITH_FAST_BFLOAT16 if has_fast_bfloat16(device) else _WITHOUT
    if size is _WITHOUT:
        _log.warning(
            "This CPU has no fast bfloat16, so the demo uses fewer prompts and learns less."
        )
    with RunFolder(out).claimed(resume=False):
        chosen = list(itertools.islice(data.read(need_answers=False), size.prompts + _HELD_OUT))
        held_out = min(_HELD_OUT, max(len(chosen) // 5, 1))
        info = TargetInfo(target_name)
        info.check_kernels([device], allow_slow_kernels)
        prompts = _prompts(info, chosen, held_out)

        _log.info("1/3 The target answers %d prompts", len(prompts))
        make_current(device)
        answers = _answer(info.load(device, resolve_dtype(size.dtype, device)), prompts)
        answered = (
            (conversation, [{"role": "assistant", "content": answer}])
            for conversation, answer in zip(chosen[:-held_out], answers, strict=True)
        )
        _write_rows(out / "answers.jsonl", answered)
        _write_rows(out / "held_out.jsonl", ((each, []) for each in chosen[-held_out:]))

    _log.info("2/3 Two drafter threads learn those answers")
    config = TrainConfig(
        target=target_name,
        data=out / "answers.jsonl",
        out=out,
        seed=seed,
        target_devices=[str(device)] * 2,
        drafter_devices=[str(device)] * 2,
        epochs=size.epochs,
        dtype=size.dtype,
        batch_size=2,
        learning_rate=1e-3,
        layers=1,
        block_size=4,
        anchors=64,
        labels="target",
        vocabulary="seen",
        keep_gib=2.0,
        allow_slow_kernels=allow_slow_kernels,
    )
    with ProgressDisplay("step") as display:
        drafter = train(config, on_step=display.step)

    _log.info("3/3 Decoding %d held-out prompts with and without the drafter", held_out)
    with ProgressDisplay("prompt") as display:
        # In bfloat16, rounding would break ties differently in the two ways of decoding.
        evaluation = evaluate(
            drafter, out / "held_out.jsonl", dtype="float32", on_prompt=display.count
        )
    return drafter, evaluation


def _prompts(info: TargetInfo, conversations: list[Conversation], held_out: int) -> list[list[int]]:
    """Those to train on. The others are checked too."""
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


def _answer(target: Target, prompts: list[list[int]]) -> list[str]:
    """Greedy answers, in batches of similar length."""
    answers: dict[int, str] = {}
    by_length = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))
    with ProgressDisplay("answer") as display:
        for start in range(0, len(prompts), _ANSWER_BATCH):
            batch = by_length[start : start + _ANSWER_BATCH]
            texts = _answer_batch(target, [prompts[index] for index in batch])
            answers.update(zip(batch, texts, strict=True))
            display.count(len(answers), len(prompts))
    return [answers[index] for index in range(len(prompts))]


def _answer_batch(target: Target, prompts: list[list[int]]) -> Iterator[str]:
    width, stop_tokens = max(map(len, prompts)), target.stop_tokens
    ids = [[0] * (width - len(prompt)) + prompt for prompt in prompts]
    mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
    output = target.model.generate(
        torch.tensor(ids, device=target.device),
        attention_mask=torch.tensor(mask, device=target.device),
        max_new_tokens=_ANSWER_TOKENS,
        do_sample=False,
        repetition_penalty=1.0,
        eos_token_id=sorted(stop_tokens) or None,
        pad_token_id=min(stop_tokens, default=0),
    )
    for row in output[:, width:].tolist():
        answer = list(itertools.takewhile(lambda token: token not in stop_tokens, row))
        yield target.info.tokenizer.decode(answer, clean_up_tokenization_spaces=False)


def _write_rows(path: Path, rows: Iterable[tuple[Conversation, list[Message]]]) -> None:
    """Each conversation's prompt, and what follows it."""
    with writing(str(path)), path.open("w", encoding="utf-8") as file:
        for conversation, more in rows:
            tools = {"tools": conversation.tools} if conversation.tools else {}
            print(json.dumps({"messages": conversation.prompt + more, **tools}), file=file)
