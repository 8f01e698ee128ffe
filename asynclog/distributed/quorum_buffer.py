"""On the first rank: entries of names that are logged at late steps, or on an axis of their own.

The ranks' watermarks say nothing about such a name. So its point waits for a quorum of ranks to
report it. At first that is all of them. If the deadline passes, as it does when only one rank
evaluates, the quorum becomes the number that did report, so that later points need not wait.
"""

import numpy as np
from numpy.typing import NDArray

from asynclog.core.entries import ARRIVED_MS, NO_ENTRIES, Entries, combine, join
from asynclog.core.names import ID_COUNT, Names

_EVERYONE = 2**16


class QuorumBuffer:
    """Owned by the worker. `written_to` has, by name, the step of the last point written."""

    def __init__(self, timeout_s: float, names: Names, written_to: NDArray[np.int64]) -> None:
        self.waiting = NO_ENTRIES
        self._timeout_s = timeout_s
        self._names = names
        self._written_to = written_to
        self._quorum = np.full(ID_COUNT, _EVERYONE)  # by name
        self._most = np.zeros(ID_COUNT, np.int64)  # by name: the most reporters of any point

    def add(self, entries: Entries, now: float) -> None:
        entries = entries.copy()
        entries[ARRIVED_MS] = now * 1e3
        name = entries["name"]
        # A rank reports a step that is already written, so the quorum was too small.
        passed_over = (entries["step"] <= self._written_to[name]) & (entries["reporters"] > 0)
        self._quorum[name[passed_over]] = _EVERYONE
        both = join((self.waiting, entries))
        self.waiting = combine(both[np.lexsort((both["step"], both["name"]))], self._names, "step")

    def release(self, now: float, awaited_ranks: int, everything: bool) -> Entries:
        entries = self.waiting
        if not len(entries):
            return entries
        name, step, reporters = entries["name"], entries["step"], entries["reporters"]
        np.maximum.at(self._most, name, reporters)
        complete = reporters >= np.minimum(self._quorum[name], awaited_ranks)
        expired = ~complete & (entries[ARRIVED_MS] <= (now - self._timeout_s) * 1e3)
        behind = step < self._written_to[name]
        self._quorum[name[expired & ~behind]] = np.maximum(reporters[expired & ~behind], 1)

        due_to = np.full(ID_COUNT, -1)  # by name: the last step that is due, with all before it
        is_due = complete | expired | (step == self._written_to[name]) | everything
        np.maximum.at(due_to, name[is_due], step[is_due])
        is_due = step <= due_to[name]
        self.waiting = entries[~is_due]
        # A straggler's share of a point that is written already would send the curve backwards.
        return entries[is_due & ~(behind & (reporters < self._most[name]))]
