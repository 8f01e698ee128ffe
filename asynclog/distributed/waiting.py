"""The first rank's one rule for waiting: until no rank is missing, or until the deadline.

`RankTable` knows the state of each rank, applies that rule, and warns of the ranks that were
missing. Its callers only say which ranks they wait for, and for how long:

    to                    they wait for the ranks that               for at most
    write a point         have not reached its step                  rank_timeout
    write a late point    have not reported it                       rank_timeout
    write a summary       are alive, and have not sent their part    rank_timeout
    answer a summary      are alive, and have not sent their part    summary_timeout
    answer a total        are alive, and have not counted as far     rank_timeout
    flush                 have not flushed                           2 s
    close                 have not closed                            rank_timeout

A point also waits for a silent rank. The wait holds up no training loop, and the rank may return.
"""

from enum import Enum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from asynclog.core.entries import Entries
from asynclog.core.names import ID_COUNT
from asynclog.distributed.job import Job
from asynclog.distributed.messages import (
    FINISHED,
    MAX_WATERMARK_STEP,
    RankSet,
    Status,
    rank_set,
    ranks_in,
)
from asynclog.runtime.diagnostics import Diagnostics

_FIRST_RANK: RankSet = 1
_PROMPT_WARNINGS = 5  # after these, missing ranks are collected and named together
_WARNING_INTERVAL_S = 60.0

PointKeys = NDArray[np.int64]

_REMEMBERED = 2**16  # certain points, and as many suspect ones. Past that, the count is approximate
_SUSPECT = np.dtype([("key", np.int64), ("step", np.int64), ("fewer", bool)], align=True)


class Reason(Enum):
    """The end of a warning, which says why a rank was missing."""

    LATE = "did not report in time (rank_timeout is {:g} s), so points are written from the rest"
    FAILED = "ended in a failure, so later points are written from the rest"
    UNCLOSED = (
        "did not close in time (rank_timeout is {:g} s), so the last points may be incomplete"
    )
    DROPPED = "could not pass values on, and dropped them, so points are written from the rest"
    LEFT_EPOCH = "left an epoch by an exception, so its summary is written from the rest"


