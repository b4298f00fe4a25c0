"""A target with its weights, and its forward passes."""

import contextlib
import copy
import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn

from .._base.devices import gpus_among
from .._base.errors import InputError
from .._drafters.backbone import EmbedAndHead
from .info import TargetInfo, loading_target
from .kernels import bind_kernels
from .placement import Placement
from .weights import copy_modules, is_plain


class _Layout(NamedTuple):
    layers: str | None  # the list of layers, if hooks on it and on the head see the hidden states
    first_layer_entry: int  # in `hidden_states`: after the embedding, which Mamba leaves out


class HiddenStates(NamedTuple):
    """One sample's hidden states in host memory. Each matrix comes in pieces of whole rows."""

    taps: Sequence[Tensor]  # [S, taps * hidden]
    final: Sequence[Tensor] = ()  # [S, hidden], for soft labels


class Pass(NamedTuple):
    logits: Tensor  # [rows, vocabulary]
    taps: Tensor  # [rows, taps * hidden], if any were asked for


class Target:
    """A loaded target. One thread uses it at a time; `shallow_copy` serves another."""

    def __init__(
        self, info: TargetInfo, model: Any, placement: Placement, probe_length: int = 8
    ) -> None:
        """Wrap a model that is in memory. Most then run once, on `probe_length` tokens."""
        self.info, self.model, self.placement = info, model, placement
        self.device, self.is_plain = placement.device, is_plain(model)
        bind_kernels(info.modeling, gpus_among(placement.devices))
        model.eval()
        arguments = inspect.signature(model.forward).parameters
        # transformers renamed this argument after 5.17; state-space models had a name of their own.
        names = ("cache", "cache_params", "past_key_values")
        self._cache_name = next((name for name in names if name in arguments), names[-1])
        self._last_logits = {"logits_to_keep": 1} if "logits_to_keep" in arguments else {}
        # A probe would tune a second set of kernels, for rows that hold one document.
        packs = self.device.type == "cuda" and self.is_plain and info.can_pack(self.device)
        self._layout = _Layout("model.layers", 1) if packs else self._find_layout(probe_length)

    @classmethod
    def load(cls, info: TargetInfo, placement: Placement, probe_length: int = 8) -> "Target":
        with loading_target(info.name):
            return cls(info, placement.load(info), placement, probe_length)

    def shallow_copy(self) -> "Target":
        """Share the weights but not the modules, some of which change their buffers as they run."""
        other = copy.copy(self)
        other.model = copy_modules(self.model)
        return other

    def use_attention(self, name: str, attend: Callable[..., tuple[Tensor, None]]) -> None:
        """Replace a shallow copy's attention. transformers makes no mask for an unknown name."""
        transformers.AttentionInterface.register(name, attend)
        self.model.set_attn_implementation(name)

    @property
    def has_static_cache(self) -> bool:
        return self.is_plain and self.info.has_static_cache

    @property
    def layers(self) -> Any:
        return self._layout.layers and self.model.get_submodule(self._layout.layers)

    @property
    def embed_and_head(self) -> EmbedAndHead:
        frozen = self.placement.embed_and_head(self.model)
        if frozen.embedding.shape[1] != self.info.config.hidden_size:
            raise InputError(f"{self.info.name} has an embedding of another width than its layers")
        return frozen

    @property
    def stop_tokens(self) -> set[int]:
        listed = self.model.generation_config.eos_token_id
        tokens = listed if isinstance(listed, list) else [listed]
        return {self.info.tokenizer.eos_token_id, *tokens} - {None}

    def hidden_states(self, ids: Tensor, taps: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Return the taps, [S, taps * hidden], and what the head would read, [S, hidden]."""
        states = self._all_hidden_states(ids)
        return self._select(states, taps), states[-1][0]

    @torch.no_grad()
    def advance(
        self, ids: Tensor, cache: Any, taps: Sequence[int], *, last_only: bool, **options: Any
    ) -> tuple[Pass, Any]:
        """Run `ids` after the KV cache `cache`, and return the new cache too."""
        options = {"use_cache": True, self._cache_name: cache, **options}
        options |= self._last_logits if last_only else {}
        output = self.model(ids[None], output_hidden_states=bool(taps), **options)
        logits = output.logits[0, -1:] if last_only else output.logits[0]
        tapped = self._select(output.hidden_states, taps) if taps else logits[:0]
        return Pass(logits, tapped), output.get(self._cache_name)

    @torch.no_grad()
    def _all_hidden_states(self, ids: Tensor) -> Any:
        options = {"output_hidden_states": True, "use_cache": False, **self._last_logits}
        return self.model(ids[None].to(self.device), **options).hidden_states

    def _find_layout(self, length: int) -> _Layout:
        """Compare what hooks see with the hidden states that the model reports.

        This pass also loads what torch loads on first use, which threads must not race for: CUDA's
        linear algebra would raise "lazy wrapper should be called at most once".
        """
        config, head = self.info.config, self.model.get_output_embeddings()
        outputs: dict[str, Any] = {}
        head_inputs: list[Tensor] = []

        def keep(name: str, _layer: object, _inputs: object, output: Any) -> None:
            outputs[name] = output[0] if isinstance(output, tuple) else output

        with contextlib.ExitStack() as hooks:
            for name, stack in self.model.named_modules():
                if isinstance(stack, nn.ModuleList) and len(stack) == config.num_hidden_layers:
                    hooks.enter_context(stack[0].register_forward_hook(partial(keep, name)))
            with head.register_forward_pre_hook(lambda _, args: head_inputs.extend(args)):
                states = self._all_hidden_states(torch.arange(length) % config.vocab_size)
        for entry in (0, 1):
            for name, output in outputs.items():
                if output is states[entry]:
                    return _Layout(name if head_inputs else None, entry)
        return _Layout(None, 1)

    def _select(self, hidden_states: Sequence[Tensor], taps: Sequence[int]) -> Tensor:
        expected = self.info.config.num_hidden_layers + 1
        if (count := len(hidden_states or ())) != expected:
            raise RuntimeError(f"the target returned {count} hidden states instead of {expected}")
        first = self._layout.first_layer_entry
        return torch.cat([hidden_states[first + tap][0] for tap in taps], dim=-1)
