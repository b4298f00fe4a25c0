"""What another thread changes under a compile."""

import functools
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from . import race
from .support import Counting, Pause, X, compile_cold, while_parked

GAIN = 3


class Case(NamedTuple):
    name: str
    function: Callable[[Tensor], Tensor]
    change: Callable[[], object]


def cases() -> Iterator[Case]:
    """Each call makes them afresh. A function's result differs once its change is made."""
    items = {"gain": 3}
    yield Case("an item", lambda x: x * items["gain"], lambda: items.update(gain=5))
    yield Case("a global", lambda x: x * GAIN, lambda: globals().update(GAIN=GAIN + 1))
    cell = 3

    def set_cell() -> None:
        nonlocal cell
        cell = 5

    yield Case("a cell", lambda x: x * cell, set_cell)
    held = types.SimpleNamespace(gain=3, act=torch.relu, inner=lambda x: x + 1, kind=1)

    def setting(name: str, value: object) -> Callable[[], None]:
        return functools.partial(setattr, held, name, value)

    yield Case("an attribute", lambda x: x * held.gain, setting("gain", 5))
    yield Case("a new attribute", lambda x: x * hasattr(held, "new"), setting("new", 1))
    yield Case("a type", lambda x: x * isinstance(held.kind, int), setting("kind", "one"))
    yield Case("an operator", lambda x: held.act(x), setting("act", torch.tanh))
    yield Case("a function", lambda x: held.inner(x), setting("inner", lambda x: x + 2))
    held.a, held.b, held.c = torch.ones(2), torch.ones(2), torch.ones(2)
    yield Case("a shape", lambda x: x * len(held.a), setting("a", torch.ones(3)))
    yield Case("a dtype", lambda x: x.to(held.b.dtype), setting("b", torch.ones(2).double()))
    yield Case("requires_grad", lambda x: x * held.c.requires_grad, held.c.requires_grad_)
    longer, other = [1, 2], [1, 2]
    yield Case("a length", lambda x: x * len(longer), lambda: longer.append(3))
    yield Case("a list's item", lambda x: x * other[0], other.reverse)
    keyed, probed, lost, members = {"a": 1}, {"a": 1}, {"a": 2}, {"a"}
    yield Case("keys", lambda x: x * len(list(keyed)), lambda: keyed.update(b=2))
    yield Case("a new key", lambda x: x * ("b" in probed), lambda: probed.update(b=2))
    yield Case("a lost key", lambda x: x * lost.get("a", 1), lost.clear)
    yield Case("a set", lambda x: x * ("b" in members), lambda: members.add("b"))
    drops, swapped, hooked = nn.Dropout(1.0), nn.Sequential(nn.ReLU()), nn.ReLU()
    yield Case("training", lambda x: drops(x), drops.eval)
    yield Case("a submodule", lambda x: swapped(x), lambda: swapped.add_module("0", nn.Tanh()))
    add_hook = functools.partial(hooked.register_forward_hook, lambda _module, _inputs, y: y + 1)
    yield Case("a hook", lambda x: hooked(x), add_hook)


def is_right_after_a_change_in_the_backend(case: Case) -> bool:
    compiled = []

    def first_call(pause: Pause) -> None:
        compiled.append(torch.compile(case.function, backend=Counting(pause), fullgraph=True))
        compiled[0](X)

    while_parked(first_call, case.change)
    got, wanted = compiled[0](X), case.function(X)
    return got.dtype == wanted.dtype and torch.equal(got, wanted)


@race("stale_values", "kept the old value")
def values_change_under_a_compile() -> None:
    for case in cases():
        if case.name in ("an item", "training", "a function"):
            assert is_right_after_a_change_in_the_backend(case), f"{case.name} kept the old value"


def going_through(registry: dict[str, int], pause: Pause) -> None:
    for _ in registry:
        pause()


@race("restarts", "changed size during iteration")
def a_dict_grows_under_a_compile() -> None:
    registry = {"first": 1, "second": 2}

    def compile_(pause: Pause) -> None:
        assert torch.equal(compile_cold(lambda: going_through(registry, pause)), X + 1)

    while_parked(compile_, lambda: registry.update(third=3))


@race("export_restarts", "changed size during iteration")
def a_dict_grows_under_an_export() -> None:
    from torch.export import _trace

    model: nn.Module = nn.Sequential(nn.ReLU(), nn.Tanh())
    registry = {"first": 1, "second": 2}

    def export(pause: Pause) -> None:
        def go_through_a_registry(*args: Any, **kwargs: Any) -> Any:
            going_through(registry, pause)
            return original(*args, **kwargs)

        original = _trace._get_module_hierarchy
        _trace._get_module_hierarchy = go_through_a_registry
        assert torch.equal(torch.export.export(model, (X,)).module()(X), model(X))

    while_parked(export, lambda: registry.update(third=3))
