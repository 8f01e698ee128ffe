"""A pipeline owns the parts of one logger: it builds them, flushes them and closes them."""

import sys
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from asynclog.aggregation.derived import Totals
from asynclog.aggregation.monitor import Monitor, OnNonFinite
from asynclog.aggregation.summaries import Summaries
from asynclog.capture.backpressure import Backpressure
from asynclog.capture.channel import Channel
from asynclog.capture.counters import Counters
from asynclog.capture.plan_cache import PlanCache
from asynclog.capture.queue import CallQueue
from asynclog.capture.reader import QueueReader
from asynclog.capture.recorder import Recorder
from asynclog.core.exact import Number
from asynclog.core.metrics import Reduce
from asynclog.core.names import Names
from asynclog.core.state import CloseReason, Outcome, State
from asynclog.core.tasks import Barrier, FunctionTask, Start
from asynclog.device import devices, pinned
from asynclog.device.ring import Ring
from asynclog.device.transfers import Choice, TransferName
from asynclog.distributed import Job, join_job
from asynclog.engine.barriers import Barriers, Ending
from asynclog.engine.recorded_loop import RecordedLoop
from asynclog.engine.unused_options import UnusedOptions
from asynclog.engine.worker import Worker
from asynclog.errors import AsyncLogError
from asynclog.limits import DEFAULT_BACKLOG_BYTES, DEFAULT_SPILL_BYTES, DEFAULT_SPILL_DIR
from asynclog.outbox import SinkStats, make_outboxes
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


@dataclass(frozen=True)
class Options:
    """`AsyncLogger` checks these, and describes those that have no comment here."""

    every: int
    reduce: Reduce | None = None
    axis: str | None = None
    totals: Mapping[str, Number] = field(default_factory=dict)
    resume_step: int | None = None
    on_nonfinite: OnNonFinite = "ignore"
    strict: bool = False
    catch_sigterm: bool | None = None
    backlog_bytes: int = DEFAULT_BACKLOG_BYTES
    spill_dir: str = DEFAULT_SPILL_DIR
    spill_bytes: int = DEFAULT_SPILL_BYTES
    transfer: Choice = "auto"
    job: Job | None = None  # the ranks that log together
    is_proxy: bool = False  # the sink is a writer that the loop would have called itself
    takes_wandb_objects: bool = True  # some sink may take them
    serves_children: bool = True  # child processes may log through a pipe


