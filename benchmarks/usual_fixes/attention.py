"""What it costs to give up compiled flex_attention for SDPA calls, with DFlash's mask."""

import functools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import flex_attention

from dflash_reference._drafters.masks import (
    Blocks,
    Visible,
    mask_function,
    tiled_mask,
    visible_keys,
)

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]

COLUMNS = ("Layer", "Attention", "ms", "Ratio to flex", "Peak GiB", "Difference")
BLOCKS_PER_CALL = (1, 32)
_REPEATS = 5
# cuDNN is left out, since it builds a plan for each length of keys.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]


class Shape(NamedTuple):
    context: int
    blocks: int
    block_size: int
    heads: int
    key_heads: int
    head_dim: int
    window: int


REFERENCE = Shape(16384, 1024, 32, 32, 8, 128, 2048)  # a drafter for Qwen3.6-27B
TOY = Shape(512, 64, 8, 4, 2, 16, 64)  # shows that the benchmark runs, and nothing else


def sdpa_by_blocks(visible: Visible, shape: Shape, blocks: int, dtype: torch.dtype) -> Attend:
    """Each call gets some blocks, and only the keys that they see. Masks are built beforehand."""
    rows, group = blocks * shape.block_size, shape.heads // shape.key_heads
    spans, masks = [], []
    for queries in torch.arange(len(visible.block_start), device=visible[0].device).split(rows):
        start, end = visible.context_start[queries].min(), visible.context_end[queries].max()
        spans.append(slice(int(start), int(end)))
        keys = torch.cat([torch.arange(start, end, device=queries.device), shape.context + queries])
        seen = mask_function(visible)(None, None, queries.repeat(group)[:, None], keys[None])
        # Without a mask, SDPA can use FlashAttention.
        masks.append(None if seen.all() else torch.where(seen, 0, -torch.inf).to(dtype))

    def runs(heads: Tensor) -> Iterator[Tensor]:
        context, slots = heads.split([shape.context, shape.blocks * shape.block_size], 2)
        for span, own in zip(spans, slots.split(rows, 2), strict=True):
            yield torch.cat([context[:, :, span], own], 2)

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        outputs, calls = [], zip(query.split(rows, 2), runs(key), runs(value), masks, strict=True)
        with sdpa_kernel(_KERNELS):
            for queries, keys, values, mask in calls:
                # Heads that share keys become rows, so the keys are not copied for each head.
                folded = queries.reshape(1, shape.key_heads, -1, shape.head_dim)
                output = F.scaled_dot_product_attention(folded, keys, values, mask)
                outputs.append(output.reshape(queries.shape))
        return torch.cat(outputs, 2)

    return attend


def _measure(attend: Attend, inputs: list[Tensor], upstream: Tensor) -> tuple[float, list[Tensor]]:
    """Return the median seconds, and the output and any gradients."""
    seconds = []
    for _ in range(1 + _REPEATS):
        start = time.perf_counter()
        results = [attend(*inputs)]
        if results[0].requires_grad:
            results += torch.autograd.grad(results[0], inputs, upstream)
        if upstream.is_cuda:
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:]), [result.detach().cpu() for result in results]


def _distance(found: Tensor, expected: Tensor) -> Tensor:
    return (found.float() - expected.float()).norm() / expected.float().norm()


def compare(shape: Shape, device: torch.device) -> Iterator[tuple[str, ...]]:
    """Forward and backward on a GPU. On a CPU, flex_attention has no backward."""
    on_gpu = device.type == "cuda"
    # In bfloat16, a context key's gradient is rounded once for each call that sees it.
    dtype, tolerance = (torch.bfloat16, 0.05) if on_gpu else (torch.float32, 1e-4)
    torch.manual_seed(0)
    anchors = (torch.randperm(shape.context - 1)[: shape.blocks] + 1).sort().values.to(device)
    blocks, slots = Blocks(anchors, anchors * 0, anchors), shape.blocks * shape.block_size
    sizes = [(shape.heads, slots)] * 2 + [(shape.key_heads, shape.context + slots)] * 2
    upstream, *inputs = (
        torch.randn(1, *size, shape.head_dim, device=device, dtype=dtype, requires_grad=on_gpu)
        for size in sizes
    )
    flex, all_agree = torch.compile(flex_attention, dynamic=False, fullgraph=True), True
    for layer, window in (("Full", None), ("Sliding", shape.window)):
        visible, baseline = visible_keys(blocks, shape.block_size, shape.context, window), None
        for count in (None, *BLOCKS_PER_CALL):
            if count is None:
                name, mask = "Compiled flex_attention", tiled_mask(visible, shape.context)
                attend = functools.partial(flex, block_mask=mask, enable_gqa=True)
            else:
                name = f"SDPA, {count} block{'s' * (count > 1)} a call"
                attend = sdpa_by_blocks(visible, shape, count, dtype)
            if on_gpu:
                torch.cuda.empty_cache()
                torch.cuda.reset_peak_memory_stats()
            seconds, results = _measure(attend, inputs, upstream.detach())
            baseline = baseline or (seconds, results)
            worst = float(torch.stack(list(map(_distance, results, baseline[1]))).max())
            peak = f"{torch.cuda.max_memory_allocated() / 2**30:.1f}" if on_gpu else "-"
            ratio = seconds / baseline[0]
            yield layer, name, f"{seconds * 1e3:.1f}", f"{ratio:.1f}", peak, f"{worst:.1e}"
            all_agree &= worst <= tolerance
    if not all_agree:
        raise AssertionError(f"a difference from flex_attention is above {tolerance}")
