"""Each architecture's step against its loss written out plainly, with autograd."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from dflash_reference._drafters.cross_entropy import MOST_LOGITS
from dflash_reference._drafters.dflash2.convolution import convolve
from dflash_reference._drafters.dflash2.selector import top_k
from dflash_reference._drafters.masks import Blocks
from dflash_reference._drafters.objective import Chunk
from dflash_reference._training import graphed_replica

from .drafters import SCALED
from .losses import slot_weights
from .test_step import VOCABULARY, Problem, Rerun, check_step
from .tiny import fill_blocks


def dflash_losses(drafter, logits, hidden, previous, wanted):
    """Return each row's cross-entropy, which D-PACE reads, and its whole loss."""
    losses = -(wanted * logits.log_softmax(-1)).sum(-1)
    return losses, losses


def dflash2_losses(drafter, logits, hidden, previous, wanted):
    base, _ = dflash_losses(drafter, logits, hidden, previous, wanted)
    selector, (values, tokens) = drafter.candidate_selector, logits.topk(16)
    pairs = torch.einsum(
        "nr,nr,nkr->nk",
        selector.predecessor_codebook[previous],
        selector.hidden_projection(hidden),
        selector.successor_codebook[tokens],
    )
    wanted = wanted.gather(1, tokens)
    wanted = wanted / wanted.sum(-1, keepdim=True).clamp(min=1e-30)
    return base, base - (wanted * (values + pairs).log_softmax(-1)).sum(-1)


def dspark_losses(drafter, logits, hidden, previous, wanted):
    previous = drafter.markov_head.markov_w1.weight[previous]
    logits = logits + previous @ drafter.markov_head.markov_w2.weight.T
    base, _ = dflash_losses(drafter, logits, hidden, previous, wanted)
    whole = base
    if drafter.config.enable_confidence_head:
        confidence = drafter.confidence_head.proj(torch.cat([hidden, previous], 1))[:, 0]
        accepted = logits.detach().softmax(-1).minimum(wanted).sum(-1)
        whole = whole + F.binary_cross_entropy_with_logits(confidence, accepted, reduction="none")
    return base, whole


LOSSES = {"dflash": dflash_losses, "dflash2": dflash2_losses, "dspark": dspark_losses}


class Variant(Problem):
    def plain(self):
        drafter, total = copy.deepcopy(self.drafter), 0
        config, frozen = drafter.config, self.frozen
        shift = int(getattr(config, "sample_from_anchor", False))
        for (sample, anchors), (taps, final) in zip(self.documents, self.states, strict=True):
            ids, anchors = torch.tensor(sample.ids).long(), torch.tensor(anchors)
            hidden = fill_blocks(drafter, taps, anchors, ids[anchors], frozen.embedding)
            logits = frozen.logits(hidden) * config.output_multiplier
            if cap := config.final_logit_softcapping:
                logits = cap * (logits / cap).tanh()
            at = (anchors[:, None] + torch.arange(4) + shift).flatten().clamp(max=len(ids) - 1)
            wanted = torch.eye(VOCABULARY)[ids[at]]
            if self.soft:
                wanted = frozen.logits(final[at - 1]).softmax(-1)
            inputs = drafter, logits, hidden, ids[at - 1], wanted
            base, whole = (each.view(-1, 4) for each in LOSSES[config.architecture](*inputs))
            weights = torch.zeros(whole.shape)
            for block, anchor in enumerate(anchors.tolist()):
                ahead = range(1, min(4 + shift, len(ids) - anchor))
                scored = {k: base[block, k - shift] for k in ahead if sample.supervised[anchor + k]}
                for k, weight in slot_weights(scored, self.decay).items():
                    weights[block, k - shift] = weight
            total = total + (weights * whole).sum()
        total.backward()
        return total.item(), {name: weight.grad for name, weight in drafter.named_parameters()}


FP8 = {"dtype": torch.bfloat16, "fp8": True}
SMALL = {"dflash2": {"selector_rank": 8}, "dspark": {"markov_rank": 8}}


def variant(architecture, own=None, **settings):
    own = SMALL.get(architecture, {}) | (own or {})
    return Variant(architecture=architecture, own=own, vocab_size=VOCABULARY, **settings)


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("dflash", SCALED),
        ("dflash", {"soft": True, "output_multiplier": 0.5}),
        ("dflash2", {"decay": None}),
        ("dflash2", {"soft": True, "own": {"conv_kernel_size": 3}, **SCALED}),
        ("dspark", {"decay": None}),
        ("dspark", {"soft": True, **SCALED}),
        ("dspark", {"own": {"sample_from_anchor": False, "enable_confidence_head": False}}),
    ],
)
def test_a_step_in_static_buffers_has_the_plain_gradient(monkeypatch, architecture, settings):
    monkeypatch.setattr(graphed_replica, "GraphRecorder", Rerun)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: None)
    monkeypatch.setitem(MOST_LOGITS, "cpu", 40 * VOCABULARY)  # parts that cut through blocks
    check_step(2e-4, problem=variant(architecture, **settings), cuda_graphs=True)


