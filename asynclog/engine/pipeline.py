"""All the parts of one logger, put together, and the waiting for them: `flush` and `close`.

user's threads            worker                                  one sink_worker for each sink
recorder -> intake  ->  monitor, summaries -> ranks -> dispatcher  ->  sink_worker -> sink
"""

import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress

from asynclog.aggregation.monitor import Monitor, OnNonFinite
from asynclog.aggregation.summaries import Summaries, SummaryRequest
from asynclog.capture.plans import PlanCache
from asynclog.capture.queue import Intake
from asynclog.capture.recorder import Recorder
from asynclog.core.names import Names
from asynclog.core.tasks import Barrier
from asynclog.delivery.dispatcher import Dispatcher
from asynclog.delivery.sink_worker import SinkStats, SinkWorker
from asynclog.device import devices
from asynclog.device.ring import Ring
from asynclog.distributed.base import Ranks, SingleRank
from asynclog.engine.worker import Worker
from asynclog.errors import AsyncLogError
from asynclog.limits import DEFAULT_BACKLOG_BYTES, STALL_S
from asynclog.runtime import lifecycle
from asynclog.runtime.diagnostics import Diagnostics, warn
from asynclog.runtime.threads import BackgroundThread
from asynclog.sinks.base import Sink, SinkContext

_GRACE_S = 0.5  # past the deadline of `close`, for writing what the device did finish
_SHORTEST_POLL_S = 0.0005
_LONGEST_POLL_S = 0.05


