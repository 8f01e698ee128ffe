"""On the first rank: entries wait here for all ranks to reach their step, or for a deadline."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from asynclog.core.entries import NO_ENTRIES, WATERMARK, Entries, select
from asynclog.core.names import ID_COUNT, Names
from asynclog.distributed.messages import FINISHED, LATE, merge_entries
from asynclog.distributed.quorum_buffer import QuorumBuffer

_NEVER_EXCUSED = -2
_FIRST_ORDER = 2**62  # released entries are numbered anew, after all of this rank's own positions


class _Chunk(NamedTuple):
    since: float
    lowest_watermark: int
    highest_watermark: int
    entries: Entries


class StepBuffer:
    """Owned by the worker. `went_without` is told the ranks that a deadline left out."""

    def __init__(
        self,
        world: int,
        timeout_s: float,
        names: Names,
        went_without: Callable[[Iterable[int]], None],
    ) -> None:
        self.watermarks = np.full(world, -1, np.int64)
        self._timeout_s = timeout_s
        self._names = names
        self._went_without = went_without
        # A rank that misses a deadline is excused: not waited for until its watermark has moved on.
        self._excused_at = np.full(world, _NEVER_EXCUSED, np.int64)
        self._chunks: list[_Chunk] = []
        self._written_to = np.full(ID_COUNT, -1, np.int64)  # by name: the step of its last point
        self._by_quorum = np.zeros(ID_COUNT, bool)  # by name: some rank has logged it late
        self._quorum = QuorumBuffer(timeout_s, names, self._written_to)
        self._order = _FIRST_ORDER

    @property
    def reached(self) -> int:
        """The watermark that all awaited ranks have reached."""
        return int(self.watermarks.min(where=self.watermarks != self._excused_at, initial=FINISHED))

    @property
    def all_flushed(self) -> bool:
        return bool(np.all(self.watermarks % 2 == 1, where=self.watermarks != self._excused_at))

    def holds(self, watermark: int) -> bool:
        return any(chunk.lowest_watermark <= watermark for chunk in self._chunks)

    def add(self, entries: Entries, now: float) -> None:
        late_names = entries["name"][entries[WATERMARK] == LATE]
        if not self._by_quorum[late_names].all():
            # Move what is already waiting under these names to the quorum buffer too.
            self._by_quorum[late_names] = True
            chunks, self._chunks = self._chunks, []
            for chunk in chunks:
                self.add(chunk.entries, chunk.since)
        by_quorum = self._by_quorum[entries["name"]]
        if by_quorum.any():
            self._quorum.add(entries[by_quorum], now)
        # A straggler's share of a point that is written already would send the curve backwards.
        in_time = entries["step"] >= self._written_to[entries["name"]]
        self._keep(select(entries, in_time & ~by_quorum), now)

    def release(self, now: float, flush: bool, close: bool) -> Entries:
        """What is due, in the order of the steps."""
        threshold = FINISHED if close else max(self._overdue(now), self.reached)
        awaited = int((self.watermarks != self._excused_at).sum())
        due = [self._quorum.release(now, awaited, flush or close)]
        chunks, self._chunks = self._chunks, []
        for chunk in chunks:
            if chunk.lowest_watermark > threshold:
                self._chunks.append(chunk)
            else:
                is_due = chunk.entries[WATERMARK] <= threshold
                due.append(select(chunk.entries, is_due))
                self._keep(chunk.entries.compress(~is_due), chunk.since)
        if not any(map(len, due)):
            return NO_ENTRIES
        released = merge_entries(due, self._names)
        released["order"] = np.arange(self._order, self._order + len(released))
        self._order += len(released)
        self._written_to[released["name"]] = released["step"]
        return released

    def _overdue(self, now: float) -> int:
        """The highest watermark that is past its deadline. Excuses the ranks that lack it."""
        expired = (
            each.highest_watermark for each in self._chunks if now - each.since >= self._timeout_s
        )
        overdue = max(expired, default=-1)
        missing = np.flatnonzero(
            (self.watermarks < overdue) & (self.watermarks != self._excused_at)
        )
        if len(missing):
            self._excused_at[missing] = self.watermarks[missing]
            self._went_without(missing.tolist())
        return overdue

    def _keep(self, entries: Entries, since: float) -> None:
        if len(entries):
            watermarks = entries[WATERMARK]
            self._chunks.append(
                _Chunk(since, int(watermarks.min()), int(watermarks.max()), entries)
            )
