import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from dflash_reference import InputError, evaluate, generate, train
from dflash_reference._data.rows import Conversation
from dflash_reference._decoding import kv_cache
from dflash_reference._decoding.compare import run_trials, summarize
from dflash_reference._decoding.generation import complete
from dflash_reference._decoding.probes import pads_exactly
from dflash_reference._decoding.sampler import Sampler
from dflash_reference._decoding.speculator import Speculator
from dflash_reference._decoding.target_runner import DynamicRunner, StaticRunner
from dflash_reference._drafters.backbone import Drafts
from dflash_reference._target.info import TargetInfo
from dflash_reference._target.model import Target
from dflash_reference._target.placement import Placement

from .drafters import ROPES
from .tiny import TARGETS, distance, fill_blocks, make_drafter

PROMPT = list(range(40, 52))
MISTAKES = [0, 2, None, 1, 0]


class Scripted(Speculator):
    """Drafts the right continuation, but for one wrong token at a slot that `mistakes` picks."""

    def __init__(self, target, mistakes, **shape):
        self.drafter = make_drafter(target_layer_ids=(0,), **shape).to(target.device)
        super().__init__(target, self.drafter)
        self._mistakes, self._stop_tokens, self.blocks = itertools.cycle(mistakes), set(), {}
        # On a GPU, flash-linear-attention would round float32 to 10 bits in its products.
        self.reference = target if target.device.type == "cpu" else load(target.info.name)
        self.expected = list(PROMPT)
        for _ in range(45):  # no cache, so that it cannot share a fault with ours
            logits = self.reference.logits(torch.tensor(self.expected))
            self.expected.append(int(logits[-1].argmax()))

    def _propose(self, anchor):
        block = self._draft_runner.draft(anchor).clone()
        position, wrong = self._draft_runner.length, next(self._mistakes)
        self.blocks[position] = block
        right = self.expected[position + 1 : position + 4]
        drafts = [(token + 1) % 256 if at == wrong else token for at, token in enumerate(right)]
        return Drafts(torch.tensor(drafts, device=block.device))


def load(folder, device="cpu"):
    return Target.load(TargetInfo(folder), Placement(torch.device(device), torch.float32))


def assert_exact(speculator):
    """The output is plain greedy's, and each block is the one that training would have filled."""
    target, expected = speculator.target, speculator.expected[: len(PROMPT) + 40]
    speculator.blocks.clear()
    rounds = list(speculator.speculate(PROMPT, 40))
    assert PROMPT + list(itertools.chain(*rounds)) == expected
    assert PROMPT + speculator.decode_plainly(PROMPT, 40) == expected
    assert {len(tokens) for tokens in rounds} == {1, 2, 3, 4}

    ids, anchors = (
        torch.tensor(list(each), device=target.device) for each in (expected, speculator.blocks)
    )
    taps = speculator.reference.hidden_states(ids, [0])[0].to(target.device)
    trained = fill_blocks(
        speculator.drafter, taps, anchors, ids[anchors], target.embed_and_head.embedding
    )
    decoded = torch.cat(list(speculator.blocks.values()))
    torch.testing.assert_close(decoded, trained, atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("kind", TARGETS)
def test_output_and_context_are_exact_with_a_drafter_that_is_often_wrong(target_folder, kind):
    speculator = Scripted(load(target_folder(kind)), MISTAKES)
    list(speculator.speculate(PROMPT[:5], 9))  # which must leave nothing behind
    assert_exact(speculator)


def test_a_rollback_costs_a_hybrid_target_few_extra_passes(target_folder):
    speculator, passes = Scripted(load(target_folder("qwen3_5")), [0]), []
    speculator.target.model.register_forward_hook(lambda *_: passes.append(None))
    assert len(list(speculator.speculate(PROMPT, 34))) == 34
    assert len(passes) == 34 + 4


@pytest.mark.parametrize("kind", ["llama", "qwen3", "qwen3_5_nested"])
def test_a_fixed_cache_is_exact_as_it_grows(target_folder, kind, monkeypatch):
    monkeypatch.setattr(kv_cache, "_LEAST_CAPACITY", 16)
    speculator = Scripted(load(target_folder(kind)), MISTAKES)
    speculator._target_runner = StaticRunner(speculator.target, [0], block_size=4)
    assert_exact(speculator)
    assert_exact(speculator)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("is_causal", [True, False])
def test_an_unusual_drafter_decodes_as_it_trained(target_folder, is_causal, device):
    shape = {"is_causal": is_causal, "head_dim": 24, **ROPES["yarn"]}
    assert_exact(Scripted(load(target_folder(), device), MISTAKES, **shape))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [*TARGETS, "qwen2", "qwen3_moe", "qwen3_5_moe"])
def test_decoding_is_exact_on_a_gpu(target_folder, kind, monkeypatch, caplog):
    monkeypatch.setattr(kv_cache, "_LEAST_CAPACITY", 16)
    speculator = Scripted(load(target_folder(kind), "cuda"), MISTAKES)
    assert_exact(speculator)
    assert_exact(speculator)
    is_replayed = kind != "gpt2"
    assert speculator.replays_target == is_replayed
    assert ("without CUDA graphs" in caplog.text) != is_replayed


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("heads", "rows", "width", "dtype"),
    [
        ((32, 8), 16, 128, torch.bfloat16),
        ((9, 3), 1, 64, torch.bfloat16),
        ((24, 4), 16, 256, torch.bfloat16),
        ((7, 1), 33, 80, torch.float32),
        ((4, 4), 700, 256, torch.float32),
    ],
)
def test_split_attention_equals_sdpa(heads, rows, width, dtype):
    from dflash_reference._decoding.split_attention import split_attention

    torch.manual_seed(0)
    query = 3 * torch.randn(rows, heads[0], width, device="cuda", dtype=dtype).transpose(0, 1)
    cache = torch.randn(2, heads[1], 3000, width, device="cuda", dtype=dtype)
    for start, window in [(0, 9999), (2200, 9999), (2200, 70)]:
        end = start + 1 + torch.arange(rows, device="cuda")
        runs = (end - window).clamp(min=0), end, width**-0.5
        expected = kv_cache.attend_to_ranges(query.double(), cache.double(), *runs)
        poisoned = cache.clone()
        poisoned[:, :, start + rows :] = torch.nan
        found = split_attention(query, poisoned, *runs)
        assert distance(found, expected) < (1e-5 if dtype == torch.float32 else 1e-2)


