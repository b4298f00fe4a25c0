"""From settings to a speculator."""

from collections.abc import Iterable

import torch

from .._data.rows import Conversation
from .._devices import make_current, resolve_device, resolve_dtype
from .._export import choose_target, load_drafter
from .._target import TargetInfo
from .choosing import Chooser, Greedy, Sampler
from .session import check_block_verification
from .settings import Decoding
from .speculator import Speculator


def load_speculator(
    settings: Decoding, conversations: Iterable[Conversation]
) -> tuple[Speculator, list[list[int]]]:
    """Load both models and tokenize the prompts. The target's weights come last."""
    device = resolve_device(settings.device)
    dtype = resolve_dtype(settings.dtype, device)
    drafter, remembered, thinking = load_drafter(settings.drafter)
    name = choose_target(settings.target, remembered, settings.drafter)
    if settings.thinking is not None:
        thinking = settings.thinking
    info = TargetInfo(name, settings.trust_remote_code, thinking)
    info.check_fits(drafter.config)
    prompts = [info.prompt_ids(each, settings.max_new_tokens) for each in conversations]
    make_current(device)
    info.check_kernels([device], allow_slow=True)
    target = info.load(device, dtype)
    check_block_verification(target)
    chooser = _chooser(settings, device)
    return Speculator(target, drafter.to(device, dtype), chooser, settings.cuda_graphs), prompts


def _chooser(settings: Decoding, device: torch.device) -> Chooser:
    if not settings.temperature:
        return Greedy()
    generator = torch.Generator(device)
    if settings.seed is None:
        generator.seed()
    else:
        generator.manual_seed(settings.seed % 2**64)
    return Sampler(settings.temperature, settings.top_p, settings.top_k, generator)
