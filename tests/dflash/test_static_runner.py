"""Each family that decodes in CUDA graphs, against transformers' own pass over the whole text."""

import copy

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from dflash_reference._decoding import kv_cache, target_runner
from dflash_reference._decoding.static_layers import can_replay
from dflash_reference._decoding.target_runner import StaticRunner
from dflash_reference._target.info import TargetInfo
from dflash_reference._target.model import Target
from dflash_reference._target.placement import Placement

from .tiny import VOCABULARY, distance, make_tokenizer

SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.2,
}
HYBRID = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 12,
}
WINDOWS = {"use_sliding_window": True, "sliding_window": 5}
MIXED = {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"], **WINDOWS}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
FAMILIES = {
    "qwen3_5_text": HYBRID,
    "qwen3_5_moe_text": HYBRID | EXPERTS | {"shared_expert_intermediate_size": 16},
    "qwen3_moe": EXPERTS | WINDOWS | {"mlp_only_layers": [1], "output_router_logits": True},
    "mixtral": {"num_local_experts": 4},
    "mistral": {"sliding_window": 5},
    "qwen2": MIXED,
    "qwen3": MIXED,
    "gemma3_text": MIXED,
    "gemma3": MIXED,
}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "image_size": 28}
TAPS = [0, 2]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def make_target(folder, family, values):
    """Norms get uneven weights, and the recurrent state a long memory, so that faults show."""
    torch.manual_seed(0)
    values = copy.deepcopy(SIZES | values)
    if family == "gemma3":
        values = {"text_config": values, "vision_config": TOWER | {"num_attention_heads": 2}}
    config = transformers.AutoConfig.for_model(family, **values)
    model = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False)
    for name, weight in model.named_parameters():
        if weight.ndim == 1:
            weight += 0.3 * torch.randn_like(weight) - 4 * name.endswith("A_log")
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return Target(TargetInfo(folder), model, Placement(torch.device("cpu"), torch.float32))


class Capturable(TorchDispatchMode):
    """Fails on what a CUDA graph cannot hold: reading a value, or a shape that depends on one."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert torch.Tag.data_dependent_output not in func.tags, func
        if func is torch.ops.aten.index.Tensor:  # which has the tag for its masks
            assert all(index is None or index.dtype != torch.bool for index in args[1])
        else:
            assert torch.Tag.dynamic_output_shape not in func.tags, func
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_taps_are_exact_after_any_rollback(tmp_path, family, device, monkeypatch):
    monkeypatch.setattr(kv_cache, "_LEAST_CAPACITY", 8)
    monkeypatch.setattr(target_runner, "_REPLAYED_PROMPT", 6)  # between the two prompts' lengths
    target, text = make_target(tmp_path, family, FAMILIES[family]), torch.randint(256, (24,))
    logits, taps = target.logits(text), target.hidden_states(text, TAPS)[0]
    if device != "cpu":
        target = Target.load(target.info, Placement(torch.device(device), torch.float32))
    assert can_replay(target)
    runner, text = StaticRunner(target, TAPS, block_size=4), text.to(device)

    for done in (9, 2):  # the second is shorter than the convolution, and follows stale state
        result = runner.start(text[:done].tolist(), with_taps=True)
        assert distance(result.logits, logits[done - 1 : done]) < 1e-4
        assert distance(result.taps, taps[:done]) < 1e-4
        for size, kept in [(4, 1), (4, 4), (3, 2), (4, 3)]:
            right = slice(done, done + kept)
            block = torch.cat([text[right], text[done + kept : done + size] + 1])
            with Capturable() if device == "cpu" else torch.no_grad():
                result = runner.verify(block)
            assert distance(result.logits[:kept], logits[right]) < 1e-4
            assert distance(result.taps[:kept], taps[right]) < 1e-4
            runner.keep(kept)
            done += kept + 1
            assert distance(runner.step(text[done - 1 : done]), logits[done - 1 : done]) < 1e-4


@pytest.mark.parametrize(
    ("family", "values"),
    [
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}),
        ("qwen3_5_text", HYBRID | {"hidden_act": "gelu"}),
        ("gemma2", {}),
    ],
)
def test_a_target_that_the_graphs_would_get_wrong_is_not_replayed(tmp_path, family, values):
    assert not can_replay(make_target(tmp_path, family, values))
