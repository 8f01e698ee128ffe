"""The first rank: it merges the entries of all, and is the only one that writes."""

import time
from collections import deque
from collections.abc import Iterable

import numpy as np

from asynclog.aggregation.summaries import Report
from asynclog.core.entries import Entries
from asynclog.core.names import Names
from asynclog.core.tasks import Barrier
from asynclog.distributed.job import Job
from asynclog.distributed.messages import FINISHED, Key, Message, Part, Result
from asynclog.distributed.rank import Member
from asynclog.distributed.step_buffer import Pool
from asynclog.distributed.summary_buffer import Gatherings
from asynclog.distributed.transport import Downlink
from asynclog.limits import MAX_STEP
from asynclog.runtime.diagnostics import Troubles

_FLUSH_GRACE_S = 2.0  # for the other ranks to flush too, though they need not


class Merger(Member):
    def __init__(self, link: Downlink, job: Job, names: Names, troubles: Troubles) -> None:
        super().__init__(job, names, troubles)
        self._link = link
        self._inbox: deque[Message] = deque()
        self._results: deque[Result] = deque()
        self._pool = Pool(job.world, job.rank_timeout, names, self._went_without)
        self._gatherings = Gatherings(
            job.world,
            job.rank_timeout,
            job.summary_timeout,
            names,
            job.name_ranks,
            self._went_without,
        )
        self._moved_at = time.monotonic()  # when another rank last had news
        self._heard_at = np.full(job.world, self._moved_at)
        self._gone = np.zeros(job.world, bool)
        self._listening = list(range(1, job.world))

    def exchange(
        self, entries: Entries, barrier: Barrier | None
    ) -> tuple[Entries, list[tuple[int, Report]], bool]:
        now = time.monotonic()
        pool = self._pool
        entries, self._mark = self._export(entries, barrier, now)
        pool.add(entries, now)
        pool.marks[0], self._heard_at[0] = self._mark, now
        for _ in range(len(self._inbox)):
            self._receive(self._inbox.popleft(), now)
        present = ~self._gone & (now - self._heard_at <= self._job.rank_timeout) & self._linked
        present[0] = True
        self._listening = np.flatnonzero(present)[1:].tolist()

        closing = barrier is not None and barrier.closes and self._may_close(barrier, now)
        flushing = barrier is not None and not barrier.closes and self._may_flush(now)
        points = pool.release(now, flushing, closing)
        reports: list[Report] = []
        if self._gatherings:
            out = ~present | (pool.marks == FINISHED) | closing
            bits = int.from_bytes(np.packbits(out, bitorder="little").tobytes(), "little")
            results, reports = self._gatherings.conclude(now, bits)
            self._resolve(results)
            self._results.extend(results)
            if results:
                self.hurry()

        if barrier is None or barrier.closes:
            settled = barrier is None or closing
        else:
            holding = pool.holds(self._mark) or self._gatherings.holds_unwritten(0)
            settled = flushing and not holding
        if closing and barrier is not None:
            self._stop_link(barrier)
        return points, [(MAX_STEP, report) for report in reports], settled

    def _send_part(self, key: Key, part: Part) -> None:
        self._gatherings.add(key, part, time.monotonic())

    def _receive(self, message: Message, now: float) -> None:
        self._pool.add(message.entries, now)
        for key, part in message.parts.items():
            self._gatherings.add(key, part, now)
        moved = bool(len(message.entries) or message.parts)
        if message.statuses:
            ranks = np.fromiter(message.statuses, np.int64)
            marks, _, gone = zip(*message.statuses.values(), strict=True)
            moved |= bool((self._pool.marks[ranks] != marks).any())
            self._pool.marks[ranks], self._gone[ranks], self._heard_at[ranks] = marks, gone, now
        if moved:
            self._moved_at = now
            self.progress += 1

    def _may_flush(self, now: float) -> bool:
        together = self._pool.all_flushed and self._pool.reached >= self._mark
        return together or now - self._barrier_since >= _FLUSH_GRACE_S

    def _may_close(self, barrier: Barrier, now: float) -> bool:
        """It leaves last, as it may host the store. But it waits only for ranks that get on."""
        since = self._barrier_since if barrier.hasty else max(self._moved_at, self._barrier_since)
        if self._listening and now - since <= self._job.rank_timeout and not barrier.overdue:
            return False
        if unfinished := np.flatnonzero(self._pool.marks != FINISHED).tolist():
            self._went_without(unfinished)
        return True

    def _went_without(self, ranks: Iterable[int]) -> None:
        self._troubles.fail_once(
            "missing ranks",
            f"{self._job.name_ranks(ranks)} did not report in time (rank_timeout is "
            f"{self._job.rank_timeout:g} s), so points are written from the ranks that did",
        )

    def _round(self) -> bool:
        if self._stopping:
            self._link.delete_keys()
            self._linked = False
            return False
        results = [self._results.popleft() for _ in range(len(self._results))]
        message = self._link.round(results, self._listening)
        self._inbox.append(message)
        if message.parts:
            self._wake_worker()
        return self._link.behind
