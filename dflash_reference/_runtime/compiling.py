"""How this package uses torch.compile."""

import contextlib
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

import torch

_GRAPHS_PER_THREAD = 8  # of one function: a few shapes, and room to spare


def compile_copy(function: Any, **options: Any) -> Callable[..., Any]:
    """Compile a copy: Dynamo counts graphs by code object, and earlier runs' must not count."""
    copy = FunctionType(
        function.__code__.replace(),
        function.__globals__,
        argdefs=function.__defaults__,
        closure=function.__closure__,
    )
    return torch.compile(copy, **options)  # type: ignore[no-any-return]


@contextlib.contextmanager
def compiler_settings(threads: int) -> Iterator[None]:
    """Shapes are static unless marked, so kernels do not depend on which thread compiled first.

    Too many graphs raise, where torch would go on eagerly.
    """
    import torch._functorch.config

    limit = _GRAPHS_PER_THREAD * threads
    with (
        torch._dynamo.config.patch(
            automatic_dynamic_shapes=False,
            recompile_limit=limit,
            accumulated_recompile_limit=limit,
            fail_on_recompile_limit_hit=True,
        ),
        # Norms and the gated activation are redone in backward, inside kernels that run anyway.
        torch._functorch.config.patch(ban_recompute_materialized_backward=False),
    ):
        yield
