"""Train DFlash speculative-decoding drafters with threads in one process, and decode with them.

Only the names listed here are public. Importing this package does not import torch.
"""

from ._api import evaluate, generate, train
from ._config import TrainConfig
from ._errors import InputError
from ._export_command import export
from ._metrics import Evaluation, StepMetrics
from ._regenerate.api import regenerate
from ._regenerate.ledger import Regeneration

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
