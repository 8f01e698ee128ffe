"""Turns a rank's own entries into ones that can be matched with those of the other ranks."""

import numpy as np
from numpy.typing import NDArray

from asynclog.core.entries import WATERMARK, Entries, run_starts
from asynclog.core.names import ID_COUNT
from asynclog.distributed.messages import LATE, MAX_WATERMARK_STEP

Steps = NDArray[np.int64]


class OwnSteps:
    """Owned by the worker."""

    def __init__(self) -> None:
        self.highest = -1
        self._last = np.full(ID_COUNT, -1, np.int64)  # by name
        # For each name that has gone back: its lap, and the highest step that it went back from.
        self._laps: dict[int, tuple[int, int]] = {}

    def mark(self, entries: Entries) -> None:
        """Fill in WATERMARK and "reporters". The entries are in the order of the calls."""
        steps = np.minimum(entries["step"], MAX_WATERMARK_STEP)
        reached = np.maximum.accumulate(np.maximum(steps, self.highest))
        self.highest = int(reached[-1])
        entries[WATERMARK] = np.where(steps < reached, LATE, 2 * steps)

        order = np.argsort(entries["name"], kind="stable")
        name, step = entries["name"][order], entries["step"][order]
        starts = run_starts(name)
        previous = np.concatenate((step[:1], step[:-1]))
        previous[starts] = self._last[name[starts]]
        self._last[name] = step
        entries["reporters"][order] = step != previous  # a quorum counts ranks, and not calls
        for each in {*self._laps, *name[step < previous].tolist()}:
            own = slice(np.searchsorted(name, each), np.searchsorted(name, each, "right"))
            if own.start < own.stop:
                laps = self._count_laps(each, step[own], previous[own])
                entries[WATERMARK][order[own][laps > 0]] = LATE - laps[laps > 0]

    def _count_laps(self, name: int, steps: Steps, previous: Steps) -> Steps:
        """A new highest step is in lap 0, to meet the ranks on which the name never went back."""
        lap, highest = self._laps.get(name, (0, -1))
        went_back = steps < previous
        laps = lap + np.cumsum(went_back)
        went_back_from = np.maximum.accumulate(np.where(went_back, previous, highest))
        went_back_from = np.maximum(went_back_from, highest)
        self._laps[name] = int(laps[-1]), int(went_back_from[-1])
        return np.where(steps > went_back_from, 0, laps)
