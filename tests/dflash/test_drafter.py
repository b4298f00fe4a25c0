import pytest
import torch
from transformers import Qwen3Config
from transformers.models.qwen3.modeling_qwen3 import Qwen3DecoderLayer, Qwen3RotaryEmbedding

from dflash_reference._export import load_drafter, save_drafter
from dflash_reference._model.config import SLIDING
from dflash_reference._target import TargetInfo

from .tiny import VOCABULARY, fill_blocks, make_drafter

LENGTH, ANCHORS = 30, torch.tensor([1, 4, 5, 6, 7, 20, 21, 28])  # around the window's edge, 6


@pytest.fixture
def inputs():
    torch.manual_seed(0)
    return torch.randn(LENGTH, 64), torch.randint(256, (LENGTH,)), torch.randn(VOCABULARY, 32)


def test_a_training_block_equals_a_cached_step_from_the_exported_files(inputs, tmp_path):
    taps, ids, embedding = inputs
    drafter = make_drafter()
    blocks = fill_blocks(drafter, taps, ANCHORS, ids[ANCHORS], embedding).view(len(ANCHORS), 4, -1)
    save_drafter(tmp_path / "drafter", drafter.config, drafter.state_dict(), "t", torch.float32)
    served = load_drafter(tmp_path / "drafter").drafter

    cache, cached = [], 0
    for anchor, block in zip(ANCHORS.tolist(), blocks, strict=True):
        cache, cached = served.extend_cache(cache, taps[cached:anchor]), anchor
        step = served.draft(cache, int(ids[anchor]), embedding)
        torch.testing.assert_close(step, block, atol=1e-4, rtol=1e-4)


def test_no_later_token_can_change_a_block(target_folder):
    target, drafter = (
        TargetInfo(target_folder("qwen3_5")).load(torch.device("cpu"), torch.float32),
        make_drafter(),
    )

    def blocks(ids):
        taps, _ = target.hidden_states(ids, drafter.config.target_layer_ids)
        return fill_blocks(drafter, taps, ANCHORS, ids[ANCHORS], target.ends.embedding).view(
            len(ANCHORS), -1
        )

    ids = torch.arange(LENGTH)
    for index, anchor in enumerate(ANCHORS.tolist()):
        changed = torch.cat([ids[: anchor + 1], ids[anchor + 1 :] + 100])
        torch.testing.assert_close(blocks(changed)[index], blocks(ids)[index], atol=1e-5, rtol=0)
        changed[anchor - 1] += 100
        assert not torch.allclose(blocks(changed)[index], blocks(ids)[index], atol=1e-3)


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


def test_without_context_a_layer_is_transformers_qwen3_layer(inputs, tmp_path):
    taps, _, embedding = inputs
    drafter = make_drafter(layer_types=(SLIDING,))
    save_drafter(tmp_path / "drafter", drafter.config, drafter.state_dict(), "t", torch.float32)
    config = Qwen3Config.from_pretrained(tmp_path / "drafter", attn_implementation="eager")
    assert (config.sliding_window, config.layer_types) == (6, [SLIDING])
    theirs = Qwen3DecoderLayer(config, 0)
    theirs.load_state_dict(drafter.layers[0].state_dict())

    slots = embedding[torch.tensor([[9, 258, 258, 258]])]
    expected = theirs(
        slots,
        attention_mask=torch.full((4, 4), -torch.inf).triu(1)[None, None],
        position_embeddings=Qwen3RotaryEmbedding(config)(slots, torch.arange(4)[None]),
    )
    ours = fill_blocks(drafter, taps, torch.tensor([0]), torch.tensor([9]), embedding)
    torch.testing.assert_close(ours, drafter.norm(expected[0]), atol=1e-5, rtol=1e-5)
