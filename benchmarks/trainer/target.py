"""The target's forward pass, against transformers' own with the same kernels."""

import functools
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from common import ON_GPU, SIZE, hybrid_target, seconds_per_call
from table import print_head, print_row

from dflash_reference._concurrency.compiling import compiler_settings
from dflash_reference._target import kernels as bindings
from dflash_reference._target.taps import TapReader, make_fuser


def compare_targets(ceiling: float, folder: Path) -> None:
    target, taps = hybrid_target(folder), SIZE.drafter.target_layer_ids
    reader = TapReader(target, taps, with_final=False, fuse=make_fuser() if ON_GPU else None)
    matrices = [
        sum(weight.numel() for weight in layer.parameters() if weight.dim() == 2)
        for layer in target.layers
    ]
    ids = np.random.default_rng(0).integers(
        SIZE.drafter.vocab_size, size=SIZE.tokens, dtype=np.int32
    )
    print_head(
        f"Target: {SIZE.tokens:,} tokens a pass. Work is the weights' products in the layers run",
        *("Pass", "Documents", "Tokens/s", "Over transformers", "Share of bf16 rate"),
    )

    @torch.no_grad()
    def plain() -> None:
        rows = torch.from_numpy(ids).to(target.device, torch.long).view(4, -1)
        target.model.model(rows, output_hidden_states=True, use_cache=False)

    def report(name: str, documents: int, seconds: float, layers: int) -> None:
        share = 2 * sum(matrices[:layers]) * SIZE.tokens / seconds / ceiling
        rates = f"{SIZE.tokens / seconds:,.0f}", f"{baseline / seconds:.2f}", f"{share:.1%}"
        print_row(name, f"{documents} of {SIZE.tokens // documents:,}", *rates)

    def report_ours(name: str, documents: int) -> None:
        work = functools.partial(reader.read, np.split(ids, documents))
        report(name, documents, _time(work), max(taps) + 1)

    baseline = _time(plain)
    report("transformers", 4, baseline, len(matrices))
    with compiler_settings(threads=1):
        for documents in (4, 1, 32):
            report_ours("Ours", documents)
        if ON_GPU and reader.packs:
            with mock.patch.object(
                target.info.modeling, "causal_conv1d_fn", bindings.STAND_INS["causal_conv1d_fn"]
            ):
                report_ours("Ours, with fla's convolution", 4)


def _time(work: Callable[[], object]) -> float:
    return seconds_per_call(work, calls=2, warm_ups=1)
