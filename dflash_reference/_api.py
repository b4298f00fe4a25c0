"""The public functions. Each checks what it can before the slow import of torch."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from ._config import DType, Paths, TrainConfig, check_setting
from ._data.rows import Columns, Conversation
from ._data.sources import HELD_OUT, Source, sources_of
from ._launch import Launch
from ._metrics import Evaluation, StepMetrics
from ._run.folder import RunFolder

if TYPE_CHECKING:
    from ._runtime.processes import Processes


def train(config: TrainConfig, *, on_step: Callable[[StepMetrics], None] | None = None) -> Path:
    """Train a drafter and return its folder. `on_step` is called in the calling thread.

    Bad input raises `InputError`. If a thread fails, the others stop and its error is raised here,
    with notes on the remedy and the last good checkpoint. After saving, SIGINT raises
    `KeyboardInterrupt`, and SIGTERM or SIGHUP `SystemExit`.
    """
    folder, launch = RunFolder(config.out), Launch.of_this_process()
    with contextlib.ExitStack() as stack:
        # First, so that the others notice if this one fails.
        processes = _join(launch, stack) if launch.size > 1 else None
        if launch.is_leader:
            stack.enter_context(folder.claimed(config.resume))
        data, held_out = sources_of(config)
        data.check()
        processes = processes or _join(launch, stack)

        from ._run.job import Job

        Job(config, processes).run(data, held_out if launch.is_leader else None, on_step)
    return folder.drafter


def _join(launch: Launch, stack: contextlib.ExitStack) -> "Processes":
    import numpy  # noqa: F401  # torch would swallow a Ctrl-C that came while it imports this

    from ._runtime.processes import Processes

    stack.enter_context((processes := Processes(launch)).joined())
    return processes


def generate(
    drafter: str | Path,
    prompt: str,
    *,
    max_new_tokens: int = 256,
    target: str | Path | None = None,
    device: str | None = None,
    dtype: DType | None = None,
    thinking: bool | None = None,
    trust_remote_code: bool = False,
) -> Iterator[str]:
    """Answer `prompt` by greedy speculative decoding, yielding the text as it is verified.

    `target` and `thinking` replace those that the drafter remembers.
    """
    check_setting("max_new_tokens", max_new_tokens, minimum=1)
    conversation = Conversation.of_prompt(prompt)

    from ._decoding.speculator import load_speculator

    speculator, (ids,) = load_speculator(
        drafter, target, device, dtype, [conversation], max_new_tokens, trust_remote_code, thinking
    )
    return speculator.stream_text(ids, max_new_tokens)


def evaluate(
    drafter: str | Path,
    data: Paths,
    *,
    limit: int | None = None,
    max_new_tokens: int = 64,
    target: str | Path | None = None,
    device: str | None = None,
    dtype: DType | None = None,
    on_prompt: Callable[[int, int], None] | None = None,
    thinking: bool | None = None,
    trust_remote_code: bool = False,
    subset: str | None = None,
    split: str | None = None,
    messages_column: str | None = None,
    prompt_column: str | None = None,
    text_column: str | None = None,
) -> Evaluation:
    """Decode the first `limit` prompts of `data` with and without the drafter, and compare.

    `on_prompt` gets the number of prompts done, and their total.
    """
    check_setting("limit", limit, minimum=1)
    check_setting("max_new_tokens", max_new_tokens, minimum=2)
    columns = Columns(messages=messages_column, prompt=prompt_column, text=text_column)
    source = Source(data, subset=subset, split=split, usual_splits=HELD_OUT, columns=columns)
    conversations = list(itertools.islice(source.read(need_answers=False), limit))

    from ._decoding.compare import compare
    from ._decoding.speculator import load_speculator

    speculator, prompts = load_speculator(
        drafter, target, device, dtype, conversations, max_new_tokens, trust_remote_code, thinking
    )
    return compare(speculator, prompts, max_new_tokens, on_prompt)
