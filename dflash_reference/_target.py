"""The frozen target: first its description, which is cheap, and then its weights."""

import copy
import importlib.util
import inspect
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from ._data.readers import Conversation
from ._data.tokenize import ChatFormat
from ._errors import InputError, one_line
from ._model.drafter import FrozenEnds

_log = logging.getLogger(__name__)

_KERNEL_PACKAGES = {"fla": "flash-linear-attention", "causal_conv1d": "causal-conv1d"}


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # transformers and tokenizers raise all kinds for a bad model
        raise InputError(f"cannot load the target {name}: {one_line(error)}") from error


class TargetInfo:
    """The target's configuration and tokenizer, without its weights."""

    def __init__(self, name: str | Path) -> None:
        folder = Path(os.path.expanduser(name))
        if not os.path.isdir(folder) and (folder.is_absolute() or str(name).startswith(".")):
            raise InputError(f"the target folder {name} does not exist")
        # Absolute, so that a drafter finds its target from any working directory.
        self.name = str(folder.resolve() if os.path.isdir(folder) else name)
        with _loading(self.name):
            whole = transformers.AutoConfig.from_pretrained(self.name, trust_remote_code=False)
            if (
                whole.is_encoder_decoder
                or type(whole) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
            ):
                raise ValueError(f"{whole.model_type} is not a causal language model")
            self.tokenizer: Any = transformers.AutoTokenizer.from_pretrained(
                self.name, trust_remote_code=False
            )
            # With no files to read, transformers makes up a tokenizer that drops all text.
            if len(self.tokenizer) <= len(self.tokenizer.all_special_ids):
                raise ValueError("it has no tokenizer files")
        self.config: Any = whole.get_text_config()
        self.chat = ChatFormat(self.tokenizer)

    @property
    def position_limit(self) -> int | None:
        """The length of a learned position table. Rotary positions have no hard limit."""
        if getattr(self.config, "rope_parameters", None):
            return None
        return getattr(self.config, "max_position_embeddings", None)

    def prompt_ids(self, conversation: Conversation, max_new_tokens: int) -> list[int]:
        ids, limit = self.chat.prompt_ids(conversation), self.position_limit
        if limit and len(ids) + max_new_tokens > limit:
            raise InputError(
                f"{conversation.source}: {len(ids)} prompt tokens and {max_new_tokens} new ones "
                f"do not fit the target's {limit} positions"
            )
        return ids

    def load(self, device: torch.device, dtype: torch.dtype, trial_length: int = 8) -> "Target":
        """Load the weights, and run them once on `trial_length` tokens."""
        with _loading(self.name):
            loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
                self.name, dtype=dtype, output_loading_info=True, trust_remote_code=False
            )
            model, report = loaded
            if missing := sorted(report["missing_keys"]):
                raise ValueError(f"{len(missing)} weights are missing, such as {missing[0]}")
            if "linear_attention" in (getattr(self.config, "layer_types", None) or ()):
                _check_kernels(device)
            model.to(device).eval()
            return Target(self, model, _first_layer_entry(model, self.config, trial_length))


def _check_kernels(device: torch.device) -> None:
    for module, package in _KERNEL_PACKAGES.items():
        if device.type == "cuda":
            try:
                importlib.import_module(module)
            except Exception as error:  # transformers hides it, and takes its slow path
                _log.warning(
                    "The target's linear-attention layers may run on slow reference code: %s. "
                    "Remedy: pip install %s",
                    one_line(error),
                    package,
                )
        elif transformers.__version__.startswith("5.17.") and importlib.util.find_spec(module):
            raise ValueError(
                f"transformers 5.17 would give CPU tensors to {package}: use a GPU, or upgrade it"
            )


