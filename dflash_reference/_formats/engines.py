"""Which engines can serve a target with a drafter, and why the others cannot."""

import logging
from typing import TYPE_CHECKING

from .._drafters.config import DrafterConfig
from .config_keys import own_keys
from .support import ENGINES, LLAMA_CPP, SGLANG, SUPPORT, UNKNOWN, VERSIONS, VLLM, Z_LAB, Verdict

if TYPE_CHECKING:
    from .._target.info import TargetInfo

_log = logging.getLogger(__name__)

MERGE_FIRST = (
    "The target is a PEFT adapter, so engines serve it with this drafter only after you merge it "
    "into its base (peft's merge_and_unload) and save that with the tokenizer."
)
# What llama.cpp computes a drafter's YaRN with, whatever its config says.
_LLAMA_CPP_YARN = {
    "beta_fast": 32,
    "beta_slow": 1,
    "truncate": True,
    **dict.fromkeys(["attention_factor", "mscale", "mscale_all_dim"]),
}


def verdicts(drafter: DrafterConfig, target: "TargetInfo | None") -> dict[str, Verdict]:
    """Judge each engine. They choose their code by the `architectures` in the target's config."""
    classes = (target.stored_config.get("architectures") if target else None) or ()
    row = next((SUPPORT[name] for name in classes if name in SUPPORT), (UNKNOWN,) * len(ENGINES))
    found = dict(zip(ENGINES, row, strict=True))
    for engine in ENGINES:
        if found[engine].can_serve is not False and (reason := _misread_by(engine, drafter)):
            found[engine] = Verdict(False, reason)
    return found


def log_engines(drafter: DrafterConfig, target: "TargetInfo") -> None:
    """Say which engines will serve the drafter, before any time is spent on training it."""
    groups: dict[Verdict, list[str]] = {}
    for engine, verdict in verdicts(drafter, target).items():
        groups.setdefault(verdict, []).append(f"{engine} {VERSIONS[engine]}")
    classes = target.stored_config.get("architectures") or ["a target that names no architecture"]
    lines = [f"Serving {classes[0]} with this drafter:"]
    lines += [f"  {', '.join(engines)}: {verdict}" for verdict, engines in groups.items()]
    if target.adapter:
        lines.append(f"  {MERGE_FIRST}")
    is_served = any(verdict.can_serve for verdict in groups)
    _log.log(logging.INFO if is_served else logging.WARNING, "%s", "\n".join(lines))


def _misread_by(engine: str, drafter: DrafterConfig) -> str | None:
    if engine == Z_LAB and drafter.architecture == "dspark":
        return "it has no DSpark"
    ignores_scale = engine == SGLANG or (engine == VLLM and drafter.architecture != "dflash2")
    if ignores_scale and drafter.input_embedding_scale != 1:
        return "it ignores this drafter's input_embedding_scale"
    return _misread_by_llama_cpp(drafter) if engine == LLAMA_CPP else None


def _misread_by_llama_cpp(drafter: DrafterConfig) -> str | None:
    if set(drafter.causal_layers) != {bool(drafter.is_causal)}:
        return "it has one causal flag for all layers, so it would miscompute this drafter's mask"
    if (drafter.used_window or drafter.block_size) < drafter.block_size:
        return "it hides a block's own slots behind a window that is narrower than the block"
    rope = dict(drafter.rope_scaling)
    is_tuned = any(rope.get(name, fixed) != fixed for name, fixed in _LLAMA_CPP_YARN.items())
    if is_tuned or rope.get("rope_type") == "llama3":
        return "it ignores settings of this drafter's RoPE scaling"
    if drafter.attention_bias:
        return "it loads no drafter with attention biases"
    own = own_keys(drafter)
    top_k = own.get("selector_top_k", 0)
    if drafter.hidden_size < (needed := top_k * (top_k + 1)):
        return f"it needs a hidden size of {needed} for the selector's {top_k} candidates"
    if drafter.architecture == "dspark":
        if drafter.scales.keys() & {"output_multiplier", "final_logit_softcapping"}:
            return "it neither scales nor caps DSpark's logits before it adds their bias"
        if own["enable_confidence_head"] and not own["confidence_head_with_markov"]:
            return "it loads no confidence head that leaves out the previous token"
    return None
