"""The model card. Names and settings are the user's text, so they appear in code blocks only."""

import dataclasses
import json
import os
import re
from collections.abc import Iterator

from .._base.metrics import with_error
from .._drafters.config import SLIDING, DrafterConfig
from .engines import MERGE_FIRST, verdicts
from .format import MERGED_TARGET, Export, Format
from .history import History
from .support import LLAMA_CPP, VERSIONS, YES

_HUB_NAME = re.compile(r"[A-Za-z0-9][\w.-]*/[\w.-]+", re.ASCII)
_LOCAL_TARGET = "/path/to/target"
_KINDS = {"dflash": "DFlash", "dflash2": "DFlash 2", "dspark": "DSpark"}
_LLAMA_CPP_NEEDS = (
    "Put llama.cpp's source folder in the place of `/path/to/llama.cpp`. Its converter reads no "
    "hub names, and needs `pip install sentencepiece` beside torch and transformers."
)


def model_card(format: Format, export: Export) -> str:
    config, target, thinking = export.config, export.target, export.thinking
    if is_local := os.path.isabs(target):  # a card gets published
        target, export = os.path.basename(target), dataclasses.replace(export, target=_LOCAL_TARGET)
    header = ["tags: [dflash, speculative-decoding]"]
    if _HUB_NAME.fullmatch(target):
        header.append(f"base_model: {json.dumps(target)}")
    parts = [
        "\n".join(["---", *header, "---"]),
        f"# {_KINDS.get(config.architecture, config.architecture)} drafter",
        f"A drafter for speculative decoding, in the `{format.name}` format. It guesses "
        f"{config.draft_count} tokens in one pass, and this target verifies them:",
        _code("text", target),
        _shape_table(config),
        *_acceptance(export.history),
        *_training(export.history),
        "## Serving",
        "Run a command in this folder, or put the folder's path or hub name in the place of `.`.",
    ]
    if thinking is not None:
        parts.append(
            f"It was trained with the chat template's `enable_thinking` set to `{thinking}`. "
            "Fewer drafts are accepted in the other mode."
        )
    if export.is_adapter:
        parts.append(f"{MERGE_FIRST} Put that folder in the place of `{MERGED_TARGET}`.")
    elif is_local:
        parts.append(f"Put the target's folder in the place of `{_LOCAL_TARGET}`.")
    parts += _readers(format, export)
    parts.append(
        "A weak drafter costs speed and raises no error, so measure the acceptance length on your "
        "own prompts."
    )
    return "\n\n".join(parts) + "\n"


def _acceptance(history: History) -> Iterator[str]:
    yield "## Acceptance"
    if not history.scores:
        yield (
            "No measurement is recorded. `dflash-reference export --evaluation FILE` adds what "
            "`dflash-reference eval --json` prints."
        )
        return
    yield "The acceptance length, in tokens per verification pass, with its standard error:"
    lines = [
        f"{with_error(score.acceptance_length, score.standard_error)}  {score.data} "
        f"(n = {score.prompts}; {score.method})"
        for score in history.scores
    ]
    yield _code("text", "\n".join(lines))


def _training(history: History) -> Iterator[str]:
    if history.step is None:
        return
    yield "## Training"
    data = f" over a dataset of {history.samples:,} samples" if history.samples else ""
    start = ", starting from another drafter" if history.is_warm_start else ""
    yield f"These are the weights after step {history.step:,} of a run{data}{start}. Its settings:"
    lines = [f"{name} = {json.dumps(value)}" for name, value in history.settings.items()]
    yield _code("toml", "\n".join(lines))


def _readers(format: Format, export: Export) -> Iterator[str]:
    """Give each reader's commands, or the reason why it cannot serve this drafter."""
    found = verdicts(export.config, export.target_info)
    for reader, snippet in format.snippets(export).items():
        yield f"### {reader}"
        verdict = found.get(reader, YES)  # a format's own library was checked on export
        if not verdict.can_serve:
            yield f"Support in {VERSIONS[reader]}: {verdict}."
        if verdict.can_serve is not False:
            if reader == LLAMA_CPP:
                yield _LLAMA_CPP_NEEDS
            yield _code(*snippet)


def _shape_table(config: DrafterConfig) -> str:
    layers = str(len(config.layer_types))
    if sliding := config.layer_types.count(SLIDING):
        layers += f", {sliding} of them with a window of {config.sliding_window} tokens"
    rope = dict(config.rope_scaling).get("rope_type", "plain")
    rows = {
        "Layers": layers,
        "Block size, with the anchor": config.block_size,
        "Reads the output of the target's layers, from 0": list(config.target_layer_ids),
        "Mask token": config.mask_token_id,
        "RoPE": f"{rope}, theta {config.rope_theta:.10g}",
    }
    lines = [f"| {name} | {value} |" for name, value in rows.items()]
    return "\n".join(["| Setting | Value |", "|---|---|", *lines])


def _code(language: str, text: str) -> str:
    """Make a code block, with a fence that nothing in `text` can close."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"
