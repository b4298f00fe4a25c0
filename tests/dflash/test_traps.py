"""Mistakes that leave the output right and lower the acceptance length.

The target verifies every token, so none of them raises an error. Other files cover more: taps off
by one and the wrong embedding or head (test_target.py), shifted labels (test_packing.py),
checkpointing that cuts `fc` from the graph (test_step.py), a padding block that gives NaN
(test_masks.py), and trusting training accuracy (test_watching.py).
"""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import Qwen3Config
from transformers.models.qwen3.modeling_qwen3 import Qwen3RotaryEmbedding

from dflash_reference import InputError, train
from dflash_reference._commands.export import export
from dflash_reference._decoding.draft_runner import DraftRunner
from dflash_reference._drafters.config import FULL, SLIDING
from dflash_reference._drafters.rope import rotation_at
from dflash_reference._formats.loading import load_drafter
from dflash_reference._target.info import TargetInfo
from dflash_reference._target.model import Target
from dflash_reference._target.placement import Placement

from .drafters import ALL_FULL, ROPES, edit_config, read_config, saved_drafter
from .tiny import VOCABULARY, distance, fill_blocks, make_drafter, one_document

CPU = torch.device("cpu")
LENGTH, ANCHORS = 30, torch.tensor([1, 4, 5, 6, 7, 20, 21, 28])  # around the window's edge, 6


@pytest.fixture
def inputs():
    torch.manual_seed(0)
    return torch.randn(LENGTH, 64), torch.randint(256, (LENGTH,)), torch.randn(VOCABULARY, 32)


def test_each_format_names_the_same_taps_in_the_order_of_the_layers(target_folder, tmp_path):
    source = tmp_path / "drafter"
    saved_drafter(source, target_folder(), target_layer_ids=(0, 1, 2), **ALL_FULL)
    edit_config(source, dflash_config={"mask_token_id": 258, "target_layer_ids": [2, 0, 1]})
    of_2, of_0, of_1 = load_file(source / "model.safetensors")["fc.weight"].chunk(3, dim=1)

    dflash, speculators, assistant = (
        export(source, tmp_path / name, format=name)
        for name in ("dflash", "speculators", "transformers")
    )
    assert read_config(dflash)["dflash_config"]["target_layer_ids"] == [0, 1, 2]
    assert read_config(speculators)["aux_hidden_state_layer_ids"] == [1, 2, 3]
    assert read_config(assistant)["target_layer_ids"] == [0, 1, 2]
    for folder, name in ((dflash, "fc"), (speculators, "fc"), (assistant, "encoder.fc")):
        fusion = load_file(folder / "model.safetensors")[f"{name}.weight"]
        assert torch.equal(fusion, torch.cat([of_0, of_1, of_2], dim=1))


def test_a_drafter_that_taps_the_last_layer_is_refused(tmp_path):
    saved_drafter(tmp_path / "drafter")
    edit_config(tmp_path / "drafter", num_target_layers=3)
    with pytest.raises(InputError, match="before its last"):
        load_drafter(tmp_path / "drafter")


def test_no_later_token_can_change_a_block(target_folder):
    target, drafter = (
        Target.load(TargetInfo(target_folder("qwen3_5")), Placement(CPU, torch.float32)),
        make_drafter(),
    )

    def blocks(ids):
        taps, _ = target.hidden_states(ids, drafter.config.target_layer_ids)
        return fill_blocks(
            drafter, taps, ANCHORS, ids[ANCHORS], target.embed_and_head.embedding
        ).view(len(ANCHORS), -1)

    ids = torch.arange(LENGTH)
    for index, anchor in enumerate(ANCHORS.tolist()):
        changed = torch.cat([ids[: anchor + 1], ids[anchor + 1 :] + 100])
        torch.testing.assert_close(blocks(changed)[index], blocks(ids)[index], atol=1e-5, rtol=0)
        changed[anchor - 1] += 100
        assert not torch.allclose(blocks(changed)[index], blocks(ids)[index], atol=1e-3)


def test_the_targets_partial_multimodal_and_scaled_rope_stay_out(
    configure, target_folder, tmp_path
):
    target = shutil.copytree(target_folder("qwen3_5"), tmp_path / "target")
    rope = {"rope_theta": 5e6, "partial_rotary_factor": 0.25, "mrope_section": [1, 1, 0]}
    edit_config(target, rope_parameters={**rope, **dict(ROPES["yarn"]["rope_scaling"])})
    document = read_config(train(configure(target=target, steps=0)))
    assert {key: document[key] for key in document if "rope" in key or "rotary" in key} == {
        "rope_theta": 5e6,
        "rope_parameters": {"rope_type": "default", "rope_theta": 5e6},
    }


