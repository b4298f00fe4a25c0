"""However requests are batched, each gets the answer that it would get alone."""

import functools
import random

import pytest
import torch

from dflash_reference._decoding import continuous_batcher, sampler
from dflash_reference._decoding.answering import open_batcher, write_answers
from dflash_reference._decoding.batcher import Request
from dflash_reference._decoding.continuous_batcher import ContinuousBatcher
from dflash_reference._decoding.padded_batcher import PaddedBatcher, _row_bytes
from dflash_reference._decoding.paged_cache import (
    PAGE,
    CachedSequence,
    Chunk,
    GatheredAttention,
    Tokens,
    lay_out,
    pages_for,
)
from dflash_reference._decoding.sampler import Sampler
from dflash_reference._target.info import TargetInfo
from dflash_reference._target.model import Target
from dflash_reference._target.placement import Placement

from .tiny import distance

GPU = pytest.param("cuda:0", marks=pytest.mark.gpu)
PROMPTS = [[*range(7, 25), *range(30 + count, 30 + 2 * count)] for count in (9, 0, 45, 1, 13, 0)]
LIMIT = 8


@pytest.fixture(scope="module")
def load(target_folder):
    @functools.cache
    def load(kind, device="cpu"):
        placement = Placement(torch.device(device), torch.float32)
        target = Target.load(TargetInfo(target_folder(kind)), placement)
        target.model.generation_config.eos_token_id = list(range(0, 256, 8))  # rows end unevenly
        return target

    return load


@functools.cache
@torch.no_grad()
def alone(target, temperature):
    """Answer with no batch and no cache."""
    answers = []
    for seed, prompt in enumerate(PROMPTS):
        ids, stream = list(prompt), random.Random(seed)
        for _ in range(LIMIT):
            logits = target.model(torch.tensor([ids], device=target.device)).logits[:, -1]
            ids.append(int(Sampler(temperature).sample_at(logits, [stream.random()])))
            if ids[-1] in target.stop_tokens:
                break
        answers.append(ids[len(prompt) :])
    return answers


def answer_all(batcher):
    requests = [Request(prompt, LIMIT, seed) for seed, prompt in enumerate(PROMPTS)]
    batcher.waiting += requests
    ends = {}
    for step in range(200):
        ends |= dict.fromkeys(batcher.step(), step)
        if batcher.is_idle:
            break
    assert ends.keys() == set(requests)
    return requests, [ends[request] for request in requests]


@pytest.mark.parametrize("device", ["cpu", GPU])
@pytest.mark.parametrize(
    ("kind", "temperature", "expected_class"),
    [
        ("llama", 0.0, ContinuousBatcher),
        ("qwen3", 1.0, ContinuousBatcher),
        ("qwen3_moe", 0.0, ContinuousBatcher),
        ("qwen3_5", 0.0, PaddedBatcher),
        ("mistral_sliding", 1.0, PaddedBatcher),
    ],
)
def test_answers_are_those_of_single_prompts(load, kind, temperature, expected_class, device):
    target = load(kind, device)
    batcher = open_batcher(target, Sampler(temperature), max_rows=4)
    assert type(batcher) is expected_class
    requests, ends = answer_all(batcher)
    assert [request.answer for request in requests] == alone(target, temperature)
    if kind != "mistral_sliding":  # the others' rows leave before their batch ends
        assert len(set(ends)) > 2
    if kind in ("llama", "qwen3"):
        assert bool(batcher._runner._graphs) == (device != "cpu")


@pytest.mark.parametrize("device", ["cpu", GPU])
def test_a_small_cache_preempts_and_small_passes_split_prompts(load, monkeypatch, device):
    monkeypatch.setattr(continuous_batcher, "_HEADROOM", 0)
    target = load("qwen3", device)
    monkeypatch.setattr(Target, "stop_tokens", set())
    batcher = open_batcher(target, Sampler(1.0), taps=[1])
    batcher._max_pages, batcher._pass_tokens = 6, 20
    frees, free = [], batcher._runner.cache.free
    batcher._runner.cache.free = lambda sequence: frees.append(free(sequence))
    requests, _ = answer_all(batcher)
    assert [request.answer for request in requests] == alone.__wrapped__(target, 1.0)
    assert len(frees) > len(requests)
    assert batcher._runner.cache.capacity == 6
    for request in requests:
        expected = torch.cat(target.hidden_states(torch.tensor(request.ids[:-1]), [1]), 1)
        assert distance(request.states[:-1], expected) < 1e-4


