"""The frozen target: first its description, which is cheap, and then its weights."""

import copy
import importlib.util
import inspect
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from torch import Tensor

from ._data.readers import Conversation
from ._data.tokenize import ChatFormat
from ._errors import InputError, first_line
from ._model.drafter import FrozenEnds

_log = logging.getLogger(__name__)

_KERNEL_PACKAGES = {"fla": "flash-linear-attention", "causal_conv1d": "causal-conv1d"}


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        raise InputError(f"cannot load the target {name}: {first_line(error)}") from error


class TargetInfo:
    """The target's configuration and tokenizer, without its weights."""

    def __init__(self, name: str | Path) -> None:
        folder = Path(name).expanduser()
        if not folder.is_dir() and (folder.is_absolute() or str(name).startswith(".")):
            raise InputError(f"the target folder {name} does not exist")
        # Absolute, so that a drafter finds its target from any working directory.
        self.name = str(folder.resolve() if folder.is_dir() else name)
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

    def load(self, device: torch.device, dtype: torch.dtype) -> "Target":
        with _loading(self.name):
            loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
                self.name, dtype=dtype, output_loading_info=True, trust_remote_code=False
            )
            model, report = loaded
            if missing := sorted(report["missing_keys"]):
                raise ValueError(f"{len(missing)} weights are missing, such as {missing[0]}")
        if device.type == "cuda" and "linear_attention" in (
            getattr(self.config, "layer_types", None) or ()
        ):
            _warn_of_missing_kernels()
        return Target(self, model.to(device).eval())


def _warn_of_missing_kernels() -> None:
    for module, package in _KERNEL_PACKAGES.items():
        if importlib.util.find_spec(module) is None:
            _log.warning(
                "%s is not installed, so the target's linear-attention layers may run on slow "
                "reference code. Remedy: pip install %s",
                package,
                package,
            )


class Target:
    """A loaded target. One thread uses it at a time; `twin` makes one for another thread."""

    def __init__(self, info: TargetInfo, model: Any) -> None:
        self.info, self.model = info, model
        self.device: torch.device = model.device
        arguments = inspect.signature(model.forward).parameters
        # transformers renamed this argument after 5.17; state-space models had a name of their own.
        names = ("cache", "cache_params", "past_key_values")
        self._cache_name = next((name for name in names if name in arguments), names[-1])
        self._last_logits = {"logits_to_keep": 1} if "logits_to_keep" in arguments else {}

    def twin(self) -> "Target":
        """Share the weights but not the modules, some of which change their buffers as they run."""
        shared = {id(weight): weight for weight in self.model.parameters()}
        return Target(self.info, copy.deepcopy(self.model, shared))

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
        return output.logits[0].argmax(-1).tolist(), tapped, output[self._cache_name]

    def _select(self, hidden_states: Sequence[Tensor], taps: Sequence[int]) -> Tensor:
        expected = self.info.config.num_hidden_layers + 1
        if len(hidden_states or ()) != expected:
            count = len(hidden_states or ())
            raise RuntimeError(f"the target returned {count} hidden states instead of {expected}")
        # Entry 0 is the embedding, so layer i's output is entry i + 1.
        return torch.cat([hidden_states[tap + 1][0] for tap in taps], dim=-1)
