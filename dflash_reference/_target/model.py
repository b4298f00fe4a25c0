"""A target with its weights, and its forward passes."""

import contextlib
import copy
import dataclasses
import functools
import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from .._base.devices import gpus_among
from .._base.errors import one_line
from .._drafters.backbone import EmbedAndHead, LogitTransform
from .info import TargetInfo, loading_target
from .kernels import bind_kernels
from .placement import Placement
from .weights import copy_modules, is_plain

_PROBE_TEXT = "The river runs from the hills, past two small towns, and down to the sea. "


class _Layout(NamedTuple):
    layers: str | None  # the list of layers, if hooks on it and on its owner see the hidden states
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
        names = ("cache", "cache_params", "state", "past_key_values")
        self._cache_name = next((name for name in names if name in arguments), names[-1])
        self._last_logits = {"logits_to_keep": 1} if "logits_to_keep" in arguments else {}
        self._takes_positions = "position_ids" in arguments
        self._head_rows = getattr(model.get_output_embeddings(), "out_features", 0)
        # Llama 3.2 Vision leaves these layers out when it is given only text.
        self._skipped = getattr(info.config, "cross_attention_layers", None) or ()
        # A probe would tune a second set of kernels, for rows that hold one document.
        packs = self.device.type == "cuda" and self.is_plain and info.can_pack(self.device)
        self._layout = _Layout("model.layers", 1) if packs else self._find_layout(probe_length)
        if not info.is_checked:
            self._check_causal()

    @classmethod
    def load(cls, info: TargetInfo, placement: Placement, probe_length: int = 8) -> "Target":
        with loading_target(info.name):
            return cls(info, placement.load(info), placement, probe_length)

    def shallow_copy(self) -> "Target":
        """Share the weights but not the modules, some of which change their buffers as they run."""
        other = copy.copy(self)
        other.model = copy_modules(self.model)
        for module in other.model.modules():
            for name, buffer in list(module.named_buffers(recurse=False)):
                if name.endswith("inv_freq"):  # which LongRoPE overwrites for each length
                    setattr(module, name, buffer.clone())
        return other

    def use_attention(self, name: str, attend: Callable[..., tuple[Tensor, None]]) -> None:
        """Replace a shallow copy's attention. transformers makes no mask for an unknown name."""
        transformers.AttentionInterface.register(name, attend)
        self.model.set_attn_implementation(name)

    @property
    def layers(self) -> Any:
        return self._layout.layers and self.model.get_submodule(self._layout.layers)

    @property
    def has_experts(self) -> bool:
        return any(hasattr(layer.mlp, "experts") for layer in self.layers)

    @property
    def backbone(self) -> Any:
        """The module that holds `layers`, and ends with the final norm."""
        return self.model.get_submodule((self._layout.layers or "").rpartition(".")[0])

    @property
    def embed_and_head(self) -> EmbedAndHead:
        frozen = self.placement.embed_and_head(self.model)
        return dataclasses.replace(frozen, transform=self._verified_transform)

    @property
    def stop_tokens(self) -> set[int]:
        listed = self.model.generation_config.eos_token_id
        tokens = listed if isinstance(listed, list) else [listed]
        return {*self.info.stop_tokens, *tokens} - {None}

    def probe_ids(self, length: int) -> Tensor:
        """Make ids to try the model on. Plain text, as on noise it would amplify rounding."""
        tokenizer = self.info.tokenizer
        start = [] if tokenizer.bos_token_id is None else [tokenizer.bos_token_id]
        ids = start + tokenizer.encode(_PROBE_TEXT, add_special_tokens=False) * length
        rows: int = self.info.config.vocab_size
        return torch.tensor(ids[:length], device=self.device) % rows

    def agree(self, found: Tensor, expected: Tensor) -> bool:
        """Whether two computations of the same logits differ only by rounding.

        Rounding may send a token to another expert, so the median row counts.
        """
        is_quantized = getattr(self.model, "is_quantized", False)
        tolerance = 0.002 if self.placement.dtype == torch.float32 and not is_quantized else 0.2
        allowed = expected[0] > -1e9
        found, expected = (
            each[:, : len(allowed)][:, allowed].float() for each in (found, expected)
        )
        spread = (expected - expected.mean(-1, keepdim=True)).norm(dim=-1)
        return bool(((found - expected).norm(dim=-1) - tolerance * spread).median() <= 0)

    def logits(self, ids: Tensor) -> Tensor:
        """Compute every position's logits, with no cache: [S, vocabulary]."""
        logits: Tensor = self._whole_pass(ids)[0].logits[0]
        return logits

    def hidden_states(self, ids: Tensor, taps: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Return the taps, [S, taps * hidden], and the final norm's output, [S, hidden]."""
        output, final = self._whole_pass(ids, **self._last_logits)
        return self._select(output.hidden_states, taps), final

    def positions(self, start: int, count: int) -> dict[str, Any]:
        """Make the option of `advance` that `generate` passes too. Not all count their cache."""
        positions = torch.arange(start, start + count, device=self.device)
        return {"position_ids": positions[None]} if self._takes_positions else {}

    @torch.no_grad()
    def advance(
        self, ids: Tensor, cache: Any, taps: Sequence[int], *, last_only: bool, **options: Any
    ) -> tuple[Pass, Any]:
        """Run `ids` after the KV cache `cache`, and return the new cache too."""
        options = {"use_cache": True, self._cache_name: cache, **options}
        options |= self._last_logits if last_only else {}
        output = self.model(input_ids=ids[None], output_hidden_states=bool(taps), **options)
        logits = output.logits[0, -1:] if last_only else output.logits[0]
        if (missing := self._head_rows - logits.shape[1]) > 0:  # Inkling cuts spare rows off
            logits = F.pad(logits, (0, missing), value=-torch.inf)
        tapped = self._select(output.hidden_states, taps) if taps else logits[:0]
        return Pass(logits, tapped), output.get(self._cache_name)

    @torch.no_grad()
    def _whole_pass(self, ids: Tensor, **options: Any) -> tuple[Any, Tensor]:
        """Return the model's output, and the final norm's, which Gemma 3n leaves out of that."""
        options |= {"output_hidden_states": True, "use_cache": False}
        finals: list[Any] = []
        with self.backbone.register_forward_hook(lambda _, __, output: finals.append(output[0])):
            output = self.model(input_ids=ids[None].to(self.device), **options)
        return output, (finals if self._layout.layers else output.hidden_states)[-1][0].to(
            self.device
        )

    def _find_layout(self, length: int) -> _Layout:
        """Compare what hooks see with the hidden states that the model reports.

        This pass also loads what torch loads on first use, which threads must not race for: CUDA's
        linear algebra would raise "lazy wrapper should be called at most once".
        """
        depth, outputs = self.info.config.num_hidden_layers, {}
        stacks = {
            name: (stack[0], self.model.get_submodule(name.rpartition(".")[0]))
            for name, stack in self.model.named_modules()
            if isinstance(stack, nn.ModuleList) and len(stack) == depth
        }

        def keep(module: object, _inputs: object, output: Any) -> None:
            outputs[module] = _main_output(output)

        with contextlib.ExitStack() as hooks:
            for module in itertools.chain(*stacks.values()):
                hooks.enter_context(module.register_forward_hook(keep))
            options = {"output_hidden_states": True, "use_cache": False, **self._last_logits}
            try:
                states = self.model(input_ids=self.probe_ids(length)[None], **options).hidden_states
            except (AttributeError, TypeError, ValueError) as error:
                raise ValueError(f"it does not run on text alone ({one_line(error)})") from error
        if (count := len(states or ())) != depth - len(self._skipped) + 1:
            raise ValueError(f"it reports {count} hidden states for its {depth} layers")
        for entry in (0, 1):
            for name, (layer, owner) in stacks.items():
                if outputs.get(layer) is states[entry]:
                    return _Layout(name if owner in outputs and not self._skipped else None, entry)
        return _Layout(None, 1)

    def _check_causal(self) -> None:
        ids = self.probe_ids(12)
        changed = torch.cat([ids[:6], ids[6:] // 2])
        if not self.agree(*(self.logits(each)[:6] for each in (ids, changed))):
            raise ValueError("it is not causal: its logits depend on later tokens")

    @functools.cached_property
    def _verified_transform(self) -> LogitTransform | None:
        """The transform that the skeleton shows, if it gives the loaded model's own logits."""
        transform = self.info.logit_transform or LogitTransform()
        if self.info.is_checked:
            return transform
        frozen = dataclasses.replace(self.placement.embed_and_head(self.model), transform=transform)
        output, final = self._whole_pass(self.probe_ids(12))
        own = output.logits[0].double()
        if (own.shape[-1], final.shape[-1]) != frozen.head.shape:
            return None
        error = frozen.target_logits(final.to(frozen.head)).to(own) - own
        return transform if error.norm() <= 0.02 * own.norm() else None

    def _select(self, hidden_states: Sequence[Tensor], taps: Sequence[int]) -> Tensor:
        expected = self.info.config.num_hidden_layers - len(self._skipped) + 1
        if (count := len(hidden_states or ())) != expected:
            raise RuntimeError(f"the target returned {count} hidden states instead of {expected}")
        first, width = self._layout.first_layer_entry, self.info.config.hidden_size
        entries = [first + tap - sum(layer <= tap for layer in self._skipped) for tap in taps]
        return torch.cat([residual_stream(hidden_states[entry], width) for entry in entries], -1)


def residual_stream(output: Any, width: int) -> Tensor:
    """Take a layer's output for one sequence as [S, hidden].

    Gemma 3n stacks several streams before the batch, the active one first. Hyper-connections, as in
    DeepSeek V4, keep several for each token, and those are averaged.
    """
    states: Tensor = _main_output(output)
    rows = states[0, 0] if len(states) > 1 else states[0]
    return rows if rows.shape[1:] == (width,) else rows.reshape(len(rows), -1, width).mean(1)


def _main_output(output: Any) -> Any:
    return output if isinstance(output, Tensor) else output[0]
