"""Sampling keeps the target's distribution. The seeds are fixed, so no test can fail by chance."""

import itertools

import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from dflash_reference import InputError, evaluate, generate, train
from dflash_reference._decoding.sampler import Acceptance, Sampler
from dflash_reference._decoding.speculator import Speculator
from dflash_reference._drafters.backbone import Drafts

from .test_decoding import PROMPT, load
from .tiny import make_drafter


def seeded(temperature=1.0, top_p=None, top_k=None, device="cpu", kind=Sampler):
    return kind(temperature, top_p, top_k, torch.Generator(device).manual_seed(0))


def p_value(counts, probs):
    """Of Pearson's chi-squared test."""
    expected = probs * counts.sum()
    statistic = ((counts - expected).square() / expected).sum()
    return float(torch.special.gammaincc(torch.tensor((len(counts) - 1) / 2), statistic / 2))


class ForgetsTheDraft(Sampler):
    """The usual mistake: after a rejection it draws from p, and not from p - q."""

    def verify(self, logits, drafts):
        kept = len(super().verify(logits, drafts).tokens()) - 1
        last = self._draw(self.probs(logits[kept, None]))
        return Acceptance(torch.tensor([kept]), drafts.tokens, last)


class DraftsGreedily(Sampler):
    def sample_drafts(self, logits):
        probs = super().sample_drafts(logits).probs
        return Drafts(probs.argmax(-1), probs)


class ReportsRawProbs(Sampler):
    def sample_drafts(self, logits):
        return Drafts(super().sample_drafts(logits).tokens, logits.softmax(-1))


@pytest.mark.parametrize("kind", [Sampler, ForgetsTheDraft, DraftsGreedily, ReportsRawProbs])
def test_three_tokens_have_the_joint_distribution_of_a_markov_chain(kind):
    chain = torch.tensor([[0.6, 0.3, 0.1], [0.2, 0.3, 0.5], [0.3, 0.5, 0.2]])
    drafted = torch.tensor([[1.0, 1.0, 1.0], [0.2, 0.2, 0.6], [0.6, 0.3, 0.1]])
    sampler, counts = seeded(0.25, kind=kind), torch.zeros(3, 3, 3)
    for _ in range(2000):
        tokens = [0]
        while len(tokens) < 4:
            drafts = sampler.sample_drafts(drafted[1:].log() / 4)
            logits = chain[[tokens[-1], *drafts.tokens.tolist()]].log() / 4
            tokens += sampler.verify(logits, drafts).tokens()
        counts[tuple(tokens[1:4])] += 1
    joint = torch.einsum("a,ab,bc->abc", chain[0], chain, chain)
    fit = p_value(counts.flatten(), joint.flatten())
    assert fit > 0.01 if kind is Sampler else fit < 1e-9


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kind", ["qwen3", "qwen3_5"])
def test_sampled_text_has_the_targets_distribution(target_folder, kind, device):
    """Where each token falls in its true distribution, likeliest first, is uniform from 0 to 1.

    The test above is the sharper one for the rule of acceptance. This one covers the caches.
    """
    target, sampler = load(target_folder(kind), device), seeded(2.0, top_p=0.9, device=device)
    speculator = Speculator(target, make_drafter().to(device), sampler)
    speculator._stop_tokens, places, yields = set(), [], set()
    for _ in range(4):
        rounds = list(speculator.speculate(PROMPT, 100))
        yields.update(map(len, rounds))
        ids = torch.tensor([PROMPT + list(itertools.chain(*rounds))], device=device)
        logits = target.model(ids, use_cache=False).logits[0, len(PROMPT) - 1 : -1]
        probs = sampler.probs(logits.detach())
        own = probs.gather(1, ids[0, len(PROMPT) :, None])
        assert own.all()
        within = torch.rand(len(own), generator=sampler.generator, device=device)
        places.append((probs * (probs > own)).sum(1) + within * own[:, 0])
    assert yields >= {1, 2, 3}
    assert p_value(torch.cat(places).cpu().histc(8, 0, 1), torch.full((8,), 1 / 8)) > 0.001


@pytest.mark.parametrize(
    ("temperature", "top_p", "top_k"), [(0.7, None, None), (1.3, 0.8, 20), (1.0, 0.01, 999)]
)
def test_the_distribution_is_the_one_that_transformers_samples(temperature, top_p, top_k):
    expected = logits = 2 * torch.randn(4, 50, generator=torch.Generator().manual_seed(0))
    for warper in (
        TemperatureLogitsWarper(temperature),
        TopKLogitsWarper(top_k or 50),
        TopPLogitsWarper(top_p or 1.0),
    ):
        expected = warper(None, expected)
    found = seeded(temperature, top_p, top_k).probs(logits)
    torch.testing.assert_close(found, expected.softmax(-1))


def test_the_seed_fixes_the_text_and_extreme_settings_are_greedy(configure, data):
    drafter, state = train(configure(steps=0)), torch.get_rng_state()

    def text(**options):
        return "".join(generate(drafter, "Hello", max_new_tokens=12, **options))

    assert text(temperature=1, seed=1) == text(temperature=1, seed=1) != text(temperature=1, seed=2)
    assert text() == text(temperature=1e-300) == text(temperature=1, top_p=1e-300)
    assert torch.equal(torch.get_rng_state(), state)
    assert evaluate(drafter, data, limit=1, max_new_tokens=4, temperature=1).identical is None


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"temperature": -1}, "--temperature must be at least 0"),
        ({"temperature": float("nan")}, "finite"),
        ({"temperature": 1, "top_p": 90}, "--top-p must be at most 1"),
        ({"top_k": 5}, "need a --temperature"),
    ],
)
def test_bad_sampling_settings_are_refused_before_anything_loads(options, cause):
    with pytest.raises(InputError, match=cause):
        generate("nowhere", "Hello", **options)
