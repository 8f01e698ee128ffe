"""All the parts of one logger, put together, and the waiting for them: `flush` and `close`."""

import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial

from asynclog.aggregation.monitor import Monitor, OnNonFinite
from asynclog.aggregation.summaries import Summaries
from asynclog.capture.backpressure import Backpressure
from asynclog.capture.plan_cache import PlanCache
from asynclog.capture.queue import CallQueue
from asynclog.capture.reader import QueueReader
from asynclog.capture.recorder import Recorder
from asynclog.core.flag import Flag
from asynclog.core.names import Names
from asynclog.core.state import CloseReason, Outcome, State
from asynclog.core.tasks import Barrier, FunctionTask, SummaryRequest
from asynclog.delivery import SinkStats
from asynclog.delivery.disk import Disk
from asynclog.delivery.dispatcher import Dispatcher
from asynclog.delivery.opening import opening, start_workers
from asynclog.delivery.sink_worker import SinkWorker
from asynclog.device import devices, pinned
from asynclog.device.ring import Ring
from asynclog.distributed import Job, join_job
from asynclog.engine import reports
from asynclog.engine.loop import RecordedLoop
from asynclog.engine.outcome import Ending
from asynclog.engine.waiting import SecondsLeft, countdown, earliest, wait
from asynclog.engine.worker import Worker
from asynclog.errors import AsyncLogError
from asynclog.limits import (
    DEFAULT_BACKLOG_BYTES,
    DEFAULT_SPILL_BYTES,
    DEFAULT_SPILL_DIR,
    SIGTERM_LEAST_S,
    SIGTERM_STALL_S,
    SIGTERM_TOTAL_S,
    STALL_S,
)
from asynclog.runtime import lifecycle, sigterm
from asynclog.runtime.diagnostics import Diagnostics
from asynclog.runtime.threads import BackgroundThread
from asynclog.sinks.base import Sink, SinkContext

