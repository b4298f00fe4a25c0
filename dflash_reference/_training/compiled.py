"""How the drafter's layers run: what is compiled, and the few shapes that it is compiled for."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .._model.drafter import run_layer
from .._model.layers import attend
from .._model.masks import TILE
from .plan import Plan


class LayerRunner:
    """Shared by all drafter threads, with no lock around its compiled calls."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._longest = _round_up(plan.longest_sample, TILE)
        self._compiles = plan.compile_layers or plan.drafter_devices[0].type == "cuda"
        self.run: Callable[..., Tensor] = _checkpointed if plan.config.checkpointing else run_layer
        if plan.compile_layers:
            self.run = _compile(self.run)
        elif self._compiles:  # uncompiled flex_attention builds all the scores
            self.run = functools.partial(self.run, attend=_compile(attend))

    def padded_shape(self, length: int, anchors: int) -> tuple[int, int]:
        """Context rows and blocks to pad a sample to: whole tiles, doubling, one shape a length."""
        if not self._compiles:
            return length, anchors
        length = min(max(2 ** (length - 1).bit_length(), TILE), self._longest)
        blocks_per_tile = TILE // math.gcd(TILE, self._plan.drafter.block_size)
        return length, _round_up(min(self._plan.anchors, length), blocks_per_tile)

    @contextlib.contextmanager
    def compiler_settings(self) -> Iterator[None]:
        """Static shapes, so that the kernels do not depend on which thread compiled first.

        Each thread may compile each shape. Going past that raises, where torch would go on eagerly.
        """
        if not self._compiles:
            yield
            return
        shapes = {self.padded_shape(len(sample), 0) for sample in self._plan.samples}
        limit = 2 * len(shapes) * len(self._plan.drafter_devices)
        with torch._dynamo.config.patch(
            automatic_dynamic_shapes=False,
            recompile_limit=limit,
            accumulated_recompile_limit=limit,
            fail_on_recompile_limit_hit=True,
        ):
            yield


def _checkpointed(*args: Any, **kwargs: Any) -> Tensor:
    # The layers draw no random numbers, and restoring the generator would rewind other threads.
    output: Tensor = checkpoint(
        run_layer, *args, use_reentrant=False, preserve_rng_state=False, **kwargs
    )
    return output


def _compile(function: Any) -> Callable[..., Tensor]:
    """Compile a copy: Dynamo counts graphs by code object, and earlier runs' must not count."""
    code = function.__code__.replace()
    return torch.compile(FunctionType(code, function.__globals__, argdefs=function.__defaults__))


def _round_up(number: int, multiple: int) -> int:
    return math.ceil(number / multiple) * multiple
