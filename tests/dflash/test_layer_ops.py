"""The Triton kernels of decoding, against their twins in plain torch."""

from types import SimpleNamespace

import pytest
import torch

from dflash_reference._decoding.layer_ops import STEP_TAIL, LayerOps, triton_ops

from .tiny import distance

pytestmark = pytest.mark.gpu
DEVICE = "cuda"


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=str)
def draw(request):
    torch.manual_seed(0)
    return lambda *shape: torch.randn(shape, device=DEVICE, dtype=request.param)


def assert_agree(compute):
    for found, expected in zip(compute(triton_ops()), compute(LayerOps()), strict=True):
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
        assert distance(found, expected) < (2e-5 if found.dtype == torch.float32 else 2e-2)


@pytest.mark.parametrize(("width", "pairs"), [(24, 12), (256, 32), (5120, 1)])
def test_a_norm_with_a_gate_or_a_rotation(draw, width, pairs):
    heads, gate = draw(3, 2, 2, width).unbind(2)
    weight, rotation = draw(width), draw(2, 3, 2 * pairs)[..., :pairs].unbind()
    assert_agree(
        lambda ops: [
            ops.rms_norm(heads, weight, 0.1, offset=1.0),
            ops.rms_norm(heads.float(), weight, 0.1, gate=gate),
            ops.rms_norm(heads, weight, 0.1, offset=1.0, rotation=rotation),
        ]
    )


@pytest.mark.parametrize(("key_dim", "value_dim", "rows"), [(128, 128, 16), (24, 12, 1)])
def test_the_delta_rule_from_the_convolution_on(draw, key_dim, value_dim, rows):
    heads, channels = 6, 4 * key_dim + 6 * value_dim
    layer = SimpleNamespace(
        conv1d=SimpleNamespace(weight=draw(channels, 1, 4)),
        conv_kernel_size=4,
        A_log=draw(heads) - 3,
        dt_bias=draw(heads),
        num_k_heads=2,
        key_dim=2 * key_dim,
        head_k_dim=key_dim,
        head_v_dim=value_dim,
    )
    inputs, gates = draw(3 + rows, channels), 10 * draw(rows, 2 * heads)
    start = draw(heads, value_dim, key_dim).float()

    def compute(ops):
        steps = start.new_zeros(heads, rows + 2, 2 * key_dim + value_dim + STEP_TAIL)
        states, output = start.clone(), start.new_full((rows, heads, value_dim), torch.nan)
        ops.prepare_steps(layer, inputs, gates, steps[:, :rows])
        ops.delta_rule(steps[:, :rows], states, output, False)
        assert torch.equal(states, start)
        ops.delta_rule(steps[:, :5][:, :rows], states, None, True)
        return steps, output, states

    assert_agree(compute)


@pytest.mark.parametrize(("rows", "top_k", "width", "inner"), [(1, 8, 256, 64), (19, 3, 200, 40)])
def test_experts_that_several_rows_choose(draw, rows, top_k, width, inner):
    experts = SimpleNamespace(
        gate_up_proj=draw(9, 2 * inner, width) / 16, down_proj=draw(9, width, inner)
    )
    inputs, chosen = draw(rows, width), draw(rows, 9).topk(top_k).indices
    assert_agree(lambda ops: [ops.run_experts(experts, inputs, chosen)])
