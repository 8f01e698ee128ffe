"""On the first rank: answering `total` and `state_dict`, whether all ranks ask or only one.

A rank that asks has sent all of its counts, and stands still. So if all ask, the sum is exact. But
a checkpoint is often written by one rank alone, while the others run on or wait at a barrier. It
then gets the sum up to the step of its own last count, once the others have counted as far.
"""

import numpy as np
from numpy.typing import NDArray

from asynclog.core.entries import NO_ENTRIES, Entries, combine_by_name, join, select, sort_by
from asynclog.core.metrics import Kind, count_of
from asynclog.core.names import Names
from asynclog.distributed.job import Job
from asynclog.distributed.messages import TOTALS, Status, SummaryResult
from asynclog.distributed.roster import Roster
from asynclog.runtime.diagnostics import Diagnostics

_GRACE_S = 2.0  # for the other ranks to ask too, though they need not
_KEPT_ENTRIES = 2**15  # older ones are summed up, and can no longer be told apart by step


class TotalBuffer:
    """Owned by the worker, which keeps the roster up to date."""

    def __init__(self, job: Job, roster: Roster, names: Names, diagnostics: Diagnostics) -> None:
        self._job = job
        self._roster = roster
        self._names = names
        self._diagnostics = diagnostics
        self._answered = [0] * job.world  # by rank: the number of its last request that is
        self._since: dict[str | None, float] = {}  # by counter: since when its total is asked for
        self.forget()

    def forget(self) -> None:
        self._old = NO_ENTRIES  # one for each counter
        self._recent: list[Entries] = []
        self._recent_size = 0

    def add(self, entries: Entries) -> None:
        has_counters = Kind.COUNT in self._names.kinds
        if has_counters and (is_count := self._names.is_count[entries["name"]]).any():
            self._recent.append(entries.compress(is_count))
            self._recent_size += len(self._recent[-1])
            if self._recent_size > 2 * _KEPT_ENTRIES:
                counts = sort_by(join(self._recent), "step")
                self._old = combine_by_name((self._old, counts[:-_KEPT_ENTRIES]), self._names)
                self._recent, self._recent_size = [counts[-_KEPT_ENTRIES:]], _KEPT_ENTRIES

    def conclude(self, now: float, ended: NDArray[np.bool_]) -> list[SummaryResult]:
        """An answer for each counter whose total is due. No more will come from `ended`."""
        statuses = self._roster.statuses
        askers: dict[str | None, list[int]] = {}
        for rank in np.flatnonzero(self._roster.asked > self._answered).tolist():
            askers.setdefault(statuses[rank].asked_for, []).append(rank)
        self._since = {counter: self._since.get(counter, now) for counter in askers}
        results = []
        for counter, ranks in askers.items():
            others = sorted(set(np.flatnonzero(~ended).tolist()).difference(ranks))
            counts = self._counts_for(counter, ranks, others, now - self._since[counter])
            if counts is not None:
                del self._since[counter]
                for rank in ranks:
                    self._answered[rank] = statuses[rank].asked
                sums = combine_by_name([counts], self._names)
                step = max(statuses[rank].asked_at for rank in ranks)
                results.append(SummaryResult((TOTALS, *self._answered), sums, None, step))
        return results

    def _counts_for(
        self, asked_for: str | None, askers: list[int], others: list[int], waited_s: float
    ) -> Entries | None:
        """Those that belong in the answer, or None if it is not yet due."""
        if not others:
            return join((self._old, *self._recent))
        if waited_s < min(_GRACE_S, self._job.rank_timeout):
            return None
        statuses, parts = self._roster.statuses, [self._old]
        counted = {counter for status in statuses.values() for counter in status.counted}
        for counter in counted if asked_for is None else [asked_for]:
            step, calls = max(_reach(statuses[rank], counter) for rank in askers)
            awaited = [x for x in others if not _has_sent(statuses[x], counter, step, calls)]
            if awaited and waited_s < self._job.rank_timeout:
                return None
            parts.append(self._counts_through(counter, step, awaited))
        return join(parts)

    def _counts_through(self, counter: str, step: int, awaited: list[int]) -> Entries:
        if behind := [x for x in awaited if self._roster.statuses[x].watermark // 2 < step]:
            self._warn(
                counter,
                f"{self._job.name_ranks(behind)} had not reached step {step} after rank_timeout "
                f"({self._job.rank_timeout:g} s), or had counts that were waiting for a step",
            )
        if (self._old["step"] > step).any():
            self._warn(counter, f"other ranks were too far past step {step}")
        recent, id = join(self._recent), self._names.id_of(count_of(counter))
        return select(recent, (recent["name"] == id) & (recent["step"] <= step))

    def _warn(self, counter: str, why: str) -> None:
        self._diagnostics.fail_once(
            ("total", counter),
            f"total({counter!r}) may be wrong, as {why}: set logger.step in the loop, or call "
            "total() on every rank",
        )


def _reach(status: Status, counter: str) -> tuple[int, int]:
    """The step that a rank asks up to, and how often it has counted there.

    One that has not counted may be about to, if it is at its first step, or else leaves that to
    the others.
    """
    step = status.watermark // 2
    return status.counted.get(counter, (step - (step == status.first_step), 0))


def _has_sent(status: Status, counter: str, step: int, calls: int) -> bool:
    if counter not in status.counted:
        return status.watermark // 2 >= step
    return status.watermark // 2 > step or status.counted[counter] >= (step, calls)