_GRACE_S = 0.5  # past the deadline of `close`, for writing what the device did finish
_HANDOVER_S = 10.0  # past it, for the worker to pass on what it has, so that it can be saved
_SAVED_BYTES_PER_S = 30 * 2**20  # of a backlog, roughly
_LAST_TRY_S = 2.0  # past the default deadline, for the sinks' own `close`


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
        spill_dir: str | os.PathLike[str] | None = None,
        spill_bytes: int = DEFAULT_SPILL_BYTES,
        is_stand_in: bool = False,
        takes_wandb_objects: bool = True,
        job: Job | None = None,
    ) -> None:
        self.names = names = Names(reduce)
        self.diagnostics = diagnostics = Diagnostics(strict)
        self._nothing_lost = True  # what `close` found
        self._ending = Ending()
        if not isinstance(spill_dir, str | os.PathLike | None):
            raise TypeError(f"spill_dir must be a path, not {spill_dir!r:.80}")
        if "://" in (spill_path := os.fspath(spill_dir or DEFAULT_SPILL_DIR)):
            raise ValueError(f"spill_dir must be a local directory, not {spill_path!r}")

        self._ring = Ring()
        self._queue = CallQueue(diagnostics, self._unpark_worker)
        self._reader = QueueReader(self._queue, self._ring, diagnostics)
        self.recorder = Recorder(
            self._queue,
            Backpressure(self._queue, self._reader, self._must_wait_for_sinks, self._wake_worker),
            PlanCache(names, self._ring),
            diagnostics,
            first_step=resume_step,
            takes_wandb_objects=takes_wandb_objects,
        )
        self._load_kernel_early()

        sinks = sinks if job is None or job.writes else []
        loop = RecordedLoop(self.recorder, names, diagnostics, self._catch_up, job is not None)
        self._loop = loop
        context = SinkContext(resume_step, diagnostics.warn_once, self.drain, loop)
        with opening(sinks, context) as bindings:
            self.ranks = join_job(job, names, diagnostics, self._wake_worker)
        self._disk = Disk(spill_path, spill_bytes)
        self._sink_workers = start_workers(
            bindings, backlog_bytes, self._disk, diagnostics, is_stand_in
        )
        clock = time.monotonic if job is None else job.clock
        self._dispatcher = Dispatcher(self._sink_workers, every, names, diagnostics, clock)

        self.monitor = Monitor(names, diagnostics, on_nonfinite, self.ranks.rank)
        self.summaries = Summaries(names, diagnostics)
        self._worker = Worker(
            self._queue,
            self._reader,
            self.monitor,
            self.summaries,
            self.ranks,
            self._dispatcher,
            diagnostics,
        )
        self.token = lifecycle.register(self)
        self.ranks.start()

    @property
    def state(self) -> State:
        return self._queue.state

    def stats(self) -> dict[str, SinkStats]:
        if self.state is State.ORPHANED:
            return {}
        return {each.label: each.stats(self.ranks.incomplete) for each in self._sink_workers}

    def flush(self, timeout: float | None = None) -> bool:
        complete = self.drain(timeout)
        self.diagnostics.run_deferred()
        return complete

    def drain(self, timeout: float | None = None) -> bool:
        """`flush`, but it leaves deferred errors for the user's next call."""
        if self._has_no_threads():
            return self._nothing_lost
        barrier = self._put_barrier(Barrier())
        if not self._reach_sinks(barrier, timeout):
            late = {each: reports.unwritten(each) for each in self._late_sinks(barrier)}
            self._report(reports.deadline("flush()", self._missing_ahead_of_sinks(barrier), late))
            return False
        return self._lost_nothing()

    def drain_or_save(self) -> None:
        """For when the process may end at any moment, or may go on."""
        if not self._has_no_threads():
            self._reach_sinks(barrier := self._put_barrier(Barrier()), None)
            late = self._late_sinks(barrier)
            for each in self._sink_workers:
                if each in late or each.backlog.counts.pending:
                    each.rescue.save_copy()
                    self.diagnostics.warn(
                        reports.with_advice(reports.unwritten(each), each).rstrip()
                    )

    def close(
        self, reason: CloseReason, timeout: float | None = None, outcome: Outcome | None = None
    ) -> bool:
        """Write what is left, and end the threads. Tells whether all that was logged has arrived.

        Only a close that was REQUESTED raises deferred errors. The others warn of them, as raising
        would hide the user's own exception, or find nobody to catch it.
        """
        if not self._has_no_threads():
            outcome = outcome or self._ending.outcome(at_exit=reason is CloseReason.EXIT)
            self._loop.outcome = self._loop.outcome or outcome
            is_cut_short = outcome != "finished" and not reason.is_failure
            barrier = self._put_barrier(Barrier(CloseReason.EXCEPTION if is_cut_short else reason))
            self._nothing_lost = self._shut_down(barrier, timeout)
            self._queue.state = State.CLOSED
            lifecycle.unregister(self.token)
            if reason is CloseReason.REQUESTED and not is_cut_short:  # so on a thread of the user's
                pinned.release_spare()
        try:
            if reason is CloseReason.REQUESTED:
                self.diagnostics.run_deferred()
        finally:
            self.diagnostics.run_deferred_as_warnings()  # there is no later call to raise them at
        return self._nothing_lost

    def close_in_background(self, is_too_late: Callable[[], bool] = sys.is_finalizing) -> None:
        """For a finalizer, which may run on any thread, under any lock, or with globals gone."""
        if not is_too_late() and self.state is State.OPEN:
            lifecycle.register(self, self.token)  # the collector has cleared weak references
            self._queue.submit_urgent(FunctionTask(self._start_closer))
            self._worker.wake()

    def orphan(self) -> None:
        """In a copy in another process, which must not write, wait or raise the parent's errors."""
        self._nothing_lost = True
        self._queue.orphan()
        self.diagnostics.deferred.clear()

    def wait_for_summary(self, request: SummaryRequest) -> None:
        """As long as the device takes, like `.item()`. The ranks keep a deadline of their own."""
        if self.state is State.ORPHANED and not request.done.is_set():
            raise AsyncLogError("this logger belongs to another process, which has the summary")
        if not self._wait(request.done, lambda: 0.0 if self.state is State.CLOSED else 1.0):
            raise AsyncLogError("the logger was closed before this summary was complete")
        if request.error is not None:
            raise AsyncLogError(request.error)

    # Capture and the ranks need the worker and the dispatcher, which are made after them. So they
    # are given these three methods instead.

    def _wake_worker(self) -> None:
        self._worker.wake()

    def _unpark_worker(self) -> None:
        self._worker.unpark()

    def _must_wait_for_sinks(self) -> bool:
        """Not while an error is deferred: the call must go on, to raise it."""
        return self._dispatcher.needs_backpressure and not self.diagnostics.deferred

    def _catch_up(self, wanted: Sequence[int] = ()) -> None:
        if not self._has_no_threads():
            self._reach_sinks(self._put_barrier(Barrier(ends_windows=False, wanted=wanted)), None)

    def _load_kernel_early(self) -> None:
        """Loading it waits for the device, which is better done here than in the loop."""
        device = devices.device_in_use()
        if device is not None:
            with suppress(RuntimeError):  # during a capture, or after a failure: `log` will tell
                self._ring.transfer(device)

    def _has_no_threads(self) -> bool:
        return self.state in (State.CLOSED, State.ORPHANED)

    def _start_closer(self) -> None:
        """Closing waits for the worker, which runs this, so it needs a thread of its own."""
        with suppress(RuntimeError):  # no thread can start at exit, which closes the logger anyway
            closer = BackgroundThread("closer")
            closer.wake(partial(self.close, CloseReason.COLLECTED))
            closer.stop()

    def _shut_down(self, barrier: Barrier, timeout: float | None) -> bool:
        """If this is interrupted, the next `close` goes through it again."""
        self._reach_sinks(barrier, timeout)
        ahead_of_sinks = self._missing_ahead_of_sinks(barrier)
        if not barrier.passed.is_set():
            barrier.overdue = self._reader.skip_unfinished = True
            has_passed = self._wait(barrier.passed, countdown(_HANDOVER_S))
            self._reach_sinks(barrier, None if has_passed and timeout is None else _GRACE_S)
            if has_passed and not self._reader.lost and self.ranks.rank is None:
                ahead_of_sinks = None
        late = {each: reports.unwritten(each) for each in self._late_sinks(barrier)}
        in_time = not ahead_of_sinks and not late
        for each in self._sink_workers:
            each.stop()
        grace = countdown(_LAST_TRY_S if timeout is None else _GRACE_S)
        for thread in self._threads():
            thread.join(max(grace(), 0))
        for each in self._sink_workers:
            each.rescue.save()
            each.backlog.drop_all()
        self._disk.close()
        self._disk.thread.join(_GRACE_S)

        if not in_time:
            what = "close()" if barrier.close_reason is CloseReason.REQUESTED else "closing"
            self._report(reports.deadline(what, ahead_of_sinks, late))
        for each in self._sink_workers:
            if each not in late and (each.backlog.counts.dropped or each.backlog.counts.saved):
                message = reports.with_advice(reports.lacking(each), each)
                self.diagnostics.warn_once((each.label, "lacks"), message.rstrip())
        if in_time and not self._reader.lost and not self._queue.items:
            self._ring.release()
        return in_time and self._lost_nothing()

    def _put_barrier(self, barrier: Barrier) -> Barrier:
        if any(thread.is_current() for thread in self._threads()):
            raise AsyncLogError("a sink cannot flush or close its logger: it would wait for itself")
        return self._queue.put_barrier(barrier, self.recorder.stop_waiting_for_steps)

    def _reach_sinks(self, barrier: Barrier, timeout: float | None) -> bool:
        def progress() -> object:
            """Only of what is still waited for: a healthy sink must not keep a hung one alive."""
            if not barrier.passed.is_set():
                return self._reader.position, self.ranks.progress
            late = self._late_sinks(barrier)
            is_uploading = any(each.binding.upload_advice for each in late)
            return time.monotonic() if is_uploading else [each.courier.progress for each in late]

        if timeout is not None:
            deadline = countdown(timeout)
        elif self._ending.is_terminating:
            saving_s = sum(each.backlog.nbytes for each in self._sink_workers) / _SAVED_BYTES_PER_S
            left_s = sigterm.received_at() + SIGTERM_TOTAL_S - saving_s - time.monotonic()
            in_all = countdown(max(left_s, SIGTERM_LEAST_S))
            deadline = earliest(countdown(SIGTERM_STALL_S, progress), in_all)
        else:
            deadline = countdown(STALL_S + self.ranks.extra_patience_s, progress)
        return self._wait(barrier.passed, deadline) and all(
            self._wait(done, deadline) for done in barrier.sinks_done
        )

    def _wait(self, done: Flag, deadline: SecondsLeft) -> bool:
        def hurry() -> None:
            self._worker.wake()
            self.ranks.hurry()

        return wait(done, deadline, hurry)

    def _lost_nothing(self) -> bool:
        in_a_sink = any(each.lost_something for each in self._sink_workers)
        among_ranks = self.ranks.lost or self.ranks.incomplete
        return not (in_a_sink or among_ranks or self._reader.lost or self._worker.failed)

    def _missing_ahead_of_sinks(self, barrier: Barrier) -> str | None:
        if barrier.passed.is_set():
            return None
        calls = sum(not isinstance(item, Barrier) for item in self._queue.items.copy())
        return reports.ahead_of_sinks(calls, self.ranks.rank is not None)

    def _late_sinks(self, barrier: Barrier) -> list[SinkWorker]:
        if not barrier.passed.is_set():
            return [each for each in self._sink_workers if each.backlog.counts.pending]
        awaited = zip(self._sink_workers, barrier.sinks_done, strict=True)
        return [each for each, done in awaited if not done.is_set()]

    def _report(self, message: str) -> None:
        if self.diagnostics.strict:
            self.diagnostics.raise_later(AsyncLogError(message))
        else:
            self.diagnostics.warn(message)

    def _threads(self) -> list[BackgroundThread]:
        return [self._worker.thread, *(each.thread for each in self._sink_workers)]
