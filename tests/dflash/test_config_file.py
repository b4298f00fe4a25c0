import pytest

from dflash_reference import InputError, TrainConfig
from dflash_reference._commands import cli
from dflash_reference._settings.config_file import read_config_file
from tests.harness import ROOT

RECIPE = ROOT / "recipes" / "qwen3.6-27b.toml"


@pytest.fixture
def config_of(monkeypatch):
    def config_of(*arguments):
        seen = []
        monkeypatch.setattr(
            "dflash_reference._commands.train.train", lambda config, on_step: seen.append(config)
        )
        assert cli.run(["train", *map(str, arguments)]) == 0
        return seen[0]

    return config_of


def test_the_recipe_has_five_target_and_three_drafter_gpus(config_of):
    config = config_of("--config", RECIPE, "--data", "d", "--out", "o")
    assert config.target_devices + config.drafter_devices == [f"cuda:{index}" for index in range(8)]
    assert len(config.drafter_devices) == 3
    assert (config.max_length, config.anchors, config.block_size) == (16384, 1024, 32)


def test_flags_override_the_file_even_with_a_default_value(config_of, tmp_path):
    path = tmp_path / "run.toml"
    path.write_text('target = "t"\ndata = "d"\nout = "o"\nepochs = 2\nseed = 4\nprofile = true')
    config = config_of("--seed", 0, "--config", path, "--no-profile", "--steps", 3)
    assert config == TrainConfig(target="t", data="d", out="o", steps=3)


def test_a_flag_for_one_kind_of_row_replaces_the_files_other_kind(config_of, tmp_path):
    path = tmp_path / "run.toml"
    path.write_text('target = "t"\ndata = "d"\nout = "o"\ntext_column = "body"')
    config = config_of("--config", path, "--prompt-column", "ask")
    assert (config.prompt_column, config.text_column) == ("ask", None)


def test_a_version_1_file_gives_the_settings_that_it_gave_then():
    assert read_config_file(ROOT / "tests" / "formats" / "v1" / "config.toml") == {
        "target": "example/target",
        "drafter_devices": ["cuda:1", "cuda:2"],
        "taps": [1, 3],
        "learning_rate": 6e-4,
        "checkpointing": True,
    }


def test_a_bom_line_ends_and_the_spelling_of_keys_do_not_matter(tmp_path):
    path = tmp_path / "run.toml"
    path.write_bytes(b"\xef\xbb\xbfBlock-Size = 8\r\n\r\nkeep_gib = 2\r\n")
    assert read_config_file(path) == {"block_size": 8, "keep_gib": 2}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"blocksize = 8", "did you mean block_size"),
        (b"[train]\nsteps = 1", "'train' is not a setting"),
        (b"steps = 1\nSteps = 2", "set twice"),
        (b"steps = 1.5", "must be a whole number"),
        (b"steps = true", "must be a whole number"),
        (b'learning_rate = "1e-4"', "must be a number"),
        (b'taps = "1,2"', "must be a list of whole numbers"),
        (b"target = [1]", "must be a string"),
        (b"steps: 1", "not valid TOML.*line 1"),
        ("steps = 1".encode("utf-16"), "not UTF-8"),
        (b"from_the_future = 1\nFormat-Version = 2", "newer release"),
        pytest.param(b" " * 2**21, "over 1 MiB", id="huge"),
        pytest.param(b"steps = " + b"[" * 9999, "not valid TOML", id="deep"),
        pytest.param(b"steps = " + b"1" * 9999, "not valid TOML", id="digits"),
        (None, "cannot read"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, content, cause):
    if content:
        (tmp_path / "run.toml").write_bytes(content)
    with pytest.raises(InputError, match=cause):
        read_config_file(tmp_path / "run.toml")
