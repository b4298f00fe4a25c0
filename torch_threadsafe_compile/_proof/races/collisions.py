"""State that cannot be isolated: a collision on it is reported once, with both threads' names."""

import logging
import threading
from collections.abc import Callable

import torch
from torch.nn import functional

from ..interleaving import PATIENCE, spawn
from . import race
from .support import Pause, export, while_parked

_SILENT = "the collision was not reported"


def _reports_from_now_on() -> list[str]:
    reports: list[str] = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: reports.append(record.getMessage())  # type: ignore[method-assign]
    logging.getLogger("torch_threadsafe_compile").addHandler(handler)
    return reports


def _check_reported_once(first: Callable[[Pause], object], second: Callable[[], object]) -> None:
    def run_first(pause: Pause) -> None:
        threading.current_thread().name = "first"
        first(pause)

    def run_second() -> None:
        threading.current_thread().name = "second"
        second()

    reports = _reports_from_now_on()
    for _ in range(2):
        while_parked(run_first, lambda: spawn(run_second).result(PATIENCE))
    assert len(reports) == 1, _SILENT
    assert "'first'" in reports[0] and "'second'" in reports[0]


@race("shared_settings", _SILENT)
def two_values_for_one_setting() -> None:
    def check(assign: Callable[..., object], mine: object, theirs: object) -> None:
        _check_reported_once(lambda pause: (assign(mine), pause()), lambda: assign(theirs))

    check(torch.set_default_dtype, torch.float32, torch.float64)
    check(torch.use_deterministic_algorithms, True, False)
    check(torch.set_float32_matmul_precision, "high", "highest")
    check(lambda value: setattr(torch.backends.cudnn, "benchmark", value), True, False)


@race("export_backends", _SILENT)
def convolution_beside_an_export() -> None:
    _check_reported_once(export, lambda: functional.conv1d(torch.ones(1, 4), torch.ones(1, 1, 2)))
