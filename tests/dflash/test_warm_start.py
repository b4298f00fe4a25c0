import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from dflash_reference import InputError, train
from dflash_reference._commands.cli import run
from dflash_reference._formats.loading import load_drafter
from dflash_reference._settings.config_file import read_config_file

from .drafters import ALL_FULL, ROPES, read_config, saved_drafter
from .runs import assert_same_result, resume, train_until
from .tiny import read_metrics


@pytest.fixture
def warm(configure, tmp_path):
    """Settings that continue from a drafter unlike any that the defaults would give."""
    unusual = {"mask_token_id": 261, "is_causal": False, "block_size": 5, **ROPES["yarn"]}
    saved_drafter(tmp_path / "released", dtype=torch.bfloat16, **unusual)
    unset = {"layers": None, "block_size": None, "sliding_window": None}
    return lambda **changes: configure(**{**unset, "init": tmp_path / "released", **changes})


def test_a_warm_start_keeps_the_shape_taps_mask_token_rope_and_weights(warm):
    config = warm(steps=0)
    first, last = load_drafter(config.init).drafter, load_drafter(train(config)).drafter
    assert last.config == first.config
    torch.testing.assert_close(last.state_dict(), first.float().state_dict(), atol=0, rtol=0)
    assert load_drafter(train(warm(steps=1, block_size=3))).drafter.config.block_size == 3


def test_a_warm_start_goes_on_from_what_was_learned(configure):
    first = configure(steps=15, learning_rate=1e-2)
    second = configure(steps=1, init=train(first))
    train(second)
    assert read_metrics(second.out)[0]["loss"] < 0.7 * read_metrics(first.out)[0]["loss"]


def test_a_warm_start_resumes_when_its_first_drafter_is_gone(warm, caplog):
    whole, broken = warm(steps=4), train_until(warm(steps=4), 2)
    train(whole)
    shutil.rmtree(whole.init)
    assert run(["train", "--resume", "--out", str(broken.out)]) == 0
    assert_same_result(whole, broken)
    assert resume(broken, init=None, steps=5) == [5]
    assert "--init" not in caplog.text
    assert resume(broken, init="/elsewhere", sliding_window=6, steps=6) == [6]
    assert "--init is not read on resuming" in caplog.text
    stored = read_config_file(broken.out / "resolved-config.toml")
    assert (stored["init"], stored["sliding_window"]) == (str(whole.init), 6)


def test_the_thinking_mode_and_a_lack_of_windows_are_kept(warm, tmp_path):
    saved_drafter(tmp_path / "full", thinking=False, **ALL_FULL)
    assert load_drafter(train(warm(steps=0, init=tmp_path / "full"))).thinking is False
    with pytest.raises(InputError, match="--sliding-window 0, not 16"):
        train(warm(init=tmp_path / "full", sliding_window=16))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"taps": [1, 2]}, "trained with --taps 0,2, not 1,2"),
        ({"mask_token_id": 260}, "--mask-token-id 261, not 260"),
        ({"layers": 1}, "--layers 3, not 1"),
        ({"sliding_window": 0}, "--sliding-window 6, not 0"),
        ({"block_size": 8}, "at most the drafter's sliding window, 6"),
        ({"kind": "gpt2"}, "the drafter needs width, vocabulary and depth"),
        ({"init": "/nowhere"}, "not a drafter folder"),
    ],
)
def test_what_contradicts_the_drafter_is_refused(warm, changes, cause):
    config = warm(**changes)
    with pytest.raises(InputError, match=cause):
        train(config)
    assert not config.out.exists()


def test_init_cannot_join_a_run_or_bring_nan(warm, configure):
    path = warm().init / "model.safetensors"
    with pytest.raises(InputError, match="began without --init"):
        resume(train_until(configure(), 1), init=path.parent)
    weights = {name: weight.clone() for name, weight in load_file(path).items()}
    save_file({**weights, "norm.weight": weights["norm.weight"] * torch.nan}, path)
    with pytest.raises(InputError, match=r"norm\.weight .* is not finite"):
        train(warm())


def test_a_mask_token_that_the_data_uses_is_reported(warm, tmp_path, caplog):
    saved_drafter(tmp_path / "other", mask_token_id=257)
    train(warm(steps=0, init=tmp_path / "other"))
    assert "The data contains token 257" in caplog.text


def test_a_window_that_is_given_is_never_overridden(configure):
    first = train(configure(steps=0))
    with pytest.raises(InputError, match="--sliding-window 8, not 2048"):
        train(configure(init=first, sliding_window=2048))
    assert read_config(train(configure(init=first, sliding_window=None)))["sliding_window"] == 8


def test_a_drafter_of_one_layer_continues_under_its_own_settings(configure):
    first = train(configure(steps=0, layers=1, sliding_window=2048))
    second = train(configure(steps=0, layers=1, sliding_window=2048, init=first))
    without_history = {"dflash_reference": None}
    assert read_config(second) | without_history == read_config(first) | without_history
