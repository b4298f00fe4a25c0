import math

import pytest
import torch
import torch.nn.functional as F

from dflash_reference._model import loss
from dflash_reference._model.drafter import FrozenEnds


def test_slots_predict_their_own_position_with_decaying_weight():
    supervised = torch.tensor([0, 0, 1, 1, 1, 0, 1, 1], dtype=torch.bool)
    scored = loss.scored_slots(torch.tensor([2, 3, 6]), supervised, block_size=4, decay=2.0)
    assert scored.rows.tolist() == [1, 2, 5, 7, 9]
    assert scored.positions.tolist() == [3, 4, 4, 6, 7]
    assert scored.weights.tolist() == pytest.approx([1, math.exp(-0.5), 1, math.exp(-1), 1])


def test_greedy_tokens_are_the_argmax_of_the_logits():
    torch.manual_seed(0)
    hidden, ends = (
        torch.randn(20, 8),
        FrozenEnds(torch.empty(0), torch.randn(50, 8), torch.randn(50)),
    )
    assert torch.equal(ends.greedy_tokens(hidden), ends.logits(hidden).argmax(-1))


@pytest.mark.parametrize("soft", [False, True])
def test_chunked_loss_and_gradient_equal_plain_cross_entropy(soft, monkeypatch):
    monkeypatch.setattr(loss, "_LOGITS_PER_CHUNK", 4 * 50)
    torch.manual_seed(0)
    hidden, weights = torch.randn(11, 8, requires_grad=True), torch.rand(11)
    ends = FrozenEnds(torch.empty(0), torch.randn(50, 8), torch.randn(50))
    labels = torch.randn(11, 8) if soft else torch.randint(50, (11,))

    ours = loss.weighted_loss(hidden, labels, weights, ends)
    wanted = ends.logits(labels).softmax(-1) if soft else labels
    plain = F.cross_entropy(ends.logits(hidden), wanted, reduction="none") @ weights
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(*(torch.autograd.grad(3 * total, hidden) for total in (ours, plain)))
