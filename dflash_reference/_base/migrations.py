"""Upgrades what earlier releases stored to the current format version, as it is loaded.

The strings here are stored keys of those versions, so they never change.
"""

import re
from typing import Any

_V1_KEYS = {
    "the target's config": "target_config",
    "the target's tokenizer": "target_tokenizer",
    "the target's chat template": "target_chat_template",
    "the target's weights": "target_weights",
    "the data": "data",
    "the drafter of --init": "init",
    "the default dtype": "default_dtype",
}


def migrate_checkpoint(document: dict[str, Any]) -> dict[str, Any]:
    """Upgrade `checkpoint.json`. Keys that a version could omit get the value that it implied."""
    optimizer = document["settings"].get("optimizer", "adamw")
    document = document | {"settings": document["settings"] | {"optimizer": optimizer}}
    if document["format_version"] > 1:
        return document
    inputs: dict[str, Any] = {"init": None, **_renamed(document["inputs"])}
    rows, samples, digest = re.split(" rows in | samples, ", inputs["data"])
    inputs["data"] = {"rows": int(rows), "samples": int(samples), "digest": digest}
    settings: dict[str, Any] = {
        "architecture": "dflash",
        "position_weights": "decay",
        "save_every": None,
        "keep_checkpoints": None,
    }
    settings |= {"warmup_ratio": 0.04, "weight_decay": 0.0, "data_weights": None}
    settings["intermediate_size"] = document["drafter"]["intermediate_size"]
    drafter: dict[str, Any] = {"architecture": "dflash", "rope_scaling": [], "is_causal": None}
    drafter |= {"attention_bias": False, "final_logit_softcapping": None}
    drafter |= {"input_embedding_scale": 1.0, "output_multiplier": 1.0}
    return document | {
        "inputs": inputs,
        "settings": settings | document["settings"],
        "drafter": drafter | document["drafter"],
    }


def migrate_journal(header: dict[str, Any]) -> dict[str, Any]:
    """Upgrade the first line of `regenerate`'s journal. Its other lines have not changed."""
    if header["format_version"] > 1:
        return header
    settings = {"model": None, "dtype": None, **_renamed(header["settings"])}
    return header | {"settings": settings | {"server": settings["server"] == "given"}}


def _renamed(values: dict[str, Any]) -> dict[str, Any]:
    """Replace version 1's keys, which were messages and flags."""
    return {
        _V1_KEYS.get(key, key.removeprefix("--").replace("-", "_")): value
        for key, value in values.items()
    }
