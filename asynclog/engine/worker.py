"""The worker turns snapshots that have arrived into batches, and hands those to the sink_workers.

It wakes once a tick and works on whole arrays, since every moment that it holds the GIL is
taken from the training loop. When nothing is left to do, it sleeps until the next call.
"""

import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from operator import itemgetter

from asynclog.aggregation.monitor import Monitor
from asynclog.aggregation.summaries import Summaries, SummaryRequest
from asynclog.capture.pending_media import PendingMedia
from asynclog.capture.queue import Intake
from asynclog.capture.recorder import Recorder
from asynclog.core.entries import NO_ENTRIES, NO_STEP, Entries, select
from asynclog.core.tasks import Barrier, Task
from asynclog.delivery.dispatcher import Dispatcher
from asynclog.delivery.sink_worker import Item, SinkWorker
from asynclog.distributed.base import Ranks
from asynclog.limits import TICK_S
from asynclog.runtime.diagnostics import Diagnostics
from asynclog.runtime.threads import BackgroundThread


class Worker:
    """Any thread may call `wake`, `unpark` and `call_soon`. The rest is the worker's own."""

    def __init__(
        self,
        recorder: Recorder,
        intake: Intake,
        monitor: Monitor,
        summaries: Summaries,
        ranks: Ranks,
        dispatcher: Dispatcher,
        sink_workers: Sequence[SinkWorker],
        diagnostics: Diagnostics,
    ) -> None:
        self.thread = BackgroundThread("worker")
        self.failed = False  # at least once, and so values may be missing
        self._recorder = recorder
        self._intake = intake
        self._monitor = monitor
        self._summaries = summaries
        self._ranks = ranks
        self._dispatcher = dispatcher
        self._sink_workers = sink_workers
        self._diagnostics = diagnostics
        self._barriers: list[Barrier] = []  # reached, but waiting for other ranks
        self._errands: deque[Callable[[], None]] = deque()
        self._finished = False

    def wake(self) -> None:
        if not self._finished:
            self.thread.wake(self._work)

    def unpark(self) -> None:
        self.thread.wake(self._work_after_a_tick)

    def call_soon(self, errand: Callable[[], None]) -> None:
        """Takes no lock, and so is safe in a finalizer."""
        self._errands.append(errand)
        self.wake()

    def _work_after_a_tick(self) -> None:
        self.thread.nap(TICK_S)
        self._work()

    def _work(self) -> None:
        while not self._finished:
            before = self._intake.position
            self._turn()
            busy = self._intake.position != before or self._dispatcher.holding
            busy |= self._ranks.keeps_worker_awake
            if self._finished:
                self.thread.stop()
            elif not busy and self._recorder.park():
                return
            else:
                self.thread.nap(TICK_S)

    def _turn(self) -> None:
        """Each stage is guarded alone, so that a failure costs as little as it can."""
        tasks: list[Task] = []
        extras: list[tuple[int, Item]] = []
        points = NO_ENTRIES
        with self._surviving(self._summaries.spoil):
            entries = self._intake.take(tasks)
            points = self._observe(entries) if len(entries) else entries
        self._summaries.spoil(self._intake.lost_from_spans)
        self._intake.lost_from_spans.clear()
        for task in tasks:
            with self._surviving(task.abandon):
                self._handle(task, extras)
        settled = True
        with self._surviving():
            settled = self._send(points, extras)
        if settled:
            self._pass_barriers()
        if self._recorder.sinks_are_full():
            self._recorder.interrupt()
        while self._errands:
            with self._surviving():
                self._errands.popleft()()

    def _observe(self, entries: Entries) -> Entries:
        """Feed this rank's own views of its values, and give those that are to become points."""
        entries = self._monitor.drop_weightless(entries)
        self._monitor.check_finite(entries)
        self._summaries.add(entries)
        points = select(entries, entries["step"] != NO_STEP)
        self._summaries.note_points(points)
        self._monitor.note_latest(points)
        return points

    def _handle(self, task: Task, extras: list[tuple[int, Item]]) -> None:
        if isinstance(task, PendingMedia):
            extras.append((task.order, task.finish()))
        elif isinstance(task, SummaryRequest):
            if task.final:
                self._summaries.close(task.span)
            if task.span.spoiled:
                task.abandon()
            else:
                self._ranks.summarize(task)
        elif isinstance(task, Barrier):
            self._barriers.append(task)
        else:
            task.conclude()

    def _send(self, own: Entries, extras: list[tuple[int, Item]]) -> bool:
        barrier = self._barriers[-1] if self._barriers else None
        points, summaries, settled = self._ranks.exchange(own, barrier)
        alone = self._ranks.rank is None
        if not alone:
            self._summaries.note_points(points)
        extras += [(at, self._summaries.to_batch(r)) for at, r in summaries if len(r.entries)]
        extras.sort(key=itemgetter(0))
        for _, item in extras if alone else ():  # other ranks may still be at earlier steps
            self._dispatcher.advance(item)
        self._dispatcher.push(points, extras, end=settled and barrier is not None)
        return settled

    def _pass_barriers(self) -> None:
        while self._barriers:
            barrier = self._barriers.pop(0)
            for method in barrier.methods:
                barrier.marks = [sink_worker.mark(method) for sink_worker in self._sink_workers]
            self._finished |= barrier.closes
            barrier.passed.set()

    @contextmanager
    def _surviving(self, on_failure: Callable[[], None] = lambda: None) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.failed = True
            self._diagnostics.fail_once(
                "worker",
                "the logger's worker failed, and lost the values that it was handling:\n"
                + "".join(traceback.format_exception(error)),
                error,
            )
            on_failure()
