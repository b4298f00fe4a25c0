"""What has to keep working beside the patches for blocks that set and restore."""

import contextlib
import copy
import functools
import io
import pickle
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.backends import cuda, cudnn
from torch.backends.cudnn import flags
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import parametrize

import torch_threadsafe_compile as library
from tests.harness import PATIENCE, Gate, spawn
from torch_threadsafe_compile._mechanisms import fair_lock
from torch_threadsafe_compile._proof.races.blocks import attention_backend, check_overlap, inside
from torch_threadsafe_compile._proof.races.support import (
    X,
    first_in_first_out,
    forbid_waiting,
    while_parked,
)

from .support import fresh, library_log


def in_a_worker(work):
    return spawn(work).result(PATIENCE)


def attend(q):
    return nn.functional.scaled_dot_product_attention(q, q, q)


def attention_is_intercepted():
    return "attention_backends" in torch._C._dispatch_dump("aten::scaled_dot_product_attention")


@fresh
def test_attention_is_intercepted_only_once_a_block_are_several():
    library.enable()
    warnings.simplefilter("error", UserWarning)
    fused = attention_backend()
    with sdpa_kernel(SDPBackend.MATH):
        math = attention_backend()
        assert not attention_is_intercepted()
        assert in_a_worker(attention_backend) == fused != math
        assert attention_is_intercepted()
        q = X[None, None, None]  # only the math backend has a forward derivative
        torch.func.jvp(torch.vmap(attend), (q,), (q,))
        assert attention_backend() == math
    assert attention_backend() == fused


@fresh
def test_a_plain_switch_holds_for_all_unless_it_is_inside_a_block():
    library.enable()
    with sdpa_kernel([SDPBackend.MATH, SDPBackend.FLASH_ATTENTION], set_priority=True):
        cuda.enable_flash_sdp(False)
        assert (cuda.flash_sdp_enabled(), in_a_worker(cuda.flash_sdp_enabled)) == (False, True)
        in_a_worker(lambda: cuda.enable_math_sdp(False))
        assert cuda.math_sdp_enabled()
    assert (torch._C._get_flash_sdp_enabled(), torch._C._get_math_sdp_enabled()) == (True, False)


@fresh
def test_blocks_still_compile_whole():
    layer = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))

    def function(x):
        from torch.nn.utils.parametrize import cached

        with sdpa_kernel(SDPBackend.MATH), cached():
            x = attend(layer(x)[None, None])
        with forward_ad.dual_level():
            x = forward_ad.unpack_dual(forward_ad.make_dual(x, x.clone()).sin()).tangent
        return torch.func.jvp(torch.sin, (x,), (x,))[1]

    expected = function(X)
    library.enable()
    compiled = torch.compile(function, backend="eager", fullgraph=True)
    assert torch.equal(compiled(X), expected)
    with torch.compiler.set_stance("fail_on_recompile"):
        beside_a_block = while_parked(inside(parametrize.cached), lambda: compiled(X))
    assert torch.equal(beside_a_block, expected)
    assert cuda.flash_sdp_enabled()


@fresh
def test_what_was_made_before_enable_is_covered():
    layer = nn.utils.parametrizations.weight_norm(nn.Linear(2, 2))
    with forward_ad.dual_level():
        library.enable()
        assert forward_ad.unpack_dual(forward_ad.make_dual(X, X + 1)).tangent is not None
    with parametrize.cached(), forward_ad.dual_level():
        assert layer.weight is layer.weight
        assert not in_a_worker(lambda: layer.weight is layer.weight)
    assert layer.weight is not layer.weight
    check_overlap("flags", lambda: flags(True), lambda: flags(False), lambda: cudnn.enabled)


@fresh
def test_equal_blocks_jvps_and_compiles_do_not_wait():
    library.enable()
    forbid_waiting()

    def train(pause):
        with flags(benchmark=True), torch.autograd.detect_anomaly():
            torch.func.jvp(lambda x: (pause(), x.sin())[1], (X,), (X,))
            return cudnn.benchmark

    assert while_parked(train, lambda: train(lambda: None))
    compiled = torch.compile(nn.Linear(4, 4), backend="aot_eager")  # which sets anomaly mode
    anomaly = inside(torch.autograd.detect_anomaly, torch.is_anomaly_check_nan_enabled)
    assert while_parked(anomaly, lambda: compiled(X)).shape == X.shape
    assert (cudnn.benchmark, torch.is_anomaly_enabled()) == (False, False)


