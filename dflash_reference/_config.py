"""A training run's settings, and the checks on them that need neither torch nor the target."""

import dataclasses
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from ._errors import InputError

DType = Literal["float32", "bfloat16"]
DTYPES = ("float32", "bfloat16")
Paths = str | Path | Sequence[str | Path]

# In each row, only the settings of one choice may be given.
_ALTERNATIVES = (
    ({"steps"}, {"epochs"}),
    ({"messages_column"}, {"prompt_column", "response_column"}, {"text_column"}),
)


def _setting(default: Any, about: str, **limits: Any) -> Any:
    """A field, with its help text and one of `minimum`, `above` and `choices`."""
    return dataclasses.field(default=default, metadata={"about": about, **limits})


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    """Each field is also a flag of `train`. None means a default that fits target and machine."""

    target: str | Path = _setting(dataclasses.MISSING, "hub name or folder of the target model")
    data: Paths = _setting(dataclasses.MISSING, "files, folders, globs or hub datasets")
    out: str | Path = _setting(dataclasses.MISSING, "folder for the drafter, checkpoints and logs")
    init: str | Path | None = _setting(None, "folder or hub name of a drafter to continue from")
    steps: int | None = _setting(None, "optimizer steps to take", minimum=0)
    epochs: int | None = _setting(None, "passes over the data, in place of steps", minimum=1)
    seed: int = _setting(0, "fixes the weights, the order of samples and the anchors", minimum=0)
    target_devices: Sequence[str] | None = _setting(None, "one target thread for each device")
    drafter_devices: Sequence[str] | None = _setting(None, "one drafter thread for each device")
    batch_size: int | None = _setting(None, "samples per step, over all threads", minimum=1)
    learning_rate: float | None = _setting(None, "peak learning rate", above=0)
    max_length: int | None = _setting(None, "tokens at which a sample is cut", minimum=2)
    anchors: int | None = _setting(None, "blocks drawn from each sample", minimum=1)
    block_size: int | None = _setting(None, "tokens per block, the anchor included", minimum=2)
    layers: int | None = _setting(None, "the drafter's depth", minimum=1)
    taps: Sequence[int] | None = _setting(None, "target layers, from 0, whose output is read")
    sliding_window: int = _setting(2048, "window of all layers but the last; 0: none", minimum=0)
    position_weights: Literal["decay", "dpace"] | None = _setting(
        None, "weigh a block's slots by a fixed decay or by D-PACE", choices=("decay", "dpace")
    )
    loss_decay: float | None = _setting(None, "slot k weighs exp(-(k - 1) / this)", above=0)
    mask_token_id: int | None = _setting(None, "embedding row for the masked slots", minimum=0)
    labels: Literal["data", "target"] = _setting(
        "data", "learn the data's tokens or the target's distribution", choices=("data", "target")
    )
    vocabulary: Literal["full", "seen"] = _setting(
        "full", "take the softmax over all tokens or the answers' own", choices=("full", "seen")
    )
    dtype: DType | None = _setting(None, "precision of forward and backward", choices=DTYPES)
    compile: bool | None = _setting(None, "compile the drafter's layers (default: on CUDA)")
    chunk_slots: int | None = _setting(
        None, "block slots that go through the layers at once; fewer save memory", minimum=1
    )
    checkpointing: bool = _setting(False, "recompute the layers in backward, to save memory")
    fp8: Literal["off", "head", "all"] = _setting(
        "off", "8-bit products in the frozen head, or the MLPs too", choices=("off", "head", "all")
    )
    cuda_graphs: bool = _setting(False, "replay the drafter's layers as CUDA graphs")
    allow_slow_kernels: bool = _setting(False, "let a hybrid target run without its GPU kernels")
    profile: bool = _setting(False, "write a trace of three early steps to trace.json")
    queue_gib: float | None = _setting(None, "host memory for queued hidden states", above=0)
    keep_gib: float = _setting(0.0, "host memory for hidden states of later epochs", minimum=0)

    subset: str | None = _setting(None, "the dataset's subset, which the hub also calls a config")
    split: str | None = _setting(None, "the split of a dataset or folder (default: train)")
    messages_column: str | None = _setting(None, "the column that holds the conversation")
    prompt_column: str | None = _setting(None, "the column that holds the prompt")
    response_column: str | None = _setting(None, "the column that holds the answer")
    text_column: str | None = _setting(None, "the column that holds plain text")
    encoding: str | None = _setting(None, "of text files that have no BOM (default: UTF-8)")
    skip_malformed: bool = _setting(
        False, "count and leave out malformed rows, in place of stopping"
    )
    thinking: bool | None = _setting(None, "the chat template's thinking mode (default: its own)")
    trust_remote_code: bool = _setting(False, "run the Python files that come with the target")

    save_every: int | None = _setting(
        None,
        "steps between checkpoints; 0: only when the run stops (default: 30 minutes)",
        minimum=0,
    )
    keep_checkpoints: int | None = _setting(
        None, "how many of the newest checkpoints stay (default: 3)", minimum=1
    )
    resume: bool = _setting(False, "continue the run in --out, if there is one")
    accept_changes: bool = _setting(False, "resume although the data, target or recipe has changed")
    stall_seconds: float = _setting(
        600.0, "report a thread that is stuck this long; thrice ends the run; 0: never", minimum=0
    )
    tensorboard: bool | None = _setting(
        None, "write TensorBoard logs (default: if it is installed)"
    )
    report: bool = _setting(True, "write report.html at the end")

    validation_data: Paths | None = _setting(None, "held-out prompts to measure acceptance on")
    validation_split: str | None = _setting(None, "their split; alone, that split of --data")
    validate_every: int = _setting(500, "steps between validations", minimum=1)
    validation_prompts: int = _setting(32, "how many of the first prompts to use", minimum=1)
    validation_tokens: int = _setting(64, "length of their answers", minimum=2)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            limits = {key: limit for key, limit in field.metadata.items() if key != "about"}
            check_setting(field.name, getattr(self, field.name), **limits)
        if self.steps is not None and self.epochs is not None:
            raise InputError("give --steps or --epochs, not both")
        if self.position_weights == "dpace" and self.loss_decay is not None:
            raise InputError(
                "--position-weights dpace has no use for --loss-decay: take one of them out of "
                "the flags or the config file"
            )
        has_validation = self.validation_data or self.validation_split
        if self.validate_every != TrainConfig.validate_every and not has_validation:
            raise InputError("--validate-every needs --validation-data or --validation-split")
        check_columns(
            self.messages_column, self.prompt_column, self.response_column, self.text_column
        )
        if self.taps is not None and len(set(self.taps)) < len(self.taps):
            raise InputError("--taps lists a layer twice")


