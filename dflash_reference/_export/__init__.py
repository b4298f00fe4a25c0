"""Drafters on disk: in the format of z-lab's `dflash` package, and in those of other readers."""

from .loading import Exported, choose_target, load_drafter
from .saving import save_drafter

__all__ = ["Exported", "choose_target", "load_drafter", "save_drafter"]
