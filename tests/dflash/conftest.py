import functools
import threading

import pytest
from hypothesis import settings

from dflash_reference import TrainConfig
from dflash_reference._base.disk_cache import FOLDER_VARIABLE

from . import tiny

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def target_folder(tmp_path_factory):
    return functools.cache(
        lambda kind="llama": tiny.save_target(kind, tmp_path_factory.mktemp(kind))
    )


@pytest.fixture(scope="session", autouse=True)
def no_cache_at_home(tmp_path_factory):
    """Fixtures of a wider scope than `cache_folder` train too."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(FOLDER_VARIABLE, str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def cache_folder(tmp_path_factory, monkeypatch):
    """Each test starts with an empty cache, which its child processes use too."""
    monkeypatch.setenv(FOLDER_VARIABLE, str(folder := tmp_path_factory.mktemp("cache")))
    return folder


@pytest.fixture
def data(tmp_path):
    return tiny.write_rows(tmp_path / "data.jsonl", tiny.counting_rows())


@pytest.fixture
def configure(target_folder, data, tmp_path):
    """Settings for a short CPU run, each with a new output folder."""
    folders = (tmp_path / f"run-{number}" for number in range(100))

    def configure(kind="llama", **changes):
        settings = {
            "target": target_folder(kind),
            "data": data,
            "out": next(folders),
            "steps": 6,
            "target_devices": ["cpu"],
            "drafter_devices": ["cpu"],
            "layers": 2,
            "sliding_window": 8,
            "anchors": 8,
            "block_size": 4,
            "batch_size": 4,
            "learning_rate": 1e-3,
            "report": False,
        }
        return TrainConfig(**{**settings, **changes})

    return configure


@pytest.fixture(autouse=True)
def no_leftover_thread():
    yield
    ours = ("target-", "drafter-", "checkpoint", "watchdog", "freeze-timer")
    assert not [thread.name for thread in threading.enumerate() if thread.name.startswith(ours)]
