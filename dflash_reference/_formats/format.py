"""What an export format provides.

The `export` command reads the formats for its flag, so none of them imports torch.
"""

import dataclasses
import json
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from .._base.errors import InputError
from .._drafters.config import DrafterConfig
from .history import History

if TYPE_CHECKING:
    from .._target.info import TargetInfo

EXAMPLE_PROMPT = "How many primes are below 100?"
MERGED_TARGET = "/path/to/merged-target"
_NO_FLAG_HELPS = "No training flag changes that: keep --format dflash"
TRAIN_ANEW = "Train a new drafter without --init, or keep --format dflash"


@dataclass(frozen=True)
class Export:
    """All that is written about a drafter, besides its weights."""

    config: DrafterConfig
    class_name: str
    dtype: str
    target: str
    thinking: bool | None
    target_info: "TargetInfo | None" = None  # z-lab's format can be written from the name alone
    history: History = dataclasses.field(default_factory=History)

    @property
    def is_adapter(self) -> bool:
        return bool(self.target_info and self.target_info.adapter)

    @property
    def served_target(self) -> str:
        """The target in an engine's command."""
        return MERGED_TARGET if self.is_adapter else self.target


class Snippet(NamedTuple):
    language: str
    code: str


@dataclass(frozen=True, kw_only=True)
class Format:
    name: str
    readers: str  # for --help
    config: Callable[[Export], dict[str, Any]]  # config.json; may raise `inexpressible`
    snippets: Callable[[Export], dict[str, Snippet]]  # how each reader serves it, for the card
    tensor_names: Mapping[str, str] = dataclasses.field(default_factory=dict)  # where not ours


def inexpressible(format: str, reason: str, remedy: str = _NO_FLAG_HELPS) -> InputError:
    return InputError(f"--format {format} cannot express this drafter: {reason}. {remedy}")


def shell(*commands: Sequence[str]) -> Snippet:
    return Snippet("sh", "\n".join(map(shlex.join, commands)))


def serving_method(export: Export) -> str:
    """Name the method in vLLM and SGLang, where DFlash's also serves DFlash 2."""
    return "dspark" if export.config.architecture == "dspark" else "dflash"


def vllm_snippet(export: Export) -> Snippet:
    target, drafts = export.served_target, export.config.draft_count
    speculation = {"method": serving_method(export), "model": ".", "num_speculative_tokens": drafts}
    return shell(["vllm", "serve", target, "--speculative-config", json.dumps(speculation)])