@pytest.mark.parametrize("architecture", SMALL)
def test_a_head_in_another_order_changes_nothing(architecture):
    """Rows of the head are not tokens under --vocabulary seen."""
    problem = variant(architecture, soft=True)
    expected = problem.plain()
    rows = torch.from_numpy(np.random.default_rng(0).permutation(VOCABULARY))
    problem.frozen, problem.plain = problem.frozen.with_head_rows(rows), lambda: expected
    check_step(2e-4, problem=problem, times=1, static=False, blocks=50, checkpointing=True)


@pytest.mark.parametrize("architecture", SMALL)
def test_a_step_in_fp8(architecture):
    check_step(0.5, problem=variant(architecture, decay=None), times=1, **FP8)


@pytest.mark.parametrize("architecture", SMALL)
def test_a_chunk_reads_no_value_on_the_host(architecture):
    """Meta tensors have no values, so whatever would break a CUDA graph's capture raises."""
    problem = variant(architecture, decay=None)
    replica, _ = problem.replica()
    rows, weights = torch.zeros(24, dtype=torch.int64), torch.ones(24)
    chunk = Chunk(Blocks(*rows.view(3, 8)), rows, rows, weights, rows).map(lambda x: x.to("meta"))
    cross_entropy, drafter = copy.copy(replica.cross_entropy), problem.drafter.to("meta")
    cross_entropy.frozen = frozen = problem.frozen.to(torch.device("meta"), torch.float32)
    hidden = torch.zeros(24, 32, device="meta", requires_grad=True)
    for final in (None, hidden.detach()):
        loss = replica._objective.loss(drafter, hidden, chunk, final, cross_entropy)
        assert torch.autograd.grad(loss.outputs, hidden, loss.gradients)[0].shape == hidden.shape
    drafts = drafter.propose(hidden, chunk.rows[:6], frozen)
    assert drafts.tokens.shape == (6 * drafter.config.draft_count,)


@pytest.mark.parametrize("columns", [5, 4097, 48 * 100, 128 * 40])
def test_the_grouped_top_k_is_torchs(columns):
    logits = torch.randn(9, columns, generator=torch.Generator().manual_seed(0))
    logits[0, :5] += 9  # several in one group
    values, at = top_k(logits, 16)
    assert torch.equal(at.sort().values, logits.topk(min(16, columns)).indices.sort().values)
    assert torch.equal(values, logits.gather(1, at))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("columns", "k"), [(5, 16), (2048, 16), (4097, 5), (151936, 16)])
def test_the_top_k_kernel_is_torchs(columns, k, dtype):
    from dflash_reference._drafters.dflash2 import kernels

    torch.manual_seed(0)
    logits = torch.randn(9, columns, device="cuda", dtype=dtype)
    logits[0, ::2048] += 9  # several in one lane
    logits[1], logits[2] = 0, torch.nan
    values, at = kernels.top_k(logits, k)
    expected = logits.topk(min(k, columns)).values
    torch.testing.assert_close(values.sort(descending=True).values, expected, equal_nan=True)
    torch.testing.assert_close(values, logits.gather(1, at), equal_nan=True)
    assert at[[0, 1, 3]].sort().values.diff().all()


@pytest.mark.gpu
def test_the_kernel_for_weighted_rows_is_torchs_embedding_bag():
    from dflash_reference._drafters.dflash2 import kernels

    torch.manual_seed(0)
    total, weights = torch.randn(7, 1100, device="cuda"), torch.randn(7, 11, device="cuda")
    table, rows = torch.randn(1100, 50, device="cuda").T, torch.randint(50, (7, 11), device="cuda")
    expected = total + F.embedding_bag(rows, table, per_sample_weights=weights, mode="sum")
    kernels.add_weighted_rows(total, table, rows, weights)
    torch.testing.assert_close(total, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(5, 12, 2, 20, 16), (3, 4, 3, 3, 6), (3, 2, 4, 5, 1)])
def test_the_convolutions_kernel_gives_autograds_gradients(shape):
    blocks, size, kernel, groups, group = shape
    torch.manual_seed(0)
    shapes = (
        (blocks * size, groups * group),
        (kernel, groups, group),
        (blocks, size, kernel, groups),
    )
    inputs = [torch.randn(each, requires_grad=True) for each in shapes]
    by_output = torch.randn(shapes[0])
    found, expected = (
        torch.autograd.grad(convolve(*(each.to(at) for each in inputs)).cpu(), inputs, by_output)
        for at in ("cuda", "cpu")
    )
    torch.testing.assert_close(found, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("architecture", SMALL)
@pytest.mark.parametrize(
    ("tolerance", "loss", "step"),
    [
        (2e-3, {"soft": True, **SCALED}, {}),
        (0.5, {"decay": None}, FP8),
    ],
    ids=["float32", "fp8"],
)
def test_a_step_replays_as_cuda_graphs(architecture, tolerance, loss, step):
    on_gpu = {"device": "cuda:0", "compiled": True, "cuda_graphs": True}
    check_step(tolerance, problem=variant(architecture, **loss), times=4, **on_gpu, **step)
