"""On the first rank: answering `logger.total`, whether all ranks ask or only one.

A rank that asks has sent all of its counts, and stands still. So if all ask, the sum is exact. But
a checkpoint is often written by one rank alone, while the others run on or wait at a barrier. Each
of those has sent its share once it is past the asker's step, or has counted as often at that step.
"""

import numpy as np
from numpy.typing import NDArray

from asynclog.core.entries import (
    NO_ENTRIES,
    NO_STEP,
    Entries,
    combine,
    combine_by_name,
    join,
    select,
)
from asynclog.core.names import Names
from asynclog.distributed.job import Job
from asynclog.distributed.messages import TOTALS, SummaryResult
from asynclog.distributed.roster import Roster
from asynclog.runtime.diagnostics import Diagnostics

_GRACE_S = 2.0  # for the other ranks to ask too, though they need not
_MAX_ENTRIES = 2**14  # past these, the oldest are summed up even if a rank has not passed them


class TotalBuffer:
    """Owned by the worker, which keeps the roster up to date."""

    def __init__(self, job: Job, roster: Roster, names: Names, diagnostics: Diagnostics) -> None:
        self._job = job
        self._roster = roster
        self._names = names
        self._diagnostics = diagnostics
        self._counts = NO_ENTRIES  # by name and step. The steps that all ranks have left are one
        self._answered = np.zeros(job.world, np.int64)  # by rank: its last request that is
        self._since: float | None = None

    def add(self, entries: Entries) -> None:
        if self._names.derived and (is_count := self._names.is_count[entries["name"]]).any():
            counts = join((self._counts, entries.compress(is_count)))
            oldest = max(self._roster.steps.min(), np.sort(counts["step"])[-_MAX_ENTRIES:][0])
            np.maximum(counts["step"], min(oldest, counts["step"].max()), out=counts["step"])
            counts = counts.take(np.lexsort((counts["step"], counts["name"])))
            self._counts = combine(counts, self._names, "step")

    def conclude(self, now: float, ended: NDArray[np.bool_]) -> list[SummaryResult]:
        """One answer for all that have asked, if it is due. No more will come from `ended`."""
        roster = self._roster
        asks = roster.asked > self._answered
        if not asks.any():
            return []
        self._since = now if self._since is None else self._since
        counts, others = self._counts, ~(asks | ended)
        if others.any():
            step = roster.steps[asks].max()
            is_level = roster.steps == step
            has_fewer = is_level & (roster.counts < roster.counts[asks & is_level].min())
            is_behind = others & (roster.steps < step)
            is_awaited = (is_behind | (others & has_fewer)).any()
            if now - self._since < (self._job.rank_timeout if is_awaited else _GRACE_S):
                return []
            if is_behind.any() and len(counts):
                self._warn(is_behind, step)
            if step != NO_STEP:  # or it has logged nothing, and gets all that there is
                counts = select(counts, counts["step"] <= step)
        self._answered, self._since = roster.asked.copy(), None
        key = TOTALS, *self._answered.tolist()
        return [SummaryResult(key, combine_by_name([counts], self._names), None)]

    def _warn(self, is_behind: NDArray[np.bool_], step: int) -> None:
        self._diagnostics.fail_once(
            "total",
            f"{self._job.name_ranks(np.flatnonzero(is_behind).tolist())} did not reach step {step} "
            f"in time (rank_timeout is {self._job.rank_timeout:g} s), so total() may lack some "
            "counts: call it on every rank",
        )
