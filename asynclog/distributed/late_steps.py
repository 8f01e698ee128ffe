"""An entry is late if its rank has already logged at a higher step, as with a slow evaluation.

Each rank marks its own late entries (`StepMarker`). The watermarks say nothing about such a name,
so on the first rank its points wait until all ranks have reported them (`LateBuffer`).

If the deadline passes first, as when only one rank evaluates, the buffer expects only that many
reporters from then on. It writes a point that has them early, but only if the name's previous point
is past its deadline. Only a name's last point can be corrected, so an earlier write could shut out
a rank that is still on time.
"""

import numpy as np
from numpy.typing import NDArray

from asynclog.core.entries import NO_ENTRIES, WATERMARK, Entries, combine, join, run_starts
from asynclog.core.names import ID_COUNT, Names
from asynclog.distributed.messages import LATE, MAX_WATERMARK_STEP, rewinds_of
from asynclog.distributed.waiting import PointKeys, RankTable, point_keys

Steps = NDArray[np.int64]

_REMEMBERED_POINTS = 2**12


class StepMarker:
    """Every rank has one, which its worker owns."""

    def __init__(self) -> None:
        self.highest_step = -1
        self._last_step = np.full(ID_COUNT, -1, np.int64)  # by name
        # For each name that has gone back: how often, and the highest step that it went back from.
        self._rewinds: dict[int, tuple[int, int]] = {}

    def mark(self, entries: Entries) -> None:
        """Fill in WATERMARK and "reporters". The entries must be in the order of the calls."""
        steps = np.minimum(entries["step"], MAX_WATERMARK_STEP)
        reached = np.maximum.accumulate(np.maximum(steps, self.highest_step))
        self.highest_step = int(reached[-1])
        entries[WATERMARK] = np.where(steps < reached, LATE, 2 * steps)

        # Compare each entry's step with the previous step of the same name.
        order = np.argsort(entries["name"], kind="stable")
        name, step = entries["name"][order], entries["step"][order]
        starts = run_starts(name)
        previous = np.concatenate((step[:1], step[:-1]))
        previous[starts] = self._last_step[name[starts]]
        self._last_step[name] = step
        entries["reporters"][order] = step != previous  # a rank counts once, however often it logs
        for each in {*self._rewinds, *name[step < previous].tolist()}:
            own = slice(np.searchsorted(name, each), np.searchsorted(name, each, "right"))
            if own.start < own.stop:
                rewinds = self._count_rewinds(each, step[own], previous[own])
                entries[WATERMARK][order[own][rewinds > 0]] = LATE - rewinds[rewinds > 0]

    def _count_rewinds(self, name: int, steps: Steps, previous: Steps) -> Steps:
        """Return 0 for a new highest step, so that it merges with ranks that never went back."""
        so_far, highest = self._rewinds.get(name, (0, -1))
        went_back = steps < previous
        rewinds = so_far + np.cumsum(went_back)
        went_back_from = np.maximum.accumulate(np.where(went_back, previous, highest))
        went_back_from = np.maximum(went_back_from, highest)
        self._rewinds[name] = int(rewinds[-1]), int(went_back_from[-1])
        return np.where(steps > went_back_from, 0, rewinds)


