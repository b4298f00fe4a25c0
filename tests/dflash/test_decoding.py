import itertools

import pytest
import torch

from dflash_reference import InputError, evaluate, generate, train
from dflash_reference._decoding.compare import compare
from dflash_reference._decoding.speculator import Speculator
from dflash_reference._target import TargetInfo

from .tiny import TARGETS, make_drafter

PROMPT = list(range(40, 52))


class Scripted(Speculator):
    """Drafts the right continuation, but for one wrong token at a slot that `mistakes` picks."""

    def __init__(self, target, mistakes):
        super().__init__(target, make_drafter(target_layer_ids=(0,)))
        self._mistakes, self._stop_tokens, self.contexts = itertools.cycle(mistakes), set(), []
        self.expected = list(PROMPT)
        for _ in range(45):  # no cache, so that it cannot share a fault with ours
            logits = target.model(torch.tensor([self.expected]), use_cache=False).logits
            self.expected.append(int(logits[0, -1].argmax()))

    def _propose(self, cache, anchor):
        self.contexts.append(cache)
        position, wrong = cache[0][0].shape[1], next(self._mistakes)
        drafts = self.expected[position + 1 : position + 4]
        return (
            torch.tensor([(token + (slot == wrong)) % 256 for slot, token in enumerate(drafts)])
            if wrong is not None
            else torch.tensor(drafts)
        )


def load(folder):
    return TargetInfo(folder).load(torch.device("cpu"), torch.float32)


@pytest.mark.parametrize("kind", TARGETS)
def test_output_and_context_are_exact_with_a_drafter_that_is_often_wrong(target_folder, kind):
    target = load(target_folder(kind))
    speculator = Scripted(target, mistakes=[0, 2, None, 1, 0])
    rounds = list(speculator.speculate(PROMPT, 40))
    assert PROMPT + list(itertools.chain(*rounds)) == speculator.expected[:52]
    assert PROMPT + speculator.decode_plainly(PROMPT, 40) == speculator.expected[:52]
    assert {len(tokens) for tokens in rounds} == {1, 2, 3, 4}

    cache = speculator.contexts[-1]
    taps, _ = target.hidden_states(torch.tensor(speculator.expected[: cache[0][0].shape[1]]), [0])
    whole = speculator._drafter.extend_cache([], taps)
    torch.testing.assert_close(cache, whole, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(("mistake", "acceptance"), [(0, 1.0), (1, 2.0), (None, 4.0)])
def test_acceptance_length_runs_from_one_to_the_block_size(target_folder, mistake, acceptance):
    result = compare(Scripted(load(target_folder()), [mistake]), [PROMPT] * 2, 33, None)
    assert (result.acceptance_length, result.identical) == (acceptance, 1.0)
    assert (result.new_tokens, result.verification_passes) == (66, 64 / acceptance)


def test_decoding_ends_at_a_stop_token_inside_a_block(target_folder):
    speculator = Scripted(load(target_folder("qwen3")), [None])
    answer = speculator.expected[len(PROMPT) :]
    stop = next(at for at, token in enumerate(answer) if at % 4 and token not in answer[:at])
    speculator._stop_tokens = {answer[stop]}
    assert list(itertools.chain(*speculator.speculate(PROMPT, 40))) == answer[: stop + 1]


def test_a_character_split_over_passes_is_streamed_whole(target_folder):
    speculator = Speculator(load(target_folder()), make_drafter())
    ids = speculator._target.info.tokenizer.encode("né €5")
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


def test_a_target_that_forgets_its_cache_in_a_block_is_refused(configure, data):
    with pytest.raises(InputError, match="cannot verify drafts"):
        evaluate(train(configure("mamba", steps=0)), data, limit=1)
