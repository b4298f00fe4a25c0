"""A replica's packed, chunked step against plain autograd in fp32, one document at a time."""

import contextlib
import copy
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from dflash_reference._concurrency.compiling import compiler_settings
from dflash_reference._concurrency.cuda_graphs import GraphRecorder, free_memory_for_graphs
from dflash_reference._data.token_store import Sample
from dflash_reference._drafters.backbone import EmbedAndHead
from dflash_reference._drafters.cross_entropy import LinearCrossEntropy
from dflash_reference._target.model import HiddenStates
from dflash_reference._training import graphed_replica
from dflash_reference._training.graphed_replica import make_replica
from dflash_reference._training.optimizer import ShardedOptimizer
from dflash_reference._training.packing import Document, Packer, ShapeBuckets
from dflash_reference._training.replica import Replica, StepFunctions

from .losses import objective, slot_weights
from .runs import after_each_call
from .tiny import distance, fill_blocks, make_drafter

VOCABULARY, DECAY = 272, 2.0


class Problem:
    def __init__(self, soft=False, decay=DECAY, **shape):
        random = np.random.default_rng(0)
        torch.manual_seed(0)
        self.drafter, self.soft, self.decay = make_drafter(sliding_window=40, **shape), soft, decay
        self.frozen = EmbedAndHead(
            torch.randn(VOCABULARY, 32), torch.randn(VOCABULARY, 32) / 6, None
        )
        if decay is None:  # a few likely tokens, or every confidence would be near 0
            bias = 6.0 * (torch.arange(VOCABULARY) < 2)
            self.frozen = EmbedAndHead(self.frozen.embedding, self.frozen.head, bias)
        self.documents, self.states = [], []
        for length in (150, 9, 70):
            ids = random.integers(256 if decay else 3, size=length, dtype=np.int32)
            sample = Sample(ids, np.arange(length) % 11 != 4)
            self.documents.append(Document(sample, sample.anchor_candidates()[::2]))
            final = torch.randn(length, 32) if soft else None
            self.states.append((torch.randn(length, 64), final))

    def plain(self):
        drafter, total = copy.deepcopy(self.drafter), 0
        for (sample, anchors), (taps, final) in zip(self.documents, self.states, strict=True):
            ids, anchors = torch.tensor(sample.ids).long(), torch.tensor(anchors)
            hidden = fill_blocks(drafter, taps, anchors, ids[anchors], self.frozen.embedding)
            logits = self.frozen.logits(hidden).view(len(anchors), 4, -1)
            for block, anchor in enumerate(anchors.tolist()):
                losses = {}
                for slot in range(1, min(4, len(ids) - anchor)):
                    label = ids[anchor + slot]
                    if self.soft:
                        label = self.frozen.logits(final[anchor + slot - 1]).softmax(-1)
                    if sample.supervised[anchor + slot]:
                        losses[slot] = F.cross_entropy(logits[block, slot], label)
                for slot, weight in slot_weights(losses, self.decay).items():
                    total = total + weight * losses[slot]
        total.backward()
        return total.item(), {name: weight.grad for name, weight in drafter.named_parameters()}

    def replica(self, device="cpu", dtype=torch.float32, blocks=32, static=True, fp8=False, **how):
        device = torch.device(device)
        functions = StepFunctions(on_gpu=device.type == "cuda", **{"compiled": False, **how})
        frozen = self.frozen.to(device, dtype)
        cross_entropy = LinearCrossEntropy(frozen, fp8, functions.softmax, functions.overlap)
        buckets = ShapeBuckets.up_to(300, blocks, 4, static=static)
        weights = self.drafter.state_dict()
        config = self.drafter.config
        goal = objective(config, self.decay, None if self.soft else np.arange(VOCABULARY))
        replica = make_replica(config, weights, goal, cross_entropy, functions, buckets, fp8)
        packer = Packer(buckets, goal)
        states = [
            HiddenStates(*(p.to(dtype).split(50) for p in each if p is not None))
            for each in self.states
        ]
        return replica, lambda: replica.accumulate(packer.pack(self.documents), states)


def check_step(tolerance, soft=False, decay=DECAY, times=2, problem=None, **settings):
    problem = problem or Problem(soft, decay)
    replica, accumulate = problem.replica(**settings)
    with compiler_settings(threads=1):
        for _ in range(times):
            accumulate()
    loss, gradients = problem.plain()
    assert replica.loss.item() == pytest.approx(times * loss, rel=tolerance / 10)
    distances = [distance(replica.gradients[name], times * gradients[name]) for name in gradients]
    assert max(distances) < tolerance


