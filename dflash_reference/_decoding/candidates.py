"""The drafters that a command decodes with: further ones to compare, and smaller blocks."""

import dataclasses
import logging

from .._base.errors import InputError
from .._drafters.architectures import build_drafter
from .._drafters.backbone import Drafter
from .._formats.loading import load_drafter
from .._target.info import TargetInfo

_log = logging.getLogger(__name__)


def load_rival(name: str, info: TargetInfo) -> Drafter:
    """Load a drafter that is compared on the first one's target."""
    drafter, target, thinking = load_drafter(name)
    try:
        info.check_fits(drafter.config)
    except InputError as error:
        raise InputError(f"--compare {name}: {error}") from None
    if target not in (None, info.name):
        _log.warning("%s was trained for %s, and is measured with %s.", name, target, info.name)
    if thinking not in (None, info.chat.thinking):
        _log.warning("%s was trained in another thinking mode than it is measured in.", name)
    return drafter


def with_block_size(drafter: Drafter, size: int | None) -> Drafter:
    """Give the drafter fewer slots to fill, as an engine does that is asked for fewer drafts."""
    if size is None:
        return drafter
    if size > (trained := drafter.config.block_size):
        raise InputError(f"--block-size must be at most {trained}, which the drafter has learned")
    return build_drafter(dataclasses.replace(drafter.config, block_size=size), drafter.state_dict())
