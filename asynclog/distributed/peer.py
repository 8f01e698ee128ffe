"""A peer is any rank but the first. It sends its entries on, and writes nothing."""

from collections import deque
from collections.abc import Callable

from asynclog.core.entries import NO_ENTRIES, Entries
from asynclog.core.names import Names
from asynclog.core.tasks import Barrier
from asynclog.distributed.base import Exchanged
from asynclog.distributed.job import Job
from asynclog.distributed.messages import Answer, Key, Message, PartialSummary, Refusal
from asynclog.distributed.rank import Rank
from asynclog.distributed.transport import PeerTransport
from asynclog.runtime.diagnostics import Diagnostics

_MAX_QUEUED_ENTRIES = 2**22  # 256 MiB


class Peer(Rank):
    def __init__(
        self, job: Job, names: Names, diagnostics: Diagnostics, wake_worker: Callable[[], None]
    ) -> None:
        self._transport = PeerTransport(job, names)  # first: a failure must leave no thread
        super().__init__(job, names, diagnostics, wake_worker)
        self._send_queue: deque[Message] = deque()  # from the worker to the store thread
        self._answers: deque[Answer] = deque()  # from the store thread to the worker
        self._heartbeat = 0  # the coordinator's, as the worker last saw it
        self._heard_at = 0.0
        self._waiting_since = 0.0  # when the queue of undelivered messages stopped being empty
        self._leaving = False

    def exchange(self, entries: Entries, barrier: Barrier | None) -> Exchanged:
        now, before = self._now(), self._status
        entries = self._prepare(entries, barrier, now)
        if len(entries) or self._status != before:
            self._queue(Message(entries))
        self._resolve(self._answers.popleft() for _ in range(len(self._answers)))
        if self._heartbeat != self._transport.heartbeat:
            self._heartbeat, self._heard_at = self._transport.heartbeat, now
        cut_off = not self._connected or now - self._heard_at > self._job.rank_timeout
        self._expire_requests(now, cut_off)

        # A flush ends when the coordinator has all values. A close also waits for the receipt.
        closes = barrier is not None and barrier.closes
        receipt, own = self._transport.receipt, 1 << self._job.index
        finished, left_out = bool(receipt.finished & own), bool(receipt.left_out & own)
        done = finished if closes else not self._undelivered
        waited_long = cut_off and now - self._waiting_since > self._job.rank_timeout
        stuck = not done and (waited_long or not self._connected)
        self._warn(stuck, left_out)
        giving_up = stuck or (barrier is not None and barrier.overdue)
        self.lost = left_out or bool(self._status.dropped) or (giving_up and not done)
        if barrier is None or not closes:
            return NO_ENTRIES, [], barrier is None or done or giving_up

        # Stay for the summaries, so that they can still be read after closing.
        staying = self._requests and now - self._barrier_since < self._job.rank_timeout
        self._leaving = done and not staying
        # The store thread disconnects after the final message, and that sets `cut_off`.
        settled = giving_up or (self._leaving and cut_off)
        if settled:
            self._disconnect(barrier)
        return NO_ENTRIES, [], settled

    @property
    def _undelivered(self) -> int:
        return self._status.queued - self._transport.delivered.queued

    def _send_partial(self, key: Key, partial: PartialSummary) -> None:
        self._queue(Message(partials={key: partial}))

    def _queue(self, message: Message) -> None:
        status = self._status
        if not self._undelivered:
            self._waiting_since = self._now()
        if len(message.entries) and (
            self._undelivered > _MAX_QUEUED_ENTRIES or not self._connected
        ):
            status = status._replace(dropped=status.dropped + len(message.entries))
            message.entries = NO_ENTRIES
            self._diagnostics.fail_once(
                "send queue", f"rank {self.rank} cannot pass its values on, and is dropping them"
            )
        self._status = status._replace(queued=status.queued + len(message.entries) + 1)
        message.statuses[self._job.index] = self._status
        if self._connected:
            self._send_queue.append(message)

    def _warn(self, stuck: bool, left_out: bool) -> None:
        if stuck:
            self._diagnostics.fail_once(
                "first rank",
                f"{self._job.name_ranks([0])}, which writes, does not answer, so the values of "
                f"rank {self.rank} are not being written",
            )
        if left_out:
            self._diagnostics.fail_once(
                "left out",
                f"some values of rank {self.rank} are not written: "
                f"{self._job.name_ranks([0])}, which writes, has a warning that says why",
            )

    def _expire_requests(self, now: float, cut_off: bool) -> None:
        job = self._job
        patience = job.rank_timeout + (0 if cut_off else job.summary_timeout)
        for key in [key for key, (_, since) in self._requests.items() if now - since > patience]:
            request, _ = self._requests.pop(key)
            error = f"the {request.what} lacks {job.name_ranks([0])}, which does not answer"
            request.resolve(error=error)

    def _round(self) -> bool:
        if self._stopping:
            self._connected = False
            return False
        transport = self._transport
        delivered = transport.delivered
        refusals: list[Refusal] = []
        answers = transport.round(self._send_queue, self._leaving, refusals)
        for name, reason, _ in refusals:
            self._warn_of_refusal(name, f"a summary on rank {self.rank} lacks a name: {reason}")
        self._answers.extend(answers)
        self.progress += transport.delivered != delivered
        self._connected = not transport.has_left
        if answers:
            self._wake_worker()
        return transport.behind
