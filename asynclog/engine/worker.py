"""The worker thread passes the values that have arrived through each stage, to the backlogs.

It wakes once a tick and works on whole arrays, since every moment that it holds the GIL is
taken from the training loop. When nothing is left to do, it parks: it sleeps until the next call.
"""

import time
import traceback
from collections.abc import Sequence
from operator import itemgetter

from asynclog.aggregation.derived import Counts, ExtraReductions, Totals
from asynclog.aggregation.monitor import Case, Monitor
from asynclog.aggregation.summaries import Summaries
from asynclog.capture.queue import CallQueue
from asynclog.capture.reader import QueueReader
from asynclog.capture.step_clock import StepClock
from asynclog.core.batch import Batch, has_steps
from asynclog.core.entries import (
    NO_ENTRIES,
    NO_STEP,
    Entries,
    as_dict,
    join,
    select,
    separate_layers,
)
from asynclog.core.media import Media
from asynclog.core.names import Names
from asynclog.core.tasks import Barrier, Count, Start, SummaryRequest, Task, TotalsRequest
from asynclog.distributed.base import Ranks
from asynclog.engine.hangs import HangDetector
from asynclog.limits import TICK_S
from asynclog.points.assembler import Extra, Watched
from asynclog.points.dispatcher import Dispatcher
from asynclog.runtime.diagnostics import Diagnostics
from asynclog.runtime.threads import BackgroundThread
from asynclog.watch.observer import Observers

_BEFORE_ALL = -1  # as a position


