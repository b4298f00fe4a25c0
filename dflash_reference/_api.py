"""The public functions. Each checks what it can before the slow import of torch."""

import itertools
import logging
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import torch_threadsafe_compile

from ._config import DType, TrainConfig, check_setting
from ._data.readers import Conversation, read_conversations
from ._metrics import (
    DRAFTER_FOLDER,
    TRACE_FILE,
    Evaluation,
    StepMetrics,
    check_unused,
    open_metrics,
    write_metrics,
)

_log = logging.getLogger(__name__)


def train(config: TrainConfig, *, on_step: Callable[[StepMetrics], None] | None = None) -> Path:
    """Train a drafter and return its folder. `on_step` is called in the calling thread.

    Bad input raises `InputError`. If a thread fails, the others stop and its error is raised here.
    """
    out = Path(os.path.expanduser(config.out))
    check_unused(out)
    conversations = read_conversations(config.data, need_answers=True)

    from ._export import save_drafter
    from ._training.pipeline import Pipeline, load_targets
    from ._training.plan import make_plan

    plan = make_plan(config, conversations)
    with open_metrics(out) as file:

        def report(metrics: StepMetrics) -> None:
            write_metrics(file, metrics)
            if on_step:
                on_step(metrics)

        _log.info("%s", plan.describe())
        torch_threadsafe_compile.enable()
        try:
            pipeline = Pipeline(plan, load_targets(plan))
            weights = pipeline.run(report, out / TRACE_FILE if config.profile else None)
        finally:
            torch_threadsafe_compile.disable()
    save_drafter(out / DRAFTER_FOLDER, plan.drafter, weights, plan.target.name, plan.drafter_dtype)
    return out / DRAFTER_FOLDER


def generate(
    drafter: str | Path,
    prompt: str,
    *,
    max_new_tokens: int = 256,
    target: str | Path | None = None,
    device: str | None = None,
    dtype: DType | None = None,
) -> Iterator[str]:
    """Answer `prompt` by greedy speculative decoding, yielding the text as it is verified.

    `target` replaces the one that the drafter remembers.
    """
    check_setting("max_new_tokens", max_new_tokens, minimum=1)
    conversation = Conversation.of_prompt(prompt)

    from ._decoding.speculator import load_speculator

    speculator, (ids,) = load_speculator(
        drafter, target, device, dtype, [conversation], max_new_tokens
    )
    return speculator.stream_text(ids, max_new_tokens)


def evaluate(
    drafter: str | Path,
    data: str | Path,
    *,
    limit: int | None = None,
    max_new_tokens: int = 64,
    target: str | Path | None = None,
    device: str | None = None,
    dtype: DType | None = None,
    on_prompt: Callable[[int, int], None] | None = None,
) -> Evaluation:
    """Decode the first `limit` prompts of `data` with and without the drafter, and compare.

    `on_prompt` gets the number of prompts done, and their total.
    """
    check_setting("limit", limit, minimum=1)
    check_setting("max_new_tokens", max_new_tokens, minimum=2)
    conversations = list(itertools.islice(read_conversations(data, need_answers=False), limit))

    from ._decoding.compare import compare
    from ._decoding.speculator import load_speculator

    speculator, prompts = load_speculator(
        drafter, target, device, dtype, conversations, max_new_tokens
    )
    return compare(speculator, prompts, max_new_tokens, on_prompt)
