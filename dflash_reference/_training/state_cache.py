"""Hidden states on disk, which later epochs, restarts and other runs share."""

import dataclasses
import functools
import inspect
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import BinaryIO

import torch
import transformers

from .._base.devices import GIB
from .._base.disk_cache import DiskCache, cache_root, hash_code, hash_files, key_of, size_on_disk
from .._concurrency.streams import in_pieces
from .._drafters.architectures import build_drafter
from .._settings.training import KEEP_CHECKPOINTS
from .._target.checksums import bytes_of
from .._target.fingerprint import fingerprint_files
from .._target.model import HiddenStates
from .plan import Plan
from .sources import HiddenStateSource, InMemory, QueueItem

_log = logging.getLogger(__name__)

_CHECKPOINT_BYTES = 12  # for each parameter: its value and two moments, in float32
_SPOT_CHECKS, _TOLERANCE = 4, 0.05  # batching moves bfloat16 states by a hundredth or two


class StateCache:
    """The entries of one run's samples. Each is a sample's taps, and then its final states."""

    def __init__(self, plan: Plan, weights: object) -> None:
        self._plan, config, drafter = plan, plan.config, plan.drafter
        self._widths = [len(drafter.target_layer_ids) * drafter.hidden_size]
        self._widths += [drafter.hidden_size] * (config.labels == "target")
        setup = int(key_of(weights, _besides_weights(plan)), 16)
        self._keys = [f"{setup ^ plan.samples.digest_of(i):032x}" for i in range(len(plan.samples))]
        parameters = sum(weight.numel() for weight in build_drafter(drafter).parameters())
        spare = (1 + (config.keep_checkpoints or KEEP_CHECKPOINTS)) * _CHECKPOINT_BYTES * parameters
        self.folder, budget = cache_root(config.cache_dir) / "states", int(config.cache_gib * GIB)
        self._disk = DiskCache(self.folder, budget, "--cache-gib", set(self._keys), spare)

    def present(self) -> list[int]:
        """Keep to the budget, and list the samples that have an entry."""
        keys = self._disk.trim()
        return [index for index, key in enumerate(self._keys) if key in keys]

    def get(self, index: int) -> HiddenStates | None:
        length = self._plan.samples.lengths[index]
        return self._disk.read(self._keys[index], functools.partial(self._load, length))

    def _load(self, length: int, file: BinaryIO) -> HiddenStates:
        matrices = [torch.empty(length, n, dtype=self._plan.drafter_dtype) for n in self._widths]
        for matrix in matrices:
            file.readinto(bytes_of(matrix))  # type: ignore[attr-defined]
        return HiddenStates(*map(in_pieces, matrices))

    def put(self, index: int, item: QueueItem) -> None:
        """Store a sample's states. Ones that are not finite must not outlive their cause."""
        if self._disk.has_room:
            if item.arrival:
                item.arrival.synchronize()
            pieces = [piece for matrix in item.states for piece in matrix]
            if all(piece.isfinite().all() for piece in pieces):
                size = sum(piece.nbytes for piece in pieces)
                self._disk.write(self._keys[index], size, map(bytes_of, pieces))


@dataclasses.dataclass(frozen=True)
class OnDisk:
    """Serves states from the cache, and asks `fallback` for the others, which it stores."""

    cache: StateCache
    fallback: HiddenStateSource

    def warm_up(self) -> None:
        self.fallback.warm_up()

    def read(self, indices: list[int]) -> list[QueueItem]:
        found = {index: QueueItem(states) for index in indices if (states := self.cache.get(index))}
        if missing := [index for index in indices if index not in found]:
            for index, item in zip(missing, self.fallback.read(missing), strict=True):
                self.cache.put(index, item)
                found[index] = item
        return [found[index] for index in indices]


def with_disk_cache(
    plan: Plan,
    sources: Sequence[HiddenStateSource],
    weights: Callable[[], object],
    spot_check: bool = False,
) -> Sequence[HiddenStateSource]:
    """Put sources behind the cache of --cache-gib. `weights` identifies the target's weights.

    Where it cannot cover them all, as for a server, `spot_check` compares some entries with what
    the source gives now.
    """
    if not (plan.config.cache_gib and plan.steps):
        return sources
    cache = StateCache(plan, weights())
    present = cache.present()
    spread = present[:: -(-len(present) // _SPOT_CHECKS)] if spot_check and present else []
    if not all(_agree(cache.get(index), sources[0].read([index])[0]) for index in spread):
        _log.warning(
            "The hidden states in %s are not what the target gives now, so this run uses no cache: "
            "delete that folder, or give another --cache-dir.",
            cache.folder,
        )
        return sources
    _log.info(
        "The cache in %s has the hidden states of %s of %s samples; all would take %.3g GiB",
        cache.folder,
        f"{len(present):,}",
        f"{len(plan.samples):,}",
        state_bytes(plan) / GIB,
    )
    # Memory is faster than the disk, so it stays in front.
    return [
        dataclasses.replace(source, fallback=OnDisk(cache, source.fallback))
        if isinstance(source, InMemory)
        else OnDisk(cache, source)
        for source in sources
    ]


def state_bytes(plan: Plan) -> int:
    """Return the disk that the states of all samples would take."""
    return sum(size_on_disk(length * plan.bytes_per_token) for length in plan.samples.lengths)


def _besides_weights(plan: Plan) -> object:
    """List the rest of what decides the states of given ids."""
    code = hash_code("_target/*.py", "_training/*.py")
    code += hash_files([Path(inspect.getfile(plan.target.modeling))])
    return (
        fingerprint_files(plan.target)["target_config"],
        (plan.drafter.target_layer_ids, plan.config.labels),
        (plan.target_dtype, plan.drafter_dtype, plan.target_devices[0].type),
        (torch.__version__, transformers.__version__, code),
    )


def _agree(cached: HiddenStates | None, fresh: QueueItem) -> bool:
    """Tell whether the median token's taps are equal but for rounding."""
    if fresh.arrival:
        fresh.arrival.synchronize()
    if cached is None:
        return True
    then, now = (torch.cat(list(each.taps)).float() for each in (cached, fresh.states))
    return bool(((then - now).norm(dim=1) / now.norm(dim=1)).nanmedian() <= _TOLERANCE)
