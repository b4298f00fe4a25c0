"""A compile starts again for what other threads change under it, and for nothing else."""

import itertools
import logging
import threading

import pytest
import torch
import torch._dynamo
from torch import nn
from torch._dynamo.comptime import comptime
from torch.utils import _pytree

import torch_threadsafe_compile as library
from torch_threadsafe_compile._mechanisms import restarts
from torch_threadsafe_compile._proof.interleaving import PATIENCE, spawn
from torch_threadsafe_compile._proof.races.changes import (
    cases,
    is_right_after_a_change_in_the_backend,
)
from torch_threadsafe_compile._proof.races.support import Counting, X, keep_cuda_stand_in_alive

from .support import fresh, library_log


def start(*, with_company=True):
    keep_cuda_stand_in_alive()
    library.enable(strict=True)
    logging.getLogger("torch_threadsafe_compile").setLevel(logging.DEBUG)
    if with_company:
        spawn(threading.Event().wait)
    return library_log()


def in_another_thread(change):
    return lambda *_: spawn(change).result(PATIENCE)


@fresh
def test_each_kind_of_value_changes_while_the_backend_runs():
    log = start()
    assert [case.name for case in cases() if not is_right_after_a_change_in_the_backend(case)] == []
    assert "L['items']['gain'] changed" in log.getvalue()
    assert "runs eagerly" not in log.getvalue()


@fresh
def test_a_value_changes_and_changes_back_during_the_trace():
    start()
    held, gains = nn.Module(), iter([5, 3, 3, 3])
    held.gain = 3
    step = in_another_thread(lambda: setattr(held, "gain", next(gains)))

    def at_trace_time(_context):
        step()

    def scale(x):
        comptime(at_trace_time)
        x = x * held.gain
        comptime(at_trace_time)
        return x

    assert torch.equal(torch.compile(scale, backend="eager")(X), X * 3)


@fresh
def test_the_call_itself_runs_a_graph_that_fits_its_closure():
    start()
    weights = torch.ones(2)

    def replace():
        nonlocal weights
        weights = torch.ones(3)

    backend = Counting(on_compile=in_another_thread(replace))
    assert torch.compile(lambda x: weights.sum() / len(weights), backend=backend)(X) == 1


@fresh
def test_a_value_changes_while_guards_are_built():
    start()
    manager = torch._dynamo.guards.CheckFunctionManager
    finish, gains = manager.compile_check_fn, {"gain": 3}

    def change_first(*args):
        in_another_thread(lambda: gains.update(gain=5))()
        return finish(*args)

    manager.compile_check_fn = change_first
    assert torch.equal(torch.compile(lambda x: x * gains["gain"], backend="eager")(X), X * 5)


@fresh
def test_a_value_that_never_stops_changing():
    log = start()
    torch._dynamo.config.accumulated_recompile_limit = 2
    held, moving = nn.Module(), [True]
    held.step = 0

    def bump():
        held.step += bool(moving)

    backend = Counting(on_compile=in_another_thread(bump))
    compiled = torch.compile(lambda x: x + held.step, backend=backend, fullgraph=True)
    for _ in range(5):
        assert torch.equal(compiled(X), X + held.step)
    assert (len(backend.compiles), backend.runs) == (2 * restarts.ATTEMPTS, [])
    assert log.getvalue().count("runs eagerly") == 1

    moving.clear()
    while not backend.runs:  # the pause is as long as the last attempts took
        assert torch.equal(compiled(X), X + held.step)
    assert len(backend.compiles) == 2 * restarts.ATTEMPTS + 1


@fresh
def test_what_the_graph_does_not_depend_on_may_change():
    log = start()
    state, numbers = {"gain": 3, "unread": 0, "weight": torch.ones(4)}, itertools.count(1)

    def change():
        state.update({f"key {next(numbers)}": 0, "unread": 1, "weight": torch.zeros(4)})

    backend = Counting(on_compile=in_another_thread(change))
    compiled = torch.compile(lambda x: x * state["gain"] + state["weight"], backend=backend)
    assert torch.equal(compiled(X), X * 3)
    assert (len(backend.compiles), log.getvalue()) == (1, "")


@fresh
def test_a_dict_that_grows_whenever_dynamo_goes_through_it():
    log = start()
    gains, cache = {"first": 3, "second": 4}, torch._dynamo.variables.lazy.LazyCache
    initialize = cache.__init__

    def grow_first(self, value, source):
        if value is gains["first"]:
            in_another_thread(lambda: gains.update({f"key {len(gains)}": 0}))()
        initialize(self, value, source)

    cache.__init__ = grow_first
    assert torch.equal(torch.compile(lambda x: x * gains["first"], backend="eager")(X), X * 3)
    assert len(gains) > 2
    assert log.getvalue() == ""


@fresh
def test_the_compilers_own_changes_start_nothing_again():
    log = start()
    model = nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d())
    torch.compile(model, backend="eager")(X).sum().backward()
    optimizer = torch.optim.Adam(model.parameters())

    def step():
        fresh_states = len(optimizer.state)
        type(optimizer).step.__wrapped__(optimizer)
        return fresh_states

    torch.compile(step, backend="eager")()

    def register_as_an_import_would():
        node = type("Node", (), {"__module__": "torch._inductor.late"})
        _pytree.register_pytree_node(node, lambda _: ([], None), lambda *_: node())

    backend = Counting(on_compile=register_as_an_import_would)
    torch.compile(lambda x: _pytree.tree_map(torch.sin, [x]), backend=backend)(X)

    def freeze_and_discard(_graph, _inputs):
        from torch._inductor.freezing import invalidate_eager_modules

        invalidate_eager_modules()
        return lambda *_: (X,)

    frozen = nn.Sequential(nn.Linear(4, 4))
    with torch.no_grad(), torch._inductor.config.patch(freezing=True):
        torch.compile(frozen, backend=freeze_and_discard)(X)
    assert log.getvalue() == ""


@fresh
def test_a_single_thread_compiles_once_whatever_its_backend_changes():
    start(with_company=False)
    gains = {"gain": 3}
    backend = Counting(on_compile=lambda: gains.update(gain=5))
    torch.compile(lambda x: x * gains["gain"], backend=backend)(X)
    assert len(backend.compiles) == 1


@fresh
def test_errors_that_no_change_accounts_for_are_raised():
    start()
    for error, compiles in ((ValueError("mine"), 1), (KeyError("mine"), 2)):

        def fail(error=error):
            raise error

        backend = Counting(on_compile=fail)
        with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match="mine"):
            torch.compile(lambda x: x + 1, backend=backend)(X)
        assert len(backend.compiles) == compiles


@fresh
def test_a_watcher_starts_the_compile_again():
    log = start()
    reports = iter(["the dtype changed", None])
    restarts.watchers.append(lambda: lambda: next(reports))
    backend = Counting()
    compiled = torch.compile(lambda x: x + 1, backend=backend)
    compiled(X), compiled(X)
    assert (len(backend.compiles), len(backend.runs)) == (2, 2)
    assert "the dtype changed" in log.getvalue()
