"""The first rank of a job: it merges the entries of all, and is the only one that writes."""

from collections import deque
from collections.abc import Callable, Iterable

import numpy as np

from asynclog.core.entries import Entries
from asynclog.core.names import Names
from asynclog.core.spans import Summary
from asynclog.core.tasks import Barrier
from asynclog.distributed.job import Job
from asynclog.distributed.messages import FINISHED, Key, Message, Share, SummaryResult
from asynclog.distributed.rank import Rank
from asynclog.distributed.step_buffer import StepBuffer
from asynclog.distributed.summary_buffer import SummaryBuffer
from asynclog.distributed.transport import CoordinatorTransport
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
        self._inbox: deque[Message] = deque()
        self._results: deque[SummaryResult] = deque()
        self._steps = StepBuffer(job.world, job.rank_timeout, names, self._went_without)
        self._summaries = SummaryBuffer(
            job.world,
            job.rank_timeout,
            job.summary_timeout,
            names,
            job.name_ranks,
            self._went_without,
        )
        self._moved_at = self._job.clock()  # when another rank last had news
        self._heard_at = np.full(job.world, self._moved_at)
        self._gone = np.zeros(job.world, bool)
        self._listening = list(range(1, job.world))  # the peers that are still heard from

    def exchange(
        self, entries: Entries, barrier: Barrier | None
    ) -> tuple[Entries, list[tuple[int, Summary]], bool]:
        now = self._job.clock()
        steps = self._steps
        entries, self._watermark = self._export(entries, barrier, now)
        steps.add(entries, now)
        steps.watermarks[0], self._heard_at[0] = self._watermark, now
        for _ in range(len(self._inbox)):
            self._receive(self._inbox.popleft(), now)
        present = ~self._gone & (now - self._heard_at <= self._job.rank_timeout) & self._connected
        present[0] = True
        self._listening = np.flatnonzero(present)[1:].tolist()

        closing = barrier is not None and barrier.closes and self._may_close(barrier, now)
        flushing = barrier is not None and not barrier.closes and self._may_flush(now)
        points = steps.release(now, flushing, closing)
        summaries: list[Summary] = []
        if self._summaries:
            ended = ~present | (steps.watermarks == FINISHED) | closing
            bits = int.from_bytes(np.packbits(ended, bitorder="little").tobytes(), "little")
            results, summaries = self._summaries.conclude(now, bits)
            self._resolve(results)
            self._results.extend(results)
            if results:
                self.hurry()

        if barrier is None or barrier.closes:
            settled = barrier is None or closing
        else:
            holding = steps.holds(self._watermark) or self._summaries.holds_unwritten(0)
            settled = flushing and not holding
        if closing and barrier is not None:
            self._disconnect(barrier)
        return points, [(MAX_STEP, summary) for summary in summaries], settled

    def _send_share(self, key: Key, share: Share) -> None:
        self._summaries.add(key, share, self._job.clock())

    def _receive(self, message: Message, now: float) -> None:
        self._steps.add(message.entries, now)
        for key, share in message.shares.items():
            self._summaries.add(key, share, now)
        moved = bool(len(message.entries) or message.shares)
        if message.statuses:
            ranks = np.fromiter(message.statuses, np.int64)
            watermarks, _, gone = zip(*message.statuses.values(), strict=True)
            moved |= bool((self._steps.watermarks[ranks] != watermarks).any())
            self._steps.watermarks[ranks] = watermarks
            self._gone[ranks], self._heard_at[ranks] = gone, now
        if moved:
            self._moved_at = now
            self.progress += 1

    def _may_flush(self, now: float) -> bool:
        together = self._steps.all_flushed and self._steps.reached >= self._watermark
        return together or now - self._barrier_since >= _FLUSH_GRACE_S

    def _may_close(self, barrier: Barrier, now: float) -> bool:
        """The coordinator leaves last, as it may host the store.

        It waits for as long as the peers make progress. After a failure it waits only for
        `rank_timeout`, since they may well train on.
        """
        since = self._barrier_since
        if barrier.close_reason is not None and not barrier.close_reason.is_failure:
            since = max(since, self._moved_at)
        if self._listening and now - since <= self._job.rank_timeout and not barrier.overdue:
            return False
        if unfinished := np.flatnonzero(self._steps.watermarks != FINISHED).tolist():
            self._went_without(unfinished)
        return True

    def _went_without(self, ranks: Iterable[int]) -> None:
        self._diagnostics.fail_once(
            "missing ranks",
            f"{self._job.name_ranks(ranks)} did not report in time (rank_timeout is "
            f"{self._job.rank_timeout:g} s), so points are written from the ranks that did",
        )

    def _round(self) -> bool:
        if self._stopping:
            self._transport.delete_keys()
            self._connected = False
            return False
        results = [self._results.popleft() for _ in range(len(self._results))]
        message = self._transport.round(results, self._listening)
        self._inbox.append(message)
        if message.shares:
            self._wake_worker()
        return self._transport.behind
