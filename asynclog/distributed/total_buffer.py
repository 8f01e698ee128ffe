"""The first rank answers `total` and `state_dict` here, whether all ranks ask or only one.

A rank that asks has sent all of its counts, and stands still. So if all ranks ask, the sum is
exact. But one rank often writes a checkpoint alone, while the others run on or wait at a barrier.
That rank gets the sum up to the step of its own last count, once the others have counted as far.
"""

import numpy as np

from asynclog.core.entries import NO_ENTRIES, Entries, combine_by_name, join, select, sort_by
from asynclog.core.metrics import Kind, count_of
from asynclog.core.names import Names
from asynclog.distributed.messages import TOTALS, Answer, RankSet, Status, ranks_in
from asynclog.distributed.waiting import RankTable
from asynclog.runtime.diagnostics import Diagnostics

_GRACE_S = 2.0  # the other ranks get this long to ask too, though they need not
_KEPT_ENTRIES = 2**15  # older ones are summed up, and can no longer be told apart by step


class TotalBuffer:
    """The worker owns the buffer."""

    def __init__(self, table: RankTable, names: Names, diagnostics: Diagnostics) -> None:
        self._table = table
        self._job = table.job
        self._names = names
        self._diagnostics = diagnostics
        self._answered = np.zeros_like(table.asked)  # by rank: the number of its answered requests
        self._since: dict[str | None, float] = {}  # by counter: when the wait for its total began
        self.forget()

    def forget(self) -> None:
        self._old = NO_ENTRIES  # has one sum for each counter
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

    def release(self) -> list[Answer]:
        """Return an answer for each counter whose total is due."""
        table, statuses = self._table, self._table.statuses
        askers: dict[str | None, list[int]] = {}
        for rank in np.flatnonzero(table.asked > self._answered).tolist():
            askers.setdefault(statuses[rank].asked_for, []).append(rank)
        self._since = {counter: self._since.get(counter, table.now) for counter in askers}
        answers = []
        for counter, ranks in askers.items():
            counts = self._counts_if_due(counter, ranks, self._since[counter])
            if counts is not None:
                del self._since[counter]
                self._answered[ranks] = table.asked[ranks]
                sums = combine_by_name([counts], self._names)
                step = max(statuses[rank].asked_at for rank in ranks)
                answers.append(Answer((TOTALS, *self._answered.tolist()), sums, None, step))
        return answers

    def _counts_if_due(
        self, asked_for: str | None, askers: list[int], since: float
    ) -> Entries | None:
        """Wait briefly for the other ranks to ask too, and then for them to count as far."""
        table, statuses = self._table, self._table.statuses
        others = table.alive & ~sum(1 << rank for rank in askers)
        if not table.is_due(others, since, min(_GRACE_S, self._job.rank_timeout)):
            return None
        if not others:
            return join((self._old, *self._recent))
        parts = [self._old]
        counted = {counter for status in statuses.values() for counter in status.counted}
        for counter in counted if asked_for is None else [asked_for]:
            step, calls = max(_last_count(statuses[rank], counter) for rank in askers)
            missing = sum(
                1 << rank
                for rank in ranks_in(others)
                if not _has_sent(statuses[rank], counter, step, calls)
            )
            if not table.is_due(missing, since):
                return None
            parts.append(self._counts_through(counter, step, missing))
        return join(parts)

    def _counts_through(self, counter: str, step: int, missing: RankSet) -> Entries:
        watermarks = self._table.watermarks
        if behind := [rank for rank in ranks_in(missing) if watermarks[rank] // 2 < step]:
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


def _last_count(status: Status, counter: str) -> tuple[int, int]:
    """Return the step up to which a rank wants the total, and how often it has counted there.

    A rank that has never counted may be about to, if it is at its first step. At a later step, it
    evidently leaves the counting to the other ranks.
    """
    step = status.watermark // 2
    return status.counted.get(counter, (step - (step == status.first_step), 0))


def _has_sent(status: Status, counter: str, step: int, calls: int) -> bool:
    if counter not in status.counted:
        return status.watermark // 2 >= step
    return status.watermark // 2 > step or status.counted[counter] >= (step, calls)
