"""`epoch.track`: where an epoch's time goes, measured without adding a wait.

The device's clock is marked before and after each fetch. A device that still has work passes both
marks at once, however long the fetch took, so the time between them is the time it sat idle.
"""

import time
from collections.abc import Generator, Iterable, Sized
from typing import Any, TypeVar

from asynclog.aggregation.summaries import NO_SPAN, Span
from asynclog.capture.recorder import Recorder
from asynclog.capture.records import Snapshot
from asynclog.core.entries import NO_STEP, as_dict
from asynclog.core.names import Names
from asynclog.core.tasks import Task
from asynclog.device.clocks import Clock, current_clock
from asynclog.timing import progress_bar

T = TypeVar("T")


class Throughput(Task):
    """The user's thread runs `batches`. The totals are the worker's, which prints the last line."""

    def __init__(
        self, recorder: Recorder, names: Names, span: Span, index: int, shown: bool
    ) -> None:
        self._recorder = recorder
        self._names = names
        self._span = span
        self._index = index
        self._shown = shown
        self._title = f"{span.name} {index}"
        prefix = "time" if span.name == "epoch" else f"time/{span.name}"
        self.wait_shape = recorder.shape_of(f"{prefix}/data_wait")
        self.rate_shape = recorder.shape_of(f"{prefix}/steps_per_second")
        self.totals = progress_bar.Totals()

    def batches(self, iterable: Iterable[T], total: int | None) -> Generator[T, None, None]:
        if total is None:
            total = _length(iterable)
        with progress_bar.Bar(self._title, total, self._shown, self._running_values) as bar:
            clock = current_clock()
            asked, began = clock.mark(), time.perf_counter()
            try:
                for batch in iterable:
                    iteration = _Iteration(self, clock, asked, time.perf_counter() - began)
                    self._recorder.unplaced.add(iteration)
                    try:
                        yield batch
                    finally:
                        self._recorder.unplaced.discard(iteration)
                    bar.advance()
                    asked = self._finish(iteration)
                    if clock.device is None and (clock := current_clock()).device is not None:
                        asked = clock.mark()  # the first step has only now started the device
                    began = time.perf_counter()
            finally:
                if self._shown and not self._recorder.closed:
                    self._recorder.submit(self)

    def conclude(self) -> None:
        if self.totals.steps:
            progress_bar.print_report(self._title, self.totals, self._running_values())

    def _finish(self, iteration: "_Iteration") -> Any:
        iteration.done = iteration.clock.mark()
        if iteration.step == NO_STEP:  # nothing was logged, as in validation
            iteration.place(self._index if self._recorder.step == NO_STEP else self._recorder.step)
        self._recorder.submit(iteration)
        return iteration.done

    def _running_values(self) -> dict[str, float]:
        values = as_dict(self._span.entries, self._names)
        return {name: value for name, value in values.items() if not name.startswith("time/")}


class _Iteration(Task):
    """One step: the batch was asked for, it came, and the work on it was done."""

    size = 2
    ended = False  # it finds a step for itself when it ends
    span_id = NO_SPAN

    def __init__(self, throughput: Throughput, clock: Clock, asked: Any, wait_s: float) -> None:
        self.clock = clock
        self.step = NO_STEP
        self.done: Any = None
        self._came = clock.mark()
        self._asked = asked
        self._throughput = throughput
        self._wait_ms = wait_s * 1e3
        self._time = time.time()

    def place(self, step: int) -> None:
        self.step = step

    def has_arrived(self) -> bool:
        step_ms = self.clock.milliseconds(self._asked, self.done)
        gap_ms = self.clock.milliseconds(self._asked, self._came)
        if step_ms is None or gap_ms is None:
            return False
        self._step_ms = max(step_ms, 1e-6)
        # A loader may launch work of its own between the marks, so the host's wait is a ceiling.
        self._idle_ms = min(max(gap_ms, 0.0), self._wait_ms)
        return True

    def snapshots(self) -> list[Snapshot]:
        clock, throughput, step_ms = self.clock, self._throughput, self._step_ms
        clock.recycle(self._asked, self._came)  # `done` is the next iteration's `asked`
        throughput.totals.add(step_ms, self._wait_ms, self._idle_ms, clock.device is not None)
        step, at, order = self.step, self._time, self.order
        return [
            (throughput.wait_shape, order, step, at, 1, NO_SPAN, (self._wait_ms,), ()),
            # Weighted by its time, the mean of rates is the true rate.
            (throughput.rate_shape, order + 1, step, at, step_ms, NO_SPAN, (1e3 / step_ms,), ()),
        ]


def _length(iterable: Iterable[object]) -> int | None:
    try:
        return len(iterable) if isinstance(iterable, Sized) else None
    except TypeError:  # a DataLoader over a stream
        return None
