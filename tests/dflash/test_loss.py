import pytest
import torch
import torch.nn.functional as F

from dflash_reference._drafters import cross_entropy
from dflash_reference._drafters.backbone import EmbedAndHead
from dflash_reference._drafters.position_weights import dpace_weights

from .tiny import distance


def test_greedy_tokens_are_the_argmax_of_the_logits():
    torch.manual_seed(0)
    hidden, frozen = (
        torch.randn(20, 8),
        EmbedAndHead(torch.empty(0), torch.randn(50, 8), torch.randn(50)),
    )
    assert torch.equal(frozen.greedy_tokens(hidden), frozen.logits(hidden).argmax(-1))


@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize(("in_fp8", "tolerance"), [(False, 1e-5), (True, 0.15)])
def test_loss_and_gradient_equal_plain_cross_entropy(soft, in_fp8, tolerance, monkeypatch):
    monkeypatch.setitem(cross_entropy.MOST_LOGITS, "cpu", 16 * 64)
    torch.manual_seed(0)
    hidden, weights = torch.randn(40, 16, requires_grad=True), torch.rand(40)
    frozen = EmbedAndHead(torch.empty(0), torch.randn(64, 16) / 3, torch.randn(64))
    labels = torch.randn(40, 16) if soft else torch.randint(64, (40,))
    sizes = []

    def sweep(in_fp8, logits, wanted):
        sizes.append(len(logits))
        return cross_entropy.softmax_terms(in_fp8, logits, wanted)

    losses, gradient = cross_entropy.LinearCrossEntropy(frozen, in_fp8, sweep)(
        hidden, labels, weights
    )
    wanted = frozen.logits(labels).softmax(-1) if soft else labels
    plain = F.cross_entropy(frozen.logits(hidden), wanted, reduction="none") @ weights
    assert sizes == [16, 16, 8]
    assert losses @ weights == pytest.approx(plain.item(), rel=tolerance / 10)
    assert distance(gradient, torch.autograd.grad(plain, hidden)[0]) < tolerance


def test_dpace_weighs_a_slot_by_the_drafts_that_depend_on_it():
    probabilities = torch.tensor([[0.3, 1.0, 0.5, 0.0001], [0.3, 0.2, 0.3, 0.6]])
    scored = torch.tensor([[0.0, 1, 1, 1], [0, 1, 0, 1]])
    # Halfway to 1 and multiplied up, they are 1, 0.75 and 0.375, and then 0.6 and 0.48.
    expected = torch.tensor([[0, 2.125, 1.125, 0.375], [0, 1.08, 0, 0.48]])
    weights = dpace_weights(-probabilities.log(), scored)
    torch.testing.assert_close(weights, expected, atol=1e-4, rtol=0)


def test_a_nearly_certain_label_keeps_its_small_gradient_in_bfloat16():
    frozen = EmbedAndHead(torch.empty(0), torch.eye(8, dtype=torch.bfloat16), None)
    hidden, labels = 10 * frozen.head, torch.arange(8)
    _, gradient = cross_entropy.LinearCrossEntropy(frozen)(hidden, labels, torch.ones(8))
    assert distance(gradient, hidden.double().softmax(-1) - torch.eye(8)) < 0.01
