"""Dynamo's config, stances and other scoped settings."""

import contextvars
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..interleaving import PATIENCE, spawn
from . import race
from .support import Counting, Pause, X, first_in_first_out, no_pause, while_parked


def limit_in_a_worker() -> int:
    # A free-threaded Python starts a thread in a copy of its parent's context.
    run = contextvars.Context().run
    return int(spawn(run, lambda: torch._dynamo.config.recompile_limit).result(PATIENCE))


def with_patched_limit(pause: Pause) -> int:
    with torch._dynamo.config.patch(recompile_limit=3):
        pause()
        return torch._dynamo.config.recompile_limit


@race("config", "missed a start-up setting|saw another thread's config.patch")
def start_up_and_scoped_settings() -> None:
    from torch._dynamo import config

    config.recompile_limit = 40
    assert limit_in_a_worker() == 40, "a worker missed a start-up setting"
    seen = while_parked(with_patched_limit, lambda: config.recompile_limit)
    assert seen == 40, "saw another thread's config.patch"
    with config.patch(recompile_limit=5):
        assert (config.recompile_limit, limit_in_a_worker()) == (5, 40)
    assert (config.recompile_limit, limit_in_a_worker()) == (40, 40)


def warm_function() -> Callable[[], bool]:
    """Return a function that tells whether a compiled call ran compiled."""
    backend = Counting()
    compiled = torch.compile(lambda x: x + 1, backend=backend)
    compiled(X)

    def runs_compiled() -> bool:
        before = len(backend.runs)
        compiled(X)
        return len(backend.runs) > before

    return runs_compiled


@race("stance", "ran eagerly")
def warm_call_beside_force_eager() -> None:
    runs_compiled = warm_function()

    def in_block(pause: Pause) -> None:
        with torch.compiler.set_stance("force_eager"):
            pause()
            assert not runs_compiled()

    @torch.compiler.set_stance("force_eager")  # type: ignore[untyped-decorator]
    def decorated(pause: Pause) -> None:
        pause()
        assert not runs_compiled()

    for parked_work in (in_block, decorated):
        assert while_parked(parked_work, runs_compiled), "ran eagerly"
        first_in_first_out(parked_work, parked_work)
        assert runs_compiled()


@race("stance", "wrong value|skip_guard_eval_unsafe")
def new_argument_beside_skipped_guards() -> None:
    scale = torch.compile(lambda x, factor: x * len(factor), backend="eager")
    scale(X, "a")

    def skipping(pause: Pause) -> None:
        pauses = [pause, no_pause]
        parked = torch.compile(lambda x: x + 1, backend=Counting(on_run=lambda: pauses.pop()()))
        parked(X)
        with torch.compiler.set_stance(skip_guard_eval_unsafe=True):
            parked(X)

    assert torch.equal(while_parked(skipping, lambda: scale(X, "abc")), X * 3), "wrong value"


@race("graph_break_flag", "Unsupported")
def graph_break_beside_a_strict_region() -> None:
    def strict(pause: Pause) -> None:
        with torch._dynamo.error_on_graph_break(True):
            pause()

    def function(x: Tensor) -> Any:
        torch._dynamo.graph_break()
        return x + 1

    compiled = torch.compile(function, backend="eager")
    assert torch.equal(while_parked(strict, lambda: compiled(X)), X + 1)