class Pipeline:
    """Any thread may call any method."""

    def __init__(
        self,
        sinks: Sequence[Sink],
        *,
        every: int,
        reduce: Mapping[str, str] | None = None,
        resume_step: int | None = None,
        on_nonfinite: OnNonFinite = "ignore",
        strict: bool = False,
        backlog_bytes: int = DEFAULT_BACKLOG_BYTES,
        join_ranks: Callable[[Names, Diagnostics], Ranks] = lambda *_: SingleRank(),
    ) -> None:
        self.names = Names(reduce)
        self.diagnostics = Diagnostics(strict)
        self.ranks = join_ranks(self.names, self.diagnostics)
        self.monitor = Monitor(self.names, self.diagnostics, on_nonfinite, self.ranks.rank)
        self.summaries = Summaries(self.names, self.diagnostics)
        self._ring = Ring()
        self._intake = Intake(self._ring, self.diagnostics)
        self.recorder = Recorder(
            PlanCache(self.names, self._ring), self._intake, self.diagnostics, resume_step
        )
        self._complete: bool | None = None  # the outcome of `close`
        self._load_kernel_early()

        sinks = sinks if self.ranks.writes else []
        _open_all(sinks, SinkContext(resume_step, self.diagnostics.warn_once, self.drain))
        self._sink_workers = [
            SinkWorker(label, sink, backlog_bytes, self.diagnostics)
            for label, sink in zip(_labels(sinks), sinks, strict=True)
        ]
        windows = [
            (sink_worker, getattr(sink_worker.sink, "every", None) or every)
            for sink_worker in self._sink_workers
        ]
        dispatcher = Dispatcher(windows, self.names, self.diagnostics)
        self._worker = Worker(
            self.recorder,
            self._intake,
            self.monitor,
            self.summaries,
            self.ranks,
            dispatcher,
            self._sink_workers,
            self.diagnostics,
        )
        self.recorder.wake_worker = self._worker.wake
        self.recorder.unpark_worker = self._worker.unpark
        if strict:
            self.recorder.sinks_are_full = lambda: any(
                sink_worker.full for sink_worker in self._sink_workers
            )
        self.token = lifecycle.register(self)
        self.ranks.start(self._worker.wake)

    def stats(self) -> dict[str, SinkStats]:
        if self.recorder.orphaned:
            return {}
        return {sink_worker.label: sink_worker.stats() for sink_worker in self._sink_workers}

    def flush(self, timeout: float | None = None) -> bool:
        complete = self.drain(timeout)
        self.diagnostics.deliver()
        return complete

    def close(self, timeout: float | None = None) -> bool:
        complete = self._shut_down(timeout)
        try:
            self.diagnostics.deliver()
        finally:
            self.diagnostics.deliver_as_warnings()  # there is no later call to raise the others at
        return complete

    def close_quietly(self, failed: bool = False, process_ends: bool = False) -> None:
        """Close, and only warn of what `close` would raise."""
        self._shut_down(None, *(["terminate"] if process_ends else []), hasty=failed)
        self.diagnostics.deliver_as_warnings()

    def close_soon(self) -> None:
        """Close in the background. For finalizers, which may run on any thread, under any lock."""
        if not self.recorder.closed and not self.recorder.orphaned:
            lifecycle.register(self, self.token)  # the collector has cleared weak references
            self._worker.call_soon(self._start_closer)

    def drain(self, timeout: float | None = None) -> bool:
        """`flush` without raising."""
        if self.recorder.orphaned:
            return True
        if self._complete is not None:
            return self._complete
        self._refuse_own_threads()
        barrier = self.recorder.put_barrier(Barrier("flush"))
        if not self._reach_sinks(barrier, timeout):
            self._report_missing("flush", barrier)
            return False
        return self._lost_nothing()

    def orphan(self) -> None:
        self.recorder.orphan()

    def wait_for_summary(self, summary: SummaryRequest) -> None:
        """As long as the device takes, like `.item()`. The ranks keep a deadline of their own."""
        if self.recorder.orphaned and not summary.done.is_set():
            raise AsyncLogError("this logger belongs to another process, which has the summary")
        if not self._wait(summary.done, lambda: 1.0 if self._complete is None else 0.0):
            raise AsyncLogError("the logger was closed before this summary was complete")
        if summary.error is not None:
            raise AsyncLogError(summary.error)

    def _wait(self, done: threading.Event, patience: Callable[[], float]) -> bool:
        """Keep the worker turning until `done`, or until `patience` has no seconds left."""
        began = time.monotonic()
        while not done.is_set():
            self._worker.wake()
            self.ranks.hurry()
            left = patience()
            if left <= 0:
                return done.is_set()
            poll = min(max((time.monotonic() - began) / 20, _SHORTEST_POLL_S), _LONGEST_POLL_S)
            done.wait(min(poll, left))
        return True

    def _load_kernel_early(self) -> None:
        """Loading it waits for the device, which is better done here than in the loop."""
        device = devices.device_in_use()
        if device is not None:
            with suppress(RuntimeError):  # during a capture, or after a failure: `log` will tell
                self._ring.transfer(device)

    def _start_closer(self) -> None:
        with suppress(RuntimeError):  # no threads start at exit, which closes it anyway
            closer = BackgroundThread("closer")
            closer.wake(self.close_quietly)
            closer.stop()

    def _shut_down(self, timeout: float | None, *last_words: str, hasty: bool = False) -> bool:
        if self.recorder.orphaned:
            return True
        if self._complete is not None:
            return self._complete
        self._refuse_own_threads()
        barrier = self.recorder.put_barrier(Barrier("flush", "close", *last_words, hasty=hasty))
        in_time = self._reach_sinks(barrier, timeout)
        if not in_time:
            self._report_missing("close", barrier)
            if not barrier.passed.is_set():
                barrier.overdue = self._intake.skip_unfinished = True
                self._reach_sinks(barrier, _GRACE_S)
        for sink_worker in self._sink_workers:
            sink_worker.stop()
        if in_time:
            for thread in self._threads():
                thread.join(_GRACE_S)
            self._report_drops()
            if not self._intake.lost and not self._intake.queue:
                self._ring.release()
        self._complete = in_time and self._lost_nothing()
        lifecycle.unregister(self.token)
        return self._complete

    def _reach_sinks(self, barrier: Barrier, timeout: float | None) -> bool:
        def progress() -> object:
            if not barrier.passed.is_set():
                return self._intake.position, self.ranks.progress
            awaited = zip(self._sink_workers, barrier.marks, strict=True)
            return [sink_worker.progress for sink_worker, mark in awaited if not mark.is_set()]

        stall_s = STALL_S + self.ranks.extra_patience_s
        patience = _countdown(stall_s, progress) if timeout is None else _countdown(timeout)
        return self._wait(barrier.passed, patience) and all(
            self._wait(mark, patience) for mark in barrier.marks
        )

    def _lost_nothing(self) -> bool:
        dropped = any(
            sink_worker.stats()["dropped"] or sink_worker.failed_a_mark
            for sink_worker in self._sink_workers
        )
        return not (dropped or self._intake.lost or self._worker.failed or self.ranks.lost)

    def _report_missing(self, what: str, barrier: Barrier) -> None:
        missing = []
        if not barrier.passed.is_set():
            calls = sum(not isinstance(item, Barrier) for item in self._intake.queue.copy())
            missing.append(
                f"{calls:,} calls wait for the device"
                if calls or self.ranks.rank is None
                else "values wait for other ranks"
            )
        for index, sink_worker in enumerate(self._sink_workers):
            stats = sink_worker.stats()
            if stats["pending"] or (barrier.passed.is_set() and not barrier.marks[index].is_set()):
                error = f" (last error: {stats['last_error']!r})" if stats["last_error"] else ""
                missing.append(
                    f"{sink_worker.label} has {stats['pending']:,} values unwritten{error}"
                )
        message = f"{what}() reached its deadline: {'; '.join(missing) or 'a sink was slow'}"
        if self.diagnostics.strict:
            self.diagnostics.raise_later(AsyncLogError(message))
        else:
            warn(message)

    def _report_drops(self) -> None:
        for label, stats in self.stats().items():
            if stats["dropped"]:
                warn(f"{label} lacks {stats['dropped']:,} values, which were dropped")

    def _threads(self) -> list[BackgroundThread]:
        return [self._worker.thread, *(sink_worker.thread for sink_worker in self._sink_workers)]

    def _refuse_own_threads(self) -> None:
        if any(thread.is_current() for thread in self._threads()):
            raise AsyncLogError("a sink cannot flush or close its logger: it would wait for itself")


def _open_all(sinks: Sequence[Sink], context: SinkContext) -> None:
    with ExitStack() as opened:
        for sink in sinks:
            getattr(sink, "open", lambda _: None)(context)
            opened.callback(getattr(sink, "close", lambda: None))
        opened.pop_all()


def _labels(sinks: Sequence[Sink]) -> list[str]:
    seen: Counter[str] = Counter()
    labels = []
    for kind in (type(sink).__name__ for sink in sinks):
        seen[kind] += 1
        labels.append(kind if seen[kind] == 1 else f"{kind}-{seen[kind]}")
    return labels


def _countdown(
    seconds: float, progress: Callable[[], object] = lambda: None
) -> Callable[[], float]:
    """A function that tells the seconds left. They start again whenever `progress` changes."""
    seen, deadline = progress(), time.monotonic() + seconds

    def left() -> float:
        nonlocal seen, deadline
        if (now := progress()) != seen:
            seen, deadline = now, time.monotonic() + seconds
        return deadline - time.monotonic()

    return left
