"""Variants of the tiny drafter, on disk."""

import json

import torch

from dflash_reference._drafters.config import FULL
from dflash_reference._formats.saving import save_drafter

from .tiny import make_drafter


def scaling(rope_type, **values):
    return {"rope_scaling": tuple(sorted({"rope_type": rope_type, **values}.items()))}


# With heads of 16 and theta 1000, some frequencies are kept, some slowed, and some in between.
_STRETCH = {"factor": 4.0, "original_max_position_embeddings": 128}
ROPES = {
    "plain": {},
    "theta": {"rope_theta": 1e7},
    "linear": scaling("linear", factor=4.0),
    "llama3": scaling("llama3", **_STRETCH, low_freq_factor=1.0, high_freq_factor=4.0),
    "yarn": scaling("yarn", **_STRETCH),
    "yarn-tuned": scaling(
        "yarn", **_STRETCH, beta_fast=8.0, beta_slow=2.0, truncate=False, attention_factor=1.3
    ),
    "yarn-mscale": scaling("yarn", **_STRETCH, mscale=2.0, mscale_all_dim=0.5),
}
ALL_FULL = {"layer_types": (FULL, FULL), "sliding_window": None}
SCALED = {
    "attention_bias": True,
    "input_embedding_scale": 3.0,
    "output_multiplier": 0.6,
    "final_logit_softcapping": 2.0,
}


def saved_drafter(folder, target="example/target", dtype=torch.float32, thinking=None, **changes):
    drafter = make_drafter(**changes)
    save_drafter(folder, drafter.config, drafter.state_dict(), str(target), dtype, thinking)
    return drafter


def read_config(folder):
    return json.loads((folder / "config.json").read_text())


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps({**read_config(folder), **changes}))
