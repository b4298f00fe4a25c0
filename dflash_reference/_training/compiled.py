"""Which parts of the drafter's step are compiled."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .._model.drafter import Drafter
from .._model.layers import KeysValues, Layer, attend
from .._model.loss import Sweep, sweep_logits
from .._runtime.compiling import compile_copy

# The mode "reduce-overhead", without partitions. With them, the parts of the mask that only
# backward reads stay at the caller's addresses, and it is recorded anew whenever those change.
_CUDA_GRAPHS = {"triton.cudagraphs": True, "graph_partition": False}


class StepFunctions:
    """Shared by all drafter threads, with no lock around its compiled calls."""

    def __init__(
        self,
        *,
        compiled: bool,
        on_gpu: bool,
        checkpointing: bool = False,
        cuda_graphs: bool = False,
    ) -> None:
        self.cuda_graphs = cuda_graphs
        self.context: Callable[..., list[KeysValues]] = _padded_context
        self.layer: Callable[..., Tensor] = _checkpointed if checkpointing else Layer.forward
        self.sweep: Sweep = sweep_logits
        if compiled:
            self.context = compile_copy(self.context)
            self.layer = compile_copy(self.layer, options=_CUDA_GRAPHS if cuda_graphs else None)
            # An online softmax takes two exponentials for each logit, and is then bound by those.
            sweep = compile_copy(sweep_logits, options={"online_softmax": False})
            self.sweep = functools.partial(_for_any_rows, sweep)
        elif on_gpu:  # uncompiled flex_attention builds all the scores
            self.layer = functools.partial(self.layer, attend=compile_copy(attend))


def _padded_context(
    drafter: Drafter, taps: Tensor, positions: Tensor, rows: int
) -> list[KeysValues]:
    """Attention skips empty tiles, so one length of keys serves every pack at almost no cost."""
    padding = (0, 0, 0, rows - taps.shape[0])
    return [
        (F.pad(keys, padding).contiguous(), F.pad(values, padding).contiguous())
        for keys, values in drafter.context(taps, positions)
    ]


def _checkpointed(*args: Any, **kwargs: Any) -> Tensor:
    # The layers draw no random numbers, so there is no state to restore.
    output: Tensor = checkpoint(
        Layer.forward, *args, use_reentrant=False, preserve_rng_state=False, **kwargs
    )
    return output


def _for_any_rows(sweep: Sweep, in_fp8: bool, logits: Tensor, wanted: Tensor | None) -> Any:
    for matrix in (logits, wanted):
        if matrix is not None:
            torch._dynamo.mark_dynamic(matrix, 0)
    return sweep(in_fp8, logits, wanted)
