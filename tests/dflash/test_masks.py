import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dflash_reference._drafters.layers import attend
from dflash_reference._drafters.masks import TILE, Blocks, dense_mask, tiled_mask, visible_keys

from .tiny import one_document


def in_documents_of(length, anchors):
    return Blocks(anchors, anchors - anchors % length, anchors)


def by_the_definition(anchors, size, length, window, is_causal, document_length):
    is_causal = window is not None if is_causal is None else is_causal
    mask = torch.zeros(len(anchors) * size, length + len(anchors) * size, dtype=torch.bool)
    for block, anchor in enumerate(anchors):
        for slot in range(size):
            row = mask[block * size + slot]
            for position in range(anchor - anchor % document_length, anchor):
                row[position] = window is None or anchor + slot - position < window
            for other in range(size):
                row[length + block * size + other] = not is_causal or other <= slot
    return mask


@given(
    anchors=st.lists(st.integers(0, 19), min_size=1, max_size=5),
    size=st.integers(2, 6),
    window=st.none() | st.integers(6, 24),
    is_causal=st.none() | st.booleans(),
    document_length=st.sampled_from([7, 20]),
)
def test_dense_mask_follows_the_definition(anchors, size, window, is_causal, document_length):
    blocks = in_documents_of(document_length, torch.tensor(anchors))
    mask = dense_mask(visible_keys(blocks, size, 20, window, is_causal), 20)
    assert torch.equal(
        mask, by_the_definition(anchors, size, 20, window, is_causal, document_length)
    )
    assert mask.any(dim=1).all()


def listed(counts, indices):
    rank = torch.arange(indices.shape[-1])
    chosen = rank < counts[0, 0, :, None]
    return torch.zeros_like(chosen).scatter(1, indices[0, 0].long(), chosen)


@given(
    seed=st.integers(0, 99),
    size=st.sampled_from([4, 6, 32]),
    window=st.none() | st.integers(32, 700),
    is_causal=st.none() | st.booleans(),
    document_length=st.integers(50, 800),
)
def test_tiles_lose_no_pair_and_full_tiles_add_none(seed, size, window, is_causal, document_length):
    length = 6 * TILE
    anchors = torch.randint(length, (64,), generator=torch.Generator().manual_seed(seed)).sort()[0]
    blocks = in_documents_of(document_length, anchors)
    visible = visible_keys(blocks, size, length, window, is_causal)
    mask, dense = tiled_mask(visible, length), dense_mask(visible, length)
    tiles = dense.view(len(dense) // TILE, TILE, -1, TILE).transpose(1, 2).flatten(2)
    partial = listed(mask.kv_num_blocks, mask.kv_indices)
    full = listed(mask.full_kv_num_blocks, mask.full_kv_indices)
    assert torch.equal(listed(mask.q_num_blocks, mask.q_indices), partial.T)
    assert torch.equal(listed(mask.full_q_num_blocks, mask.full_q_indices), full.T)
    assert not (partial & full).any()
    assert (partial | full)[tiles.any(-1)].all()
    assert tiles.all(-1)[full].all()


@pytest.mark.gpu
@pytest.mark.parametrize("window", [None, 200])
def test_compiled_flex_attention_equals_sdpa(window):
    torch.manual_seed(0)
    length, anchors = 512, torch.randint(512, (24,), device="cuda").sort()[0]
    visible = visible_keys(one_document(anchors), 16, length, window)
    inputs = [
        torch.randn(1, heads, rows, 64, device="cuda", requires_grad=True)
        for heads, rows in [(6, 384), (2, 896), (2, 896)]
    ]
    flex = torch.compile(attend, fullgraph=True)(*inputs, tiled_mask(visible, length))
    sdpa = attend(*inputs, dense_mask(visible, length))
    torch.testing.assert_close(flex, sdpa, atol=1e-3, rtol=1e-3)
    direction = torch.randn_like(sdpa)
    gradients = [torch.autograd.grad(output, inputs, direction) for output in (flex, sdpa)]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)
