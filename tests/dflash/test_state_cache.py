import dataclasses
import json
import shutil

import accelerate
import pytest
import torch
from safetensors.torch import load_file, save_file

from dflash_reference import train
from dflash_reference._base.disk_cache import key_of
from dflash_reference._target.checksums import hash_weights
from dflash_reference._target.model import HiddenStates
from dflash_reference._target.taps import TapReader
from dflash_reference._training.sources import QueueItem
from dflash_reference._training.state_cache import state_bytes, with_disk_cache

from .runs import after_each_call, assert_same_result, plan_for
from .tiny import TARGETS, counting_rows, write_rows


@pytest.fixture
def computed(monkeypatch):
    """Train, and count the samples that the target ran on."""
    samples = []
    after_each_call(monkeypatch, TapReader, "read", lambda _, ids: samples.extend(ids))

    def computed(config):
        samples.clear()
        train(config)
        return len(samples)

    return computed


def entries(cache_folder):
    return sorted(cache_folder.glob("states/*.cached"))


@pytest.mark.parametrize("settings", [{}, {"labels": "target", "dtype": "bfloat16", "keep_gib": 1}])
def test_cached_states_give_the_same_bits(configure, computed, cache_folder, settings):
    train(plain := configure(**settings))
    assert not entries(cache_folder)
    first, second = (configure(cache_gib=1, **settings) for _ in range(2))
    assert computed(first) == 12  # in two epochs
    torn = entries(cache_folder)[0]
    torn.write_bytes(torn.read_bytes()[:-100] + bytes(100))
    assert computed(second) == 1
    assert_same_result(plain, first)
    assert_same_result(plain, second)
    used = sum(path.stat().st_size for path in entries(cache_folder))
    assert used <= state_bytes(plan_for(first)) <= used + 12 * 4096


def test_a_sweep_shares_states_unless_they_would_differ(configure, computed, tmp_path):
    base = {"cache_gib": 1, "steps": 1, "batch_size": 12, "taps": [0, 2]}
    config = configure(**base)
    moved, swapped, nudged, other = (shutil.copytree(config.target, tmp_path / n) for n in "abcd")
    weights, name = load_file(moved / "model.safetensors"), "model.layers.0.mlp.up_proj.weight"
    save_file(weights | {name: weights[name].flip(0)}, swapped / "model.safetensors")
    save_file(
        weights | {name: weights[name].nextafter(torch.ones(1))}, nudged / "model.safetensors"
    )
    document = json.loads((other / "config.json").read_text())
    (other / "config.json").write_text(json.dumps(document | {"rms_norm_eps": 0.1}))
    shifted = write_rows(tmp_path / "shifted.jsonl", counting_rows(14)[:1:-1])
    assert computed(config) == 12
    for changes, expected in [
        ({"seed": 1, "layers": 1, "block_size": 3, "learning_rate": 0.1, "target": moved}, 0),
        ({"data": shifted}, 2),
        ({"taps": [2, 0]}, 12),
        ({"labels": "target"}, 12),
        ({"dtype": "bfloat16"}, 12),
        *(({"target": target}, 12) for target in (swapped, nudged, other)),
    ]:
        assert computed(configure(**base | changes)) == expected, changes


def test_offloaded_weights_and_an_adapters_scale_are_hashed():
    model = TARGETS["qwen3"]()
    assert hash_weights(model) == hash_weights(accelerate.cpu_offload(model, torch.device("cpu")))
    assert all(weight.is_meta for weight in model.parameters())

    peft = pytest.importorskip("peft")
    model = peft.inject_adapter_in_model(config := peft.LoraConfig(), TARGETS["qwen3"]())
    before = key_of(hash_weights(model))
    config.lora_alpha *= 2
    assert key_of(hash_weights(model)) != before


def test_threads_keep_to_the_budget_and_keep_what_fits(configure, computed, cache_folder, caplog):
    budget = state_bytes(plan_for(configure())) // 2
    settings = {"cache_gib": budget / 2**30, "target_devices": ["cpu"] * 2, "steps": 3}
    assert computed(configure(**settings)) == 12
    kept = entries(cache_folder)
    assert budget / 2 < sum(path.stat().st_size for path in kept) <= budget
    assert "raise --cache-gib" in caplog.text
    assert computed(configure(**settings, seed=1)) == 12 - len(kept)
    assert set(kept) <= set(entries(cache_folder))


@dataclasses.dataclass
class Constant:
    plan: object
    value: float

    def read(self, indices):
        width = self.plan.bytes_per_token // 4
        shapes = [(self.plan.samples.lengths[index], width) for index in indices]
        return [QueueItem(HiddenStates([torch.full(shape, self.value)])) for shape in shapes]


def test_a_source_with_unknown_weights_is_checked_against_the_cache(configure, caplog):
    def first_value(value):
        (source,) = with_disk_cache(
            plan, [Constant(plan, value)], lambda: "a server", spot_check=True
        )
        return source.read([3, 5])[0].states.taps[0][0, 0].item()

    plan = plan_for(configure(cache_gib=1))
    assert first_value(torch.inf) == torch.inf
    assert first_value(1.0) == first_value(1.01) == 1.0
    assert not caplog.text
    assert first_value(2.0) == 2.0
    assert "not what the target gives now" in caplog.text
