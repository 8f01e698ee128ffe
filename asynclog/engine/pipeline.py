"""All the parts of one logger, put together, and its life from open to closed."""

import os
import sys
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from functools import partial

from asynclog.aggregation.counts import Totals
from asynclog.aggregation.monitor import Monitor, OnNonFinite
from asynclog.aggregation.summaries import Summaries
from asynclog.capture.backpressure import Backpressure
from asynclog.capture.channel import Channel
from asynclog.capture.counters import Counters
from asynclog.capture.plan_cache import PlanCache
from asynclog.capture.queue import CallQueue
from asynclog.capture.reader import QueueReader
from asynclog.capture.recorder import Recorder
from asynclog.core.entries import NO_STEP
from asynclog.core.exact import Number, to_python
from asynclog.core.names import Names
from asynclog.core.rules import Reduce
from asynclog.core.state import CloseReason, Outcome, State
from asynclog.core.tasks import (
    Barrier,
    FunctionTask,
    Request,
    RestartRequest,
    Start,
    TotalsRequest,
)
from asynclog.device import devices, pinned
from asynclog.device.ring import Ring
from asynclog.device.transfers import Choice, TransferName
from asynclog.distributed import Job, join_job
from asynclog.engine.barriers import Barriers
from asynclog.engine.loop import RecordedLoop
from asynclog.engine.outcome import Ending
from asynclog.engine.unused_options import UnusedOptions
from asynclog.engine.worker import Worker
from asynclog.errors import AsyncLogError
from asynclog.limits import (
    DEFAULT_BACKLOG_BYTES,
    DEFAULT_SPILL_BYTES,
    DEFAULT_SPILL_DIR,
)
from asynclog.outbox import Outbox, SinkStats, labels_of
from asynclog.outbox.disk import Disk
from asynclog.points.dispatcher import Dispatcher
from asynclog.runtime import lifecycle
from asynclog.runtime.diagnostics import Diagnostics
from asynclog.runtime.threads import BackgroundThread
from asynclog.sinks.base import Sink, SinkContext, is_second_run
from asynclog.sinks.binding import opening
from asynclog.watch.context import Context, Graph
from asynclog.watch.handle import Watches
from asynclog.watch.matching import Quorum
from asynclog.watch.observer import Observers


