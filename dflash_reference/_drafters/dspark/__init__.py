"""DSpark (arXiv 2607.05147): DFlash with a bias from the previous token, and a confidence head."""

from ..objective import Architecture
from .config import DSparkConfig
from .model import DSparkDrafter
from .objective import DSparkObjective

DSPARK = Architecture("Qwen3DSparkModel", DSparkConfig, DSparkDrafter, DSparkObjective)
