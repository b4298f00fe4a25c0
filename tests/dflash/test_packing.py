import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dflash_reference._data.token_store import Sample
from dflash_reference._drafters.masks import TILE
from dflash_reference._training.packing import Document, Packer, ShapeBuckets

from .losses import objective
from .tiny import make_drafter


def document(first_token, supervised, anchors):
    ids = np.arange(first_token, first_token + len(supervised), dtype=np.int32)
    return Document(Sample(ids, np.array(supervised, dtype=bool)), np.array(anchors))


@pytest.mark.parametrize("soft", [False, True])
def test_slots_predict_their_own_position_in_their_own_document(soft):
    documents = [document(100, [0, 0, 1, 1, 1, 0, 1, 1], [2, 3, 6]), document(200, [1, 1, 1], [0])]
    packer = Packer(
        ShapeBuckets.up_to(20, 20, 4, static=False),
        objective(make_drafter().config, 2.0, None if soft else np.arange(300)),
    )
    positions, (chunk,) = packer.pack(documents)

    assert positions.tolist() == [*range(8), *range(3)]
    assert [field.tolist() for field in chunk.blocks] == [
        [2, 3, 6, 8],
        [0, 0, 0, 8],
        [102, 103, 106, 200],
    ]
    assert chunk.rows.tolist() == [1, 2, 5, 7, 9, 13, 14, 0]
    labels = [2, 3, 3, 5, 6, 8, 9] if soft else [103, 104, 104, 106, 107, 201, 202]
    assert chunk.labels[:7].tolist() == labels
    second, third = math.exp(-0.5), math.exp(-1)
    assert chunk.weights.tolist() == pytest.approx([1, second, 1, third, 1, 1, second, 0])


def test_with_dpace_the_weights_only_mark_the_scored_slots():
    packer = Packer(
        ShapeBuckets.up_to(20, 20, 4, static=False),
        objective(make_drafter().config, None, np.arange(300)),
    )
    pack = packer.pack([document(100, [0, 0, 1, 1, 1, 0, 1, 1], [2, 3, 6])])
    assert pack.chunks[0].weights.tolist() == [1] * 5 + [0] * 3


@given(
    most_blocks=st.integers(1, 2000),
    block_size=st.sampled_from([2, 5, 16, 24, 32]),
    blocks=st.integers(1, 5000),
    fixed=st.booleans(),
)
def test_any_number_of_blocks_fits_a_few_shapes_with_little_padding(
    most_blocks, block_size, blocks, fixed
):
    buckets = ShapeBuckets.up_to(1000, most_blocks, block_size, static=fixed)
    chunks = buckets.chunks_for(blocks)
    assert sum(chunks[:-1]) < blocks <= sum(chunks)
    assert max(chunks) <= buckets.chunk_blocks[0]
    if fixed:
        assert len(buckets.chunk_blocks) <= 3
        assert set(chunks) <= set(buckets.chunk_blocks)
        assert all(size * block_size % TILE == 0 for size in chunks)
        assert sum(chunks) - blocks <= 4 * buckets.chunk_blocks[-1]
    else:
        assert sum(chunks) == blocks


def test_a_context_is_padded_to_the_smallest_size_that_holds_it():
    buckets = ShapeBuckets.up_to(16300, 1, 32, static=True)
    assert [buckets.context_for(n) for n in (2, 1024, 1025, 16300)] == [1024, 1024, 4096, 16384]