@pytest.mark.gpu
def test_threads_record_and_replay_beside_each_other(target_folder, monkeypatch):
    monkeypatch.setattr(kv_cache, "_LEAST_CAPACITY", 16)
    speculators = [Scripted(load(target_folder("qwen3"), "cuda"), MISTAKES) for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(assert_exact, speculators))


@pytest.mark.parametrize(("mistake", "acceptance"), [(0, 1.0), (1, 2.0), (None, 4.0)])
def test_acceptance_length_runs_from_one_to_the_block_size(target_folder, mistake, acceptance):
    speculator = Scripted(load(target_folder()), [mistake])
    speculator.target.info.prompt_ids = lambda *_: PROMPT
    (trials,) = run_trials([speculator], [Conversation.of_prompt("Hi")] * 2, 33, True, None)
    result = summarize(speculator, trials)
    assert (result.acceptance_length, result.identical) == (acceptance, 1.0)
    assert (result.new_tokens, result.verification_passes) == (66, 64 / acceptance)
    assert result.acceptance_by_position == tuple(float(slot < acceptance) for slot in (1, 2, 3))


def test_decoding_ends_at_a_stop_token_inside_a_block(target_folder):
    speculator = Scripted(load(target_folder("qwen3")), [None])
    answer = speculator.expected[len(PROMPT) :]
    stop = next(at for at, token in enumerate(answer) if at % 4 and token not in answer[:at])
    speculator._stop_tokens = {answer[stop]}
    assert list(itertools.chain(*speculator.speculate(PROMPT, 40))) == answer[: stop + 1]


def test_a_character_split_over_passes_is_streamed_whole(target_folder):
    speculator = Speculator(load(target_folder()), make_drafter())
    ids = speculator.target.info.tokenizer.encode("né €5")
    speculator.speculate = lambda *_: ([token] for token in ids)
    assert list(speculator.stream_text(PROMPT, 9)) == list("né €5")


@pytest.mark.parametrize("kind", TARGETS)
def test_train_then_decode(configure, data, kind):
    config = configure(kind, steps=2)
    drafter = train(config)
    result = evaluate(drafter, data, limit=2, max_new_tokens=12)
    assert (result.prompts, result.identical) == (2, 1.0)

    target = load(config.target)
    tokenizer = target.info.tokenizer
    ids = torch.tensor([tokenizer.encode("<start>u\nHello<end>\n<start>a\n")])
    plain = target.model.generate(ids, max_new_tokens=12, do_sample=False)[0, ids.shape[1] :]
    text = "".join(generate(drafter, "Hello", max_new_tokens=12))
    assert text == tokenizer.decode(plain, skip_special_tokens=True)


def test_a_wrong_target_or_an_overlong_request_is_refused(configure, target_folder):
    drafter = train(configure("gpt2", steps=0))
    with pytest.raises(InputError, match="the drafter needs"):
        generate(drafter, "Hello", target=target_folder("llama"))
    with pytest.raises(InputError, match="96 positions"):
        generate(drafter, "Hello", max_new_tokens=90)


@pytest.mark.parametrize(
    ("kind", "warning"),
    [
        *((kind, "") for kind in ("gemma4", "gemma4_moe_nested", "mistral3", "qwen3_vl")),
        ("mamba", "one token at a time"),
        ("no_cache", "runs the whole text"),
    ],
)
def test_other_families_are_exact_and_say_if_they_are_slow(target_folder, kind, warning, caplog):
    target = load(target_folder(kind))
    complete(target, [PROMPT, PROMPT[:3]], 2)  # which must leave nothing behind
    assert_exact(Scripted(target, MISTAKES))
    logged = [each.message for each in caplog.records if each.name.startswith("dflash")]
    assert any(warning in each for each in logged) if warning else not logged


def test_logits_stay_exact_where_longrope_rotates_all_positions_anew(target_folder):
    target, text = load(target_folder("phi3_longrope")), torch.arange(40, 80)
    runner, done = DynamicRunner(target, [0]), 24
    runner.start(text[:done].tolist(), with_taps=True)
    for kept in (3, 2, 4, 1):  # the second block passes position 30, and is rolled back before it
        logits = runner.verify(text[done : done + 4]).logits
        for row, found in enumerate(logits):
            assert distance(found, target.logits(text[: done + row + 1])[-1]) < 1e-4
        runner.keep(kept)
        done += kept


@pytest.mark.parametrize("kind", ["gemma4", "qwen3_vl", "rwkv", "phi3_longrope"])
@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_a_row_of_a_batch_gets_the_answer_that_it_gets_alone(target_folder, kind, temperature):
    target, sampler = load(target_folder(kind)), Sampler(temperature)
    prompts = [PROMPT[:2], PROMPT * 3]
    alone = [complete(target, [prompts[row]], 8, sampler, [row])[0] for row in (0, 1)]
    assert complete(target, prompts, 8, sampler, [0, 1]) == alone
    assert pads_exactly(target) == (kind != "rwkv")
