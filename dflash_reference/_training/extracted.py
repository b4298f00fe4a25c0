"""Hidden states that vLLM has extracted: the format of its files, and a source that reads them.

A file holds `token_ids`, [S], and `hidden_states`, [S, layers, hidden], in the order of the layers.
vLLM's layer 0 is the embedding, so its ids are our taps plus one. The last entry is the last
layer's output, before the final norm.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import safetensors
import torch
from safetensors.torch import load_file
from torch import Tensor

from .._base.errors import InputError, RunError, one_line
from .._concurrency.streams import Event, Span
from .._target.model import HiddenStates
from .._target.without_layers import load_without_layers
from .plan import Plan
from .sources import QueueItem


class BadStates(RunError):
    """A file of hidden states that cannot be used."""


class StatesReader:
    """Checks vLLM's files, and turns them into what the live target would give."""

    def __init__(self, plan: Plan) -> None:
        taps, self._dtype = plan.drafter.target_layer_ids, plan.drafter_dtype
        self.outer = load_without_layers(plan.target, self._dtype)
        self.layer_ids = [*sorted(tap + 1 for tap in taps), plan.drafter.num_target_layers]
        self._entries = [self.layer_ids.index(tap + 1) for tap in taps]
        self._entry_shape = len(self.layer_ids), plan.drafter.hidden_size
        self._with_final = plan.config.labels == "target"
        if self._with_final and not self.outer.final_norm:
            raise InputError(
                f"how the last layer of {plan.target.name} leads to its head is not known, so "
                "--hidden-states needs --labels data"
            )

    def load(self, path: Path, ids: list[int]) -> Tensor:
        """Return the states of `ids`, [S, layers, hidden]. The file may go on past them."""
        try:
            tensors = load_file(path)
        except (OSError, safetensors.SafetensorError) as error:
            raise BadStates(f"cannot read {path}: {one_line(error)}") from None
        if missing := {"token_ids", "hidden_states"} - tensors.keys():
            raise BadStates(f"{path} has no {min(missing)}")
        tokens, states = tensors["token_ids"].flatten(), tensors["hidden_states"]
        if tokens[: len(ids)].tolist() != ids:
            raise BadStates(f"{path} holds the states of other tokens than the sample's")
        if (shape := list(states.shape)) != (wanted := [len(tokens), *self._entry_shape]):
            raise BadStates(
                f"{path} holds states of shape {shape}, and vLLM's layers {self.layer_ids} of this "
                f"target give {wanted}"
            )
        states = states[: len(ids)].to(self._dtype)
        if (scales := tensors.get("hidden_states_scales")) is not None:  # speculators' FP8 files
            states = states * scales[: len(ids)].to(self._dtype)
        if not torch.stack(states.aminmax()).isfinite().all():
            raise BadStates(f"{path} holds values that are not finite")
        return states

    def taps(self, states: Tensor) -> Tensor:
        """Copy the taps, [S, taps * hidden], in the drafter's order."""
        return states[:, self._entries].flatten(1)

    @torch.no_grad()
    def final(self, states: Tensor) -> Tensor:
        """Return the final norm's output, [S, hidden]."""
        assert self.outer.final_norm
        normed: Tensor = self.outer.final_norm(states[:, -1].contiguous())
        return normed.to(self._dtype)

    def for_training(self, states: Tensor) -> HiddenStates:
        return HiddenStates([self.taps(states)], [self.final(states)] if self._with_final else ())


@dataclass(frozen=True)
class ExtractedSource:
    """A source of hidden states that waits for `fetch`, and counts that as the target's work."""

    plan: Plan
    fetch: Callable[[list[int]], Sequence[HiddenStates]]

    def warm_up(self) -> None:
        """Nothing is computed in this process."""

    def read(self, indices: list[int]) -> list[QueueItem]:
        host, lengths = torch.device("cpu"), [self.plan.samples.lengths[each] for each in indices]
        start, found, end = Event(host), self.fetch(indices), Event(host)
        return [
            QueueItem(states, work=Span(start, end, length / sum(lengths)))
            for states, length in zip(found, lengths, strict=True)
        ]
