"""Variants of the tiny drafter, on disk."""

import json

import torch

from dflash_reference._drafters.config import FULL, SLIDING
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

_BOTH_WAYS = {"is_causal": False}
_DFLASH2 = {**_BOTH_WAYS, "architecture": "dflash2", "own": {"selector_top_k": 5}}
_DSPARK = {**_BOTH_WAYS, "architecture": "dspark"}
_LOGITS = {"output_multiplier": 0.6, "final_logit_softcapping": 2.0}
_ONE_LONG_LAYER = {"layer_types": (SLIDING,), "block_size": 16, "sliding_window": 16}
# test_engines.py checks our verdicts on these, and test_llama_cpp.py what llama.cpp does with them.
LLAMA_CPP_READS = {
    "dflash": _BOTH_WAYS,
    "dflash2": _DFLASH2,
    "dspark": _DSPARK,
    "dspark-upgraded": {**_DSPARK, "own": {"sample_from_anchor": False}},
    "dspark-long": {**_DSPARK, **_ONE_LONG_LAYER},
    "causal": {"is_causal": True},
    "yarn": {**ALL_FULL, **scaling("yarn", **_STRETCH, beta_fast=32, beta_slow=1, truncate=True)},
    "linear-scaled": {**ALL_FULL, **ROPES["linear"], **_LOGITS, "input_embedding_scale": 3.0},
    "dflash2-scaled": {**_DFLASH2, **_LOGITS, "block_size": 16, "sliding_window": 16},
}
LLAMA_CPP_MISREADS = {  # each name starts with words of our reason
    "causal flag-mixed": {},
    "causal flag-unwritten": {"layer_types": (SLIDING,)},
    "narrower": {**_BOTH_WAYS, "block_size": 7},
    "RoPE-llama3": {**ALL_FULL, **ROPES["llama3"]},
    "RoPE-mscale": {**ALL_FULL, **ROPES["yarn-mscale"]},
    "RoPE-fast": {**ALL_FULL, **scaling("yarn", **_STRETCH, beta_fast=4.0)},
    "RoPE-slow": {**ALL_FULL, **scaling("yarn", **_STRETCH, beta_slow=8.0)},
    "RoPE-untruncated": {**ALL_FULL, **scaling("yarn", **_STRETCH, truncate=False)},
    "RoPE-factor": {**ALL_FULL, **scaling("yarn", **_STRETCH, attention_factor=1.3)},
    "biases": {**ALL_FULL, "attention_bias": True},
    "hidden size": {**_DFLASH2, "own": {"selector_top_k": 6}},
    "logits-scaled": {**_DSPARK, "output_multiplier": 0.6},
    "logits-capped": {**_DSPARK, "final_logit_softcapping": 2.0},
    "confidence head": {**_DSPARK, "own": {"confidence_head_with_markov": False}},
}


def saved_drafter(folder, target="example/target", dtype=torch.float32, thinking=None, **changes):
    drafter = make_drafter(**changes)
    save_drafter(folder, drafter.config, drafter.state_dict(), str(target), dtype, thinking)
    return drafter


def read_config(folder):
    return json.loads((folder / "config.json").read_text())


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps({**read_config(folder), **changes}))
