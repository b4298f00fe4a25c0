"""The `check_threads` pytest fixture, which tests your own code in threads.

pytest loads this in every run, so it imports torch only once the fixture is used.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, Protocol, TypeVar

import pytest

__all__ = ["CheckThreads", "check_threads"]

_T = TypeVar("_T")
_GRACE_SECONDS = 1.0  # for a thread that the test has freed to end


class CheckThreads(Protocol):
    """The type of the `check_threads` fixture."""

    def __call__(
        self,
        function: Callable[..., _T],
        /,
        *args: Any,
        threads: int = 4,
        timeout: float | None = None,
        rtol: float | None = None,
        atol: float | None = None,
    ) -> _T: ...


@pytest.fixture
def check_threads(request: pytest.FixtureRequest) -> Iterator[CheckThreads]:
    """check_threads(function, *args, threads=4, timeout=None, rtol=None, atol=None)

    Call `function(*args)` serially, beside a parked trace, export and compile, and in `threads`
    threads from a cold compile cache. Return the serial result. Raise `AssertionError` if a thread
    raises, returns something else, falls back to eager, or is not done after `timeout` seconds.

    An error in the serial runs is raised as it is, and they have no timeout. If a thread is still
    stuck when the test ends, pytest stops, since it may hold locks that later tests need. Graphs
    that run in threads which `function` starts are not counted. Give it keywords with
    `functools.partial`.

    A result may be any nest of tensors, arrays, mappings, sequences, dataclasses, plain objects and
    values that `==` compares, such as a transformers `ModelOutput` with its cache. It is copied as
    the call returns. An object without `==` is compared by its Python attributes, so return the
    contents of one that keeps them in C. Python floats get float32's tolerances, integers are
    exact, and NaN equals NaN.

    This empties Dynamo's cache, but not Inductor's on disk: to lower each graph anew, set
    TORCHINDUCTOR_FX_GRAPH_CACHE=0 and TORCHINDUCTOR_AUTOGRAD_CACHE=0. It turns the library neither
    on nor off. The fixture's type is `torch_threadsafe_compile.testing.CheckThreads`.
    """
    from ._proof.user_code.check import Check
    from ._proof.user_code.settings import Settings, check_callable

    unfinished: list[Check] = []

    def check(
        function: Callable[..., _T],
        /,
        *args: Any,
        threads: int = 4,
        timeout: float | None = None,
        rtol: float | None = None,
        atol: float | None = None,
        **unknown: object,
    ) -> _T:
        __tracebackhide__ = True
        check_callable(function, unknown)
        runs = Check(functools.partial(function, *args), Settings(threads, timeout, rtol, atol))
        try:
            result: _T = runs.run()
        except AssertionError as report:
            if runs.stuck():
                _show_at_once(request, report)
            raise
        finally:
            if runs.stuck():
                unfinished.append(runs)
        return result

    yield check
    if any(runs.stuck(_GRACE_SECONDS) for runs in unfinished):
        request.session.shouldfail = f"check_threads: a thread of {request.node.name} is stuck"


def _show_at_once(request: pytest.FixtureRequest, report: AssertionError) -> None:
    """pytest prints failures last, and a teardown that waits for a stuck thread never ends."""
    capture = request.config.pluginmanager.getplugin("capturemanager")
    with capture.global_and_fixture_disabled() if capture else contextlib.nullcontext():
        print(f"\n{request.node.nodeid}: {report}", file=sys.stderr, flush=True)
