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
from .._model.loss import Errors, softmax_errors
from .._runtime.compiling import compile_copy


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
        self.errors: Errors = softmax_errors
        if compiled:
            self.context = compile_copy(self.context)
            self.layer = compile_copy(self.layer, mode="reduce-overhead" if cuda_graphs else None)
            self.errors = functools.partial(_for_any_rows, compile_copy(softmax_errors))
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
    # The layers draw no random numbers, and restoring the generator would rewind other threads.
    output: Tensor = checkpoint(
        Layer.forward, *args, use_reentrant=False, preserve_rng_state=False, **kwargs
    )
    return output


def _for_any_rows(errors: Errors, logits: Tensor, labels: Tensor, in_fp8: bool) -> Any:
    torch._dynamo.mark_dynamic(logits, 0)
    torch._dynamo.mark_dynamic(labels, 0)
    return errors(logits, labels, in_fp8)
