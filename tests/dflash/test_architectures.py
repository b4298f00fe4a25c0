"""DFlash's successors from end to end: training, upgrading, decoding and export."""

import itertools

import pytest
import torch
from safetensors.torch import load_file, save_file

from dflash_reference import InputError, evaluate, export, regenerate, train
from dflash_reference._decoding import kv_cache
from dflash_reference._decoding.speculator import Speculator
from dflash_reference._decoding.target_runner import StaticRunner
from dflash_reference._drafters.backbone import EmbedAndHead
from dflash_reference._formats.loading import load_drafter

from .drafters import SCALED, edit_config, read_config, saved_drafter
from .runs import assert_same_result, resume, train_until
from .test_decoding import PROMPT, load
from .test_sampling import p_value, seeded
from .tiny import VOCABULARY, fill_blocks, make_drafter, read_metrics

SUCCESSORS = ["dflash2", "dspark"]
UNSET = {"layers": None, "block_size": None, "sliding_window": None}


@pytest.mark.parametrize("architecture", SUCCESSORS)
def test_it_learns_resumes_validates_and_decodes(configure, tmp_path, data, architecture):
    own = tmp_path / "own.jsonl"
    regenerate(configure().target, data, own, limit=2, max_new_tokens=12, device="cpu")
    settings = {"data": own, "steps": 24, "layers": 1, "batch_size": 2, "anchors": 12}
    settings |= {"validation_data": data, "validation_prompts": 2, "validation_tokens": 12}
    settings |= {"architecture": architecture, "learning_rate": 1e-2, "vocabulary": "seen"}
    whole, broken = configure(**settings), train_until(configure(**settings), 21)
    folder = train(whole)
    assert resume(broken, architecture=None) == [22, 23, 24]
    assert_same_result(whole, broken, validated=True)
    assert load_drafter(folder).drafter.config.architecture == architecture
    result = evaluate(folder, data, limit=2, max_new_tokens=12)
    assert result.identical == 1
    assert result.acceptance_length == read_metrics(whole.out)[-1]["acceptance_length"] > 1.2


