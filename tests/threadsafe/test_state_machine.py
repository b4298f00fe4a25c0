"""Any order of enabling, disabling, nesting and failing leaves torch patched or as it was."""

import contextlib
import threading

import pytest
import torch
from hypothesis import Phase, settings, strategies
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from torch.fx.experimental.proxy_tensor import make_fx

import torch_threadsafe_compile as library
from tests.harness import PATIENCE, Gate, spawn, spawn_until
from torch_threadsafe_compile._mechanisms import threads
from torch_threadsafe_compile._proof.races.support import (
    Pausing,
    X,
    compile_cold,
    export,
    traced_modules,
)

from .support import fresh, snapshot, states

TRACERS = [traced_modules, compile_cold, export, lambda pause: make_fx(Pausing(pause))(X)]
SKIPS = strategies.sets(strategies.sampled_from(["fx_math", "config", "stance"]), max_size=1)


class Interrupted(Exception):
    pass


def interrupt():
    raise Interrupted


class Users(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.stock, self.parked = snapshot(), None
        self.users = []  # oldest first: each one's `with` block, if any, and its skips

    @rule(skip=SKIPS)
    def enable(self, skip):
        library.enable(strict=True, skip=skip)
        self.users.append((None, skip))

    @precondition(lambda self: not self.users or self.users[-1][0] is None)
    @rule()
    def disable(self):
        library.disable()
        del self.users[-1:]

    @rule(skip=SKIPS)
    def enter_a_block(self, skip):
        block = contextlib.ExitStack()
        block.enter_context(library.enabled(strict=True, skip=skip))
        self.users.append((block, skip))

    @precondition(lambda self: any(block for block, _ in self.users))
    @rule(data=strategies.data(), by_exception=strategies.booleans())
    def leave_any_block(self, data, by_exception):
        places = [place for place, (block, _) in enumerate(self.users) if block]
        block, _ = self.users.pop(data.draw(strategies.sampled_from(places)))
        with contextlib.suppress(Interrupted), block:
            if by_exception:
                interrupt()

    @rule()
    def enable_with_a_wrong_name(self):
        with pytest.raises(ValueError, match="no patch named"):
            library.enable(skip=["nonsense"])

    @precondition(lambda self: not self.parked)
    @rule(tracer=strategies.sampled_from(TRACERS))
    def fail_inside_a_trace(self, tracer):
        torch._dynamo.reset()
        with pytest.raises((Interrupted, torch._dynamo.exc.BackendCompilerFailed)):
            tracer(interrupt)

    @precondition(lambda self: self.users and not self.parked)
    @rule(tracer=strategies.sampled_from(TRACERS))
    def park_a_trace(self, tracer):
        torch._dynamo.reset()
        gate = Gate()
        self.parked = gate, spawn_until(gate, tracer, gate.park)
        assert not self.parked[1].done()

    @precondition(lambda self: self.parked)
    @rule()
    def finish_the_trace(self):
        (gate, future), self.parked = self.parked, None
        gate.open()
        future.result(PATIENCE)

    @invariant()
    def other_threads_see_no_trace(self):
        def look():
            flags = torch.compiler.is_compiling(), torch.fx._symbolic_trace.is_fx_symbolic_tracing()
            return flags, type(Pausing()(X))

        assert look() == spawn(look).result(PATIENCE) == ((False, False), torch.Tensor)

    @precondition(lambda self: not self.parked)
    @invariant()
    def torch_is_as_its_users_asked(self):
        for thread in set(threading.enumerate()) - {threading.current_thread(), *threads.helpers}:
            thread.join(PATIENCE)  # a skip waits for them
        skipped = {name for name, it in library.status().items() if it["state"] == "skipped"}
        assert skipped == set().union(*(skip for _, skip in self.users))
        assert (states() == {"disabled"}) == (snapshot() == self.stock) == (not self.users)

    def teardown(self):
        if self.parked:
            self.finish_the_trace()
        for block, _ in reversed(self.users):
            block.close() if block else library.disable()
        assert snapshot() == self.stock


@fresh
def test_users_and_traces_in_any_order():
    with library.enabled():
        for tracer in TRACERS:  # their first use adds wrappers of torch's own
            spawn(tracer, lambda: None).result(PATIENCE)
    quick = settings(
        max_examples=15,
        stateful_step_count=15,
        derandomize=True,
        phases=[Phase.generate],
        database=None,
        deadline=None,
    )
    run_state_machine_as_test(Users, settings=quick)
