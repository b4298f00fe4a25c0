"""What is known of a target before its weights are loaded."""

import functools
import importlib
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from .._base.devices import gpus_among
from .._base.errors import InputError, one_line
from .._data.chat import ChatFormat
from .._data.rows import Conversation
from .._drafters.backbone import LogitTransform
from .._drafters.config import ORIGINAL_LENGTH, DrafterConfig
from .adapters import find_adapter, is_adapter_key
from .kernels import FLA, Kernel, inspect_kernels
from .logit_transform import measure_logit_transform
from .tokenizer import load_tokenizer

_log = logging.getLogger(__name__)

_CHECKED_MODELS = {"llama", "qwen2", "qwen3", "qwen3_moe", "qwen3_5", "qwen3_5_moe"}
_WINDOW_IN_CACHE = {"moshi", "unlimited_ocr"}  # a real window is too long for a probe to show this


@contextmanager
def loading_target(name: str) -> Iterator[None]:
    """Turn a failure to load the target into one line."""
    try:
        yield
    except Exception as error:  # transformers and tokenizers raise all kinds for a bad model
        cause = one_line(error)
        if "trust_remote_code" in str(error):
            cause = "it comes with Python code. Read that, and allow it with --trust-remote-code"
        raise InputError(f"cannot load the target {name}: {cause}") from error


def _auto_class_for(config: Any, is_remote: bool) -> tuple[Any, Any]:
    """The class that loads a model, and its table of model classes.

    A vision wrapper with no class for its text model alone is loaded whole, and given only text.
    """
    causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    image_text = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if config.is_encoder_decoder:
        raise ValueError(f"{config.model_type} is an encoder-decoder, not a causal language model")
    if is_remote or type(config) in causal:
        return transformers.AutoModelForCausalLM, causal
    if type(config) in image_text:
        return transformers.AutoModelForImageTextToText, image_text
    raise ValueError(f"{config.model_type} is not a causal language model")


