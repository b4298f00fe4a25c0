"""Where a run's drafter comes from: random weights, or `--init`."""

import hashlib
import logging
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._config import TrainConfig
from .._errors import InputError
from .._export import load_drafter
from .._model.config import DrafterConfig
from .checkpoints import Record

_log = logging.getLogger(__name__)

_INPUT = "the drafter of --init"


class Origin(NamedTuple):
    inputs: dict[str, str]  # for the checkpoints, and for processes to compare
    shape: DrafterConfig | None = None
    weights: dict[str, Tensor] | None = None


def origin_of(config: TrainConfig, record: Record | None) -> Origin:
    """A resumed run has all it needs in its checkpoint, so the first drafter may be gone."""
    if record and _INPUT in record.inputs:
        shape = {name: _with_tuples(value) for name, value in record.drafter.items()}
        return Origin({_INPUT: record.inputs[_INPUT]}, DrafterConfig(**shape))
    if config.init is None:
        return Origin({})
    if record:
        raise InputError("this run began without --init: leave that out, or choose another --out")
    drafter = load_drafter(config.init).drafter
    weights, digest = drafter.state_dict(), hashlib.sha256()
    for name, weight in weights.items():
        if not weight.isfinite().all():
            raise InputError(
                f"the drafter in {config.init} has values in {name} that are not finite"
            )
        digest.update(weight.view(torch.uint8).numpy().data)
    _log.info("Starting from the drafter in %s", config.init)
    return Origin({_INPUT: digest.hexdigest()[:16]}, drafter.config, weights)


def _with_tuples(value: Any) -> Any:
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value