class Pipeline:
    """Any thread may call any method."""

    def __init__(self, sinks: Sequence[Sink], options: Options) -> None:
        self._options = options
        self.names = Names(options.reduce)
        self.diagnostics = Diagnostics(options.strict)
        # A run from step 0 resumes nothing. Its script may only have found no checkpoint.
        self.start = Start(options.resume_step or None, options.totals)
        self.unused_options = UnusedOptions(self.names, options.totals, self.diagnostics)
        self._nothing_lost = True  # what `close` found
        self._ending = Ending()

        self._build_capture()
        self._build_output(sinks if options.job is None or options.job.writes else [])
        if self.start.step or self.start.totals:
            self.expect_totals(of_all_counters=bool(self.start.step))
        self._build_worker()

        self.token = lifecycle.register(self)
        if options.catch_sigterm is None or options.catch_sigterm:
            lifecycle.catch_sigterm(self, was_asked=bool(options.catch_sigterm))
        self.ranks.start()

    def _build_capture(self) -> None:
        """The user's calls copy their values to the ring, and add a record to the queue."""
        options, diagnostics = self._options, self.diagnostics
        self._ring = Ring(options.transfer)
        self.allows_kernels = self._ring.allows_kernels
        self._queue = CallQueue(diagnostics, self._unpark_worker)
        self.reader = QueueReader(self._queue, self._ring, diagnostics)
        self.recorder = Recorder(
            self._queue,
            Backpressure(self._queue, self.reader, self._must_wait_for_sinks, self._wake_worker),
            PlanCache(self.names, self._ring),
            diagnostics,
            first_step=options.resume_step,
            has_ranks=options.job is not None,
            takes_wandb_objects=options.takes_wandb_objects,
        )
        self.counters = Counters(self.recorder, diagnostics)
        self.channel = Channel(self.recorder, self.counters, self._note_loss)
        self._load_kernel_early()

    def _build_output(self, sinks: Sequence[Sink]) -> None:
        """The ranks merge their points, and the dispatcher gives them to each sink's outbox."""
        options, names, diagnostics = self._options, self.names, self.diagnostics
        job, axis, start = options.job, options.axis, self.start
        loop = RecordedLoop(self.recorder, names, diagnostics, self._catch_up, job is not None)
        self._loop = loop
        context = SinkContext(
            start.step, diagnostics.warn_once, self.drain, loop, _axis=axis, _totals=start.totals
        )
        if options.resume_step is None:  # no sink can know whether `load_state_dict` will follow
            diagnostics.holds = is_second_run
        with opening(sinks, context) as bindings:
            self.ranks = join_job(job, names, diagnostics, self._wake_worker)
        self._outboxes = make_outboxes(
            bindings,
            options.backlog_bytes,
            options.spill_dir,
            options.spill_bytes,
            diagnostics,
            options.is_proxy,
        )
        clock = time.monotonic if job is None else job.clock
        self._dispatcher = Dispatcher(
            self._outboxes, options.every, names, diagnostics, clock, axis, start
        )
        diagnostics.holds = None

    def _build_worker(self) -> None:
        """The worker takes the captured values through aggregation to the output."""
        names, diagnostics, job = self.names, self.diagnostics, self._options.job
        self.monitor = Monitor(names, diagnostics, self._options.on_nonfinite, self.ranks.rank)
        self.summaries = Summaries(names, diagnostics)
        self.totals = Totals(names, self.start.totals)
        world, timeout_s = (1, 0.0) if job is None else (job.world, job.rank_timeout)
        observers = Observers(names, diagnostics, Quorum(world, timeout_s, self._note_lost_layers))
        shared = Context(self.recorder, names, diagnostics, world > 1, self.allows_kernels, Graph())
        self.watches = Watches(observers, shared, self.drain)
        self._worker = Worker(
            self._queue,
            self.reader,
            self.recorder.step_clock,
            names,
            self.monitor,
            self.summaries,
            self.totals,
            self.ranks,
            observers,
            self._dispatcher,
            self.unused_options.other_names,
            diagnostics,
        )
        self.hangs = self._worker.hangs
        self.barriers = Barriers(
            self._queue,
            self.reader,
            self._worker,
            self.ranks,
            self._outboxes,
            self._ending,
            diagnostics,
            self.recorder.stop_waiting_for_steps,
        )

    @property
    def state(self) -> State:
        return self._queue.state

    @property
    def transfer(self) -> TransferName:
        return self._ring.transfer_name

    @property
    def highest_step(self) -> int:
        """This is the highest step that the worker has taken from this rank."""
        return self._worker.highest_step

    def note_step(self, step: int) -> None:
        """A task calls this on the worker's thread, if only its content shows its step."""
        self._worker.note_step(step)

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
        """Flush, but leave deferred errors for the user's next call."""
        if self._has_no_threads():
            return self._nothing_lost
        return self.barriers.drain(timeout)

    def drain_or_save(self) -> None:
        """Call this when the process may end at any moment, or may go on."""
        if not self._has_no_threads():
            self.barriers.drain_or_save()

    def close(
        self, reason: CloseReason, timeout: float | None = None, outcome: Outcome | None = None
    ) -> bool:
        """Write what is left, and end the threads. Return whether all that was logged has arrived.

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
            barrier = self.barriers.put(Barrier(CloseReason.EXCEPTION if is_cut_short else reason))
            if barrier.is_queued:
                self.channel.close(waits=False)
            in_time = self.barriers.shut_down(barrier, timeout)
            self.channel.close(waits=True)
            self.diagnostics.warn_held()
            if outcome == "finished" and in_time and self.ranks.writes:
                self.unused_options.warn(self._dispatcher.only_by_sink)
            if in_time and not self.reader.lost and not self._queue.items:
                self._ring.release()
            self._nothing_lost = in_time and self.barriers.lost_nothing()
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
        """A finalizer calls this, perhaps on any thread, under any lock, or with globals gone."""
        if not is_too_late() and self.state is State.OPEN:
            lifecycle.register(self, self.token)  # the collector has cleared weak references
            self._queue.submit_urgent(FunctionTask(self._start_closer))
            self._worker.wake()

    def expect_child(self) -> None:
        if self._options.serves_children:
            self.channel.open()

    def orphan(self, pipe_handle: object = None) -> None:
        """A copy in another process must not write, wait or raise the parent's errors."""
        self._nothing_lost = True
        self._queue.orphan()
        self.channel.orphan(pipe_handle)
        self.diagnostics.set_deferred_aside()

    def expect_totals(self, *, of_all_counters: bool = True) -> None:
        """This run resumes without a state, so a counter that lacks its total gets a warning."""
        self.counters.resumed = self.start.totals if of_all_counters else None
        for counter in self._dispatcher.axes:
            self.counters.warn_unless_among(self.start.totals, counter)

    # Capture and the ranks need the worker and the dispatcher, which are made after them. So they
    # are given these three methods instead.

    def _wake_worker(self) -> None:
        self._worker.wake()

    def _unpark_worker(self) -> None:
        self._worker.unpark()

    def _must_wait_for_sinks(self) -> bool:
        """A call must not wait while an error is deferred: it must go on, to raise that error."""
        return self._dispatcher.needs_backpressure and not self.diagnostics.deferred

    def _note_lost_layers(self, why: str) -> None:
        self._note_loss(f"some of the watch's values {why}", ("layers", why[:8]))

    def _note_loss(self, message: str, key: Hashable = "child") -> None:
        self.ranks.lost = True
        self.diagnostics.fail_once(key, message)

    def _catch_up(self, wanted: Sequence[int] = ()) -> None:
        if not self._has_no_threads():
            barrier = self.barriers.put(Barrier(ends_windows=False, wanted=wanted))
            self.barriers.reach_sinks(barrier, None)

    def _load_kernel_early(self) -> None:
        """Loading the kernel waits for the device, which is better done here than in the loop."""
        device = devices.device_in_use()
        try:
            if device is not None and not devices.is_capturing(device):
                self._ring.transfer(device)
        except AsyncLogError:
            raise
        except RuntimeError:  # the device has failed, as `log` will tell
            pass

    def _has_no_threads(self) -> bool:
        return self.state in (State.CLOSED, State.ORPHANED)

    def _start_closer(self) -> None:
        """Closing waits for the worker, which runs this, so it needs a thread of its own."""
        with suppress(RuntimeError):  # no thread can start at exit, which closes the logger anyway
            closer = BackgroundThread("closer")
            closer.wake(partial(self.close, CloseReason.COLLECTED))
            closer.stop()
