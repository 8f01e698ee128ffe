"""The coordinator is a job's first rank. It merges the values of all ranks, and only it writes."""

from collections import deque
from collections.abc import Callable

from asynclog.core.entries import Entries, join, separate_layers
from asynclog.core.names import Names
from asynclog.core.tasks import Barrier
from asynclog.distributed.base import Exchanged
from asynclog.distributed.job import Job
from asynclog.distributed.messages import (
    FINISHED,
    Answer,
    Key,
    Message,
    PartialSummary,
    Receipt,
    Refusal,
    rank_set,
    ranks_in,
    senders,
)
from asynclog.distributed.point_buffer import PointBuffer
from asynclog.distributed.rank import Rank
from asynclog.distributed.summary_buffer import SummaryBuffer
from asynclog.distributed.total_buffer import TotalBuffer
from asynclog.distributed.transport import CoordinatorTransport, Received
from asynclog.distributed.waiting import IncompletePoints, RankTable, Reason
from asynclog.limits import MAX_STEP
from asynclog.runtime.diagnostics import Diagnostics

_FLUSH_GRACE_S = 2.0  # the other ranks get this long to flush too, though they need not


class Coordinator(Rank):
    def __init__(
        self, job: Job, names: Names, diagnostics: Diagnostics, wake_worker: Callable[[], None]
    ) -> None:
        self._transport = CoordinatorTransport(job, names)  # first: a failure must leave no thread
        super().__init__(job, names, diagnostics, wake_worker)
        self._inbox: deque[Received] = deque()  # from the store thread to the worker
        self._answers: deque[Answer] = deque()  # from the worker to the store thread
        self._receipt = Receipt()  # likewise
        self._table = RankTable(job, diagnostics)
        self._incomplete = IncompletePoints(self._table)
        self._points = PointBuffer(self._table, self._incomplete, names, diagnostics)
        self._summaries = SummaryBuffer(self._table, names)
        self._totals = TotalBuffer(self._table, names, diagnostics)
        self._progress_at = 0.0  # when another rank last had news

    def exchange(self, entries: Entries, barrier: Barrier | None) -> Exchanged:
        now, table = self._now(), self._table

        # Put this rank's entries, and all that the peers have sent, into the buffers.
        entries = join([self._prepare(entries, barrier, now), *self._receive(now)])
        entries, layers = separate_layers(entries, self._names)
        self._totals.add(entries)
        self._points.add(entries, now)
        table.update({0: self._status})
        table.refresh(now, self._connected)

        # Take out what is due.
        flushing = barrier is not None and not barrier.closes and self._flush_is_due()
        if barrier is not None and barrier.closes and self._close_is_due(barrier):
            table.stop_waiting()
        points = self._points.release(flushing)
        answers, summaries = self._summaries.release()
        self._answer(answers + self._totals.release())
        self._report_missing()

        if barrier is None:
            settled = True
        elif table.closing:
            self._disconnect(barrier)
            settled = True
        else:
            settled = flushing and not self._holds_own_values()
        if len(layers):
            points = join((points, layers))
        return points, [(MAX_STEP, summary) for summary in summaries], settled

    def forget_counts(self) -> None:
        super().forget_counts()
        self._totals.forget()

    def _send_partial(self, key: Key, partial: PartialSummary) -> None:
        self._summaries.add(key, partial, self._now())

    def _receive(self, now: float) -> list[Entries]:
        """Empty the inbox, and return the entries of its messages."""
        messages: list[Message] = []
        for _ in range(len(self._inbox)):
            received = self._inbox.popleft()
            self._table.note_heard(received.senders, received.leaving, now)
            messages += received.messages
        for message in messages:
            self._table.update(message.statuses)
            for key, partial in message.partials.items():
                self._summaries.add(key, partial, now)
            for refusal in message.refusals:
                self._report_refusal(refusal)
            if message.statuses or message.more:
                self._progress_at = now
                self.progress += 1
        return [message.entries for message in messages]

    def _answer(self, answers: list[Answer]) -> None:
        if answers:
            self._resolve(answers)
            self._answers.extend(answers)
            self.hurry()

    def _report_refusal(self, refusal: Refusal) -> None:
        name, reason, entries = refusal
        ranks = senders(entries, self._job.world)
        self._table.left_out |= ranks
        self._incomplete.add_certain(entries["step"] ^ hash(name))  # the name has no id here
        self._warn_of_refusal(
            name, f"the values of {self._job.name_ranks(ranks_in(ranks))} are not written: {reason}"
        )

    def _report_missing(self) -> None:
        """Count the incomplete points, warn of the ranks that they lack, and tell the peers."""
        table = self._table
        in_points, missing_from_points = self._incomplete.count()
        in_summaries, missing_from_summaries = self._summaries.count_incomplete()
        missing, dropped = missing_from_points | missing_from_summaries, int(table.dropped.sum())
        self.incomplete = in_points + in_summaries + dropped

        if dropped:
            table.note_missing(rank_set(table.dropped > 0), Reason.DROPPED)
        table.note_missing(missing & table.failed, Reason.FAILED)
        if table.closing and table.finished != table.everyone:
            table.note_missing(table.everyone & ~table.finished, Reason.UNCLOSED)
            self.lost = True
        table.note_missing(missing, Reason.LATE)
        table.warn()

        receipt = Receipt(table.finished, table.left_out)
        if receipt != self._receipt:
            self._receipt = receipt
            self.hurry()

    def _flush_is_due(self) -> bool:
        watermarks = self._table.watermarks
        unflushed = rank_set((watermarks % 2 == 0) | (watermarks < self._status.watermark))
        return self._table.is_due(unflushed, self._barrier_since, _FLUSH_GRACE_S)

    def _holds_own_values(self) -> bool:
        return self._points.holds(self._barrier_since) or self._summaries.holds_own()

    def _close_is_due(self, barrier: Barrier) -> bool:
        """The coordinator closes last, as its process may host the store.

        It waits for as long as the peers make progress. After a failure they may well train on,
        so it waits only for `rank_timeout`, and not at all for silent peers.
        """
        table = self._table
        missing, since = table.listening, self._barrier_since
        if barrier.close_reason is not None and not barrier.close_reason.is_failure:
            since = max(since, self._progress_at)
            if self._connected:
                missing |= table.everyone & ~table.finished
        return barrier.overdue or table.is_due(missing, since)

    def _round(self) -> bool:
        if self._stopping:
            self._transport.delete_keys()
            self._connected = False
            return False
        answers = [self._answers.popleft() for _ in range(len(self._answers))]
        received = self._transport.round(answers, self._receipt, self._table.listening)
        self._inbox.append(received)
        if any(map(self._needs_an_answer, received.messages)):
            self._wake_worker()
        return self._transport.behind

    def _needs_an_answer(self, message: Message) -> bool:
        return bool(message.partials) or any(
            status.watermark == FINISHED or status.asked > self._table.asked[rank]
            for rank, status in message.statuses.items()
        )
