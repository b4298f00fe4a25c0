"""Explains why greedy output with a drafter differs from that without."""

from collections.abc import Sequence

from .._base.devices import dtype_name, on_device
from .._data.prompts import shared_length
from .._data.rows import Conversation
from .._target.model import Target
from .compare import Trial
from .target_runner import DynamicRunner


def explain_mismatch(
    target: Target, trials: Sequence[Trial], conversations: Sequence[Conversation]
) -> str:
    """Name the possible causes, and the widest gap between two logits where outputs part."""
    runner, gaps = DynamicRunner(target, ()), []
    for trial in trials:
        if trial.plain and (tokens := trial.answer.tokens) != trial.plain:
            place = shared_length(tokens, trial.plain)
            with on_device(target.device):
                (logits,) = runner.start(trial.answer.prompt + tokens[:place], False).logits.float()
                gap = abs(float(logits[tokens[place]] - logits[trial.plain[place]]))
            gaps.append((gap, conversations[trial.row].source, place + 1))
    gap, source, token = max(gaps)
    dtype = dtype_name(target.model.dtype)
    causes = [
        f"The target verifies a block at once, which rounds differently in {dtype} than one token "
        "at a time. So a near-tie can fall the other way, and all that follows differs."
    ]
    if dtype != "float32":
        causes.append("--dtype float32 makes that rare.")
    if target.info.quantization:
        causes.append("Quantized kernels also depend on the number of rows.")
    rope = getattr(target.info.config, "rope_parameters", None) or {}
    if rope.get("rope_type") in ("dynamic", "longrope"):
        causes.append("This target's RoPE also depends on the length, which drafts add to.")
    return (
        f"{len(gaps)} of {len(trials)} outputs differ from plain greedy. {' '.join(causes)} Where "
        f"they part, the two tokens' logits are at most {gap:.2g} apart ({source}, new token "
        f"{token}). A gap far beyond rounding would be a fault in decoding, not in the drafter."
    )
