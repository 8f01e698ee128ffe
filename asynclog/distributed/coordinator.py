"""The first rank of a job: it merges the entries of all, and is the only one that writes."""

from collections import deque
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from asynclog.core.entries import Entries, join, separate_layers
from asynclog.core.names import Names
from asynclog.core.spans import Summary
from asynclog.core.tasks import Barrier
from asynclog.distributed.gaps import Gaps, keys_of
from asynclog.distributed.job import Job
from asynclog.distributed.messages import (
    FINISHED,
    Key,
    Message,
    Refusal,
    Share,
    SummaryResult,
    Verdict,
)
from asynclog.distributed.missing import MissingRanks, Why
from asynclog.distributed.rank import Rank
from asynclog.distributed.roster import Roster
from asynclog.distributed.step_buffer import StepBuffer
from asynclog.distributed.summary_buffer import SummaryBuffer
from asynclog.distributed.total_buffer import TotalBuffer
from asynclog.distributed.transport import CoordinatorTransport, Mail
from asynclog.distributed.tree import as_bits, ranks_in, senders
from asynclog.limits import MAX_STEP
from asynclog.runtime.diagnostics import Diagnostics

_FLUSH_GRACE_S = 2.0  # for the other ranks to flush too, though they need not


class Coordinator(Rank):
    def __init__(
        self,
        transport: CoordinatorTransport,
        job: Job,
        names: Names,
        diagnostics: Diagnostics,
        wake_worker: Callable[[], None],
    ) -> None:
        super().__init__(job, names, diagnostics, wake_worker)
        self._transport = transport
        self._inbox: deque[Mail] = deque()
        self._results: deque[SummaryResult] = deque()
        self._roster = Roster(job.world, job.rank_timeout)
        self._gaps = Gaps()
        self._missing = MissingRanks(job, diagnostics)
        self._steps = StepBuffer(
            self._roster.watermarks, job.rank_timeout, names, self._gaps, self._went_back_alone
        )
        self._summaries = SummaryBuffer(job, names, self._missing)
        self._totals = TotalBuffer(job, self._roster, names, diagnostics)
        self._moved_at = 0.0  # when another rank last had news
        self._left_out = 0  # a bit for each rank that has had values discarded
        self._verdict = Verdict()
        self._listening = list(range(1, job.world))  # the peers that are still heard from

    def exchange(
        self, entries: Entries, barrier: Barrier | None
    ) -> tuple[Entries, list[tuple[int, Summary]], bool]:
        now, roster = self._now(), self._roster
        layers = self._collect(self._export(entries, barrier, now), now)
        silent = roster.silent(now) | (not self._connected)
        silent[0] = False
        self._listening = np.flatnonzero(~(silent | roster.gone))[1:].tolist()

        closing = barrier is not None and barrier.closes and self._may_close(barrier, now)
        flushing = barrier is not None and not barrier.closes and self._may_flush(now)
        finished = roster.finished
        absent = ((silent | closing) & ~finished) | roster.failed
        points = self._steps.release(now, flushing, closing, bool(absent.any()))
        summaries = self._conclude(now, absent | finished)
        self._account(absent, closing)
        self._missing.warn(now, closing)

        if barrier is None or barrier.closes:
            settled = barrier is None or closing
        else:
            holding = self._steps.holds(self._barrier_since) or self._summaries.holds_unwritten(0)
            settled = flushing and not holding
        if closing and barrier is not None:
            self._disconnect(barrier)
        if len(layers):
            points = join((points, layers))
        return points, [(MAX_STEP, summary) for summary in summaries], settled

    def forget_counts(self) -> None:
        super().forget_counts()
        self._totals.forget()

    def _send_share(self, key: Key, share: Share) -> None:
        self._summaries.add(key, share, self._now())

    def _collect(self, own: Entries, now: float) -> Entries:
        """Put this rank's entries, and all that the others have sent, into the buffers.

        Gives back those of the watches.
        """
        roster, parts = self._roster, [own]
        roster.update({0: self._status})
        for _ in range(len(self._inbox)):
            mail = self._inbox.popleft()
            roster.heard_at[mail.heard], roster.gone[mail.gone] = now, True
            for message in mail.messages:
                self._receive(message, now)
                parts.append(message.entries)
        entries, layers = separate_layers(join(parts), self._names)
        self._totals.add(entries)
        if len(entries) and len(too_late := self._steps.add(entries, now)):
            ranks = senders(too_late, self._job.world)
            self._left_out |= ranks
            self._gaps.add(keys_of(too_late))
            self._missing.note(ranks, Why.LATE)
        return layers

    def _receive(self, message: Message, now: float) -> None:
        self._roster.update(message.statuses)
        for key, share in message.shares.items():
            self._summaries.add(key, share, now)
        for refusal in message.refusals:
            self._refuse(refusal)
        if message.statuses or message.more:
            self._moved_at = now
            self.progress += 1

    def _refuse(self, refusal: Refusal) -> None:
        name, reason, entries = refusal
        ranks = senders(entries, self._job.world)
        self._left_out |= ranks
        self._gaps.add(entries["step"] ^ hash(name))
        self._warn_of_refusal(
            name, f"the values of {self._job.name_ranks(ranks_in(ranks))} are not written: {reason}"
        )

    def _went_back_alone(self, name: str) -> None:
        self._diagnostics.fail_once(
            "went back alone",
            f"{name!r} went back to an earlier step on only some ranks, so its new point there "
            "lacks the others: use a step that only rises, or another name",
        )

    def _conclude(self, now: float, ended: NDArray[np.bool_]) -> list[Summary]:
        results, summaries = self._summaries.conclude(now, as_bits(ended))
        results += self._totals.conclude(now, ended)
        self._resolve(results)
        self._results.extend(results)
        if results:
            self.hurry()
        return summaries

    def _account(self, absent: NDArray[np.bool_], closing: bool) -> None:
        """Count the incomplete points, and note the ranks that they lack."""
        roster, missing = self._roster, self._missing
        finished, steps = as_bits(roster.finished), roster.steps
        if closing:
            steps -= ~roster.finished  # a rank that has not closed may have more for its last step
        lacked = as_bits(self._gaps.review(steps, absent))
        lacked |= self._summaries.review(finished & ~as_bits(roster.failed), as_bits(absent))
        if dropped := int(roster.dropped.sum()):
            missing.note(as_bits(roster.dropped > 0), Why.DROPPED)
        missing.note(lacked & finished, Why.FAILED)
        if closing and not roster.finished.all():
            missing.note(as_bits(~roster.finished), Why.UNCLOSED)
            self.lost = True
        missing.note(lacked, Why.LATE)
        self.incomplete = self._gaps.count + self._summaries.incomplete + dropped

        verdict = Verdict(finished, self._left_out | self._summaries.left_out)
        if verdict != self._verdict:
            self._verdict = verdict
            self.hurry()

    def _may_flush(self, now: float) -> bool:
        watermarks = self._roster.watermarks
        together = (watermarks % 2 == 1).all() and watermarks.min() >= self._status.watermark
        return bool(together) or now - self._barrier_since >= _FLUSH_GRACE_S

    def _may_close(self, barrier: Barrier, now: float) -> bool:
        """The coordinator leaves last, as it may host the store.

        It waits for as long as the peers make progress. After a failure it waits only for
        `rank_timeout`, since they may well train on, and not at all for those that are silent.
        """
        since, awaited = self._barrier_since, bool(self._listening)
        if barrier.close_reason is not None and not barrier.close_reason.is_failure:
            since = max(since, self._moved_at)
            awaited |= self._connected and not self._roster.finished.all()
        return not awaited or now - since > self._job.rank_timeout or barrier.overdue

    def _round(self) -> bool:
        if self._stopping:
            self._transport.delete_keys()
            self._connected = False
            return False
        results = [self._results.popleft() for _ in range(len(self._results))]
        mail = self._transport.round(results, self._verdict, self._listening)
        self._inbox.append(mail)
        if any(map(self._awaits_an_answer, mail.messages)):
            self._wake_worker()
        return self._transport.behind

    def _awaits_an_answer(self, message: Message) -> bool:
        return bool(message.shares) or any(
            status.watermark == FINISHED or status.asked > self._roster.asked[rank]
            for rank, status in message.statuses.items()
        )
