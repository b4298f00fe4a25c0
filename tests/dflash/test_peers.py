"""Our exports in other projects' loaders and forward passes. `make test-peers` installs them all.

Each peer taps the target by itself, so a wrong layer id shows too.
"""

import pytest
import torch
import transformers

from dflash_reference._commands.export import export
from dflash_reference._decoding.sampler import Sampler
from dflash_reference._drafters.backbone import Drafts
from dflash_reference._drafters.config import SLIDING
from dflash_reference._target.info import TargetInfo
from dflash_reference._target.model import Target
from dflash_reference._target.placement import Placement

from .drafters import ALL_FULL, ROPES, SCALED, saved_drafter
from .tiny import decode_block

PROMPT = torch.arange(40, 49)  # already past the window, 6
NEW_TOKENS = 16


@pytest.fixture(scope="module")
def target(target_folder):
    return Target.load(
        TargetInfo(target_folder("qwen3")), Placement(torch.device("cpu"), torch.float32)
    )


@torch.no_grad()
def our_block(drafter, target, ids, anchor):
    taps, _ = target.hidden_states(ids[:anchor], drafter.config.target_layer_ids)
    return decode_block(drafter, taps, int(ids[anchor]), target.embed_and_head.embedding)


def our_logits(drafter, target, ids, anchor):
    return target.embed_and_head.logits(our_block(drafter, target, ids, anchor))


def likeliest(logits):
    """Stands for a sampler, to show the distributions along the greedy drafts."""
    return Drafts(logits.argmax(-1), Sampler(1.0).probs(logits))


@torch.no_grad()
def our_drafts(drafter, target, ids, anchor):
    inputs = our_block(drafter, target, ids, anchor), ids[anchor, None], target.embed_and_head
    drafts = drafter.propose(*inputs, likeliest)
    assert torch.equal(drafts.tokens, drafter.propose(*inputs).tokens)
    return drafts


def loaded_whole(model_class, folder, **options):
    model, report = model_class.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values())
    return model


def record_blocks(model):
    """Each pass's anchor position and output."""
    blocks = []

    def record(_model, _args, kwargs, output):
        hidden = getattr(output, "last_hidden_state", output)[0]
        blocks.append((int(kwargs["position_ids"][0, -len(hidden)]), hidden))

    model.register_forward_hook(record, with_kwargs=True)
    return blocks


def assert_same_blocks(blocks, drafter, target, ids):
    whole = [(anchor, hidden) for anchor, hidden in blocks if len(hidden) == 4]  # the last is cut
    assert len(whole) >= NEW_TOKENS // 4 - 1
    for anchor, hidden in whole:
        theirs, ours = (
            target.embed_and_head.logits(hidden),
            our_logits(drafter, target, ids, anchor),
        )
        torch.testing.assert_close(theirs, ours, atol=1e-4, rtol=0)
        assert torch.equal(theirs.argmax(-1), ours.argmax(-1))


def by_name(variants):
    return pytest.mark.parametrize("changes", variants.values(), ids=variants.keys())


@by_name(
    {
        **ROPES,
        "full": ALL_FULL,
        "causal": {"is_causal": True},
        "bidirectional": {"is_causal": False},
        "falling-taps": {"target_layer_ids": (2, 0, 1)},
    }
)
def test_z_labs_dflash_decodes_with_our_logits(target, tmp_path, changes):
    dflash = pytest.importorskip("dflash", reason="needs z-lab's dflash: make test installs it")
    drafter = saved_drafter(tmp_path / "drafter", **changes)
    theirs = loaded_whole(dflash.DFlashDraftModel, tmp_path / "drafter")
    blocks = record_blocks(theirs)
    ids = theirs.spec_generate(target.model, PROMPT[None], NEW_TOKENS, stop_token_ids=None)[0]
    assert_same_blocks(blocks, drafter, target, ids)


@by_name(
    {
        "scaled": SCALED,
        "dflash2": {"architecture": "dflash2", "is_causal": False},
        "scaled-dflash2": {"architecture": "dflash2", "own": {"conv_kernel_size": 3}, **SCALED},
    }
)
@torch.no_grad()
def test_z_labs_dflash_proposes_what_we_do(target, tmp_path, monkeypatch, changes):
    dflash = pytest.importorskip("dflash.model", reason="needs z-lab's dflash: make test has it")
    drafter = saved_drafter(tmp_path / "drafter", **changes)
    has_selector, head = "architecture" in changes, target.model.lm_head
    kind = dflash.DFlash2DraftModel if has_selector else dflash.DFlashDraftModel
    blocks = record_blocks(theirs := loaded_whole(kind, tmp_path / "drafter"))
    ids = theirs.spec_generate(target.model, PROMPT[None], NEW_TOKENS, stop_token_ids=None)[0]
    assert_same_blocks(blocks, drafter, target, ids)

    monkeypatch.setattr(dflash, "_sample_probs", lambda probs: probs.argmax(-1))
    for anchor, hidden in blocks[:3]:
        if has_selector:
            tokens, candidates, q = theirs.propose(hidden[None, 1:], ids[anchor, None], head, 1.0)
            tokens, probs = tokens[0], torch.zeros(3, len(head.weight))
            probs.scatter_(1, candidates[0], q[0])
        else:
            probs = theirs.compute_logits(hidden[1:], head).softmax(-1)
            tokens = probs.argmax(-1)
        ours = our_drafts(drafter, target, ids, anchor)
        torch.testing.assert_close(tuple(ours), (tokens, probs), atol=1e-4, rtol=0)


