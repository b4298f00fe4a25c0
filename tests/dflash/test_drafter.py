import json

import pytest
import torch
from transformers import Qwen3Config
from transformers.models.qwen3.modeling_qwen3 import Qwen3DecoderLayer, Qwen3RotaryEmbedding

from dflash_reference._drafters.config import SLIDING
from dflash_reference._training.resume import drafter_shape

from .drafters import ROPES, saved_drafter
from .tiny import VOCABULARY, fill_blocks, make_drafter, one_document


def test_without_context_a_layer_is_transformers_qwen3_layer(tmp_path):
    torch.manual_seed(0)
    taps, embedding = torch.randn(30, 64), torch.randn(VOCABULARY, 32)
    drafter = saved_drafter(tmp_path / "drafter", layer_types=(SLIDING,))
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


@pytest.mark.parametrize("rope", ["llama3", "yarn"])
def test_scaled_rope_is_one_graph_that_takes_nothing_from_the_host(rope):
    """On the meta device, reading a value or mixing in a tensor of the CPU would raise."""
    drafter = make_drafter(layer_types=(SLIDING,), is_causal=False, **ROPES[rope]).to("meta")

    def step(taps, positions, embedding):
        return drafter(drafter.context(taps, positions), one_document(positions[-1:]), embedding)

    with torch.device("meta"):
        inputs = torch.empty(9, 64), torch.arange(9), torch.empty(VOCABULARY, 32)
    assert torch.compile(step, fullgraph=True, backend="eager")(*inputs).shape == (4, 32)


def test_a_checkpoints_record_of_the_shape_survives_json():
    shape = drafter_shape(make_drafter(is_causal=False, **ROPES["yarn-tuned"]).config)
    assert json.loads(json.dumps(shape)) == shape
