"""Drafters on disk. `--format`, the model card and the writer all read `FORMATS`."""

from .dflash import DFLASH_FORMAT
from .speculators import SPECULATORS_FORMAT
from .transformers import TRANSFORMERS_FORMAT

FORMATS = {each.name: each for each in (DFLASH_FORMAT, SPECULATORS_FORMAT, TRANSFORMERS_FORMAT)}