class LateBuffer:
    """This part of `PointBuffer` holds all entries of the names that have ever been late."""

    def __init__(self, table: RankTable, names: Names, written_step: Steps) -> None:
        self._table = table
        self._names = names
        self._waiting = NO_ENTRIES  # sorted by name, rewind and step
        self._written = NO_ENTRIES  # the most recent points
        # By name:
        self.has_name = np.zeros(ID_COUNT, bool)
        self._written_step = written_step  # of the last point. `PointBuffer` updates the array
        self._written_rewind = np.zeros(ID_COUNT, np.int64)  # of the last point
        self._written_arrival = np.full(ID_COUNT, -np.inf)  # the latest of any written point
        self._forgotten_step = np.zeros(ID_COUNT, np.int64)  # the highest that `_written` lacks
        self._unexpected = np.zeros(ID_COUNT, np.int64)  # how many ranks are not expected to report

    def add_names(self, names: NDArray[np.uint16]) -> bool:
        """Take the entries of these names from now on. Return whether any name is new."""
        new = names[~self.has_name[names]]
        self.has_name[new], self._forgotten_step[new] = True, self._written_step[new]
        return bool(len(new))

    def is_too_late(self, entries: Entries) -> NDArray[np.bool_]:
        """Return which entries belong to a written point that can no longer be corrected."""
        written = entries["step"] <= self._forgotten_step[entries["name"]]
        written &= rewinds_of(entries) == 0
        written |= np.isin(_keys_with_rewinds(entries), _keys_with_rewinds(self._written))
        return written & ~self._corrects(entries)

    def holds(self, arrived_by: float) -> bool:
        return bool((_arrival(self._waiting) <= arrived_by).any())

    def add(self, entries: Entries, now: float) -> None:
        _arrival(entries)[:] = now
        entries[WATERMARK] = np.minimum(entries[WATERMARK], LATE)
        # If another rank reports a point that is already written, expect all ranks again.
        another_rank = self._corrects(entries) & (entries["reporters"] > 0)
        self._unexpected[entries["name"][another_rank]] = 0
        both = join((self._waiting, entries))
        both = both.take(np.lexsort((both["step"], rewinds_of(both), both["name"])))
        starts = run_starts(both["name"], both["step"], both[WATERMARK])
        self._waiting = combine(both, self._names, "step", WATERMARK)
        _arrival(self._waiting)[:] = np.minimum.reduceat(_arrival(both), starts)

    def release(self, flushing: bool) -> tuple[Entries, Entries]:
        """Return the corrections to the names' last points, and the new points that are due."""
        entries = self._waiting
        if not len(entries):
            return entries, entries
        corrects = self._corrects(entries)
        # A point that is due takes along the earlier points of its name and rewind.
        starts = run_starts(entries["name"], entries[WATERMARK])
        index = np.arange(len(entries))
        last_due = np.maximum.reduceat(np.where(self._is_due(entries, flushing), index, -1), starts)
        is_new = (index <= np.repeat(last_due, np.diff(starts, append=len(entries)))) & ~corrects
        self._waiting = entries[~(is_new | corrects)]
        self._remember(entries[is_new])
        return entries[corrects], entries[is_new]

    def _is_due(self, entries: Entries, flushing: bool) -> NDArray[np.bool_]:
        table, world = self._table, self._table.job.world
        name, reporters = entries["name"], entries["reporters"]
        expired: NDArray[np.bool_] = table.has_expired(_arrival(entries))
        self._unexpected[name[expired]] = world - np.maximum(reporters[expired], 1)
        has_expected = reporters + self._unexpected[name] >= world
        is_safe = np.zeros(len(entries), bool)  # the point before it is written, and has expired
        is_safe[run_starts(name)] = True
        is_safe &= table.has_expired(self._written_arrival[name])
        early = (has_expected | is_safe) if flushing else (has_expected & is_safe)
        return (reporters >= world) | expired | early

    def _corrects(self, entries: Entries) -> NDArray[np.bool_]:
        """Return which entries belong to the last written point of their name."""
        name = entries["name"]
        same_rewind = rewinds_of(entries) == self._written_rewind[name]
        return same_rewind & (entries["step"] == self._written_step[name])

    def _remember(self, points: Entries) -> None:
        if len(points):
            self._written_rewind[points["name"]] = rewinds_of(points)
            np.maximum.at(self._written_arrival, points["name"], _arrival(points))
            written = join((self._written, points))
            old, self._written = written[:-_REMEMBERED_POINTS], written[-_REMEMBERED_POINTS:]
            np.maximum.at(self._forgotten_step, old["name"], old["step"])


def _arrival(entries: Entries) -> NDArray[np.float64]:
    """Return a view of the times of arrival. They borrow a column that is refilled on release."""
    return entries["order"].view(np.float64)


def _keys_with_rewinds(entries: Entries) -> PointKeys:
    return point_keys(entries) + (rewinds_of(entries) << 48)
