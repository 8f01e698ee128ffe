"""On the first rank: entries wait here until every rank has reached their step, or a deadline."""

from collections.abc import Callable, Iterable

import numpy as np

from asynclog.distributed.messages import FINISHED, merge_entries
from asynclog.names import ID_COUNT, Names
from asynclog.reduce import NO_ENTRIES, Entries, select

_NEVER_EXCUSED = -2
_FIRST_ORDER = 2**62  # after all of this rank's own positions


class Pool:
    """Owned by the worker. `went_without` is told the ranks that a deadline left out."""

    def __init__(
        self,
        world: int,
        timeout_s: float,
        names: Names,
        went_without: Callable[[Iterable[int]], None],
    ) -> None:
        self.marks = np.full(world, -1, np.int64)
        self._timeout_s = timeout_s
        self._names = names
        self._went_without = went_without
        # A rank that missed a deadline is not waited for again until it moves.
        self._excused_at = np.full(world, _NEVER_EXCUSED, np.int64)
        self._waiting: list[tuple[float, int, int, Entries]] = []  # since, lowest and highest mark
        self._written_to = np.full(ID_COUNT, -1, np.int64)  # by name: its highest step so far
        self._order = _FIRST_ORDER

    @property
    def reached(self) -> int:
        """The mark that all awaited ranks have reached."""
        return int(self.marks.min(where=self.marks != self._excused_at, initial=FINISHED))

    def holds(self, up_to_mark: int) -> bool:
        return any(lowest <= up_to_mark for _, lowest, _, _ in self._waiting)

    def add(self, entries: Entries, now: float) -> None:
        # A straggler's share of a point that is written already would send the curve backwards.
        in_step = entries["group"] % 2 == 0
        self._keep(
            select(entries, ~in_step | (entries["step"] >= self._written_to[entries["name"]])), now
        )

    def release(self, now: float, at_least: int = -1) -> Entries:
        """What is due, in the order of the steps. So is all that waits for `at_least` or less."""
        expired = [high for since, _, high, _ in self._waiting if now - since >= self._timeout_s]
        overdue = max(expired, default=-1)
        missing = np.flatnonzero((self.marks < overdue // 2 * 2) & (self.marks != self._excused_at))
        if len(missing):
            self._excused_at[missing] = self.marks[missing]
            self._went_without(missing.tolist())
        threshold = max(self.reached, overdue, at_least)
        waiting, self._waiting = self._waiting, []
        due = []
        for chunk in waiting:
            since, lowest, _, entries = chunk
            if lowest > threshold:
                self._waiting.append(chunk)
            else:
                is_due = entries["group"] <= threshold
                due.append(select(entries, is_due))
                self._keep(entries.compress(~is_due), since)
        if not due:
            return NO_ENTRIES
        released = merge_entries(due, self._names)
        released["order"] = np.arange(self._order, self._order + len(released))
        self._order += len(released)
        self._written_to[released["name"]] = released["step"]
        return released

    def _keep(self, entries: Entries, since: float) -> None:
        if len(entries):
            marks = entries["group"]
            self._waiting.append((since, int(marks.min()), int(marks.max()), entries))
