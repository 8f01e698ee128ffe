"""Every rank keeps its status, waits for answers to its requests, and runs a store thread.

The worker never touches the store, so a store that hangs cannot hold up `log`.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable

from asynclog.core.entries import NO_STEP, Entries, join, names_in, separate_layers
from asynclog.core.metrics import Kind
from asynclog.core.names import Names
from asynclog.core.tasks import Barrier, Request, SummaryRequest, TotalsRequest
from asynclog.distributed.base import Ranks
from asynclog.distributed.job import Job
from asynclog.distributed.late_steps import StepMarker
from asynclog.distributed.messages import (
    FINISHED,
    MEMBERS,
    TOTALS,
    Answer,
    Key,
    PartialSummary,
    Status,
    group_size,
    merge_entries,
)
from asynclog.limits import RANK_TIMEOUT_S, ROUND_S
from asynclog.runtime.diagnostics import Diagnostics
from asynclog.runtime.threads import BackgroundThread

_HURRIED_ROUNDS_PER_S = 4_000  # of all ranks together, which is what the store has to serve
_SHORTEST_PAUSE_S = 0.005
_CATCHING_UP_PAUSE_S = 0.05
_STOPPING_S = 2.0
_LONGEST_USUAL_TICK_S = 1.0  # of the worker
_REFUSAL_WARNINGS = 5


class Rank(Ranks, ABC):
    """The worker owns a rank. `_round` runs on the store thread, and shares deques and flags."""

    keeps_worker_awake = True

    def __init__(
        self, job: Job, names: Names, diagnostics: Diagnostics, wake_worker: Callable[[], None]
    ) -> None:
        self.rank = job.global_ranks[job.index]
        self.writes = job.writes
        self.extra_patience_s = max(job.rank_timeout - RANK_TIMEOUT_S, 0.0)
        self._job = job
        self._names = names
        self._diagnostics = diagnostics
        self._wake_worker = wake_worker
        self._time = 0.0
        self._read_at = job.clock()
        self._longest_tick_s = max(job.rank_timeout / 8, _LONGEST_USUAL_TICK_S)
        self._status = Status()
        self._refused: set[str] = set()  # the names that have had a warning
        self._marker = StepMarker()
        self._requests: dict[Key, tuple[Request, float]] = {}  # with the time of asking
        self._asked, self._asked_at = 0, NO_STEP  # these three go into the next status
        self._asked_for: str | None = None
        self._local_summaries = 0
        self._barrier: Barrier | None = None
        self._barrier_since = 0.0
        self._connected = True  # the store thread still makes rounds
        self._stopping = False
        self._thread = BackgroundThread("ranks")

    def start(self) -> None:
        self._thread.wake(self._run_rounds)
        self._wake_worker()

    def hurry(self) -> None:
        if self._connected:
            self._thread.wake(self._run_rounds)

    def summarize(self, request: SummaryRequest) -> None:
        entries = self._with_rank(request.span.entries)
        entries["step"] = NO_STEP  # tells `combine` that each entry covers a whole epoch
        key, name, own = request.key, request.span.name, 1 << self._job.index
        partial = PartialSummary(
            entries, name, request.order, request.step, request.time, own, local=key is None
        )
        if key is not None:
            self._requests[key] = request, self._now()
            self._send_partial(key, partial)
            return
        request.resolve(entries)
        # A final request has no step if an exception ended its epoch: tell the coordinator.
        if request.step is not None or request.final:
            self._local_summaries += 1
            self._send_partial((self._job.index, self._local_summaries), partial)

    def find_totals(self, request: TotalsRequest, own: Entries) -> None:
        """The request travels in the next status, and so arrives after all earlier counts."""
        self._asked, self._asked_for = self._asked + 1, request.counter
        self._asked_at = request.highest_step
        self._requests[TOTALS, self._asked] = request, self._now()

    def forget_counts(self) -> None:
        self._status = self._status._replace(counted={})

    @abstractmethod
    def _send_partial(self, key: Key, partial: PartialSummary) -> None: ...

    @abstractmethod
    def _round(self) -> bool:
        """Talk to the store once. Return whether the next round should come soon."""

    def _now(self) -> float:
        """Return the time for deadlines, which hardly moves while this process is frozen.

        The other ranks cannot be heard meanwhile, and may well have been frozen too.
        """
        read_at = self._job.clock()
        self._time += min(read_at - self._read_at, self._longest_tick_s)
        self._read_at = read_at
        return self._time

    def _prepare(self, entries: Entries, barrier: Barrier | None, now: float) -> Entries:
        """Update the status, and return this rank's entries with the watermarks they wait for."""
        status = self._status
        watermark, failed_at = status.watermark, status.failed_at
        if len(entries):
            # A watch's entries wait for no watermark, as the watch matches them itself.
            entries, layers = separate_layers(self._with_rank(entries), self._names)
            if len(entries):
                self._marker.mark(entries)
                watermark = 2 * self._marker.highest_step
                status = self._with_counts(status, entries)
            entries = merge_entries([entries, layers], self._names)
        if barrier is not None:
            if barrier is not self._barrier:
                self._barrier, self._barrier_since = barrier, now
            reason = barrier.close_reason
            if reason is not None and watermark != FINISHED:
                failed_at = watermark if reason.is_failure or barrier.overdue else FINISHED
            watermark = FINISHED if barrier.closes else watermark | 1  # odd: it has flushed
        self._status = status._replace(
            watermark=watermark,
            failed_at=failed_at,
            asked=self._asked,
            asked_for=self._asked_for,
            asked_at=self._asked_at,
        )
        return entries

    def _with_counts(self, status: Status, entries: Entries) -> Status:
        if status.first_step == NO_STEP:
            status = status._replace(first_step=entries["step"].item(0))
        if Kind.COUNT not in self._names.kinds:
            return status
        counted = dict(status.counted)
        for id in names_in(entries["name"][self._names.is_count[entries["name"]]]):
            name, steps = self._names.metrics[id].source, entries["step"][entries["name"] == id]
            last, (before, calls) = steps.item(-1), counted.get(name, (NO_STEP, 0))
            counted[name] = last, int((steps == last).sum()) + (calls if last == before else 0)
        return status._replace(counted=counted)

    def _with_rank(self, entries: Entries) -> Entries:
        """Return a copy of the entries that says which rank they are from."""
        entries = join([entries])
        entries["rank"] = self._job.index
        entries[MEMBERS] = 1 << self._job.index % group_size(self._job.world)
        return entries

    def _resolve(self, answers: Iterable[Answer]) -> None:
        for key, entries, error, highest_step in answers:
            for own in self._answered_by(key):
                request, _ = self._requests.pop(own)
                if isinstance(request, TotalsRequest):
                    request.highest_step = highest_step
                request.resolve(entries, error)

    def _answered_by(self, key: Key) -> list[Key]:
        if key[0] is not TOTALS:
            return [key] if key in self._requests else []
        last = key[1 + self._job.index]
        return [own for own in self._requests if own[0] is TOTALS and own[1] <= last]

    def _warn_of_refusal(self, name: str, message: str) -> None:
        if len(self._refused) < _REFUSAL_WARNINGS:  # past the limit of names, every name is refused
            self._refused.add(name)
            self._diagnostics.fail_once(("refused", name), message)

    def _disconnect(self, barrier: Barrier) -> None:
        self._stopping = True
        self.hurry()
        self._thread.join(0 if barrier.overdue else _STOPPING_S)

    def _run_rounds(self) -> None:
        pause = max(_SHORTEST_PAUSE_S, self._job.world / _HURRIED_ROUNDS_PER_S)
        try:
            while self._connected:
                behind = self._round()
                time.sleep(pause)
                if self._connected and not self._stopping:
                    self._thread.nap(_CATCHING_UP_PAUSE_S if behind else max(ROUND_S - pause, 0))
        except Exception as error:
            self._connected = False
            self._diagnostics.fail_once(
                "store",
                f"rank {self.rank} lost its connection to the other ranks "
                f"({str(error).partition(chr(10))[0]}), so their values no longer combine",
                error,
            )
        finally:
            self._thread.stop()
