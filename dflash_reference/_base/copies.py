"""Checks copies between devices, and routes them through the host where they are corrupt.

On PCIe hosts with IOMMU or ACS, a direct copy between two GPUs can return zeros with no error.
"""

import contextlib
import itertools
import logging
import secrets
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from .devices import gpus_among
from .errors import InputError

_log = logging.getLogger(__name__)

REMEDY = "That is slower. To fix the machine, turn off IOMMU and PCIe ACS in its firmware."
_BYTES = (12, 2**24)  # small and large copies take different paths in the driver

Pair = tuple[torch.device, torch.device]  # source and destination

_corrupt: set[Pair] = set()  # a fact about the machine, so it holds for the whole process


def random_data(count: int, seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(1, 256, (count,), dtype=torch.uint8, generator=generator)


def check_copies(pairs: Iterable[Pair]) -> None:
    """Send random data over each pair, and compare on the host. `safe_copies` avoids bad ones."""
    pairs = [pair for pair in dict.fromkeys(pairs) if pair[0] != pair[1] and pair not in _corrupt]
    for gpu in gpus_among(itertools.chain(*pairs)):
        if not _arrives(gpu, gpu):
            raise InputError(f"copies between the host and {gpu} are corrupt: use another GPU")
    if found := [pair for pair in pairs if len(gpus_among(pair)) == 2 and not _arrives(*pair)]:
        _corrupt.update(found)
        names = ", ".join(f"{source} to {destination}" for source, destination in found)
        _log.warning(
            "Direct copies from %s are corrupt, so they go through the host. %s", names, REMEDY
        )


def _arrives(source: torch.device, destination: torch.device) -> bool:
    # New data each time, or memory that the allocator hands out again could hold the right bytes.
    sent = [random_data(count, secrets.randbits(32)) for count in _BYTES]
    return all(data.to(source).to(destination).cpu().equal(data) for data in sent)


@contextlib.contextmanager
def safe_copies() -> Iterator[None]:
    """Route this thread's copies over corrupt pairs through the host. With none, it is free."""
    with _ThroughHost() if _corrupt else contextlib.nullcontext():  # type: ignore[no-untyped-call]
        yield


class _ThroughHost(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.ops.aten.copy_.default:
            args = args[0], _staged(args[1], args[0].device), *args[2:]
        elif func is torch.ops.aten._foreach_copy_.default:
            sources = list(map(_staged, args[1], [each.device for each in args[0]]))
            args = args[0], sources, *args[2:]
        elif func is torch.ops.aten._to_copy.default:
            args = (_staged(args[0], kwargs.get("device")),)
        elif func.overloadpacket is torch.ops.aten.to:  # inference mode does not decompose it
            with self:
                return func.decompose(*args, **kwargs)
        return func(*args, **kwargs)


def _staged(tensor: Tensor, destination: torch.device | None) -> Tensor:
    if (tensor.device, destination) not in _corrupt:
        return tensor
    # A direct copy would have waited for both devices' current streams.
    torch.cuda.current_stream(tensor.device).wait_stream(torch.cuda.current_stream(destination))
    return tensor.cpu()
