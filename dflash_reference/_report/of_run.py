"""What the report of a training run says."""

import numpy as np

from .._decoding.trial import Trial
from .._run.folder import RunFolder
from .._training.plan import Plan
from .page import write_report

_TRAINING_PROMPTS = 3
_FLATTERY = (
    "The drafter was trained on these prompts, so the figures flatter it. For figures that you can "
    "trust, run `eval --report` on held-out prompts, or train with `--validation-data`."
)


def training_prompts(plan: Plan) -> list[list[int]]:
    """Those of the run's first samples, for want of held-out ones."""
    prompts = []
    for position in range(min(_TRAINING_PROMPTS, plan.schedule.length or 1, len(plan.samples))):
        sample = plan.sample_at(position)
        # Plain text has no prompt, so its first half serves.
        length = int(np.argmax(sample.supervised))
        prompts.append(sample.ids[: length if length > 1 else len(sample) // 2].tolist())
    return prompts


def write_run_report(folder: RunFolder, plan: Plan, trial: Trial, is_held_out: bool) -> None:
    drafter = plan.drafter
    dtype = str(plan.drafter_dtype).removeprefix("torch.")
    facts = {
        "Target": plan.target.name,
        "Drafter": str(folder.drafter.absolute()),
        "Shape": (
            f"depth {len(drafter.layer_types)}, block size {drafter.block_size}, "
            f"taps {list(drafter.target_layer_ids)}, {dtype}"
        ),
        "Training": (
            f"{len(plan.samples):,} samples in batches of {plan.schedule.batch_size}, "
            f"peak learning rate {plan.learning_rate:g}"
        ),
        "Decoding": f"greedy, up to {plan.config.validation_tokens} tokens",
    }
    write_report(
        folder.report,
        trial,
        tokenizer=plan.target.tokenizer,
        facts=facts,
        metrics=folder.metrics,
        caveat=_FLATTERY if plan.schedule.steps and not is_held_out else None,
    )