@pytest.mark.parametrize("architecture", SUCCESSORS)
def test_an_upgrade_starts_with_its_parents_drafts(configure, tmp_path, architecture):
    saved_drafter(tmp_path / "parent", **SCALED)
    child = train(configure(init=tmp_path / "parent", architecture=architecture, steps=0, **UNSET))
    torch.manual_seed(0)
    # Each row of the head comes twice, so every draft is a tie.
    head, taps = torch.randn(VOCABULARY // 2, 32).repeat(2, 1), torch.randn(40, 64)
    for dtype in (torch.float32, torch.bfloat16):
        frozen, anchors = EmbedAndHead(head, head, None).to("cpu", dtype), torch.arange(1, 40)
        drafts = {}
        for folder in (tmp_path / "parent", child):
            drafter = load_drafter(folder).drafter.to(dtype)
            hidden = fill_blocks(drafter, taps.to(dtype), anchors, anchors, frozen.embedding)
            drafts[drafter.config.architecture] = drafter.propose(hidden, anchors, frozen).tokens
        assert torch.equal(drafts["dflash"], drafts[architecture])

    with pytest.raises(InputError, match=f"is {architecture}, and only dflash can become"):
        train(configure(init=child, architecture="dflash", **UNSET))
    resume(config := train_until(configure(init=child, steps=2, **UNSET), 1))
    assert load_drafter(config.out / "drafter").drafter.config == drafter.config


class OftenRight(Speculator):
    """Checks each proposal against training's forward pass, and then corrects some drafts."""

    def _propose(self, anchor):
        drafts, at = super()._propose(anchor), self._draft_runner.length
        anchors = drafts.tokens.new_tensor([[at], [anchor]])
        hidden = fill_blocks(self._drafter, self.taps, *anchors, self._frozen.embedding)
        trained = self._drafter.propose(hidden, anchors[1], self._frozen)
        assert torch.equal(drafts.tokens, trained.tokens)
        right = self.ids[at + 1 :][: next(self.corrected)]
        return drafts._replace(tokens=torch.cat([right, drafts.tokens[len(right) :]]))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("architecture", SUCCESSORS)
def test_greedy_output_is_exact(target_folder, monkeypatch, architecture, device):
    monkeypatch.setattr(kv_cache, "_LEAST_CAPACITY", 16)
    target, drafter = load(target_folder("qwen3"), device), make_drafter(architecture).to(device)
    speculator = OftenRight(target, drafter)
    size, speculator._stop_tokens = speculator.block_size, set()
    speculator._target_runner = StaticRunner(target, [0, 2], size)
    expected = speculator.decode_plainly(PROMPT, 30)
    speculator.ids = torch.tensor(PROMPT + expected, device=device)
    speculator.taps = target.hidden_states(speculator.ids, [0, 2])[0]
    speculator.corrected = itertools.cycle(range(size))
    rounds = list(speculator.speculate(PROMPT, 30))
    assert list(itertools.chain(*rounds)) == expected
    assert set(map(len, rounds)) == set(range(1, drafter.config.draft_count + 2))


@pytest.mark.parametrize(
    ("architecture", "own"),
    [("dflash2", {"selector_top_k": 2, "selector_rank": 16}), ("dspark", {"markov_rank": 64})],
)
@torch.no_grad()
def test_sampling_keeps_the_joint_distribution_of_a_markov_chain(architecture, own):
    chain = torch.tensor([[0.6, 0.3, 0.1], [0.2, 0.3, 0.5], [0.3, 0.5, 0.2]])
    drafter = make_drafter(architecture, own, vocab_size=3, mask_token_id=0)
    torch.manual_seed(0)
    head, hidden, count = torch.randn(3, 32) / 16, 2 * torch.randn(4, 32), 1500
    sampler, counts = seeded(0.5), torch.zeros(3, 3, 3)

    def proposals(anchor):
        inputs = hidden.repeat(count, 1), torch.full((count,), anchor)
        drafts = drafter.propose(*inputs, EmbedAndHead(head, head, None), sampler.sample_drafts)
        parts = (part.chunk(count) for part in drafts)
        return itertools.starmap(type(drafts), zip(*parts, strict=True))

    after = [itertools.chain(proposals(anchor), proposals(anchor)) for anchor in range(3)]
    for _ in range(count):
        tokens = [0]
        while len(tokens) < 4:
            drafts = next(after[tokens[-1]])
            logits = chain[[tokens[-1], *drafts.tokens.tolist()]].log() / 2
            tokens += sampler.verify(logits, drafts).tokens()
        counts[tuple(tokens[1:4])] += 1
    joint = torch.einsum("a,ab,bc->abc", chain[0], chain, chain)
    assert p_value(counts.flatten(), joint.flatten()) > 0.01


def test_top_k_cuts_the_targets_distribution_but_not_the_selectors(target_folder):
    target, drafter = load(target_folder()), make_drafter("dflash2", {"selector_rank": 8})
    speculator = Speculator(target, drafter, seeded(top_k=1))
    tokens = list(itertools.chain(*speculator.speculate(PROMPT, 8)))
    assert tokens == speculator.decode_plainly(PROMPT, 8)
    assert speculator._propose(tokens[-1]).probs.count_nonzero(1).tolist() == [16] * 3


@pytest.mark.parametrize(
    ("architecture", "changes", "cause"),
    [
        ("dflash2", {"conv_group_size": 5}, "a multiple of conv_group_size"),
        ("dflash2", {"conv_kernel_size": 0}, "conv_kernel_size cannot be 0"),
        ("dflash2", {"selector_top_k": 999}, "at most vocab_size"),
        ("dflash2", {"selector_rank": 2**50}, "selector_rank cannot be"),
        ("dflash2", {"sample_from_anchor": True}, "sample_from_anchor = true"),
        ("dspark", {"markov_rank": 0}, "markov_rank cannot be 0"),
        ("dspark", {"markov_head_type": "rnn"}, "'rnn' is not supported"),
        ("dspark", {"sample_from_anchor": "no"}, "sample_from_anchor cannot be"),
        ("dspark", {"dspark_bonus_anchor": True}, "dspark_bonus_anchor = true"),
        ("dspark", {"projector_type": "domino"}, "domino"),
        ("dspark", {"enable_confidence_head": False}, "proj.bias and 1 more would not be used"),
    ],
)
def test_a_config_that_we_would_misread_is_refused(tmp_path, architecture, changes, cause):
    saved_drafter(folder := tmp_path / "drafter", architecture=architecture)
    edit_config(folder, dflash_config=read_config(folder)["dflash_config"] | changes)
    with pytest.raises(InputError, match=cause):
        load_drafter(folder)


def test_dspark_loads_as_its_other_trainers_store_it(tmp_path, caplog):
    drafter = saved_drafter(folder := tmp_path / "drafter", architecture="dspark")
    nested = read_config(folder)["dflash_config"]
    edit_config(folder, dflash_config=None, sample_from_anchor=None, num_anchors=512)  # DeepSpec
    assert load_drafter(folder).drafter.config == drafter.config

    notes = {"projector_type": "dspark", "attention_mode": "gqa", "confidence_head_alpha": 1.0}
    edit_config(
        folder,
        architectures=["DSparkDraftModel"],  # SpecForge
        dflash_config=nested | notes | {"enable_confidence_head": None},
        **dict.fromkeys(nested),
    )
    assert load_drafter(folder).drafter.config == drafter.config
    assert not caplog.text

    weights = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    copies = {f"{name}.weight": torch.ones(VOCABULARY, 32) for name in ("embed_tokens", "lm_head")}
    save_file(weights | copies, folder / "model.safetensors")
    torch.testing.assert_close(load_drafter(folder).drafter.state_dict(), weights, atol=0, rtol=0)
    assert "lm_head.weight: the target's are used instead" in caplog.text


@pytest.mark.parametrize(
    ("changes", "format", "cause"),
    [
        ({"architecture": "dflash2"}, "transformers", "no class for dflash2"),
        ({"attention_bias": True}, "transformers", "no attention_bias"),
        ({"output_multiplier": 0.5}, "transformers", "no output_multiplier"),
        ({"input_embedding_scale": 2.0}, "speculators", "no input_embedding_scale"),
    ],
)
def test_a_format_refuses_what_it_lacks(target_folder, tmp_path, changes, format, cause):
    saved_drafter(tmp_path / "drafter", target_folder(), is_causal=False, **changes)
    with pytest.raises(InputError, match=cause):
        export(tmp_path / "drafter", tmp_path / "out", format=format)


@pytest.mark.parametrize(
    ("changes", "parts"),
    [
        ({}, ["# DFlash drafter", "draft-dflash --spec-draft-n-max 3"]),
        (
            {"architecture": "dflash2", "own": {"selector_top_k": 5}},
            ["# DFlash 2 drafter", '"method": "dflash"', "draft-dflash2 --spec-draft-n-max 3"],
        ),
        (
            {"architecture": "dspark"},
            [
                "# DSpark drafter",
                "guesses 4 tokens",
                '"method": "dspark", "model": ".", "num_speculative_tokens": 4',
                "DSPARK --speculative-draft-model-path . --speculative-num-draft-tokens 5",
                "draft-dspark --spec-draft-n-max 4",
                "no, as it has no DSpark",
            ],
        ),
        (SCALED, ["0.36.0: no, as it ignores this drafter's input_embedding_scale"]),
    ],
)
def test_the_card_says_how_engines_serve_it(tmp_path, changes, parts):
    saved_drafter(tmp_path / "drafter", is_causal=False, **changes)
    card = (tmp_path / "drafter" / "README.md").read_text()
    assert [part for part in parts if part not in card] == []
