"""On the first rank: entries of names that are logged at late steps, or on an axis of their own.

The ranks' watermarks say nothing about such a name. So its point waits until enough ranks have
reported it: all of them, or as many as had when its last deadline came.
"""

import numpy as np
from numpy.typing import NDArray

from asynclog.core.entries import ARRIVED_MS, NO_ENTRIES, Entries, combine, join
from asynclog.core.names import ID_COUNT, Names

_EVERYONE = 2**16


class QuorumBuffer:
    """Owned by the worker. While an entry waits here, its group is its time of arrival in ms."""

    def __init__(self, timeout_s: float, names: Names, written_to: NDArray[np.int64]) -> None:
        self.waiting = NO_ENTRIES
        self._timeout_s = timeout_s
        self._names = names
        self._written_to = written_to
        self._enough = np.full(ID_COUNT, _EVERYONE)  # by name
        self._most = np.zeros(ID_COUNT, np.int64)  # by name: the most reporters of any point

    def add(self, entries: Entries, now: float) -> None:
        entries = entries.copy()
        entries[ARRIVED_MS] = now * 1e3
        name = entries["name"]
        passed_over = (entries["step"] <= self._written_to[name]) & (entries["reporters"] > 0)
        self._enough[name[passed_over]] = _EVERYONE
        both = join((self.waiting, entries))
        self.waiting = combine(both[np.lexsort((both["step"], both["name"]))], self._names, "step")

    def release(self, now: float, awaited_ranks: int, everything: bool) -> Entries:
        entries = self.waiting
        if not len(entries):
            return entries
        name, step, reporters = entries["name"], entries["step"], entries["reporters"]
        np.maximum.at(self._most, name, reporters)
        complete = reporters >= np.minimum(self._enough[name], awaited_ranks)
        expired = ~complete & (entries[ARRIVED_MS] <= (now - self._timeout_s) * 1e3)
        behind = step < self._written_to[name]
        self._enough[name[expired & ~behind]] = np.maximum(reporters[expired & ~behind], 1)

        due_to = np.full(ID_COUNT, -1)  # by name: a point takes all earlier ones with it
        is_due = complete | expired | (step == self._written_to[name]) | everything
        np.maximum.at(due_to, name[is_due], step[is_due])
        is_due = step <= due_to[name]
        self.waiting = entries[~is_due]
        # A straggler's share of a point that is written already would send the curve backwards.
        return entries[is_due & ~(behind & (reporters < self._most[name]))]
