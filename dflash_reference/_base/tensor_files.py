"""Writes safetensors files from pieces in host memory, with a checksum."""

import json
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from .files import write_blocks

_DTYPE_NAMES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}


class HostTensor(NamedTuple):
    shape: Sequence[int]
    pieces: Sequence[Tensor]  # of its flattened values, in order


def write_safetensors(path: Path, tensors: Mapping[str, HostTensor]) -> int:
    """Write a safetensors file, and return its CRC-32.

    The library's writer needs each tensor in one piece, and some of its releases copy them all, and
    hold the GIL until the file is written.
    """
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, (shape, pieces) in tensors.items():
        start, end = end, end + sum(piece.nbytes for piece in pieces)
        dtype = _DTYPE_NAMES[pieces[0].dtype]
        header[name] = {"dtype": dtype, "shape": list(shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    body = [piece.view(torch.uint8).numpy().data for _, each in tensors.values() for piece in each]
    return write_blocks(path, [len(text).to_bytes(8, "little"), text, *body])


def crc32_of(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**24):
            checksum = zlib.crc32(block, checksum)
    return checksum
