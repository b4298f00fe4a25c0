"""The frozen target: first its description, which is cheap, and then its weights."""

import copy
import functools
import importlib
import inspect
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from ._data.chat import ChatFormat
from ._data.rows import Conversation
from ._errors import InputError, one_line
from ._kernels import FLA, Kernel, bind_kernels, inspect_kernels
from ._model.config import DrafterConfig
from ._model.drafter import FrozenEnds

_log = logging.getLogger(__name__)

_CHECKED_MODELS = {"llama", "qwen2", "qwen3", "qwen3_moe", "qwen3_5", "qwen3_5_moe"}


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # transformers and tokenizers raise all kinds for a bad model
        cause = one_line(error)
        if "trust_remote_code" in str(error):
            cause = "it comes with Python code. Read that, and allow it with --trust-remote-code"
        raise InputError(f"cannot load the target {name}: {cause}") from error


class TargetInfo:
    """The target's configuration and tokenizer, without its weights."""

    def __init__(
        self, name: str | Path, trust_remote_code: bool = False, thinking: bool | None = None
    ) -> None:
        folder = Path(os.path.expanduser(name))
        if not os.path.isdir(folder) and (folder.is_absolute() or str(name).startswith(".")):
            raise InputError(f"the target folder {name} does not exist")
        # Absolute, so that a drafter finds its target from any working directory.
        self.name = str(folder.resolve() if os.path.isdir(folder) else name)
        self._trusts_code = trust_remote_code
        with _loading(self.name):
            whole = transformers.AutoConfig.from_pretrained(
                self.name, trust_remote_code=trust_remote_code
            )
            self.stored_config, _ = transformers.PreTrainedConfig.get_config_dict(self.name)
            remote = trust_remote_code and self.stored_config.get("auto_map", {}).get(
                "AutoModelForCausalLM"
            )
            built_in = type(whole) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
            if whole.is_encoder_decoder or not (remote or built_in):
                raise ValueError(f"{whole.model_type} is not a causal language model")
            self.tokenizer: Any = transformers.AutoTokenizer.from_pretrained(
                self.name, trust_remote_code=trust_remote_code
            )
            # With no files to read, transformers makes up a tokenizer that drops all text.
            if len(self.tokenizer) <= len(self.tokenizer.all_special_ids):
                raise ValueError("it has no tokenizer files")
            if remote:
                model_class: Any = get_class_from_dynamic_module(remote, self.name)
            else:
                model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(whole)]
        self.modeling = importlib.import_module(model_class.__module__)
        self._model_type = None if remote else whole.model_type.removesuffix("_text")
        self.config: Any = whole.get_text_config()
        self.chat = ChatFormat(self.tokenizer, thinking)

    @property
    def position_limit(self) -> int | None:
        """The length of a learned position table. Rotary positions have no hard limit."""
        if getattr(self.config, "rope_parameters", None):
            return None
        return getattr(self.config, "max_position_embeddings", None)

    def longest_sample(self, max_length: int) -> int:
        return min(max_length, self.position_limit or max_length)

    def prompt_ids(self, conversation: Conversation, max_new_tokens: int) -> list[int]:
        ids, limit = self.chat.prompt_ids(conversation), self.position_limit
        if limit and len(ids) + max_new_tokens > limit:
            raise InputError(
                f"{conversation.source}: {len(ids)} prompt tokens and {max_new_tokens} new ones "
                f"do not fit the target's {limit} positions"
            )
        return ids

    def check_fits(self, drafter: DrafterConfig) -> None:
        wanted = drafter.hidden_size, drafter.vocab_size, drafter.num_target_layers
        found = self.config.hidden_size, self.config.vocab_size, self.config.num_hidden_layers
        if wanted != found:
            raise InputError(
                f"the drafter needs width, vocabulary and depth {wanted}; {self.name} has {found}"
            )

    @property
    def is_checked(self) -> bool:
        """Whether this is a kind of model whose source the faster paths were checked against."""
        return self._model_type in _CHECKED_MODELS

    def _kernels_on(self, devices: Iterable[torch.device]) -> list[Kernel]:
        gpus = _gpus_among(devices)
        return inspect_kernels(self.modeling, gpus) if gpus else []

    def can_pack(self, device: torch.device) -> bool:
        """Whether several documents can share a row, and get what each would get alone."""
        kinds = set(getattr(self.config, "layer_types", None) or ())
        rope = (getattr(self.config, "rope_parameters", None) or {}).get("rope_type")
        # These two kinds of RoPE follow the longest document.
        if not self.is_checked or rope in ("dynamic", "longrope"):
            return False
        if "linear_attention" in kinds:  # the reference code carries state across documents
            return {kernel.is_fast for kernel in self._kernels_on([device])} == {True}
        return kinds <= {"full_attention"} and not getattr(self.config, "sliding_window", None)

    @property
    def can_replay(self) -> bool:
        """Whether a step is the same work whatever the tokens, and attention its only state."""
        is_dense = self._model_type in ("llama", "qwen2", "qwen3")
        return is_dense and self.can_pack(torch.device("cpu"))

    def check_kernels(self, devices: Sequence[torch.device], allow_slow: bool) -> None:
        kernels = self._kernels_on(devices)
        if slow := [kernel for kernel in kernels if not kernel.is_fast]:
            causes = {f"{kernel.package} is {kernel.state} ({kernel.detail})": 0 for kernel in slow}
            problem = (
                f"the target's linear-attention layers would run on slow reference code, because "
                f"{' and '.join(causes)}. Remedy: pip install --upgrade {FLA}, then check with "
                "`dflash-reference doctor`"
            )
            if not allow_slow:
                raise InputError(f"{problem}. --allow-slow-kernels goes on at about half the speed")
            _log.warning("Going on, but %s.", problem)
        elif replaced := [kernel for kernel in kernels if kernel.has_stand_in]:
            _log.warning(
                "%s is %s, so the convolution of %s runs in its place. "
                "`dflash-reference doctor` shows how to build it.",
                replaced[0].package,
                replaced[0].state,
                FLA,
            )

    def load(self, device: torch.device, dtype: torch.dtype, trial_length: int = 8) -> "Target":
        """Load the weights. Most models then run once, on `trial_length` tokens."""
        with _loading(self.name):
            # With use_kernels, builds from the hub would replace the kernels that were checked.
            loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
                self.name,
                dtype=dtype,
                output_loading_info=True,
                trust_remote_code=self._trusts_code,
                use_kernels=False,
            )
            model, report = loaded
            if missing := sorted(report["missing_keys"]):
                raise ValueError(f"{len(missing)} weights are missing, such as {missing[0]}")
            return self.adopt(model.to(device), trial_length)

    def adopt(self, model: Any, trial_length: int = 8) -> "Target":
        bind_kernels(self.modeling, _gpus_among([model.device]))
        model.eval()
        # A trial would tune a second set of kernels, for rows that hold one document.
        if model.device.type == "cuda" and self.can_pack(model.device):
            return Target(self, model, _Layout("model.layers", first_layer_entry=1))
        return Target(self, model, _find_layout(model, self.config, trial_length))