def _text_config(whole: Any) -> Any:
    """Where layers differ, as Gemma 4's do, the first one's: the others' would raise on reading."""
    config = whole.get_text_config()
    for name in ("hidden_size", "vocab_size", "num_hidden_layers"):
        if not isinstance(getattr(config, name, None), int):
            raise ValueError(f"{whole.model_type} is not a causal language model with one {name}")
    if getattr(config, "use_bidirectional_attention", None) in (True, "all"):
        raise ValueError(f"{whole.model_type} is not a causal language model: it attends both ways")
    if whole.model_type in _WINDOW_IN_CACHE:
        raise ValueError(
            f"{whole.model_type} slides its window otherwise with a cache than without, so "
            "training and decoding would see different hidden states"
        )
    return config.per_layer_config[0] if config.is_heterogeneous else config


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
        self._trust: dict[str, Any] = {"trust_remote_code": trust_remote_code}
        with loading_target(self.name):
            self.adapter = find_adapter(self.name)
            self.base = self.adapter.base if self.adapter else self.name
            words = self.adapter.tokenizer if self.adapter else self.name
            whole = transformers.AutoConfig.from_pretrained(self.base, **self._trust)
            self.stored_config, _ = transformers.PreTrainedConfig.get_config_dict(self.base)
            own_classes = self.stored_config.get("auto_map", {}) if trust_remote_code else {}
            remote = own_classes.get("AutoModelForCausalLM")
            self._auto_class, classes = _auto_class_for(whole, bool(remote))
            self.config: Any = _text_config(whole)
            tokenizer = load_tokenizer(words, trust_remote_code)
            if remote:
                model_class: Any = get_class_from_dynamic_module(remote, self.base)
            else:
                model_class = classes[type(whole)]
        self.modeling = importlib.import_module(model_class.__module__)
        self._model_type = None if remote else whole.model_type.removesuffix("_text")
        if self.adapter and self.adapter.vocab_size:
            self.config.vocab_size = self.adapter.vocab_size
        self.quantization: dict[str, Any] = self.stored_config.get("quantization_config") or {}
        self.tokenizer = tokenizer
        self.chat = ChatFormat(tokenizer, thinking, self.config.vocab_size)

    @functools.cached_property
    def stop_tokens(self) -> set[int]:
        """Those of the generation config and the tokenizer, and the template's end of turn."""
        try:
            generation = transformers.GenerationConfig.from_pretrained(self.base)
            listed = generation.eos_token_id
        except OSError:  # there is no such file
            listed = self.stored_config.get("eos_token_id")
            listed = getattr(self.config, "eos_token_id", None) if listed is None else listed
        tokens = [self.tokenizer.eos_token_id, self.chat.end_of_turn_token]
        tokens += listed if isinstance(listed, list) else [listed]
        return {token for token in tokens if token is not None}

    @functools.cached_property
    def logit_transform(self) -> LogitTransform | None:
        """How the logits are scaled and capped, or None if more is done to them."""
        with loading_target(self.name):
            return LogitTransform() if self.is_checked else measure_logit_transform(self.skeleton())

    def check_can_have_drafter(self) -> None:
        """Refuse a target that has no layer to tap, or no embedding and head to borrow."""
        if self.config.num_hidden_layers < 2:
            raise InputError(f"{self.name} cannot have a drafter: it has only one layer")
        if self.is_checked:
            return
        with loading_target(self.name):
            model = self.skeleton()
            parts = model.get_input_embeddings(), model.get_output_embeddings()
        for name, part in zip(("embedding", "head"), parts, strict=True):
            shape = getattr(getattr(part, "weight", None), "shape", ())
            if shape[1:] != (self.config.hidden_size,):
                raise InputError(
                    f"{self.name} cannot have a drafter: it has no {name} that is one matrix, as "
                    "wide as its layers"
                )

    @property
    def position_limit(self) -> int | None:
        """The length of a learned position table. Rotary positions have no hard limit."""
        if getattr(self.config, "rope_parameters", None):
            return None
        names = ("max_position_embeddings", "max_seq_len", "max_target_positions")
        limits = (getattr(self.config, name, None) or 0 for name in names)
        return next((limit for limit in limits if limit > 0), None)

    @property
    def rope_switch(self) -> int | None:
        """The length past which LongRoPE, as in Phi, rotates all positions anew."""
        rope = getattr(self.config, "rope_parameters", None) or {}
        return rope[ORIGINAL_LENGTH] if rope.get("rope_type") == "longrope" else None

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

    @property
    def is_dense(self) -> bool:
        """Whether a checked model has no experts, and no quantized weights."""
        return "moe" not in str(self._model_type) and not self.quantization

    def _kernels_on(self, devices: Iterable[torch.device]) -> list[Kernel]:
        gpus = gpus_among(devices)
        return inspect_kernels(self.modeling, gpus) if gpus else []

    def can_pack(self, device: torch.device | None) -> bool:
        """Whether several documents can share a row, and get what each would get alone.

        Without a device, the kernels are taken for granted.
        """
        kinds = set(getattr(self.config, "layer_types", None) or ())
        rope = (getattr(self.config, "rope_parameters", None) or {}).get("rope_type")
        # These two kinds of RoPE follow the longest document.
        if not self.is_checked or rope in ("dynamic", "longrope"):
            return False
        if "linear_attention" in kinds:  # the reference code carries state across documents
            return not device or {each.is_fast for each in self._kernels_on([device])} == {True}
        return kinds <= {"full_attention"} and not getattr(self.config, "sliding_window", None)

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
                f"{replaced[0].package} is {replaced[0].state}, so the convolution of {FLA} runs "
                "in its place. `dflash-reference doctor` shows how to build it."
            )

    def load_model(self, **options: Any) -> Any:
        """Load the weights with transformers."""
        # With use_kernels, builds from the hub would replace the kernels that were checked.
        loaded: Any = self._auto_class.from_pretrained(
            self.base, output_loading_info=True, use_kernels=False, **self._trust, **options
        )
        model, report = loaded
        if missing := sorted(key for key in report["missing_keys"] if not is_adapter_key(key)):
            raise ValueError(f"{len(missing)} weights are missing, such as {missing[0]}")
        return model

    def skeleton(self) -> Any:
        """Build the target's modules, without their weights."""
        config = transformers.AutoConfig.from_pretrained(self.base, **self._trust)
        with torch.device("meta"):
            return self._auto_class.from_config(config, **self._trust)
