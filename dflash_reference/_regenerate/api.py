"""The public function. It checks the settings and the data before anything slow."""

import os
from collections.abc import Callable
from pathlib import Path

from .._config import DType, Paths, check_columns, check_setting
from .._data.rows import Columns
from .._data.sources import Source
from .job import Job
from .ledger import Regeneration
from .output import Output
from .settings import MAX_NEW_TOKENS, Decoding, choose_engine


def regenerate(
    target: str | Path,
    data: Paths,
    out: str | Path,
    *,
    limit: int | None = None,
    max_new_tokens: int = MAX_NEW_TOKENS,
    temperature: float = 0.0,
    top_p: float = 1.0,
    top_k: int | None = None,
    seed: int = 0,
    thinking: bool | None = None,
    batch_size: int | None = None,
    device: str | None = None,
    dtype: DType | None = None,
    trust_remote_code: bool = False,
    allow_slow_kernels: bool = False,
    server: str | None = None,
    model: str | None = None,
    concurrency: int | None = None,
    timeout: float | None = None,
    retries: int | None = None,
    subset: str | None = None,
    split: str | None = None,
    messages_column: str | None = None,
    prompt_column: str | None = None,
    response_column: str | None = None,
    text_column: str | None = None,
    skip_malformed: bool = False,
    on_row: Callable[[int, int], None] | None = None,
) -> Regeneration:
    """Have the target rewrite the answers in `data`, and write them to `out` for `train`.

    The same call goes on after an interruption, and asks again for the result's `remaining` rows.
    `on_row` gets the number of rows done, and their total, in the calling thread.
    """
    check_setting("limit", limit, minimum=1)
    decoding = Decoding(max_new_tokens, temperature, top_p, top_k, seed, thinking)
    engine = choose_engine(
        os.fspath(target),
        batch_size=batch_size,
        device=device,
        dtype=dtype,
        trust_remote_code=trust_remote_code,
        allow_slow_kernels=allow_slow_kernels,
        server=server,
        model=model,
        concurrency=concurrency,
        timeout=timeout,
        retries=retries,
    )
    check_columns(messages_column, prompt_column, response_column, text_column)
    columns = Columns(messages_column, prompt_column, response_column, text_column)
    source = Source(
        data, subset=subset, split=split, columns=columns, skip_malformed=skip_malformed
    )
    return Job(source, Output(out, source), decoding, engine, on_row).run(limit)