def _gpus_among(devices: Iterable[torch.device]) -> list[torch.device]:
    return [device for device in dict.fromkeys(devices) if device.type == "cuda"]


class _Layout(NamedTuple):
    layers: str | None  # the list of layers, if hooks on it and on the head see the hidden states
    first_layer_entry: int  # in `hidden_states`: after the embedding, which Mamba leaves out


@torch.no_grad()
def _find_layout(model: Any, config: Any, length: int) -> _Layout:
    """Compare what hooks see with the hidden states that the model reports.

    This pass also loads what torch loads on first use, which threads must not race for: CUDA's
    linear algebra would raise "lazy wrapper should be called at most once".
    """
    outputs: dict[str, Any] = {}
    head_inputs: list[Tensor] = []

    def keep(name: str, _layer: object, _inputs: object, output: Any) -> None:
        outputs[name] = output[0] if isinstance(output, tuple) else output

    with ExitStack() as hooks:
        for name, stack in model.named_modules():
            if isinstance(stack, torch.nn.ModuleList) and len(stack) == config.num_hidden_layers:
                hooks.enter_context(stack[0].register_forward_hook(functools.partial(keep, name)))
        head = model.get_output_embeddings()
        hooks.enter_context(
            head.register_forward_pre_hook(lambda _, args: head_inputs.extend(args))
        )
        ids = torch.arange(length, device=model.device)[None] % config.vocab_size
        states = model(
            ids, output_hidden_states=True, use_cache=False, **_last_logits(model)
        ).hidden_states
    for entry in (0, 1):
        for name, output in outputs.items():
            if output is states[entry]:
                return _Layout(name if head_inputs else None, entry)
    return _Layout(None, 1)


def _last_logits(model: Any) -> dict[str, int]:
    spares_logits = "logits_to_keep" in inspect.signature(model.forward).parameters
    return {"logits_to_keep": 1} if spares_logits else {}


class Pass(NamedTuple):
    logits: Tensor  # [rows, vocabulary]
    taps: Tensor  # [rows, taps * hidden], if any were asked for


class Target:
    """A loaded target. One thread uses it at a time; `twin` makes one for another thread."""

    def __init__(self, info: TargetInfo, model: Any, layout: _Layout) -> None:
        self.info, self.model, self._layout = info, model, layout
        self.device: torch.device = model.device
        arguments = inspect.signature(model.forward).parameters
        # transformers renamed this argument after 5.17; state-space models had a name of their own.
        names = ("cache", "cache_params", "past_key_values")
        self._cache_name = next((name for name in names if name in arguments), names[-1])
        self._last_logits = _last_logits(model)

    def twin(self) -> "Target":
        """Share the weights but not the modules, some of which change their buffers as they run."""
        shared = {id(weight): weight for weight in self.model.parameters()}
        return Target(self.info, copy.deepcopy(self.model, shared), self._layout)

    def use_attention(self, name: str, attend: Callable[..., tuple[Tensor, None]]) -> None:
        """Call this on a twin. transformers makes no mask for a name that it does not know."""
        transformers.AttentionInterface.register(name, attend)
        self.model.set_attn_implementation(name)

    @property
    def layers(self) -> Any:
        return self._layout.layers and self.model.get_submodule(self._layout.layers)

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
        self, ids: Tensor, cache: Any, taps: Sequence[int], *, last_only: bool, **options: Any
    ) -> tuple[Pass, Any]:
        """Run `ids` after `cache`, and return the new cache too."""
        options = {"use_cache": True, self._cache_name: cache, **options}
        output = self.model(
            ids[None],
            output_hidden_states=bool(taps),
            **options,
            **(self._last_logits if last_only else {}),
        )
        logits = output.logits[0, -1:] if last_only else output.logits[0]
        tapped = self._select(output.hidden_states, taps) if taps else logits[:0]
        return Pass(logits, tapped), output.get(self._cache_name)

    def _select(self, hidden_states: Sequence[Tensor], taps: Sequence[int]) -> Tensor:
        expected = self.info.config.num_hidden_layers + 1
        if len(hidden_states or ()) != expected:
            count = len(hidden_states or ())
            raise RuntimeError(f"the target returned {count} hidden states instead of {expected}")
        first = self._layout.first_layer_entry
        return torch.cat([hidden_states[first + tap][0] for tap in taps], dim=-1)
