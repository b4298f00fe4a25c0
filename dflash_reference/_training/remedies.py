"""What to tell the user when a run fails."""

import torch

from .._base.errors import InputError, RunError

_NOT_FINITE = "If it recurs at once, move the newest checkpoint away, to go on from an earlier one."
_MEMORY_REMEDIES = {
    "target": "lower --target-gib, --max-length, --queue-gib or --keep-gib, or add GPUs",
    "drafter": "lower --chunk-slots, give --checkpointing, or add --drafter-devices",
}


def remedy_for(error: BaseException) -> str | None:
    """Suggest a remedy for an error whose message has none."""
    if isinstance(error, FloatingPointError):
        return _NOT_FINITE
    if not isinstance(error, Exception) or isinstance(error, InputError | RunError):
        return None
    says_memory = "out of memory" in str(error) or "allocate memory" in str(error)
    if not (says_memory or isinstance(error, MemoryError | torch.OutOfMemoryError)):
        return "Remedy: correct the cause above. `dflash-reference doctor` checks the GPUs."
    notes = " ".join(getattr(error, "__notes__", ()))
    stages = [stage for stage in _MEMORY_REMEDIES if f"thread {stage}-" in notes]
    general = "lower --queue-gib or --keep-gib for host memory, and --chunk-slots for a GPU's"
    return f"Remedy: memory ran out, so {_MEMORY_REMEDIES[stages[0]] if stages else general}."
