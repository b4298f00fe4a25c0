"""The target's forward pass for training: no logits, no layer past the last tap, no padding."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
import numpy.typing as npt
import torch
import torch.nn.functional as F
from torch import Tensor

from .._concurrency.compiling import compile_copy
from .._concurrency.streams import LaunchThrottle, SideStream
from .model import Target, residual_stream

_PACKED_ATTENTION = "within_documents"  # transformers looks for a kernel if a name has "flash"
FLA_CHUNK = 64
_ROW_WISE = ("RMSNorm", "RMSNormGated", "MLP")  # endings of class names in the checked models

Arrays = dict[str, npt.NDArray[Any]]
Document = npt.NDArray[np.int32]
Fuse = Callable[[Callable[..., Tensor]], Callable[..., Tensor]]


def make_fuser() -> Fuse:
    """Return a compiler that compiles each class's `forward` once, for all layers and threads."""
    return functools.cache(compile_copy)


class _EarlyExit(Exception):
    """Leaves the model once everything that is needed has been seen."""


class TapReader:
    """Reads hidden states for one thread, through hooks on a shallow copy of the target."""

    def __init__(
        self, target: Target, taps: Sequence[int], with_final: bool, fuse: Fuse | None = None
    ) -> None:
        self._target, self._taps, self._with_final = target.shallow_copy(), taps, with_final
        self.device, model = target.device, self._target.model
        self._uploads = SideStream(self.device)
        self._throttle = LaunchThrottle(self.device, lead=12)
        self._seen: dict[int | None, Tensor] = {}  # by layer; None is the final norm's output
        if with_final:
            target.embed_and_head.known_transform()
        self.packs = target.layers is not None and target.info.can_pack(self.device)
        if self.packs:
            self._target.use_attention(_PACKED_ATTENTION, _attend_within_documents)
        if fuse and target.is_plain and target.info.is_checked:
            for module in model.modules():
                if type(module).__name__.endswith(_ROW_WISE):
                    forward = functools.partial(fuse(type(module).forward), module)
                    module.forward = functools.partial(_for_any_rows, forward)
        if self._target.layers is not None:
            for index, layer in enumerate(self._target.layers):
                layer.register_forward_hook(functools.partial(self._after_layer, index))
            self._target.backbone.register_forward_hook(self._after_backbone)

    @property
    def shortcoming(self) -> str | None:
        """What makes this target slower than it could be."""
        if self._target.layers is None:
            return "its layers cannot be hooked, so it runs to its end every time"
        if self.device.type == "cuda" and not self.packs:
            return "it takes one sample at a time, which leaves a GPU idle on short ones"
        return None

    @torch.inference_mode()  # which also keeps out of a cache of fla's that threads would race for
    def read(self, documents: Sequence[Document]) -> list[tuple[Tensor, Tensor | None]]:
        """Return each document's taps, [S, taps * hidden], and, if wanted, the final states."""
        if len(documents) > 1 and not self.packs:
            return [states for document in documents for states in self.read([document])]
        lengths = list(map(len, documents))
        taps, *final = self._run(documents)
        finals = final[0].split(lengths) if final else [None] * len(lengths)
        return list(zip(taps.split(lengths), finals, strict=True))

    def _run(self, documents: Sequence[Document]) -> list[Tensor]:
        """Return the taps of all documents together, and then the final states if wanted."""
        if self.packs:
            arrays = packed_inputs(documents)
        else:
            arrays = {"input_ids": documents[0].astype(np.int64)[None]}
        return self._forward(self._upload(arrays), list(map(len, documents)))

    def _upload(self, arrays: Arrays) -> dict[str, Tensor]:
        tensors = {name: self._uploads.upload([torch.from_numpy(arrays[name])]) for name in arrays}
        self._uploads.join()
        return tensors

    def _forward(self, inputs: dict[str, Tensor], lengths: list[int]) -> list[Tensor]:
        if self._target.layers is None:
            states = self._target.hidden_states(inputs["input_ids"][0], self._taps)
            return list(states[: 1 + self._with_final])
        with contextlib.suppress(_EarlyExit):
            packing = {"document_lengths": lengths} if self.packs else {}
            self._target.model(**inputs, **packing, use_cache=False)
        taps = torch.cat([self._seen.pop(tap) for tap in self._taps], dim=-1)
        return [taps, self._seen.pop(None)] if self._with_final else [taps]

    def _between_layers(self) -> None:
        self._throttle.wait()

    def _after_layer(self, index: int, _layer: object, _inputs: object, output: Any) -> None:
        if index in self._taps:
            width = self._target.info.config.hidden_size
            self._seen[index] = residual_stream(output, width).to(self.device)
        if index == max(self._taps) and not self._with_final:
            raise _EarlyExit
        self._between_layers()

    def _after_backbone(self, _backbone: object, _inputs: object, output: Any) -> NoReturn:
        self._seen[None] = output[0][0].to(self.device)
        raise _EarlyExit


def packed_inputs(documents: Sequence[Document]) -> Arrays:
    """Join documents into one row, with their boundaries in the form that each kernel takes."""
    lengths = list(map(len, documents))
    counts = [-(-length // FLA_CHUNK) for length in lengths]
    chunks = [(index, chunk) for index, count in enumerate(counts) for chunk in range(count)]
    return {
        "input_ids": np.concatenate(documents).astype(np.int64)[None],
        "position_ids": np.concatenate(list(map(np.arange, lengths)))[None],
        "cu_seq_lens_q": np.cumsum([0, *lengths], dtype=np.int32),
        "seq_idx": np.arange(len(lengths), dtype=np.int32).repeat(lengths)[None],
        # fla would work this out in every layer, by reading the device.
        "chunk_indices": np.array(chunks, dtype=np.int32),
    }


def _attend_within_documents(
    _module: object,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    _mask: None,
    *,
    scaling: float,
    cu_seq_lens_q: Tensor,
    document_lengths: list[int],
    **_others: object,
) -> tuple[Tensor, None]:
    """Causal attention, from [1, heads, rows, head_dim] to [1, rows, heads, head_dim]."""
    if has_flash_attention(query.device, query.dtype):
        rows = (each[0].transpose(0, 1) for each in (query, key, value))
        longest = max(document_lengths)
        output = torch.ops.aten._flash_attention_forward(
            *rows, cu_seq_lens_q, cu_seq_lens_q, longest, longest, 0.0, True, False, scale=scaling
        )
        return output[0][None], None
    documents = zip(*(each.split(document_lengths, 2) for each in (query, key, value)), strict=True)
    outputs = [
        F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scaling, enable_gqa=True)
        for q, k, v in documents
    ]
    return torch.cat([output.transpose(1, 2) for output in outputs], 1), None


@functools.cache
def has_flash_attention(device: torch.device, dtype: torch.dtype) -> bool:
    suits = device.type == "cuda" and dtype == torch.bfloat16
    built = torch.backends.cuda.is_flash_attention_available()
    return suits and built and torch.cuda.get_device_capability(device) >= (8, 0)


def _for_any_rows(forward: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """Call `forward` with a dynamic row count: one graph for all lengths, and no padding."""
    rows = [tensor.flatten(0, -2) for tensor in inputs]
    for tensor in rows:
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return forward(*rows).view(inputs[0].shape)
