"""Every rank but the first: it sends its entries on, and writes nothing."""

from collections import deque
from collections.abc import Callable

from asynclog.core.entries import NO_ENTRIES, Entries
from asynclog.core.names import Names
from asynclog.core.spans import Summary
from asynclog.core.tasks import Barrier
from asynclog.distributed.job import Job
from asynclog.distributed.messages import Key, Message, Share, SummaryResult
from asynclog.distributed.rank import Rank
from asynclog.distributed.transport import PeerTransport
from asynclog.runtime.diagnostics import Diagnostics

_MAX_OUTBOX_ENTRIES = 2**22  # 256 MiB


class Peer(Rank):
    def __init__(
        self,
        transport: PeerTransport,
        job: Job,
        names: Names,
        diagnostics: Diagnostics,
        wake_worker: Callable[[], None],
    ) -> None:
        super().__init__(job, names, diagnostics, wake_worker)
        self._transport = transport
        self._outbox: deque[Message] = deque()
        self._results: deque[SummaryResult] = deque()
        self._queued = 0  # counts the messages and watermarks that the worker has queued
        self._sent = 0  # how many of those are in the store
        self._waiting_since = 0.0  # since when the two have differed
        self._leaving = False

    def exchange(
        self, entries: Entries, barrier: Barrier | None
    ) -> tuple[Entries, list[tuple[int, Summary]], bool]:
        now = self._job.clock()
        entries, watermark = self._export(entries, barrier, now)
        if len(entries) or watermark != self._watermark:
            self._queue(Message(entries), watermark)
        self._resolve(self._results.popleft() for _ in range(len(self._results)))
        cut_off = not self._connected or now - self._transport.heard_at > self._job.rank_timeout
        self._expire_requests(now, cut_off)

        waited_long = cut_off and now - self._waiting_since > self._job.rank_timeout
        stuck = (not self._connected or waited_long) and self._sent < self._queued
        if stuck:
            self._diagnostics.fail_once(
                "first rank",
                f"{self._job.name_ranks([0])}, which writes, does not answer, so the values of "
                f"rank {self.rank} are not being written",
            )
        if barrier is None:
            return NO_ENTRIES, [], True
        giving_up = stuck or barrier.overdue
        self.lost |= giving_up
        if barrier.closes and not self._leaving:
            # Stay for the summaries, so that they can still be read after closing.
            staying = self._requests and now - self._barrier_since < self._job.rank_timeout
            if staying and not giving_up:
                return NO_ENTRIES, [], False
            self._queue(Message(), watermark)
            self._leaving = True
        # A flush is over once all is in the store. A close also waits for the last round to end.
        has_left = not self._connected
        settled = giving_up or (self._sent == self._queued and (has_left or not barrier.closes))
        if settled and barrier.closes:
            self._disconnect(barrier)
        return NO_ENTRIES, [], settled

    def _send_share(self, key: Key, share: Share) -> None:
        self._queue(Message(shares={key: share}), self._watermark)

    def _queue(self, message: Message, watermark: int) -> None:
        if self._sent == self._queued:
            self._waiting_since = self._job.clock()
        waiting = sum(len(each.entries) + 1 for each in self._outbox.copy())
        if waiting > _MAX_OUTBOX_ENTRIES or not self._connected:
            self.lost = True
            self._diagnostics.fail_once(
                "outbox", f"rank {self.rank} cannot pass its values on, and is dropping them"
            )
        else:
            self._outbox.append(message)
        self._watermark = watermark  # the order of these writes matters: see `_round`
        self._queued += 1

    def _expire_requests(self, now: float, cut_off: bool) -> None:
        job = self._job
        patience = job.rank_timeout + (0 if cut_off else job.summary_timeout)
        error = f"the summary lacks {job.name_ranks([0])}, which does not answer"
        expired = [key for key, (_, since) in self._requests.items() if now - since > patience]
        self._resolve(SummaryResult(key, NO_ENTRIES, error) for key in expired)

    def _round(self) -> bool:
        if self._stopping:
            self._connected = False
            return False
        # The worker writes the outbox, then the watermark, then these two. Reading them in reverse
        # means that we never report progress for entries that were not sent.
        leaving, queued = self._leaving, self._queued
        results, all_sent = self._transport.round(self._outbox, self._watermark, leaving)
        self._results.extend(results)
        if all_sent:
            self.progress += self._sent != queued
            self._sent = queued
            self._connected = not leaving
        if results:
            self._wake_worker()
        return self._transport.behind
