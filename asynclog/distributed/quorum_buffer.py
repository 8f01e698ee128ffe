"""On the first rank: entries of names that are logged at late steps, or on an axis of their own.

The ranks' watermarks say nothing about such a name. So its point waits for all ranks to report it,
or for the deadline. If that passes, as it does when only one rank evaluates, the number that did
report becomes the name's quorum. A point that has its quorum is written early if that can cost no
rank its share: only a name's last point can be corrected, so the one before must be past its
deadline.
"""

import numpy as np
from numpy.typing import NDArray

from asynclog.core.entries import NO_ENTRIES, WATERMARK, Entries, combine, join, run_starts
from asynclog.core.names import ID_COUNT, Names
from asynclog.distributed.gaps import Keys, keys_of
from asynclog.distributed.messages import LATE, laps_of

_DEADLINE_MS = "order"  # that column is numbered anew when a point is written
_REMEMBERED_POINTS = 2**12


class QuorumBuffer:
    """Owned by the worker. `written_to` has, by name, the step of the last point written."""

    def __init__(
        self, world: int, timeout_s: float, names: Names, written_to: NDArray[np.int64]
    ) -> None:
        self._world = world
        self._timeout_s = timeout_s
        self._names = names
        self._waiting = NO_ENTRIES  # in the order of the names, laps and steps
        self._written = NO_ENTRIES  # the latest points
        # By name:
        self.has_name = np.zeros(ID_COUNT, bool)
        self._written_to = written_to
        self._written_lap = np.zeros(ID_COUNT, np.int64)
        self._open_until_ms = np.zeros(ID_COUNT, np.int64)  # the deadline of the last point
        self._forgotten_to = np.zeros(ID_COUNT, np.int64)  # its highest step not in `_written`
        self._spared = np.zeros(ID_COUNT, np.int64)  # how far its quorum is short of all ranks

    def adopt(self, names: NDArray[np.uint16]) -> bool:
        """From now on, take the entries of these names. Tells whether any is new."""
        new = names[~self.has_name[names]]
        self.has_name[new], self._forgotten_to[new] = True, self._written_to[new]
        return bool(len(new))

    def is_too_late(self, entries: Entries) -> NDArray[np.bool_]:
        """Whether the entry's point may have been written, and can no longer be corrected."""
        written = (entries["step"] <= self._forgotten_to[entries["name"]]) & (laps_of(entries) == 0)
        written |= np.isin(_keys_in_laps(entries), _keys_in_laps(self._written))
        return written & ~self._corrects(entries)

    def holds(self, arrived_by: float) -> bool:
        return bool((self._waiting[_DEADLINE_MS] <= (arrived_by + self._timeout_s) * 1e3).any())

    def add(self, entries: Entries, now: float) -> None:
        entries[_DEADLINE_MS] = (now + self._timeout_s) * 1e3
        entries[WATERMARK] = np.minimum(entries[WATERMARK], LATE)
        # A rank reports a step that is already written, so the quorum was too small.
        self._spared[entries["name"][self._corrects(entries) & (entries["reporters"] > 0)]] = 0
        both = join((self._waiting, entries))
        both = both.take(np.lexsort((both["step"], laps_of(both), both["name"])))
        starts = run_starts(both["name"], both["step"], both[WATERMARK])
        self._waiting = combine(both, self._names, "step", WATERMARK)
        self._waiting[_DEADLINE_MS] = np.minimum.reduceat(both[_DEADLINE_MS], starts)

    def release(self, now: float, flush: bool, close: bool) -> tuple[Entries, Entries]:
        """Corrections to the names' last points, and the new points that are due."""
        entries = self._waiting
        if not len(entries):
            return entries, entries
        corrects = self._corrects(entries)
        is_due = self._is_ready(entries, now * 1e3, flush) | close
        # What comes before a due point in its lap is due too.
        starts = run_starts(entries["name"], entries[WATERMARK])
        index = np.arange(len(entries))
        last_due = np.maximum.reduceat(np.where(is_due, index, -1), starts)
        is_new = (index <= np.repeat(last_due, np.diff(starts, append=len(entries)))) & ~corrects
        self._waiting = entries[~(is_new | corrects)]
        self._remember(entries[is_new])
        return entries[corrects], entries[is_new]

    def _is_ready(self, entries: Entries, now_ms: float, flush: bool) -> NDArray[np.bool_]:
        name, reporters = entries["name"], entries["reporters"]
        expired = entries[_DEADLINE_MS] <= now_ms
        self._spared[name[expired]] = self._world - np.maximum(reporters[expired], 1)
        has_quorum = reporters + self._spared[name] >= self._world
        is_safe = np.zeros(len(entries), bool)
        is_safe[run_starts(name)] = True
        is_safe &= self._open_until_ms[name] <= now_ms
        early = (has_quorum | is_safe) if flush else (has_quorum & is_safe)
        return (reporters >= self._world) | expired | early

    def _corrects(self, entries: Entries) -> NDArray[np.bool_]:
        name = entries["name"]
        same_lap = laps_of(entries) == self._written_lap[name]
        return same_lap & (entries["step"] == self._written_to[name])

    def _remember(self, points: Entries) -> None:
        if len(points):
            self._written_lap[points["name"]] = laps_of(points)
            np.maximum.at(self._open_until_ms, points["name"], points[_DEADLINE_MS])
            written = join((self._written, points))
            old, self._written = written[:-_REMEMBERED_POINTS], written[-_REMEMBERED_POINTS:]
            np.maximum.at(self._forgotten_to, old["name"], old["step"])


def _keys_in_laps(entries: Entries) -> Keys:
    return keys_of(entries) + (laps_of(entries) << 48)
