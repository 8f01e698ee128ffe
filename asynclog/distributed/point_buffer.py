"""On the first rank, entries wait here until all ranks have reached their step, and then merge.

Every point gets its full `rank_timeout`, even if a rank has missed the deadline of the previous
point. That rank may only have had nothing to log, and may be back at any moment.
"""

from typing import NamedTuple

import numpy as np

from asynclog.core.entries import NO_ENTRIES, WATERMARK, Entries, join, select
from asynclog.core.names import ID_COUNT, Names
from asynclog.distributed.late_steps import LateBuffer
from asynclog.distributed.messages import (
    LATE,
    MAX_WATERMARK_STEP,
    merge_entries,
    rewinds_of,
    senders,
)
from asynclog.distributed.waiting import IncompletePoints, RankTable, point_keys
from asynclog.runtime.diagnostics import Diagnostics

_NEVER_IDLE = -2  # no watermark is this low
_FIRST_ORDER = 2**62  # released entries get new numbers, after all of this rank's own positions


class _Chunk(NamedTuple):
    """These entries arrived together. A tick reads only their bounds, until some are due."""

    since: float
    lowest_watermark: int
    highest_watermark: int
    entries: Entries


class PointBuffer:
    """The worker owns the buffer."""

    def __init__(
        self, table: RankTable, incomplete: IncompletePoints, names: Names, diagnostics: Diagnostics
    ) -> None:
        self._table = table
        self._incomplete = incomplete
        self._names = names
        self._diagnostics = diagnostics
        self._chunks: list[_Chunk] = []
        self._written_step = np.full(ID_COUNT, -1, np.int64)  # by name, of its last point
        self._most_reporters = np.zeros(ID_COUNT, np.uint16)  # by name, of any of its points
        self._late = LateBuffer(table, names, self._written_step)
        # By rank: its watermark when it last missed a deadline. The rank is idle while it stays
        # there. A flush holds up the user's loop, so it does not wait for an idle rank again.
        self._idle_at = np.full(table.job.world, _NEVER_IDLE, np.int64)
        self._order = _FIRST_ORDER

    def add(self, entries: Entries, now: float) -> None:
        """Hold the entries, except those that would send their curves backwards."""
        if not len(entries):
            return
        is_late = entries[WATERMARK] <= LATE
        if is_late.any() and self._late.add_names(entries["name"][is_late]):
            chunks, self._chunks = self._chunks, []
            for chunk in chunks:  # move those names' waiting entries to the late buffer
                self._hold(chunk.entries, chunk.since)
        too_late = entries["step"] < self._written_step[entries["name"]]
        has_late_name = self._late.has_name[entries["name"]]
        if has_late_name.any():
            too_late[has_late_name] = self._late.is_too_late(entries[has_late_name])
        counts = self._leave_out(entries.compress(too_late)) if too_late.any() else NO_ENTRIES
        self._hold(merge_entries([select(entries, ~too_late), counts], self._names), now)

    def release(self, flushing: bool) -> Entries:
        """Return the merged points that are due, in the order of their steps."""
        corrections, late_points = self._late.release(flushing)
        due = self._take_through(self._due_watermark(flushing))
        if not due and not len(late_points) and not len(corrections):
            return NO_ENTRIES
        points = merge_entries([late_points, *due], self._names)
        self._note_incomplete(points)
        # A correction must directly follow its point, even if the name goes on at a lower step.
        released = join((corrections, points))
        released["order"] = np.arange(self._order, self._order + len(released))
        self._order += len(released)
        self._written_step[released["name"]] = released["step"]
        return released

    def holds(self, flushed_at: float) -> bool:
        """Return whether the first rank's flush at that time must wait for anything here."""
        own = self._table.watermarks[0]
        in_chunks = any(chunk.lowest_watermark <= own for chunk in self._chunks)
        return in_chunks or self._late.holds(flushed_at)

    def _hold(self, entries: Entries, since: float) -> None:
        has_late_name = self._late.has_name[entries["name"]]
        if has_late_name.any():
            self._late.add(entries[has_late_name], since)
        self._add_chunk(select(entries, ~has_late_name), since)

    def _add_chunk(self, entries: Entries, since: float) -> None:
        if len(entries):
            watermarks = entries[WATERMARK]
            self._chunks.append(
                _Chunk(since, int(watermarks.min()), int(watermarks.max()), entries)
            )

    def _leave_out(self, entries: Entries) -> Entries:
        """Report entries that came too late, and return the counts among them.

        Those join their counter's last point, so that its total stays exact.
        """
        self._table.note_too_late(senders(entries, self._table.job.world))
        self._incomplete.add_certain(point_keys(entries))
        counts = entries.compress(self._names.is_count[entries["name"]])
        counts["step"] = self._written_step[counts["name"]]
        return counts

    def _due_watermark(self, flushing: bool) -> int:
        """Return the highest watermark that all ranks have reached, or that has expired."""
        watermarks, expired = self._table.watermarks, -1
        for chunk in self._chunks:  # the oldest is first
            if not self._table.has_expired(chunk.since):
                break
            expired = max(expired, chunk.highest_watermark)
        if expired >= 0:
            np.copyto(self._idle_at, watermarks, where=watermarks < expired)
        if flushing:
            reached = watermarks.min(where=watermarks != self._idle_at, initial=watermarks[0])
        else:
            reached = watermarks.min()
        return max(expired, int(reached))

    def _take_through(self, watermark: int) -> list[Entries]:
        due = []
        chunks, self._chunks = self._chunks, []
        for chunk in chunks:
            if chunk.lowest_watermark > watermark:
                self._chunks.append(chunk)
            elif chunk.highest_watermark <= watermark:
                due.append(chunk.entries)
            else:
                is_due = chunk.entries[WATERMARK] <= watermark
                due.append(chunk.entries.compress(is_due))
                self._add_chunk(chunk.entries.compress(~is_due), chunk.since)
        return due

    def _note_incomplete(self, points: Entries) -> None:
        name, reporters = points["name"], points["reporters"]
        np.maximum.at(self._most_reporters, name, reporters)
        keys, steps = point_keys(points), points["step"]
        fewer = reporters < self._most_reporters[name]
        has_late_name = self._late.has_name[name]
        if has_late_name.any():
            # After a rewind, such a point replaces one that had more ranks in it.
            if (replaces := fewer & (rewinds_of(points) > 0)).any():
                self._incomplete.add_certain(keys[replaces])
                self._warn_of_rewind(self._names.table[name[replaces][0]])
            # No watermark can show that an absent rank has passed a late point.
            if self._table.absent:
                lacks_ranks = has_late_name & (reporters < self._table.job.world)
                steps = np.where(lacks_ranks, MAX_WATERMARK_STEP, steps)
            fewer &= ~has_late_name
        self._incomplete.add_suspects(keys, steps, fewer)

    def _warn_of_rewind(self, name: str) -> None:
        self._diagnostics.fail_once(
            "went back alone",
            f"{name!r} went back to an earlier step on only some ranks, so its new point there "
            "lacks the others: use a step that only rises, or another name",
        )
