import json
import os
import sys

import pytest

from dflash_reference import InputError, train
from tests.harness import in_fresh_process

from .runs import resume, train_until
from .tiny import read_metrics


def history_in(path):
    """An offline run is a LevelDB log of records. These are small enough for its first block."""
    from wandb.proto import wandb_internal_pb2

    content, at, rows = path.read_bytes(), 7, []
    while at < len(content):
        end = at + 7 + int.from_bytes(content[at + 4 : at + 6], "little")
        items = wandb_internal_pb2.Record.FromString(content[at + 7 : end]).history.item
        rows += [{each.key or each.nested_key[0]: json.loads(each.value_json) for each in items}]
        at = end
    return list(filter(None, rows))


def stop_and_resume(config, home):
    os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
    os.environ.update({f"WANDB_{kind}_DIR": str(home) for kind in ("CACHE", "CONFIG", "DATA")})
    resume(train_until(config, 2))
    return [history_in(path) for path in sorted(config.out.glob("wandb/offline-run-*/*.wandb"))]


def test_both_starts_log_to_one_run_what_the_metrics_hold(configure, data, tmp_path):
    pytest.importorskip("wandb")
    config = configure(steps=3, wandb=True, validation_data=data, validation_prompts=1)
    starts = in_fresh_process(stop_and_resume, config, tmp_path)
    logged, rows = [row for start in starts for row in start], read_metrics(config.out)
    assert [(row["step"], row["train/loss"]) for row in logged] == [
        (row["step"], row["loss"]) for row in rows
    ]
    assert logged[-1]["validation/acceptance_length"] == rows[-1]["acceptance_length"]
    assert len({path.name for path in config.out.glob("wandb/offline-run-*/*.wandb")}) == 1


def test_a_missing_package_is_named_before_anything_loads(configure, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(InputError, match="pip install wandb"):
        train(configure(wandb=True, target="./nowhere"))