class RankTable:
    """The worker owns the table. Each array has one cell for each rank."""

    def __init__(self, job: Job, diagnostics: Diagnostics) -> None:
        self.job = job
        self.everyone: RankSet = (1 << job.world) - 1
        self._diagnostics = diagnostics
        # What the ranks have sent.
        self.statuses = dict.fromkeys(range(job.world), Status())
        self.watermarks = np.full(job.world, -1, np.int64)
        self.dropped = np.zeros(job.world, np.int64)
        self.asked = np.zeros(job.world, np.int64)
        self._failed_at = np.full(job.world, FINISHED, np.int64)
        self._heard_at = np.zeros(job.world)
        self._has_left = np.zeros(job.world, bool)
        # What `refresh` concludes from that.
        self.now = 0.0
        self.closing = False  # the first rank has stopped waiting, so every deadline has passed
        self.finished: RankSet = 0  # have closed, and have sent everything
        self.failed: RankSet = 0  # have finished early, after a failure
        self.alive = self.everyone  # may still send values
        self.listening = self.everyone & ~_FIRST_RANK  # peers that still read the store
        # Which ranks were missing.
        self.left_out: RankSet = 0  # have sent values that were discarded
        self._noted: RankSet = 0
        self._to_warn_of: dict[Reason, RankSet] = {}
        self._warnings = 0
        self._warned_at = 0.0

    def update(self, statuses: dict[int, Status]) -> None:
        if statuses:
            self.statuses |= statuses
            ranks = list(statuses)
            columns = dict(zip(Status._fields, zip(*statuses.values(), strict=True), strict=True))
            self.watermarks[ranks] = columns["watermark"]
            self.dropped[ranks] = columns["dropped"]
            self.asked[ranks] = columns["asked"]
            self._failed_at[ranks] = columns["failed_at"]

    def note_heard(self, senders: list[int], leaving: list[int], now: float) -> None:
        self._heard_at[senders] = now
        self._has_left[leaving] = True

    def refresh(self, now: float, connected: bool) -> None:
        """Work out the state of each rank. The worker calls this once per tick.

        A logger sends messages even while its loop stands still, so a silent rank is dead or
        frozen. Without a connection to the store, all peers are silent.
        """
        heard = rank_set(now - self._heard_at <= self.job.rank_timeout) if connected else 0
        self.now, self.closing = now, False
        self.finished = rank_set(self.watermarks == FINISHED)
        self.failed = rank_set(self._failed_at != FINISHED)
        self.alive = (heard | _FIRST_RANK) & ~self.finished
        self.listening = heard & ~_FIRST_RANK & ~rank_set(self._has_left)

    def stop_waiting(self) -> None:
        """End every wait, because the first rank closes now."""
        self.closing, self.alive = True, 0

    @property
    def absent(self) -> RankSet:
        """Return the ranks that have stopped without a proper close: silent, failed or too slow."""
        return self.everyone & ~(self.alive | self.finished) | self.failed

    @property
    def steps(self) -> NDArray[np.int64]:
        """Return the step that each rank has reached. A proper close passes all steps."""
        steps: NDArray[np.int64] = np.minimum(self.watermarks, self._failed_at) // 2
        if self.closing:  # a rank that has not closed may have more values for its last step
            steps -= self.watermarks != FINISHED
        return steps

    def is_due(self, missing: RankSet, since: float, timeout_s: float | None = None) -> bool:
        """Return whether a wait for the `missing` ranks, which began at `since`, is over."""
        return not missing or bool(self.has_expired(since, timeout_s))

    def has_expired(self, since: Any, timeout_s: float | None = None) -> Any:
        """Return whether the deadline has passed, for one starting time or an array of them."""
        timeout_s = self.job.rank_timeout if timeout_s is None else timeout_s
        return (self.now - since >= timeout_s) | self.closing

    def note_missing(self, ranks: RankSet, reason: Reason) -> None:
        """Plan a warning for these ranks. Each rank is named once, with its first reason."""
        if new := ranks & ~self._noted:
            self._noted |= new
            self._to_warn_of[reason] = self._to_warn_of.get(reason, 0) | new

    def note_too_late(self, ranks: RankSet) -> None:
        """Record that values of these ranks arrived after the deadline, and were discarded."""
        self.left_out |= ranks
        self.note_missing(ranks, Reason.LATE)

    def warn(self) -> None:
        """Name the ranks that have been noted, unless there were many warnings just now."""
        is_time = self.now - self._warned_at >= _WARNING_INTERVAL_S
        if self.closing or self._warnings < _PROMPT_WARNINGS or is_time:
            to_warn_of, self._to_warn_of = self._to_warn_of, {}
            for reason, ranks in to_warn_of.items():
                self._warnings, self._warned_at = self._warnings + 1, self.now
                named = self.job.name_ranks(ranks_in(ranks))
                message = f"{named} {reason.value.format(self.job.rank_timeout)}"
                self._diagnostics.fail_once(("missing ranks", ranks), message)


def point_keys(points: Entries) -> PointKeys:
    """Return one number for each pair of a name and a step."""
    return points["step"] * (ID_COUNT + 1) + points["name"]


class IncompletePoints:
    """The first rank's worker counts the points that were written without some rank's value."""

    def __init__(self, table: RankTable) -> None:
        self._table = table
        self._certain = 0
        self._certain_keys: PointKeys = np.empty(0, np.int64)  # so that no point counts twice
        self._suspects = np.empty(0, _SUSPECT)

    def add_certain(self, keys: PointKeys) -> None:
        new = np.setdiff1d(keys, self._certain_keys)
        self._certain += len(new)
        self._certain_keys = np.append(self._certain_keys, new)[-_REMEMBERED:]

    def add_suspects(
        self, keys: PointKeys, steps: NDArray[np.int64], fewer: NDArray[np.bool_]
    ) -> None:
        """Add written points. `fewer` says which of them have fewer reporters than usual."""
        suspects = np.empty(len(keys), _SUSPECT)
        suspects["key"], suspects["fewer"] = keys, fewer
        suspects["step"] = np.minimum(steps, MAX_WATERMARK_STEP)
        self._suspects = np.concatenate((self._suspects, suspects))

    def count(self) -> tuple[int, RankSet]:
        """Return the number of incomplete points, and the absent ranks that they lack."""
        steps, absent = self._table.steps, self._table.absent
        slowest = steps.min()
        suspects = self._suspects[self._suspects["step"] >= slowest]
        self._suspects = suspects[-_REMEMBERED:]
        newest = suspects["step"].max(initial=slowest)
        if newest == slowest:
            return self._certain, 0
        counted = suspects["step"] > steps[ranks_in(absent)].min(initial=newest)
        if forgotten := len(suspects) - len(self._suspects):
            self.add_certain(suspects["key"][:forgotten][counted[:forgotten]])
        counted |= suspects["fewer"] & (suspects["step"] > slowest)
        count = self._certain
        if counted.any():
            count += len(np.setdiff1d(suspects["key"][counted], self._certain_keys))
        return count, absent & rank_set(steps < newest)
