"""DFlash (arXiv 2602.06036): slot k predicts the token at anchor + k, independently."""

from ..config import DrafterConfig
from ..objective import Architecture
from .model import DFlashDrafter, DFlashObjective

DFLASH = Architecture("DFlashDraftModel", DrafterConfig, DFlashDrafter, DFlashObjective)
