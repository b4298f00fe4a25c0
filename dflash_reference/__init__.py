"""Train DFlash speculative-decoding drafters with threads in one process, and decode with them.

Only the names listed here are public. Importing this package does not import torch.
"""

from ._base.errors import InputError
from ._base.metrics import Evaluation, StepMetrics
from ._commands.evaluate import evaluate
from ._commands.export import export
from ._commands.generate import generate
from ._commands.regenerate import regenerate
from ._commands.train import train
from ._regenerate.summary import Regeneration
from ._settings.training import TrainConfig

__all__ = [
    "Evaluation",
    "InputError",
    "Regeneration",
    "StepMetrics",
    "TrainConfig",
    "evaluate",
    "export",
    "generate",
    "regenerate",
    "train",
]