@pytest.mark.parametrize("rope", ROPES)
@pytest.mark.parametrize("unread", [["rope_parameters"], ["rope_scaling", "rope_theta"]])
def test_either_spelling_of_the_exported_rope_gives_our_rotation(tmp_path, rope, unread):
    ours = saved_drafter(tmp_path / "drafter", **ROPES[rope]).config
    document = read_config(tmp_path / "drafter")
    document = {key: value for key, value in document.items() if key not in unread}
    (tmp_path / "drafter" / "config.json").write_text(json.dumps(document))
    assert load_drafter(tmp_path / "drafter").drafter.config == ours

    positions = torch.arange(512)
    theirs = Qwen3RotaryEmbedding(Qwen3Config(**document))(torch.empty(0), positions[None])
    expected = tuple(part[0, :, :8] for part in theirs)
    torch.testing.assert_close(rotation_at(positions, ours), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("kind", "is_causal", "sees_ahead"),
    [(FULL, None, True), (SLIDING, None, False), (FULL, True, False), (SLIDING, False, True)],
)
def test_which_layers_see_later_slots_after_an_export(
    inputs, tmp_path, kind, is_causal, sees_ahead
):
    taps, _, embedding = inputs
    saved_drafter(tmp_path / "drafter", layer_types=(kind,), is_causal=is_causal)
    drafter = load_drafter(tmp_path / "drafter").drafter
    place, token = torch.tensor([len(taps)]), torch.tensor([9])
    anchor = fill_blocks(drafter, taps, place, token, embedding.requires_grad_())[0]
    (gradient,) = torch.autograd.grad(anchor[0], embedding)
    assert bool(gradient[drafter.config.mask_token_id].any()) == sees_ahead


@pytest.mark.parametrize(
    ("format", "changes", "cause"),
    [
        ("speculators", {}, "vLLM would make the full layers causal"),
        ("speculators", {**ALL_FULL, "is_causal": True}, "never makes a full layer causal"),
        ("transformers", {}, "never causal"),
        ("transformers", {**ALL_FULL, "is_causal": True}, "never causal"),
    ],
)
def test_a_format_that_would_change_causality_is_refused(
    target_folder, tmp_path, format, changes, cause
):
    saved_drafter(tmp_path / "drafter", target_folder(), **changes)
    with pytest.raises(InputError, match=f"{cause}.*without --init"):
        export(tmp_path / "drafter", tmp_path / "out", format=format)
    assert [path.name for path in tmp_path.iterdir()] == ["drafter"]


@pytest.mark.parametrize(
    ("changes", "non_causal"),
    [(ALL_FULL, True), ({"is_causal": False}, True), ({"layer_types": (SLIDING,)}, False)],
)
def test_speculators_one_flag_is_true_of_every_layer(target_folder, tmp_path, changes, non_causal):
    """speculators itself ignores it in full layers, and vLLM does not."""
    saved_drafter(tmp_path / "drafter", target_folder(), **changes)
    folder = export(tmp_path / "drafter", tmp_path / "out", format="speculators")
    assert read_config(folder)["sliding_window_non_causal"] is non_causal


def test_a_training_block_equals_a_cached_step_from_the_exported_files(inputs, tmp_path):
    taps, ids, embedding = inputs
    drafter = saved_drafter(tmp_path / "drafter")
    blocks = fill_blocks(drafter, taps, ANCHORS, ids[ANCHORS], embedding).view(len(ANCHORS), 4, -1)
    served = load_drafter(tmp_path / "drafter").drafter

    drafting = DraftRunner(served, embedding, use_graphs=False)
    drafting.start(taps[:1])
    for anchor, block in zip(ANCHORS.tolist(), blocks, strict=True):
        while drafting.length < anchor:  # with rows past the anchor, as rejected drafts leave
            drafting.offer(taps[drafting.length : drafting.length + 4])
            drafting.keep(min(anchor - drafting.length, 4))
            drafting.draft(0)
        step = drafting.draft(int(ids[anchor]))
        torch.testing.assert_close(step, block, atol=1e-4, rtol=1e-4)


def test_a_block_reads_the_window_before_its_anchor_and_nothing_else(inputs):
    taps, ids, embedding = inputs
    taps.requires_grad_()
    anchors = torch.tensor([10, 20, 21])
    hidden = fill_blocks(
        make_drafter(layer_types=(SLIDING,)), taps, anchors, ids[anchors], embedding
    )
    for slot in range(4):
        (gradient,) = torch.autograd.grad(hidden[4 + slot, 0], taps, retain_graph=True)
        assert gradient.any(dim=1).nonzero()[:, 0].tolist() == list(range(15 + slot, 20))


def test_a_tied_head_is_the_stored_embedding(target_folder):
    stored = load_file(target_folder("llama") / "model.safetensors")
    assert "lm_head.weight" not in stored
    frozen = Target.load(
        TargetInfo(target_folder("llama")), Placement(CPU, torch.float32)
    ).embed_and_head
    assert torch.equal(frozen.head, stored["model.embed_tokens.weight"])


def test_positions_far_past_those_of_training_stay_precise_in_bfloat16(inputs):
    taps, _, embedding = (each.bfloat16() for each in inputs)
    drafter = make_drafter(**ROPES["yarn"]).to(CPU, torch.bfloat16)

    def block_after(start):
        context = drafter.context(taps, torch.arange(start, start + LENGTH))
        # The context's rows are the end of a document that began `start` tokens earlier.
        block = one_document(torch.tensor([LENGTH]), torch.tensor([9]))
        block = block._replace(document_starts=torch.tensor([-start]))
        return drafter(context, block, embedding)

    assert distance(block_after(100_000), block_after(0)) < 0.05
