"""Repeat one task's draws from a saved state, though other tasks drew in between.

The state alone is not enough for that. While a state that a task has read lives, a log keeps the
generator's state at each of the task's steps that did not follow on from its last one.
There is a warning if others interrupt one checkpointed segment 10,000 times.
"""

import weakref
from dataclasses import dataclass
from typing import Any

from .counters import log
from .tasks import Task, ticks

# How many draws have been made, and how many reads of the state since the last of them.
Position = tuple[int, int]
_MOST_JUMPS = 10_000  # after a read: a state that is kept for good must not collect them for good


def _next(position: Position, is_draw: bool) -> Position:
    draws, reads = position
    return (draws + 1, 0) if is_draw else (draws, reads + 1)


class DrawLog:
    def __init__(self, owner: Task, stream: object) -> None:
        self.owner, self._stream, self.position = owner, stream, (0, 0)
        self.jumps: dict[Position, Any] = {}  # None marks where there was no room for more
        self.reseeds: set[int] = set()  # after how many draws
        self.stranger_at = -1  # when a task that the owner did not start last moved the stream
        self._is_interrupted, self._room, self._kept = False, _MOST_JUMPS, 0
        self._saves: weakref.WeakSet[Save] = weakref.WeakSet()

    def step(self, is_draw: bool, stream: object, generator: Any) -> None:
        self.position = _next(self.position, is_draw)
        if self._is_interrupted or stream is not self._stream:
            # The next draw gets a jump of its own, since a replay may leave a read out.
            self._stream, self._is_interrupted = stream, not is_draw
            if self._room >= 0:
                self.jumps[self.position] = generator.get_state() if self._room else None
                self._room -= 1

    def note_reseed(self, stream: object) -> None:
        """A replay makes the same call, so this needs no jump."""
        self._stream, self._is_interrupted = stream, False
        if len(self.reseeds) < _MOST_JUMPS:
            self.reseeds.add(self.position[0])

    def note_move(self, stream: object, by: Task) -> None:
        if stream is self._stream:
            self._is_interrupted = True
            if self.owner not in by.lineage():
                self.stranger_at = next(ticks)

    def save(self, content: bytes) -> "Save":
        self._saves.add(save := Save(self, self._stream, self.position, content, next(ticks)))
        self._room = _MOST_JUMPS
        if len(self.jumps) + len(self.reseeds) > 2 * self._kept:
            oldest = min(it.position for it in list(self._saves))
            self.jumps = {at: state for at, state in self.jumps.items() if at > oldest}
            self.reseeds = {draws for draws in self.reseeds if draws >= oldest[0]}
            self._kept = len(self.jumps) + len(self.reseeds)
        return save


@dataclass(eq=False)
class Save:
    """A state that a task has read."""

    log: DrawLog
    stream: object
    position: Position
    content: bytes
    at: int


class Replay:
    def __init__(self, save: Save, owner: Task, *, with_jumps: bool) -> None:
        self.owner, self._save, self._with_jumps = owner, save, with_jumps
        self._position, self._last_draw = save.position, save.log.position[0]

    def has_caught_up(self) -> bool:
        return self._position[0] >= self._last_draw

    def expects_reseed(self) -> bool:
        return self._position[0] in self._save.log.reseeds

    def step(self, is_draw: bool) -> Any:
        """Return the state that the generator must jump to, if any."""
        self._position, jumps = _next(self._position, is_draw), self._save.log.jumps
        if not self._with_jumps or self._position[0] > self._last_draw:
            return None
        if self._position in jumps and jumps[self._position] is None:
            log.warning(
                "Other threads drew random numbers between more than %d of the draws that are now "
                "being repeated, so a checkpoint's gradients may be wrong. Seed each thread.",
                _MOST_JUMPS,
            )
        return jumps.get(self._position)