class Pipeline:
    """Any thread may call any method."""

    def __init__(
        self,
        sinks: Sequence[Sink],
        *,
        every: int,
        reduce: Reduce | None = None,
        axis: str | None = None,
        totals: Mapping[str, Number] | None = None,
        resume_step: int | None = None,
        on_nonfinite: OnNonFinite = "ignore",
        strict: bool = False,
        backlog_bytes: int = DEFAULT_BACKLOG_BYTES,
        spill_dir: str | os.PathLike[str] | None = None,
        spill_bytes: int = DEFAULT_SPILL_BYTES,
        is_proxy: bool = False,
        takes_wandb_objects: bool = True,
        job: Job | None = None,
        transfer: Choice = "auto",
        catch_sigterm: bool | None = None,
        serves_children: bool = True,
    ) -> None:
        self.names = names = Names(reduce)
        self.diagnostics = diagnostics = Diagnostics(strict)
        self._nothing_lost = True  # what `close` found
        self._ending = Ending()
        # A run from step 0 resumes nothing. Its script may only have found no checkpoint.
        self._start = start = Start(resume_step or None, totals or {})
        self.unused_options = UnusedOptions(names, start.totals, diagnostics)
        if not isinstance(spill_dir, str | os.PathLike | None):
            raise TypeError(f"spill_dir must be a path, not {spill_dir!r:.80}")
        if "://" in (spill_path := os.fspath(spill_dir or DEFAULT_SPILL_DIR)):
            raise ValueError(f"spill_dir must be a local directory, not {spill_path!r}")

        self._ring = Ring(transfer)
        self.allows_kernels = self._ring.allows_kernels
        self._queue = CallQueue(diagnostics, self._unpark_worker)
        self._reader = QueueReader(self._queue, self._ring, diagnostics)
        self.recorder = Recorder(
            self._queue,
            Backpressure(self._queue, self._reader, self._must_wait_for_sinks, self._wake_worker),
            PlanCache(names, self._ring),
            diagnostics,
            first_step=resume_step,
            has_ranks=job is not None,
            takes_wandb_objects=takes_wandb_objects,
        )
        self.counters = Counters(self.recorder, diagnostics)
        self.channel = Channel(self.recorder, self.counters, self._note_loss)
        self._serves_children = serves_children
        self._load_kernel_early()

        sinks = sinks if job is None or job.writes else []
        loop = RecordedLoop(self.recorder, names, diagnostics, self._catch_up, job is not None)
        self._loop = loop
        if resume_step is None:  # the sinks cannot know whether `load_state_dict` will follow
            diagnostics.holds = is_second_run
        context = SinkContext(
            start.step, diagnostics.warn_once, self.drain, loop, _axis=axis, _totals=start.totals
        )
        with opening(sinks, context) as bindings:
            self.ranks = join_job(job, names, diagnostics, self._wake_worker)
        disk = Disk(spill_path, spill_bytes)
        self._outboxes = [
            Outbox(label, binding, backlog_bytes, disk, diagnostics, is_proxy)
            for label, binding in zip(labels_of(bindings), bindings, strict=True)
        ]
        clock = time.monotonic if job is None else job.clock
        self._dispatcher = Dispatcher(self._outboxes, every, names, diagnostics, clock, axis, start)
        diagnostics.holds = None
        if start.step or start.totals:
            self.expect_totals(of_all_counters=bool(start.step))

        self.monitor = Monitor(names, diagnostics, on_nonfinite, self.ranks.rank)
        self.summaries = Summaries(names, diagnostics)
        self._totals = Totals(names, start.totals)
        world, timeout_s = (1, 0.0) if job is None else (job.world, job.rank_timeout)
        observers = Observers(names, diagnostics, Quorum(world, timeout_s, self._note_lost_layers))
        shared = Context(self.recorder, names, diagnostics, world > 1, self.allows_kernels, Graph())
        self.watches = Watches(observers, shared, self.drain)
        self._worker = Worker(
            self._queue,
            self._reader,
            self.recorder.clock,
            names,
            self.monitor,
            self.summaries,
            self._totals,
            self.ranks,
            observers,
            self._dispatcher,
            self.unused_options.other_names,
            diagnostics,
        )
        self._barriers = Barriers(
            self._queue,
            self._reader,
            self._worker,
            self.ranks,
            self._outboxes,
            disk,
            self._ending,
            diagnostics,
            self.recorder.stop_waiting_for_steps,
        )
        self.token = lifecycle.register(self)
        if catch_sigterm is None or catch_sigterm:
            lifecycle.catch_sigterm(self, was_asked=bool(catch_sigterm))
        self.ranks.start()

    @property
    def state(self) -> State:
        return self._queue.state

    @property
    def transfer(self) -> TransferName:
        return self._ring.transfer_name

    @property
    def highest_step(self) -> int:
        """Of all that the worker has taken from this rank."""
        return self._worker.highest_step

    def stats(self) -> dict[str, SinkStats]:
        if self.state is State.ORPHANED:
            return {}
        return {each.label: each.stats(self.ranks.incomplete) for each in self._outboxes}

    def flush(self, timeout: float | None = None) -> bool:
        complete = self.drain(timeout)
        if not self._has_no_threads():  # a forked child must free none of the device's memory
            self._ring.release_storages()
        self.diagnostics.run_deferred()
        return complete

    def drain(self, timeout: float | None = None) -> bool:
        """`flush`, but it leaves deferred errors for the user's next call."""
        if self._has_no_threads():
            return self._nothing_lost
        return self._barriers.drain(timeout)

    def drain_for_checkpoint(self) -> None:
        """Training must not stand still at each checkpoint for as long as a sink is down."""
        if not self._has_no_threads():
            self._barriers.drain_into_healthy_sinks()

    def drain_or_save(self) -> None:
        """For when the process may end at any moment, or may go on."""
        if not self._has_no_threads():
            self._barriers.drain_or_save()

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
            if reason not in (CloseReason.SIGNAL, CloseReason.COLLECTED):  # which may be mid-step
                for watcher in self.watches.open_watchers():
                    watcher.close(has_failed=outcome != "finished")
            barrier = self._barriers.put(Barrier(CloseReason.EXCEPTION if is_cut_short else reason))
            if barrier.is_queued:
                self.channel.close(waits=False)
            in_time = self._barriers.shut_down(barrier, timeout)
            self.channel.close(waits=True)
            self.diagnostics.warn_held()
            if outcome == "finished" and in_time and self.ranks.writes:
                self.unused_options.warn(self._dispatcher.only_by_sink)
            if in_time and not self._reader.lost and not self._queue.items:
                self._ring.release()
            self._nothing_lost = in_time and self._barriers.lost_nothing()
            self._queue.state = State.CLOSED
            if reason is CloseReason.REQUESTED and not is_cut_short:  # so on a thread of the user's
                pinned.release_spare()
        lifecycle.unregister(self.token)  # also if Ctrl-C has stopped an earlier close here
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

    def expect_child(self) -> None:
        if self._serves_children:
            self.channel.open()

    def orphan(self, ticket: object = None) -> None:
        """In a copy in another process, which must not write, wait or raise the parent's errors."""
        self._nothing_lost = True
        self._queue.orphan()
        self.channel.orphan(ticket)
        self.diagnostics.set_deferred_aside()

    def restart(self, start: Start, highest_step: int) -> None:
        """Go on as a logger that was made with this start."""
        self.drain_for_checkpoint()
        if self.highest_step != NO_STEP:  # no rank may count on before all have got here
            self.find_totals(None)
        self._queue.submit(request := RestartRequest(start, highest_step))
        self.wait_for(request)
        self._start = start
        self.counters.restart()
        with self._queue.lock:
            self.recorder.clock.restart()

    def expect_totals(self, *, of_all_counters: bool = True) -> None:
        """This run resumes without a state, so a counter that lacks its total gets a warning."""
        self.counters.resumed = self._start.totals if of_all_counters else None
        for counter in self._dispatcher.axes:
            self.counters.warn_unless_among(self._start.totals, counter)

    def find_totals(self, counter: str | None) -> tuple[dict[str, Number], int]:
        """That counter's total or, with None, those of all. And the highest step so far."""
        request = TotalsRequest(counter)
        try:
            self.recorder.stop_waiting_for_steps(only_counts=True)
            self._queue.submit(request)
        except AsyncLogError:
            if (closing := self._queue.closing_barrier) is None or self.state is State.ORPHANED:
                raise
            if self.ranks.writes and self._barriers.wait(closing.passed, self._until_closed):
                return self._totals.latest.copy(), self.highest_step
            raise AsyncLogError("the logger was closed before this total was complete") from None
        self.wait_for(request)
        totals, sums = dict(self._start.totals), request.entries
        amounts = to_python(sums["value"], sums["rest"])
        for id, amount in zip(sums["name"].tolist(), amounts, strict=True):
            name = self.names.metrics[id].source
            totals[name] = totals.get(name, 0) + amount
        return totals, request.highest_step

    def wait_for(self, request: Request) -> None:
        """As long as the device takes, like `.item()`. The ranks keep a deadline of their own."""
        if self.state is State.ORPHANED and not request.done.is_set():
            raise AsyncLogError(
                f"this logger belongs to another process, which has the {request.what}"
            )
        if not self._barriers.wait(request.done, self._until_closed):
            raise AsyncLogError(f"the logger was closed before this {request.what} was complete")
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

    def _note_lost_layers(self, why: str) -> None:
        self._note_loss(f"some of the watch's values {why}", ("layers", why[:8]))

    def _note_loss(self, message: str, key: Hashable = "child") -> None:
        self.ranks.lost = True
        self.diagnostics.fail_once(key, message)

    def _catch_up(self, wanted: Sequence[int] = ()) -> None:
        if not self._has_no_threads():
            self._barriers.reach_sinks(
                self._barriers.put(Barrier(ends_windows=False, wanted=wanted)), None
            )

    def _load_kernel_early(self) -> None:
        """Loading it waits for the device, which is better done here than in the loop."""
        device = devices.device_in_use()
        try:
            if device is not None and not devices.is_capturing(device):
                self._ring.transfer(device)
        except AsyncLogError:
            raise
        except RuntimeError:  # the device has failed, as `log` will tell
            pass

    def _until_closed(self) -> float:
        return 0.0 if self.state is State.CLOSED else 1.0

    def _has_no_threads(self) -> bool:
        return self.state in (State.CLOSED, State.ORPHANED)

    def _start_closer(self) -> None:
        """Closing waits for the worker, which runs this, so it needs a thread of its own."""
        with suppress(RuntimeError):  # no thread can start at exit, which closes the logger anyway
            closer = BackgroundThread("closer")
            closer.wake(partial(self.close, CloseReason.COLLECTED))
            closer.stop()
