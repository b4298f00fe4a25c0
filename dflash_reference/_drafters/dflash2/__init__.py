"""DFlash 2: DFlash with convolutions within a block, and a selector among each slot's top K."""

from ..objective import Architecture
from .config import DFlash2Config
from .model import DFlash2Drafter
from .objective import DFlash2Objective

DFLASH2 = Architecture("DFlash2DraftModel", DFlash2Config, DFlash2Drafter, DFlash2Objective)
