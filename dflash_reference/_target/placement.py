"""Where a target's weights lie: on one device, or spread over several GPUs and the host."""

import contextlib
import dataclasses
import itertools
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import accelerate
import torch

from .._base.copies import check_copies, safe_copies
from .._base.devices import GIB, gpus_among, resolve_device, resolve_dtype
from .._drafters.backbone import EmbedAndHead
from .._settings.decoding import DeviceSettings
from .adapters import load_adapter, merge_adapter
from .info import TargetInfo, loading_target
from .weights import bit_sums, dense_embedding, dense_head

_log = logging.getLogger(__name__)

_USABLE = 0.9  # of a GPU's free memory: the rest goes to kernels and fragmentation
_BITS = {"fp8": 8, "fbgemm_fp8": 8, "eetq": 8, "mxfp4": 4, "nvfp4": 4}


@dataclass(frozen=True)
class Placement:
    device: torch.device  # where token ids go in, and hidden states and logits come out
    dtype: torch.dtype
    # If it is spread: the bytes of weights that each GPU may hold. The host takes the rest.
    budgets: Mapping[torch.device, int] = dataclasses.field(default_factory=dict)

    @property
    def devices(self) -> list[torch.device]:
        """The devices that run layers."""
        return list(self.budgets) or [self.device]

    def load(self, info: TargetInfo) -> Any:
        """Load the weights, apply any adapter, and spread them by transformers' own placement."""
        limits: dict[Any, int] = {gpu.index: size for gpu, size in self.budgets.items()}
        limits["cpu"] = 2**60  # never to disk
        merges = info.adapter and not info.quantization
        where: dict[str, Any] = {"device_map": {"": self.device}}
        if self.budgets:
            check_copies(itertools.product(self.budgets, self.budgets))
            where = {} if merges else {"device_map": "auto", "max_memory": limits}
        model = info.load_model(dtype=self.dtype, **where)
        if info.adapter:
            load_adapter(model, info.adapter)
        if merges:
            model.unmerged_bit_sums = bit_sums(model)  # merging rounds differently on each device
            merge_adapter(model)
        if merges and self.budgets:
            layers = list(model._no_split_modules or ())
            device_map = accelerate.infer_auto_device_map(model, limits, layers)
            accelerate.dispatch_model(
                model, device_map, skip_keys=model._skip_keys_device_placement
            )
        if self.budgets:
            model.register_forward_pre_hook(_begin_safe_copies)
            model.register_forward_hook(_end_safe_copies, always_call=True)
        return model

    def embed_and_head(self, model: Any) -> EmbedAndHead:
        """Return both as dense tensors on `device`."""
        config, where = model.config.get_text_config(), (self.device, self.dtype)
        embedding = dense_embedding(model.get_input_embeddings(), config.vocab_size, *where)
        head = dense_head(model.get_output_embeddings(), embedding.shape[1], *where)
        return EmbedAndHead(embedding, *head)


def _begin_safe_copies(model: Any, _inputs: object) -> None:
    model.copies = contextlib.ExitStack()
    model.copies.enter_context(safe_copies())


def _end_safe_copies(model: Any, _inputs: object, _output: object) -> None:
    model.copies.close()


def weight_bytes(info: TargetInfo, dtype: torch.dtype) -> int:
    """Estimate what the loaded weights take. A quantization that is not known counts as dense."""
    quantization = info.quantization
    bits = quantization.get("bits") or _BITS.get(quantization.get("quant_method", ""))
    bits = (
        4 if quantization.get("load_in_4bit") else 8 if quantization.get("load_in_8bit") else bits
    )
    size = 0.0
    with loading_target(info.name):
        for name, weight in info.skeleton().named_parameters():
            is_packed = bits and weight.dim() > 1 and not re.search("embed|lm_head", name)
            size += weight.numel() * ((bits + 0.25) / 8 if bits and is_packed else dtype.itemsize)
    return int(size)


def room_on(gpu: torch.device, reserved: int, most_gib: float | None) -> int:
    """Return the bytes of weights that fit beside `reserved`, within --target-gib."""
    if most_gib or gpu.index >= torch.cuda.device_count():  # a dry run may name an absent GPU
        return int((most_gib or 2**30) * GIB)
    free, total = torch.cuda.mem_get_info(gpu)
    allowed = total * torch.cuda.get_per_process_memory_fraction(gpu)
    free = min(free + torch.cuda.memory_reserved(gpu), int(allowed)) - torch.cuda.memory_allocated(
        gpu
    )
    return max(int(_USABLE * free) - reserved, 0)


def place(
    size: int,
    devices: Sequence[torch.device],
    dtype: torch.dtype,
    room: Callable[[torch.device], int],
) -> list[Placement]:
    """Place a copy of `size` bytes on each device, or on each run of GPUs that can hold one."""
    rooms = {gpu: room(gpu) for gpu in gpus_among(devices)}
    # With no room at all, memory runs out for another reason, which spreading would only hide.
    if all(size <= each for each in rooms.values()) or not any(rooms.values()):
        return [Placement(device, dtype) for device in devices]
    groups: list[dict[torch.device, int]] = [{}]
    for gpu in filter(rooms.get, rooms):
        if sum(groups[-1].values()) >= size:
            groups.append({})
        groups[-1][gpu] = rooms[gpu]
    if len(groups) > 1 and sum(groups[-1].values()) < size:
        spare = groups.pop()
        groups[-1] |= spare
    if (excess := size - sum(groups[0].values())) > 0:
        _log.warning(
            "%.3g of the target's %.3g GiB stay in host memory and are copied in for every pass, "
            "which is slow. Add GPUs, use a quantized target, or raise --target-gib.",
            *(excess / GIB, size / GIB),
        )
    elif spread := [" and ".join(map(str, group)) for group in groups if len(group) > 1]:
        _log.info(
            "The target's %.3g GiB are spread over %s.", size / GIB, "; and over ".join(spread)
        )
    is_whole = [len(group) == 1 and excess <= 0 for group in groups]
    return [
        Placement(next(iter(group)), dtype, {} if whole else group)
        for group, whole in zip(groups, is_whole, strict=True)
    ]


def place_for_decoding(info: TargetInfo, settings: DeviceSettings, reserved: int = 0) -> Placement:
    """Place one copy on --device, or by default on as many GPUs as it needs."""
    device = resolve_device(settings.device)
    dtype = resolve_dtype(settings.dtype, device)
    if device.type == "cpu":
        return Placement(device, dtype)
    size = weight_bytes(info, dtype)

    def room(gpu: torch.device) -> int:
        return room_on(gpu, reserved * (gpu == device), settings.target_gib)

    needs_more = settings.device is None and size > room(device)
    every = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    return place(size, every if needs_more else [device], dtype, room)[0]