@pytest.mark.parametrize(
    "settings",
    [
        {"static": False, "blocks": 1000},
        {"static": False, "blocks": 7},
        {},
        {"soft": True},
        {"checkpointing": True},
        {"decay": None},
        {"decay": None, "soft": True, "static": False, "blocks": 7},
    ],
)
def test_in_float32(settings):
    check_step(1e-4, **settings)


def test_in_bfloat16():
    check_step(0.1, dtype=torch.bfloat16)


@pytest.mark.parametrize("decay", [DECAY, None])
def test_in_fp8(decay):
    check_step(0.35, decay=decay, dtype=torch.bfloat16, fp8=True)


def test_no_document_sees_another():
    problem = Problem()
    for neighbour in (0, 2):
        problem.documents[neighbour] = Document(problem.documents[neighbour].sample, np.arange(0))
    results = []
    for _ in range(2):
        replica, accumulate = problem.replica()
        accumulate()
        results.append((replica.loss, replica.gradients))
        for neighbour in (0, 2):
            problem.states[neighbour][0].normal_()
            problem.documents[neighbour].sample.ids[:] += 1
    assert results[0][0] > 0
    torch.testing.assert_close(*results, atol=0, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tolerance", "settings"),
    [
        (1e-3, {"soft": True, "checkpointing": True}),
        (0.1, {"dtype": torch.bfloat16}),
        (0.35, {"dtype": torch.bfloat16, "fp8": True}),
        (1e-3, {"decay": None, "soft": True}),
        (0.35, {"decay": None, "dtype": torch.bfloat16, "fp8": True}),
    ],
)
def test_compiled_on_a_gpu(tolerance, settings):
    if settings.get("fp8") and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this card has no FP8")
    check_step(tolerance, device="cuda:0", compiled=True, **settings)


class Rerun:
    """Stands for a recorder on the CPU: a replay does the work again, on the same buffers."""

    def __init__(self, _device):
        self.on_own_stream = contextlib.nullcontext

    def capture(self, work, _pool):
        output = []
        return types.SimpleNamespace(
            replay=lambda: output.__setitem__(slice(None), work() or [])
        ), output


@pytest.mark.parametrize("settings", [{}, {"decay": None, "soft": True}])
def test_static_buffers_change_nothing(monkeypatch, settings):
    monkeypatch.setattr(graphed_replica, "GraphRecorder", Rerun)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: None)
    check_step(1e-4, cuda_graphs=True, times=3, **settings)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tolerance", "settings"),
    [(1e-3, {"soft": True}), (0.35, {"decay": None, "dtype": torch.bfloat16, "fp8": True})],
)
def test_cuda_graphs_are_captured_once_and_then_replayed(monkeypatch, tolerance, settings):
    calls = []
    after_each_call(monkeypatch, GraphRecorder, "capture", lambda *_: calls.append("capture"))
    after_each_call(monkeypatch, Replica, "accumulate", lambda *_: calls.append("step"))
    check_step(tolerance, device="cuda:0", compiled=True, cuda_graphs=True, times=4, **settings)
    assert calls == ["step", *["capture"] * 3, *["step"] * 3]


@pytest.mark.gpu
@pytest.mark.parametrize("decay", [DECAY, None])
def test_a_warm_step_never_synchronizes(decay):
    replica, accumulate = Problem(decay=decay).replica("cuda:0", torch.bfloat16, compiled=True)
    optimizer = ShardedOptimizer([replica], {k: v.detach() for k, v in replica.weights.items()})
    losses = []
    try:
        for mode in ("default", "error"):
            torch.cuda.set_sync_debug_mode(mode)
            with compiler_settings(threads=1):
                accumulate()
            losses.append(optimizer.step(0, 1e-3).loss_and_gradient_norm()[0])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert losses[1] < losses[0]


@pytest.mark.gpu
def test_replayed_updates_equal_launched_ones():
    problem, results = Problem(), []
    free_memory_for_graphs()
    for graphs in (False, True):
        replica, _ = problem.replica("cuda:0")
        weights = {name: each.detach() for name, each in replica.weights.items()}
        optimizer = ShardedOptimizer([replica], weights, weight_decay=0.1, cuda_graphs=graphs)
        torch.manual_seed(0)
        figures = []
        for rate in (1e-3, 3e-2, 1e-2, 0.0, 5e-3):
            for total in (replica.loss, replica.loss_weight, *replica.gradients.values()):
                total += torch.rand_like(total)
            figures.append(optimizer.step(0, rate).loss_and_gradient_norm())
        results.append((figures, optimizer.master_weights, replica.weights))
    torch.testing.assert_close(*results)
