"""Several packages enable and disable the library, with different options."""

import contextlib

import torch

import torch_threadsafe_compile as library
from tests.harness import PATIENCE, Gate, spawn_until

from .support import fresh, library_log, states


def as_module(name, source):
    exec(source, {"__name__": name, "library": library, "contextlib": contextlib})


def skipped():
    return {name for name, patch in library.status().items() if patch["state"] == "skipped"}


@fresh
def test_disable_takes_back_the_callers_own_enable():
    as_module("first.start", "library.enable(skip='stance')")
    as_module("second", "library.enable(skip='fx_math')")
    with library.enabled(skip="export_files"):
        for _ in range(2):  # the second call has nothing of its own left
            as_module("first.stop", "with contextlib.ExitStack() as s: s.callback(library.disable)")
            assert skipped() == {"fx_math", "export_files"}
        for _ in range(2):  # a stranger takes the latest, but never a block's
            as_module("third", "library.disable()")
            assert skipped() == {"export_files"}
    assert states() == {"disabled"}


@fresh
def test_the_importer_of_auto_takes_that_back():
    as_module("app", "import torch_threadsafe_compile.auto")
    as_module("other", "library.enable(skip='stance')")
    as_module("app", "library.disable()")
    assert skipped() == {"stance"}
    as_module("other", "library.disable()")
    assert states() == {"disabled"}


@fresh
def test_a_change_of_options_lifts_nothing_under_a_running_thread():
    library.enable(strict=True, skip="stance")
    gate, log = Gate(), library_log()

    def seeded():
        torch.manual_seed(1)
        gate.park()
        return torch.rand(2)

    worker, edits = spawn_until(gate, seeded), list(library._REGISTRY._edits)
    with library.enabled(strict=True, skip="generators"):
        assert library.status()["generators"]["state"] == "applied"
        assert "generators: it is to be skipped, but stays" in log.getvalue()
        library.disable()
        assert library.status()["stance"]["state"] == "applied"
        assert library._REGISTRY._edits[: len(edits)] == edits
        torch.manual_seed(2)
        gate.open()
        expected = torch.rand(2, generator=torch.Generator().manual_seed(1))
        assert torch.equal(worker.result(PATIENCE), expected)