def test_a_shared_prefix_is_run_once(load):
    batcher, counts = open_batcher(load("llama"), Sampler()), []
    batcher._runner._model.register_forward_pre_hook(lambda _, ids: counts.append(ids[0].numel()))
    batcher.waiting += [Request([*range(40), last], 2) for last in (1, 2, 3)]
    batcher.step(), batcher.step()
    assert counts == [41, 3]


@pytest.mark.parametrize("kind", ["qwen3", "qwen3_5"])
def test_running_out_of_memory_loses_only_what_cannot_fit(load, kind, caplog):
    target, passes = load(kind), []
    expected = alone(target, 1.0)

    def run_out(_module, inputs):
        passes.append(None)
        if len(passes) == 3 or set(PROMPTS[2][-20:]) <= set(inputs[0].flatten().tolist()):
            raise torch.OutOfMemoryError

    with target.model.get_input_embeddings().register_forward_pre_hook(run_out):
        requests, _ = answer_all(open_batcher(target, Sampler(1.0)))
    found = [None if request.has_failed else request.answer for request in requests]
    assert found == [*expected[:2], None, *expected[3:]]
    assert "Memory ran out" in caplog.text


def test_a_batch_grows_again_after_memory_ran_out(load):
    batcher = open_batcher(load("llama"), Sampler(), max_rows=2)
    batcher._resize(1)
    batcher.waiting += [Request([1], 1) for _ in range(16)]
    while not batcher.is_idle:
        batcher.step()
    assert batcher.wanted == 2


def test_the_estimate_counts_a_hybrids_keys_values_and_states(load):
    target = load("qwen3_5")
    *linear, full = target.advance(torch.arange(100), None, (), last_only=True)[1].layers
    size = 2 * full.keys.nbytes + sum(layer.recurrent_states[0].nbytes for layer in linear)
    assert _row_bytes(target, 10, 100)[0] == size


@pytest.mark.parametrize("top_k", [None, 3])
def test_sampling_in_parts_and_groups_inverts_the_whole_cdf(monkeypatch, top_k):
    monkeypatch.setattr(sampler, "_SAMPLED_AT_ONCE", 30_000)
    logits = 3 * torch.randn(101, 1000, generator=torch.Generator().manual_seed(0))
    quantiles = torch.linspace(0, 1 - 1e-12, len(logits), dtype=torch.float64)
    sums = Sampler(0.7, top_k=top_k).probs(logits).double().cumsum(1)
    expected = (sums <= quantiles[:, None] * sums[:, -1:]).sum(1)
    tokens = Sampler(0.7, top_k=top_k).sample_at(logits, quantiles.tolist())
    assert tokens.tolist() == expected.tolist()


@pytest.mark.gpu
def test_writing_answers_leaves_no_cache_behind(load):
    target = load("llama", "cuda:0")
    write_answers(target, PROMPTS[:1], [2])  # cuBLAS keeps its workspace
    before = torch.cuda.memory_allocated()
    write_answers(target, PROMPTS * 20, [LIMIT] * 120)
    assert torch.cuda.memory_allocated() - before < 2**18


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("groups", "width", "dtype"), [(3, 64, "bfloat16"), (4, 128, "bfloat16"), (1, 80, "float32")]
)
def test_the_kernel_equals_sdpa(groups, width, dtype, device="cuda"):
    from dflash_reference._decoding.paged_attention import paged_attention

    chunks, pages = [], torch.randperm(40).tolist()
    for cached, count in ((0, 1), (130, 1), (0, 70), (61, 23), (15, 1)):
        sequence = CachedSequence()
        sequence.length = cached
        sequence.pages.extend(pages.pop() for _ in range(pages_for(cached + count)))
        chunks.append(Chunk(sequence, [0] * count))
    fields, table = (each.to(device) for each in lay_out(chunks))
    draw = functools.partial(torch.randn, device=device, dtype=getattr(torch, dtype))
    query, cache = draw(fields.shape[1], 2 * groups, width), draw(40 * PAGE, 2, 2, width)
    found = paged_attention(query, cache, table, Tokens(*fields), 0.1)
    expected = GatheredAttention(chunks, groups, query.float())(query.float(), cache.float(), 0.1)
    assert distance(found, expected) < (1e-5 if dtype == "float32" else 1e-2)