@fresh
def test_threads_that_share_a_block_may_each_nest_another():
    library.enable()
    log, first, second = library_log(), Gate(), Gate()

    def work(benchmark, gate):
        with flags(enabled=True):
            gate.reached.set()
            assert first.reached.wait(PATIENCE) and second.reached.wait(PATIENCE)
            with flags(benchmark=benchmark):
                inner = cudnn.enabled, cudnn.benchmark
            return inner, cudnn.enabled

    futures = [spawn(work, True, first), spawn(work, False, second)]
    results = [future.result(PATIENCE) for future in futures]
    assert results == [((False, True), True), ((False, False), True)]
    assert log.getvalue() == ""


@fresh
def test_a_block_may_wait_for_a_worker_with_another():
    library.enable()
    fair_lock.STALL_SECONDS, log = 0.05, library_log()
    with flags(benchmark=True):
        assert not in_a_worker(lambda: inside(flags, lambda: cudnn.benchmark)(lambda: None))
        assert cudnn.benchmark
    assert not cudnn.benchmark
    assert "is stalled" in log.getvalue()


@fresh
def test_a_block_that_fails_or_ends_elsewhere_frees_its_lock():
    library.enable()

    def unknown_fuser(_pause):
        with pytest.raises(Exception, match="unrecognized fuser"), torch.jit.fuser("unknown"):
            pass

    first_in_first_out(inside(lambda: torch.jit.fuser("none")), unknown_fuser)
    forbid_waiting()
    with pytest.raises(TypeError):
        flags(unknown=True)
    stack = contextlib.ExitStack()
    in_a_worker(lambda: stack.enter_context(flags(benchmark=True)))
    stack.close()
    with flags(), torch.jit.fuser("fuser1"):
        assert not cudnn.benchmark
    assert cudnn.enabled


@fresh
def test_set_detect_anomaly_is_both_a_setter_and_a_block():
    library.enable()
    forbid_waiting()
    block = torch.autograd.set_detect_anomaly(True)
    assert in_a_worker(torch.is_anomaly_enabled)
    with block:
        assert torch.is_anomaly_enabled()
    assert not torch.is_anomaly_enabled()
    while_parked(
        inside(torch.autograd.detect_anomaly), lambda: torch.autograd.set_detect_anomaly(True)
    )
    off = functools.partial(torch.autograd.set_detect_anomaly, False)
    assert not in_a_worker(lambda: inside(off, torch.is_anomaly_enabled)(lambda: None))
    assert torch.is_anomaly_enabled()


@fresh
def test_blocks_that_outlast_disable_end_cleanly():
    def state():
        print(X, file=(text := io.StringIO()))
        python = text.getvalue(), forward_ad._current_level, parametrize._cache_enabled
        return *python, cudnn.enabled, cuda.flash_sdp_enabled(), torch.is_anomaly_enabled()

    before, engine = state(), torch.autograd.Variable._execution_engine
    library.enable()
    with (
        sdpa_kernel(SDPBackend.MATH),
        flags(),
        torch.autograd.detect_anomaly(),
        forward_ad.dual_level(),
        parametrize.cached(),
        torch._tensor_str.printoptions(precision=1),
        torch._dynamo.compiled_autograd._enable(lambda graph: graph),
    ):
        library.disable()
        assert state()[1:] == (0, 1, False, False, True)
    assert state() == before
    assert torch.autograd.Variable._execution_engine is engine


@fresh
def test_a_second_profiler_or_dual_level_is_never_admitted():
    library.enable(strict=True)
    fair_lock.STALL_SECONDS = 0.1

    def use(block):
        with block():
            return True

    for block in (torch.autograd.profiler.profile, forward_ad.dual_level):
        with ThreadPoolExecutor(1) as pool, block():
            with pytest.raises(RuntimeError, match="Deadlock"):
                pool.submit(use, block).result()
            second = spawn(functools.partial(use, block))
            time.sleep(5 * fair_lock.STALL_SECONDS)
            assert not second.done()
        assert second.result(PATIENCE)


@fresh
def test_wrapped_functions_are_pickled_and_copied_by_reference():
    library.enable(strict=True)
    for function in (torch.ao.quantization.utils.get_fqn_to_example_inputs, threading.Thread.start):
        assert pickle.loads(pickle.dumps(function)) == copy.deepcopy(function) == function
    method = torch.autograd.set_detect_anomaly(False).__enter__
    for copied in (pickle.loads(pickle.dumps(method)), copy.deepcopy(method)):
        assert type(copied) is type(method) and copied.__self__ is not method.__self__