@torch.no_grad()
def _first_layer_entry(model: Any, config: Any, length: int) -> int:
    """Where layer 0's output is in `hidden_states`: after the embedding, which Mamba leaves out.

    This pass also loads what torch loads on first use, which threads must not race for: CUDA's
    linear algebra would raise "lazy wrapper should be called at most once".
    """
    outputs: list[Any] = []
    hooks = [
        stack[0].register_forward_hook(lambda _layer, _inputs, output: outputs.append(output))
        for stack in model.modules()
        if isinstance(stack, torch.nn.ModuleList) and len(stack) == config.num_hidden_layers
    ]
    ids = torch.arange(length, device=model.device)[None] % config.vocab_size
    first = model(
        ids, output_hidden_states=True, use_cache=False, **_last_logits(model)
    ).hidden_states[0]
    for hook in hooks:
        hook.remove()
    outputs = [output[0] if isinstance(output, tuple) else output for output in outputs]
    return 0 if any(output is first for output in outputs) else 1


def _last_logits(model: Any) -> dict[str, int]:
    spares_logits = "logits_to_keep" in inspect.signature(model.forward).parameters
    return {"logits_to_keep": 1} if spares_logits else {}


class Target:
    """A loaded target. One thread uses it at a time; `twin` makes one for another thread."""

    def __init__(self, info: TargetInfo, model: Any, first_layer_entry: int) -> None:
        self.info, self.model, self._first_layer_entry = info, model, first_layer_entry
        self.device: torch.device = model.device
        arguments = inspect.signature(model.forward).parameters
        # transformers renamed this argument after 5.17; state-space models had a name of their own.
        names = ("cache", "cache_params", "past_key_values")
        self._cache_name = next((name for name in names if name in arguments), names[-1])
        self._last_logits = _last_logits(model)

    def twin(self) -> "Target":
        """Share the weights but not the modules, some of which change their buffers as they run."""
        shared = {id(weight): weight for weight in self.model.parameters()}
        return Target(self.info, copy.deepcopy(self.model, shared), self._first_layer_entry)

    @property
    def ends(self) -> FrozenEnds:
        embedding, head = self.model.get_input_embeddings(), self.model.get_output_embeddings()
        if embedding.weight.shape[1] != self.info.config.hidden_size:
            raise InputError(f"{self.info.name} has an embedding of another width than its layers")
        bias = None if head.bias is None else head.bias.detach()
        return FrozenEnds(embedding.weight.detach(), head.weight.detach(), bias)

    @property
    def stop_tokens(self) -> set[int]:
        listed = self.model.generation_config.eos_token_id
        tokens = {
            self.info.tokenizer.eos_token_id,
            *(listed if isinstance(listed, list) else [listed]),
        }
        return tokens - {None}

    @torch.no_grad()
    def hidden_states(self, ids: Tensor, taps: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Return the taps, [S, taps * hidden], and what the head would read, [S, hidden]."""
        output = self.model(
            ids[None].to(self.device),
            output_hidden_states=True,
            use_cache=False,
            **self._last_logits,
        )
        return self._select(output.hidden_states, taps), output.hidden_states[-1][0]

    @torch.no_grad()
    def advance(
        self, ids: Sequence[int], cache: Any, taps: Sequence[int], *, last_only: bool
    ) -> tuple[list[int], Tensor, Any]:
        """Run `ids` after `cache`. Return the greedy next tokens, the taps and the new cache."""
        output = self.model(
            torch.tensor([ids], device=self.device),
            output_hidden_states=bool(taps),
            use_cache=True,
            **{self._cache_name: cache},
            **(self._last_logits if last_only else {}),
        )
        tapped = self._select(output.hidden_states, taps) if taps else torch.empty(0)
        return output.logits[0].argmax(-1).tolist(), tapped, output.get(self._cache_name)

    def _select(self, hidden_states: Sequence[Tensor], taps: Sequence[int]) -> Tensor:
        expected = self.info.config.num_hidden_layers + 1
        if len(hidden_states or ()) != expected:
            count = len(hidden_states or ())
            raise RuntimeError(f"the target returned {count} hidden states instead of {expected}")
        return torch.cat([hidden_states[tap + self._first_layer_entry][0] for tap in taps], dim=-1)