def overruled_by(given: Mapping[str, Any]) -> dict[str, Any]:
    """What other settings of a file or a checkpoint must become, so as not to conflict."""
    others: dict[str, Any] = {}
    for choices in _ALTERNATIVES:
        if any(given.keys() & choice for choice in choices):
            others |= {name: None for each in choices if not given.keys() & each for name in each}
    if given.get("position_weights") == "dpace":
        others["loss_decay"] = None
    elif "loss_decay" in given:
        others["position_weights"] = "decay"
    return others


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def as_paths(paths: Paths) -> list[str]:
    return [
        os.fspath(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)
    ]


def plain(value: Any) -> Any:
    """A setting in JSON's types. Programs also pass ranges, tuples and NumPy's numbers."""
    if isinstance(value, Sequence) and not isinstance(value, str):
        return list(map(plain, value))
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if hasattr(value, "tolist") else value


def check_setting(
    name: str,
    value: Any,
    *,
    minimum: float | None = None,
    above: float | None = None,
    choices: Sequence[str] | None = None,
) -> None:
    if value is None:
        return
    if isinstance(value, str | list | tuple) and not any(item != "" for item in value):
        raise InputError(f"{flag(name)} is empty")
    if isinstance(value, float) and not math.isfinite(value):
        raise InputError(f"{flag(name)} must be a finite number, not {value}")
    if minimum is not None and value < minimum:
        raise InputError(f"{flag(name)} must be at least {minimum}, not {value}")
    if above is not None and value <= above:
        raise InputError(f"{flag(name)} must be above {above}, not {value}")
    if choices is not None and value not in choices:
        raise InputError(f"{flag(name)} must be {' or '.join(choices)}, not {value!r}")


def check_sampling(
    temperature: float, top_p: float | None, top_k: int | None, seed: int | None
) -> None:
    check_setting("temperature", temperature, minimum=0)
    check_setting("top_p", top_p, above=0)
    check_setting("top_k", top_k, minimum=1)
    check_setting("seed", seed, minimum=0)
    if top_p and top_p > 1:
        raise InputError(f"--top-p must be at most 1, not {top_p}")
    if not temperature and (top_p not in (None, 1) or top_k):
        raise InputError("--top-p and --top-k need a --temperature above 0")


def check_columns(
    messages: str | None, prompt: str | None, response: str | None, text: str | None
) -> None:
    if sum(map(bool, (messages, text, prompt or response))) > 1:
        raise InputError("name the columns of one kind of row: messages, a pair, or text")
