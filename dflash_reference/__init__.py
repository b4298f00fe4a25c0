"""Train DFlash speculative-decoding drafters with threads in one process, and decode with them.

Only the names listed here are public. Importing this package does not import torch.
"""

from ._api import evaluate, generate, train
from ._config import TrainConfig
from ._errors import InputError
from ._metrics import Evaluation, StepMetrics

__all__ = [
    "Evaluation",
    "InputError",
    "StepMetrics",
    "TrainConfig",
    "evaluate",
    "generate",
    "train",
]
