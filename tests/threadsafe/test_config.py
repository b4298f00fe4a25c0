"""Start-up settings reach every thread, and scoped ones stay in theirs."""

import asyncio
from unittest import mock

import pytest
import torch
from torch._dynamo import config
from torch._inductor import config as inductor_config

import torch_threadsafe_compile as library
from tests.harness import PATIENCE, in_fresh_process, spawn
from torch_threadsafe_compile._proof.races.settings import limit_in_a_worker, with_patched_limit
from torch_threadsafe_compile._proof.races.support import (
    Counting,
    X,
    first_in_first_out,
    while_parked,
)

from .support import fresh

DEFAULT = config.recompile_limit


@fresh
def test_a_setting_made_before_enable_reaches_workers_and_outlives_disable():
    config.recompile_limit = 40
    with library.enabled(strict=True):
        assert limit_in_a_worker() == 40
        config.recompile_limit = 41
    assert config.recompile_limit == 41


@fresh
def test_a_worker_that_has_left_a_patch_sees_later_settings():
    library.enable(strict=True)

    def patch_then_read(pause):
        with_patched_limit(lambda: None)
        inductor_config.get_config_copy()
        pause()
        seen.extend([config.recompile_limit, inductor_config.get_config_copy()["max_fusion_size"]])

    def assign():
        config.recompile_limit = inductor_config.max_fusion_size = 40

    seen = []
    while_parked(patch_then_read, assign)
    assert seen == [40, 40]


@fresh
def test_overlapping_calls_of_one_patched_function():
    library.enable(strict=True)

    @config.patch(recompile_limit=3)
    def decorated(pause):
        pause()
        return config.recompile_limit

    def call(pause):
        return decorated(pause), config.recompile_limit

    assert first_in_first_out(call, call) == ((3, DEFAULT), (3, DEFAULT))


@fresh
def test_dynamic_stays_with_its_call():
    library.enable(strict=True)
    backend = Counting()

    def dynamic_call(pause):
        torch.compile(lambda x: x + 1, backend=Counting(on_run=pause), dynamic=True)(X)

    while_parked(dynamic_call, lambda: torch.compile(lambda x: x + 2, backend=backend)(X))
    assert len(backend.compiles[0].graph.find_nodes(op="placeholder")) == 1


@pytest.mark.gpu
@fresh
def test_autograds_threads_see_the_settings_of_their_caller():
    library.enable(strict=True)
    config.recompile_limit, seen = 40, []

    def backward():
        x = torch.ones(2, device="cuda", requires_grad=True)
        x.register_hook(lambda _: seen.append(config.recompile_limit))
        (x * 2).sum().backward()

    spawn(backward).result(PATIENCE)
    spawn(with_patched_limit, backward).result(PATIENCE)
    backward()
    assert seen == [40, 3, 40]


@fresh
def test_mocks_inside_a_patch_stay_in_their_thread():
    library.enable(strict=True)
    with config.patch(recompile_limit=5):
        for _ in range(2):
            with mock.patch.object(config, "recompile_limit", 6):
                assert limit_in_a_worker() == DEFAULT
        assert (config.recompile_limit, limit_in_a_worker()) == (5, DEFAULT)


@fresh
def test_a_mutable_setting_is_one_object_whoever_reads_it_first():
    library.enable(strict=True)
    first = spawn(lambda: config.reorderable_logging_functions).result(PATIENCE)
    config.reorderable_logging_functions.add(print)
    assert print in first
    library.disable()
    assert print in config.reorderable_logging_functions


def limit_after_a_task_assigns(with_library):
    async def assign():
        config.recompile_limit = 20

    if with_library:
        library.enable(strict=True)
    config.recompile_limit = 10
    asyncio.run(assign())
    return config.recompile_limit


def test_an_assignment_in_a_task_acts_as_on_stock_torch():
    stock = in_fresh_process(limit_after_a_task_assigns, False)
    assert in_fresh_process(limit_after_a_task_assigns, True) == stock
