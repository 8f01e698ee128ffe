"""On the first rank, the ranks' partial summaries wait here and merge.

A summary is written like a point: after `rank_timeout`, from the ranks that have reported. But a
rank that reads it gets all ranks' values or an error, so that no two ranks read different numbers.

The summaries of one name are written in order, as TensorBoard discards the points that a curve
goes back over. So a summary that is due takes along the earlier ones, and a local summary waits
for them.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from asynclog.core.entries import NO_ENTRIES, Summary
from asynclog.core.names import Names
from asynclog.distributed.messages import Answer, Key, PartialSummary, RankSet, ranks_in
from asynclog.distributed.waiting import RankTable, Reason

_REMEMBERED_FAILURES = 1_000


@dataclass
class _Pending:
    partial: PartialSummary
    since: float
    written_step: int | None = None  # a correction must keep this step
    written_ranks: RankSet = 0
    too_late: RankSet = 0  # their values arrived when they could no longer be written
    error: str | None = None

    @property
    def awaits_writing(self) -> bool:
        return self.partial.step is not None and self.written_step is None and not self.too_late


class SummaryBuffer:
    """The worker owns the buffer."""

    def __init__(self, table: RankTable, names: Names) -> None:
        self._table = table
        self._names = names
        self._open: dict[Key, _Pending] = {}
        self._failed: dict[Key, _Pending] = {}  # these were answered with an error
        self._repeats: list[Answer] = []  # errors to send again, for ranks that came late
        self._left_early: defaultdict[str, RankSet] = defaultdict(int)  # by the epoch's name
        self._last_written: dict[str, _Pending] = {}  # by the epoch's name
        self._forgotten = 0  # incomplete points of summaries that are no longer here

    def add(self, key: Key, partial: PartialSummary, now: float) -> None:
        if partial.local and partial.step is None:  # an exception has ended that rank's epoch
            self._left_early[partial.epoch_name] |= partial.ranks
        elif failed := self._failed.get(key):  # this rank gets the error that the others got
            self._repeats.append(Answer(key, NO_ENTRIES, failed.error))
            if partial.step is not None:
                self._leave_out(failed, partial.ranks)
                merged = failed.partial.merged(partial, self._names)
                failed.partial = merged._replace(ranks=failed.partial.ranks)
        elif pending := self._open.get(key):
            pending.partial = pending.partial.merged(partial, self._names)
        else:
            self._open[key] = _Pending(partial, now)

    def release(self) -> tuple[list[Answer], list[Summary]]:
        """Return the answers for the ranks, and the summaries that are due to be written."""
        answers, self._repeats = self._repeats, []
        summaries = list(self._due_summaries())
        for key, pending in list(self._open.items()):
            if self._answer_is_due(pending) and not pending.awaits_writing:
                del self._open[key]
                if self._missing(pending):
                    answers.append(self._fail(key, pending))
                elif not pending.partial.local:
                    self._forgotten += len(pending.partial.entries) if pending.too_late else 0
                    answers.append(Answer(key, pending.partial.entries, None))
        return answers, summaries

    def holds_own(self) -> bool:
        """Return whether a summary of the first rank still waits to be written."""
        return any(each.awaits_writing and each.partial.ranks & 1 for each in self._open.values())

    def count_incomplete(self) -> tuple[int, RankSet]:
        """Return the number of incomplete points, and the absent ranks that they lack.

        A rank that has closed properly without running an epoch is not missing from its summary.
        """
        table, count, lacked = self._table, self._forgotten, 0
        absent, closed = table.absent, table.finished & ~table.failed
        excess = len(self._failed) - _REMEMBERED_FAILURES
        for index, (key, each) in enumerate([*self._failed.items(), *self._open.items()]):
            missing = 0 if each.written_step is None else self._missing(each)
            left_early = missing & self._left_early[each.partial.epoch_name] if each.error else 0
            table.note_missing(left_early, Reason.LEFT_EPOCH)
            lacked |= missing & absent
            certain = each.too_late or left_early or missing & absent
            if certain or missing & ~closed:
                count += len(each.partial.entries)
            if index < excess:
                self._forgotten += len(each.partial.entries) if certain else 0
                del self._failed[key]
        return count, lacked

    def _missing(self, pending: _Pending) -> RankSet:
        return 0 if pending.partial.local else self._table.everyone & ~pending.partial.ranks

    def _answer_is_due(self, pending: _Pending) -> bool:
        table = self._table
        missing = self._missing(pending) & table.alive
        return table.is_due(missing, pending.since, table.job.summary_timeout)

    def _write_is_due(self, pending: _Pending) -> bool:
        return self._answer_is_due(pending) or self._table.has_expired(pending.since)

    def _due_summaries(self) -> Iterator[Summary]:
        in_order = sorted(self._open.values(), key=lambda each: each.partial.order)
        last_due = {
            each.partial.epoch_name: each.partial.order
            for each in in_order
            if each.awaits_writing and not each.partial.local and self._write_is_due(each)
        }
        waiting: set[str] = set()  # the names that have an earlier summary still to write
        for pending in in_order:
            partial, name = pending.partial, pending.partial.epoch_name
            if not pending.awaits_writing:
                is_due = self._answer_is_due(pending)  # a summary is corrected only once
            elif partial.local:
                is_due = name not in waiting
            else:
                is_due = self._write_is_due(pending) or partial.order < last_due.get(name, 0)
            if is_due and (summary := self._to_write(pending)):
                yield summary
            if pending.awaits_writing:
                waiting.add(name)

    def _to_write(self, pending: _Pending) -> Summary | None:
        partial, written_step = pending.partial, pending.written_step
        if partial.step is None or partial.ranks == pending.written_ranks:
            return None
        if self._is_overtaken(pending):
            self._leave_out(pending, partial.ranks & ~pending.written_ranks)
            return None
        step = partial.step if written_step is None else written_step
        pending.written_step, pending.written_ranks = step, partial.ranks
        self._last_written[partial.epoch_name] = pending
        corrects = written_step is not None
        return Summary(partial.epoch_name, step, partial.time, partial.entries, corrects)

    def _is_overtaken(self, pending: _Pending) -> bool:
        """Return whether a later summary was written. Only the last one can be corrected."""
        last = self._last_written.get(pending.partial.epoch_name, pending)
        if pending.written_step is not None:
            return pending is not last
        return pending.partial.order < last.partial.order and bool(self._missing(pending))

    def _leave_out(self, pending: _Pending, ranks: RankSet) -> None:
        pending.too_late |= ranks
        self._table.note_too_late(ranks)

    def _fail(self, key: Key, pending: _Pending) -> Answer:
        missing = self._table.job.name_ranks(ranks_in(self._missing(pending)))
        pending.error = (
            f"the {pending.partial.epoch_name!r} summary lacks {missing}: every rank must run the "
            "epoch and read it at the same places, or it needs local=True"
        )
        self._failed[key] = pending
        return Answer(key, NO_ENTRIES, pending.error)
