"""The public functions. Each checks what it can before the slow import of torch."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from ._config import DType, Paths, TrainConfig, check_setting
from ._data.rows import Columns, Conversation
from ._data.sources import HELD_OUT, Source, sources_of
from ._decoding.reporting import report_path, write_eval_report
from ._decoding.settings import Decoding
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
    temperature: float = 0.0,
    top_p: float | None = None,
    top_k: int | None = None,
    seed: int | None = None,
    cuda_graphs: bool = True,
) -> Iterator[str]:
    """Answer `prompt` by speculative decoding, yielding the text as it is verified.

    It is greedy unless `temperature` is above 0. `target` and `thinking` replace those that the
    drafter remembers.
    """
    settings = Decoding(
        drafter=drafter,
        target=target,
        device=device,
        dtype=dtype,
        thinking=thinking,
        trust_remote_code=trust_remote_code,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_p=top_p,
        top_k=top_k,
        seed=seed,
        cuda_graphs=cuda_graphs,
    )
    conversation = Conversation.of_prompt(prompt)

    from ._decoding.loading import load_speculator

    speculator, (ids,) = load_speculator(settings, [conversation])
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
    temperature: float = 0.0,
    top_p: float | None = None,
    top_k: int | None = None,
    seed: int | None = 0,
    cuda_graphs: bool = True,
    report: str | Path | None = None,
) -> Evaluation:
    """Decode the first `limit` prompts of `data` with and without the drafter, and compare.

    `on_prompt` gets the number of prompts done, and their total. `report` is an HTML file to write.
    """
    check_setting("limit", limit, minimum=1)
    check_setting("max_new_tokens", max_new_tokens, minimum=2)
    settings = Decoding(
        drafter=drafter,
        target=target,
        device=device,
        dtype=dtype,
        thinking=thinking,
        trust_remote_code=trust_remote_code,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_p=top_p,
        top_k=top_k,
        seed=seed,
        cuda_graphs=cuda_graphs,
    )
    page = None if report is None else report_path(report)
    columns = Columns(messages=messages_column, prompt=prompt_column, text=text_column)
    source = Source(data, subset=subset, split=split, usual_splits=HELD_OUT, columns=columns)
    conversations = list(itertools.islice(source.read(need_answers=False), limit))

    from ._decoding.compare import compare
    from ._decoding.loading import load_speculator

    speculator, prompts = load_speculator(settings, conversations)
    evaluation, trial = compare(speculator, prompts, max_new_tokens, on_prompt)
    if page:
        try:
            write_eval_report(page, settings, speculator.target, evaluation, trial)
        except Exception as error:
            error.add_note(f"The figures were: {evaluation}")
            raise
    return evaluation