class Worker:
    """Any thread may call `wake` and `unpark`. Only the worker thread may call the rest."""

    def __init__(
        self,
        queue: CallQueue,
        reader: QueueReader,
        step_clock: StepClock,
        names: Names,
        monitor: Monitor,
        summaries: Summaries,
        totals: Totals,
        ranks: Ranks,
        observers: Observers,
        dispatcher: Dispatcher,
        other_names: set[str],
        diagnostics: Diagnostics,
    ) -> None:
        self.thread = BackgroundThread("worker")
        self.failed = False  # at least once, and so values may be missing
        self.highest_step = NO_STEP  # of all that this rank has logged
        self.hangs = HangDetector(reader, dispatcher, diagnostics, ranks.rank)
        self._queue = queue
        self._reader = reader
        self._step_clock = step_clock
        self._names = names
        self._counts = Counts(names, diagnostics, reader.tagged)
        self._extra_reductions = ExtraReductions(names, ranks.rank or 0)
        self._totals = totals
        self._monitor = monitor
        self._summaries = summaries
        self._ranks = ranks
        self._observers = observers
        self._dispatcher = dispatcher
        self._other_names = other_names  # the worker adds the names of media
        self._diagnostics = diagnostics
        self._media: list[tuple[int, Media]] = []  # of this tick, with their positions
        self._nonfinite_media: list[tuple[str, int, float]] = []  # of those: name, step, element
        self._layers: list[Entries] = []  # of this tick, from watches
        self._barriers: list[Barrier] = []  # reached, but waiting for other ranks
        self._ended: list[SummaryRequest] = []  # epochs whose summaries `latest` still lacks
        self._finished = False

    def wake(self) -> None:
        """Run a tick now."""
        if not self._finished:
            self.thread.wake(self._work)

    def unpark(self) -> None:
        """Run a tick after TICK_S."""
        self.thread.wake(self._work_after_a_tick)

    def send_media(self, media: Media, position: int, nonfinite: float | None = None) -> None:
        self._media.append((position, media))
        if has_steps(media):
            self.note_step(media.step)
        if nonfinite is not None:
            self._nonfinite_media.append((media.name, media.step, nonfinite))

    def send_layers(self, entries: Entries) -> None:
        self._layers.append(entries)

    def report_origin(self, case: Case, what: str, why: str) -> None:
        self._monitor.report_origin(case, what, why)

    def note_count(self, count: Count) -> None:
        self._counts.note(count)

    def find_totals(self, request: TotalsRequest) -> None:
        if self._reader.lost:
            request.abandon()
        else:
            request.highest_step = self.highest_step
            self._ranks.find_totals(request, self._counts.sums)

    def summarize(self, request: SummaryRequest) -> None:
        if request.final:
            self._summaries.close(request.span)
        if request.span.incomplete:
            request.abandon()
        else:
            self._ranks.summarize(request)
            if request.step is not None:
                self._ended.append(request)
                self.note_step(request.step)

    def reach_barrier(self, barrier: Barrier) -> None:
        self._barriers.append(barrier)

    def restart(self, start: Start, highest_step: int) -> None:
        if self.highest_step != NO_STEP:  # otherwise the counts come from ranks that are ahead
            self._ranks.forget_counts()
        self.highest_step = highest_step
        self._counts = Counts(self._names, self._diagnostics, self._reader.tagged)
        self._totals.restart(start.totals)
        self._monitor.restart()
        self._dispatcher.restart(start)

    def note_step(self, step: int) -> None:
        self.highest_step = max(self.highest_step, step)
        self._diagnostics.warn_held()

    def _work_after_a_tick(self) -> None:
        self.thread.nap(TICK_S)
        self._work()

    def _work(self) -> None:
        while not self._finished:
            before = self._reader.position
            self._tick()
            busy = self._reader.position != before or self._dispatcher.is_holding
            busy |= self._observers.is_holding
            busy |= self._dispatcher.warn_of_hung_sinks() | self._ranks.keeps_worker_awake
            if self._finished:
                self.thread.stop()
            elif not busy and self._queue.park_worker() and not self._step_clock.is_waiting:
                return
            else:
                self.thread.nap(TICK_S)

    def _tick(self) -> None:
        """Each stage is guarded alone, so that a failure costs as little as it can."""
        tasks: list[Task] = []
        points = NO_ENTRIES
        try:
            self._step_clock.release_overdue()
            entries = self._reader.take(tasks)
            self._run([task for task in tasks if task.runs_first])
            tasks = [task for task in tasks if not task.runs_first]
            entries = self._counts.merge_into(entries)
            points = self._aggregate(entries) if len(entries) else entries
            if len(points):
                self.note_step(int(points["step"].max()))
        except Exception as error:
            self._report_failure(error)
            self._summaries.mark_incomplete()
        if self._reader.lost_from_spans:
            self._summaries.mark_incomplete(self._reader.lost_from_spans)
            self._reader.lost_from_spans.clear()
        self._run(tasks)
        try:
            settled = self._send(points)
            self.hangs.check(self.highest_step)
        except Exception as error:
            self._report_failure(error)
            settled = True
        if settled:
            self._pass_barriers()
        if self._dispatcher.needs_backpressure:
            self._queue.check_next_call()

    def _run(self, tasks: list[Task]) -> None:
        for task in tasks:
            try:
                task.run(self)
            except Exception as error:
                self._report_failure(error)
                task.abandon()

    def _aggregate(self, entries: Entries) -> Entries:
        """Update this rank's summaries and monitor, and return the entries that become points."""
        logged = self._monitor.drop_weightless(entries)
        self._monitor.check_finite(logged)
        with_copies = self._extra_reductions.apply(entries)  # a weightless value may be the maximum
        entries = logged if with_copies is entries else self._monitor.drop_weightless(with_copies)
        self._resolve_clashes()
        self._summaries.add(entries)
        self._monitor.note_latest(logged)
        return select(entries, entries["step"] != NO_STEP)

    def _resolve_clashes(self) -> None:
        for rename in self._names.resolve_clashes():
            self._diagnostics.warn_once(*rename.warning)

    def _send(self, own: Entries) -> bool:
        """Merge with other ranks, and dispatch. Return False while a barrier waits for ranks."""
        media, self._media = self._media, []
        if self._nonfinite_media:
            self._monitor.check_media(self._nonfinite_media)
            self._nonfinite_media.clear()
        barrier = self._barriers[-1] if self._barriers else None
        alone = self._ranks.rank is None
        parts, self._layers = self._layers, []
        layers = join(parts) if parts else NO_ENTRIES
        shared = own if alone or not parts else join((own, layers))
        points, summaries, settled = self._ranks.exchange(shared, barrier)
        if not alone:
            points, layers = separate_layers(points, self._names)
            self._monitor.check_all_ranks(points)
        totals = self._totals.replace_counts(points)
        self._resolve_clashes()
        if len(totals):
            self._monitor.note_latest(totals)

        curves = self._summaries.curves
        renamed = curves.rename_summaries_for(own) + (
            [] if alone else curves.rename_summaries_for(points)
        )
        extras: list[Extra] = [(_BEFORE_ALL, batch) for batch in renamed]
        extras += [(at, curves.rename_media_if_taken(item)) for at, item in media]
        extras += [(at, curves.to_batch(each)) for at, each in summaries if len(each.entries)]
        extras.sort(key=itemgetter(0))
        self._note_summaries()
        barriers = self._barriers if settled else ()
        watched = self._observe(layers, barriers)
        for _, item in watched:
            if isinstance(item, Batch):
                self.note_step(int(item.steps.max()))
        self._other_names.update(x.name for _, x in (*watched, *extras) if isinstance(x, Media))
        self._dispatcher.push(points, extras, watched, barriers, None if alone else own)
        return settled

    def _note_summaries(self) -> None:
        """Every rank puts its finished summaries into `latest`, under their output names."""
        for request in [each for each in self._ended if each.done.is_set()]:
            self._ended.remove(request)
            values = as_dict(request.entries, self._names)
            output_names = self._summaries.curves.output_names(request.span.name, list(values))
            self._monitor.latest.update(zip(output_names, values.values(), strict=True))

    def _observe(self, layers: Entries, barriers: Sequence[Barrier]) -> list[Watched]:
        flush, close = any(x.ends_windows for x in barriers), any(x.closes for x in barriers)
        try:
            return self._observers.push(layers, time.monotonic(), flush, close)
        except Exception as error:
            self._report_failure(error)
            return []

    def _pass_barriers(self) -> None:
        while self._barriers:
            barrier = self._barriers.pop(0)
            barrier.sinks_done = self._dispatcher.flush(barrier.close_reason)
            self._finished |= barrier.closes
            barrier.passed.set()

    def _report_failure(self, error: Exception) -> None:
        self.failed = True
        self._diagnostics.fail_once(
            "worker",
            "the logger's worker failed, and lost the values that it was handling:\n"
            + "".join(traceback.format_exception(error)),
            error,
        )
