"""A training run's settings, and the checks on them that need neither torch nor the target."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, dataclass
from pathlib import Path
from typing import Any, Literal

from .._base.errors import InputError
from .data import DataSettings
from .fields import DType, Paths, as_paths, setting
from .recipes import RECIPES

SAVE_MINUTES, KEEP_CHECKPOINTS = 30, 3
SLIDING_WINDOW, WARMUP_RATIO = 2048, 0.04

# In each row, only the settings of one choice may be given.
_ALTERNATIVES = (
    ({"steps"}, {"epochs"}),
    ({"messages_column"}, {"prompt_column", "response_column"}, {"text_column"}),
)


def _by_recipe(name: str, about: str, note: str = "", **limits: Any) -> Any:
    """Declare a setting whose default depends on the device. `--help` adds `note` to that."""
    cuda, cpu = getattr(RECIPES["cuda"], name), getattr(RECIPES["cpu"], name)
    return setting(None, about, shown=f"{cuda} on CUDA, {cpu} on the CPU{note}", **limits)


@dataclass(frozen=True, kw_only=True)
class TrainConfig(DataSettings):
    """The settings and flags of `train`. None means a default that fits target and machine."""

    target: str | Path = setting(MISSING, "hub name or folder of the target model")
    data: Paths = setting(MISSING, "files, folders, globs or hub datasets")
    data_weights: Sequence[float] | None = setting(
        None, "each dataset's share of the samples, as in 3,1", shown="their sizes"
    )
    out: str | Path = setting(MISSING, "folder for the drafter, checkpoints and logs")
    init: str | Path | None = setting(None, "folder or hub name of a drafter to continue from")
    architecture: Literal["dflash", "dflash2", "dspark"] | None = setting(
        None, "the kind of drafter; upgrades a dflash --init", shown="dflash, or that of --init"
    )
    hidden_states: str | Path | None = setting(
        None,
        "a vLLM server or speculators' offline files, in place of running the target",
        metavar="URL|FOLDER",
    )
    steps: int | None = setting(None, "optimizer steps; 0 exports an untrained drafter", minimum=0)
    epochs: int | None = _by_recipe("epochs", "passes over the data, in place of steps", minimum=1)
    seed: int = setting(0, "fixes the weights, the order of samples and the anchors", minimum=0)
    target_devices: Sequence[str] | None = setting(
        None, "one target thread for each device", shown="the GPUs that the drafter leaves"
    )
    drafter_devices: Sequence[str] | None = setting(
        None, "one drafter thread for each device", shown="3 in 8 GPUs, or those that are left"
    )
    batch_size: int | None = _by_recipe("batch_size", "samples per step, in all", minimum=1)
    optimizer: Literal["adamw", "muon"] | None = setting(
        None, "muon updates the hidden matrices, and AdamW the rest", shown="adamw"
    )
    learning_rate: float | None = _by_recipe("learning_rate", "peak learning rate", above=0)
    warmup_ratio: float | None = setting(
        None, "share of the steps in which it rises", minimum=0, maximum=1, shown=WARMUP_RATIO
    )
    weight_decay: float | None = setting(None, "on matrices only", minimum=0, shown=0)
    max_length: int | None = _by_recipe("max_length", "tokens at which a sample is cut", minimum=2)
    anchors: int | None = _by_recipe("anchors", "blocks drawn from each sample", minimum=1)
    block_size: int | None = _by_recipe("block_size", "tokens per block, with anchor", minimum=2)
    layers: int | None = _by_recipe(
        "layers", "the drafter's depth", note="; at most a quarter of the target's", minimum=1
    )
    taps: Sequence[int] | None = _by_recipe(
        "taps",
        "target layers, from 0, whose output is read",
        note=", spread from layer 1 to the third from last",
    )
    intermediate_size: int | None = setting(
        None, "the width of the drafter's MLPs", minimum=1, shown="the target's"
    )
    sliding_window: int | None = setting(
        None, "window of all layers but the last; 0: none", minimum=0, shown=SLIDING_WINDOW
    )
    position_weights: Literal["decay", "dpace"] | None = _by_recipe(
        "position_weights", "weigh a block's slots by a fixed decay or by D-PACE"
    )
    loss_decay: float | None = setting(
        None, "slot k weighs exp(-(k - 1) / this)", above=0, shown="1 + 3/8 of the block size"
    )
    mask_token_id: int | None = setting(
        None,
        "embedding row for the masked slots",
        minimum=0,
        shown="the tokenizer's mask token, else a spare row, else an unused special token",
    )
    labels: Literal["data", "target"] = setting(
        "data", "learn the data's tokens or the target's distribution"
    )
    vocabulary: Literal["full", "seen"] = setting(
        "full", "take the softmax over all tokens or the answers' own"
    )
    dtype: DType | None = setting(
        None, "precision of the passes", shown="bfloat16 on CUDA, float32 on the CPU"
    )
    compile: bool | None = setting(None, "compile the drafter's layers", shown="on CUDA")
    chunk_slots: int | None = _by_recipe(
        "chunk_slots",
        "block slots that go through the layers at once; fewer save memory",
        minimum=1,
    )
    checkpointing: bool = setting(False, "recompute the layers in backward, to save memory")
    fp8: Literal["off", "head", "all"] | None = setting(
        None, "FP8 matmuls in the head, or the MLPs too", shown="all, from width 2048"
    )
    cuda_graphs: bool | None = setting(
        None, "replay steps and passes as CUDA graphs", shown="where launching is the limit"
    )
    allow_slow_kernels: bool = setting(False, "let a hybrid target run without its GPU kernels")
    profile: bool = setting(False, "write a trace of three early steps to trace.json")
    queue_gib: float | None = setting(
        None,
        "host memory for queued hidden states",
        above=0,
        shown="a batch of the longest sample, and two passes for each target thread",
    )
    target_gib: float | None = setting(
        None, "most of the target's weights on one GPU; more are spread", above=0, shown="what fits"
    )
    keep_gib: float = setting(0.0, "host memory for hidden states of later epochs", minimum=0)
    cache_gib: float = setting(0.0, "disk for hidden states of later epochs and runs", minimum=0)
    token_cache_gib: float = setting(20.0, "disk for tokenized data; 0: keep none", minimum=0)
    cache_dir: str | Path | None = setting(
        None, "folder of those two caches", shown="$DFLASH_CACHE_DIR, or ~/.cache/dflash-reference"
    )
    thinking: bool | None = setting(None, "the chat template's thinking mode", shown="its own")
    trust_remote_code: bool = setting(False, "run the Python files that come with the target")

    save_every: int | None = setting(
        None,
        "steps between checkpoints; 0: only when the run stops",
        minimum=0,
        shown=f"{SAVE_MINUTES} minutes",
    )
    keep_checkpoints: int | None = setting(
        None, "how many of the newest checkpoints stay", minimum=1, shown=KEEP_CHECKPOINTS
    )
    resume: bool = setting(False, "continue the run in --out, if there is one")
    accept_changes: bool = setting(False, "resume although the data, target or recipe has changed")
    stall_seconds: float = setting(
        600.0, "report a thread that is stuck this long; thrice ends the run; 0: never", minimum=0
    )
    tensorboard: bool | None = setting(None, "write TensorBoard logs", shown="if it is installed")
    wandb: bool = setting(False, "log to Weights & Biases, as its WANDB_* variables say")
    dry_run: bool = setting(False, "estimate steps, memory and disk, and load no weights")
    report: bool = setting(True, "write report.html at the end")

    validation_data: Paths | None = setting(None, "held-out prompts to measure acceptance on")
    validation_split: str | None = setting(None, "their split; alone, that split of --data")
    validate_every: int = setting(500, "steps between validations", minimum=1)
    validation_prompts: int = setting(32, "how many of the first prompts to use", minimum=1)
    validation_tokens: int = setting(64, "length of their answers", minimum=2)

    def __post_init__(self) -> None:
        super().__post_init__()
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
        if self.taps is not None and len(set(self.taps)) < len(self.taps):
            raise InputError("--taps lists a layer twice")
        if self.data_weights is not None:
            weights, datasets = len(self.data_weights), len(as_paths(self.data))
            if weights != datasets:
                raise InputError(
                    f"--data-weights has {weights} weight(s), and --data {datasets} dataset(s): "
                    "give one for each, and quote a glob so that it counts as one"
                )
            if not all(0 < weight < math.inf for weight in self.data_weights):
                raise InputError("--data-weights must be finite and above 0")
        if self.has_stored_states and (self.data_weights or self.cache_gib):
            raise InputError("--hidden-states names files, so omit --data-weights and --cache-gib")
        if self.hidden_states and "cuda" in str(self.target_devices).lower():
            raise InputError("with --hidden-states, target threads only read: give them the cpu")

    @property
    def has_stored_states(self) -> bool:
        """Whether --hidden-states names a folder, and so --data a dataset of tokens."""
        return self.hidden_states is not None and "://" not in str(self.hidden_states)


def overruled_by(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values that a file's or a checkpoint's settings need, to agree with `given`."""
    others: dict[str, Any] = {}
    for choices in _ALTERNATIVES:
        if any(given.keys() & choice for choice in choices):
            others |= {name: None for each in choices if not given.keys() & each for name in each}
    if given.get("position_weights") == "dpace":
        others["loss_decay"] = None
    elif "loss_decay" in given:
        others["position_weights"] = "decay"
    return others