@by_name(
    {
        "full": ALL_FULL,
        "yarn": {**ALL_FULL, **ROPES["yarn"], "target_layer_ids": (2, 0, 1)},
        "bidirectional": {"is_causal": False},
    }
)
def test_transformers_generates_with_our_drafts(target, tmp_path, changes):
    drafter = saved_drafter(tmp_path / "drafter", target.info.name, **changes)
    folder = export(tmp_path / "drafter", tmp_path / "out", format="transformers")
    theirs = loaded_whole(transformers.AutoModel, folder)
    blocks = record_blocks(theirs)
    inputs = {"input_ids": PROMPT[None], "attention_mask": torch.ones_like(PROMPT[None])}
    greedy = {**inputs, "max_new_tokens": NEW_TOKENS, "do_sample": False}
    ids = target.model.generate(**greedy, assistant_model=theirs, speculation_type="dflash")
    assert_same_blocks(blocks, drafter, target, ids[0])
    assert torch.equal(ids, target.model.generate(**greedy))


@by_name(
    {
        "full": ALL_FULL,
        "yarn": {**ALL_FULL, **ROPES["yarn"], "target_layer_ids": (2, 0, 1)},
        "sliding": {"layer_types": (SLIDING, SLIDING), "sliding_window": 12},
        "bidirectional": {"is_causal": False, "sliding_window": 12},
        "biases": {**ALL_FULL, "attention_bias": True},
        "dflash2": {"architecture": "dflash2", "is_causal": False, "sliding_window": 12},
        "dspark": {"architecture": "dspark", **ALL_FULL},
        "upgraded": {"architecture": "dspark", "own": {"sample_from_anchor": False}, **ALL_FULL},
    }
)
def test_speculators_gives_our_logits(target, tmp_path, changes):
    speculators = pytest.importorskip("speculators", reason="needs speculators: make test-peers")
    drafter = saved_drafter(tmp_path / "drafter", target.info.name, **changes)
    folder = export(tmp_path / "drafter", tmp_path / "out", format="speculators")
    config = speculators.SpeculatorModelConfig.from_pretrained(folder)
    config.transformer_layer_config._attn_implementation = "sdpa"  # its default would compile
    theirs = speculators.SpeculatorModel.from_pretrained(folder, config=config)
    assert theirs.config.speculators_config.verifier.architectures == ["Qwen3ForCausalLM"]
    # Its loader cannot give a report. It takes these four from the target.
    borrowed = {"embed_tokens", "lm_head", "verifier_lm_head", "verifier_norm"}
    assert theirs.state_dict().keys() - drafter.state_dict().keys() == {
        f"{name}.weight" for name in borrowed
    }

    # It has a training pass only, whose window is wider than in serving: stay inside ours.
    anchors = [1, 5, 8] if drafter.config.sliding_window else [1, 8, 25]
    ids, outputs, blocks = torch.arange(40, 70), [], []
    theirs.lm_head.register_forward_hook(lambda _head, _args, logits: outputs.append(logits[0]))
    theirs.norm.register_forward_hook(lambda _norm, _args, hidden: blocks.append(hidden[0]))
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        states = target.model(ids[None], output_hidden_states=True).hidden_states
        tv_loss = speculators.losses.resolve_loss_config("tv", "eager")["tv"][0]
        theirs(
            hidden_states=torch.cat([states[index] for index in theirs.target_layer_ids], -1),
            input_ids=ids[None],
            loss_mask=torch.isin(torch.arange(len(ids)), torch.tensor(anchors))[None],
            verifier_last_hidden_states=states[-1],
            document_ids=torch.zeros_like(ids[None]),
            loss_config=speculators.losses.resolve_loss_config("ce", "eager"),
            max_anchors=len(anchors),
            **({"tv_loss_fn": tv_loss} if "architecture" in changes else {}),
        )
    ours = torch.cat([our_logits(drafter, target, ids, anchor) for anchor in anchors])
    torch.testing.assert_close(outputs[0], ours, atol=1e-4, rtol=0)

    first = 0 if theirs.config.sample_from_anchor else 1
    for anchor, logits, hidden in zip(
        anchors, outputs[0].split(4), blocks[0].split(4), strict=True
    ):
        tokens, probs = our_drafts(drafter, target, ids, anchor)
        previous = torch.cat([ids[anchor, None], tokens[:-1]])
        scores = speculators_scores(theirs, logits[first:], hidden[first:], previous)
        torch.testing.assert_close(probs, scores.softmax(-1), atol=1e-4, rtol=0)
        assert torch.equal(tokens, scores.argmax(-1))
        if head := getattr(theirs, "confidence_head", None):
            features = hidden[first:], theirs.markov_head.prev_embeddings(previous)
            confidence = drafter.confidence_head(*features)
            torch.testing.assert_close(confidence, head(torch.cat(features, -1)))


@torch.no_grad()
def speculators_scores(model, logits, hidden, previous):
    if selector := getattr(model, "candidate_selector", None):
        candidates, scores = selector.select(logits, hidden, previous)
        return torch.full_like(logits, -torch.inf).scatter_(1, candidates, scores)
    if markov := getattr(model, "markov_head", None):
        return logits + markov.block_bias(prev_token_ids=previous, hidden_states=hidden)
    return logits
