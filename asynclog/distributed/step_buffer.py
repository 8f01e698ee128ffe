"""On the first rank: entries wait here for all ranks to reach their step, or for a deadline."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from asynclog.core.entries import NO_ENTRIES, WATERMARK, Entries, join, select
from asynclog.core.names import ID_COUNT, Names
from asynclog.distributed.gaps import Gaps, keys_of
from asynclog.distributed.messages import FINISHED, LATE, MAX_WATERMARK_STEP, laps_of, merge_entries
from asynclog.distributed.quorum_buffer import QuorumBuffer

_NEVER_IDLE = -2
_FIRST_ORDER = 2**62  # released entries are numbered anew, after all of this rank's own positions


class _Chunk(NamedTuple):
    since: float
    lowest_watermark: int
    highest_watermark: int
    entries: Entries


class StepBuffer:
    """Owned by the worker, which keeps the ranks' `watermarks` up to date.

    Every point gets its full time, even if a rank has missed the deadline of the one before. That
    rank may only have had nothing to log, and be back at any moment.
    """

    def __init__(
        self,
        watermarks: NDArray[np.int64],
        timeout_s: float,
        names: Names,
        gaps: Gaps,
        went_back_alone: Callable[[str], None],
    ) -> None:
        self._watermarks = watermarks
        self._timeout_s = timeout_s
        self._names = names
        self._gaps = gaps
        self._went_back_alone = went_back_alone
        # By rank: its watermark when it last missed a deadline. It is idle for as long as it stays
        # there, and a flush, which holds up the user's loop, does not wait for it again.
        self._idle_at = np.full(len(watermarks), _NEVER_IDLE, np.int64)
        self._chunks: list[_Chunk] = []
        self._written_to = np.full(ID_COUNT, -1, np.int64)  # by name: the step of its last point
        self._most = np.zeros(ID_COUNT, np.uint16)  # by name: the most reporters of any point
        self._quorum = QuorumBuffer(len(watermarks), timeout_s, names, self._written_to)
        self._order = _FIRST_ORDER

    def holds(self, flushed_at: float) -> bool:
        """Whether anything is here that the first rank's flush at that time must wait for."""
        own = self._watermarks[0]
        in_chunks = any(chunk.lowest_watermark <= own for chunk in self._chunks)
        return in_chunks or self._quorum.holds(flushed_at)

    def add(self, entries: Entries, now: float) -> Entries:
        """Gives back the entries that came too late: they would send their curves backwards.

        Counts among them also join their counter's last point, so that its total stays exact.
        """
        late = entries[WATERMARK] <= LATE
        if late.any() and self._quorum.adopt(entries["name"][late]):
            chunks, self._chunks = self._chunks, []
            for chunk in chunks:
                self._file(chunk.entries, chunk.since)
        too_late = entries["step"] < self._written_to[entries["name"]]
        by_quorum = self._quorum.has_name[entries["name"]]
        if by_quorum.any():
            too_late[by_quorum] = self._quorum.is_too_late(entries[by_quorum])
        refused = entries.compress(too_late)
        counts = refused.compress(self._names.is_count[refused["name"]])
        counts["step"] = self._written_to[counts["name"]]
        self._file(merge_entries([select(entries, ~too_late), counts], self._names), now)
        return refused

    def release(self, now: float, flush: bool, close: bool, any_absent: bool) -> Entries:
        """What is due, in the order of the steps."""
        corrections, by_quorum = self._quorum.release(now, flush, close)
        due = self._take_chunks(FINISHED if close else self._threshold(now, flush))
        if not due and not len(by_quorum) and not len(corrections):
            return NO_ENTRIES
        points = merge_entries([by_quorum, *due], self._names)
        self._note_doubts(points, any_absent)
        # A correction must directly follow its point, even if the name goes on at a lower step.
        released = join((corrections, points))
        released["order"] = np.arange(self._order, self._order + len(released))
        self._order += len(released)
        self._written_to[released["name"]] = released["step"]
        return released

    def _threshold(self, now: float, flush: bool) -> int:
        """The highest watermark that is due."""
        watermarks = self._watermarks
        expired = [each for each in self._chunks if now - each.since >= self._timeout_s]
        overdue = max((each.highest_watermark for each in expired), default=-1)
        if expired:
            np.copyto(self._idle_at, watermarks, where=watermarks < overdue)
        if flush:
            reached = watermarks.min(where=watermarks != self._idle_at, initial=watermarks[0])
        else:
            reached = watermarks.min()
        return max(overdue, int(reached))

    def _take_chunks(self, threshold: int) -> list[Entries]:
        due = []
        chunks, self._chunks = self._chunks, []
        for chunk in chunks:
            if chunk.lowest_watermark > threshold:
                self._chunks.append(chunk)
            elif chunk.highest_watermark <= threshold:
                due.append(chunk.entries)
            else:
                is_due = chunk.entries[WATERMARK] <= threshold
                due.append(chunk.entries.compress(is_due))
                self._keep(chunk.entries.compress(~is_due), chunk.since)
        return due

    def _note_doubts(self, points: Entries, any_absent: bool) -> None:
        name, reporters = points["name"], points["reporters"]
        np.maximum.at(self._most, name, reporters)
        keys, steps, fewer = keys_of(points), points["step"], reporters < self._most[name]
        by_quorum = self._quorum.has_name[name]
        if by_quorum.any():
            # Such a point takes the place of one that had more ranks in it.
            if (alone := fewer & (laps_of(points) > 0)).any():
                self._gaps.add(keys[alone])
                self._went_back_alone(self._names.table[name[alone][0]])
            # No watermark shows that an absent rank has passed such a point.
            unsure = by_quorum & (reporters < len(self._watermarks)) & any_absent
            steps, fewer = np.where(unsure, MAX_WATERMARK_STEP, steps), fewer & ~by_quorum
        self._gaps.doubt(keys, steps, fewer)

    def _file(self, entries: Entries, since: float) -> None:
        by_quorum = self._quorum.has_name[entries["name"]]
        if by_quorum.any():
            self._quorum.add(entries[by_quorum], since)
        self._keep(select(entries, ~by_quorum), since)

    def _keep(self, entries: Entries, since: float) -> None:
        if len(entries):
            watermarks = entries[WATERMARK]
            self._chunks.append(
                _Chunk(since, int(watermarks.min()), int(watermarks.max()), entries)
            )
