"""`timer` and `epoch.track` measure time on the device, without waiting for it.

`track` marks the device's clock before and after each fetch. A busy device passes both marks at
once, however long the fetch took. So the time between the marks is the time that it was idle.
"""

import time
from collections.abc import Callable, Generator, Iterable, Sized
from functools import partial
from types import TracebackType
from typing import Any, TypeVar

from asynclog.capture.measures import Measure
from asynclog.capture.recorder import UNQUEUED, Recorder
from asynclog.capture.records import Record, float_record
from asynclog.capture.torch_compile import uncompiled
from asynclog.core.entries import Span
from asynclog.core.tasks import Task, TaskHandler
from asynclog.device.clocks import Clock, current_clock
from asynclog.timing import progress_bar

T = TypeVar("T")


class Timer:
    """This context manager may be kept and entered again, even inside itself."""

    def __init__(self, recorder: Recorder, name: str, step: int | None) -> None:
        self._recorder = recorder
        self._measure = recorder.measure("timer", f"time/{name}")
        self._step = step
        self._running: list[_Timing] = []

    @uncompiled
    def __enter__(self) -> None:
        self._running.append(_Timing(self._recorder, self._measure, self._step))

    @uncompiled
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        timing = self._running.pop()
        if kind is None:
            timing.stop()
        else:
            timing.cancel()


class _Timing(Task):
    """This task is queued once it has both its end and its step, which come in either order."""

    position = UNQUEUED

    def __init__(self, recorder: Recorder, measure: Measure, step: int | None) -> None:
        self._recorder = recorder
        self._measure = measure
        self._step = step
        self._steps = recorder.step_clock.steps_of((measure.source, measure.name))
        self._span_id = recorder.spans.of_caller()
        self._end: Any = None
        self._ms: float | None = None
        self._time = time.time()
        if step is None:
            recorder.step_clock.begin(self._steps, self._set_step)
        self._clock = current_clock()
        self._start = self._clock.mark()

    def stop(self) -> None:
        end, recorder = self._clock.mark(), self._recorder
        with recorder.queue.lock:
            self._end = end
            recorder.step_clock.end(self._steps, self._set_step, self._span_id, self._step)

    def cancel(self) -> None:
        self._recorder.step_clock.cancel(self._steps, self._set_step)

    def _set_step(self, step: int) -> None:
        if self.position == UNQUEUED:
            self._step = step
            if self._end is not None:
                self._recorder.queue.submit(self)

    def has_arrived(self) -> bool:
        self._ms = self._clock.milliseconds(self._start, self._end)
        return self._ms is not None

    def records(self) -> list[Record]:
        assert self._step is not None and self._ms is not None
        self._clock.recycle(self._start, self._end)
        record = float_record(
            self._measure.columns,
            self._ms,
            position=self.position,
            step=self._step,
            time=self._time,
            span_id=self._span_id,
        )
        return [record]


class Throughput(Task):
    """The user's thread runs `batches`. The worker owns the totals, and prints the report."""

    def __init__(
        self,
        recorder: Recorder,
        span: Span,
        index: int,
        values: progress_bar.RunningValues,
        shown: bool,
    ) -> None:
        self._recorder = recorder
        self._values = values
        self._span_id = span.id
        self._shown = shown
        self._label = f"{span.name} {index}"
        prefix = "time" if span.name == "epoch" else f"time/{span.name}"
        self.wait = recorder.measure("track", f"{prefix}/data_wait")
        self.rate = recorder.measure("track", f"{prefix}/steps_per_second")
        self.totals = progress_bar.Totals()
        self._steps = recorder.step_clock.steps_of((self.wait.source, self.wait.name))

    def batches(
        self, iterable: Iterable[T], total: int | None, move: Callable[[T], T] | None
    ) -> Generator[T, None, None]:
        try:
            total = _length(iterable) if total is None else total
            with progress_bar.Bar(self._label, total, self._shown, self._values) as bar:
                yield from self._measure(iterable, bar, move)
        except (KeyboardInterrupt, SystemExit):  # what signals raise
            progress_bar.release_locks()
            raise

    def run(self, worker: TaskHandler) -> None:
        if self.totals.steps:
            progress_bar.print_report(self._label, self.totals, self._values)

    def _measure(
        self, iterable: Iterable[T], bar: progress_bar.Bar, move: Callable[[T], T] | None
    ) -> Generator[T, None, None]:
        clock, step_clock, queue = current_clock(), self._recorder.step_clock, self._recorder.queue
        requested, began = clock.mark(), time.perf_counter()
        try:
            for batch in iterable:
                iteration = _Iteration(self, clock, requested, time.perf_counter() - began)
                set_step = partial(self._set_step, iteration)
                try:
                    step_clock.begin(self._steps, set_step)
                    yield batch if move is None else move(batch)
                except BaseException:  # as when the loop breaks out
                    step_clock.cancel(self._steps, set_step)
                    raise
                bar.advance()
                requested = iteration.done = clock.mark()
                with queue.lock:
                    step_clock.end(self._steps, set_step, self._span_id, iteration.step)
                if clock.device is None and (clock := current_clock()).device is not None:
                    requested = clock.mark()  # the first step has only now started the device
                began = time.perf_counter()
        finally:
            if self._shown and not queue.closed:
                with queue.lock:  # the report needs every iteration
                    self._steps.release_at_last_step()
                    queue.submit(self)

    def _set_step(self, iteration: "_Iteration", step: int) -> None:
        if iteration.position == UNQUEUED:
            iteration.step = step
            if iteration.done is not None:
                self._recorder.queue.submit(iteration)


class _Iteration(Task):
    """Times one step by three marks: the batch was requested, it was fetched, the step was done."""

    position = UNQUEUED
    size = 2

    def __init__(self, throughput: Throughput, clock: Clock, requested: Any, wait_s: float) -> None:
        self.clock = clock
        self.step: int | None = None
        self.done: Any = None
        self._fetched = clock.mark()
        self._requested = requested
        self._throughput = throughput
        self._wait_ms = wait_s * 1e3
        self._step_ms = self._idle_ms = 0.0  # known once it has arrived
        self._time = time.time()

    def has_arrived(self) -> bool:
        step_ms = self.clock.milliseconds(self._requested, self.done)
        gap_ms = self.clock.milliseconds(self._requested, self._fetched)
        if step_ms is None or gap_ms is None:
            return False
        self._step_ms = max(step_ms, 1e-6)
        # A loader may launch work of its own between the marks, so cap this at the host's wait.
        self._idle_ms = min(max(gap_ms, 0.0), self._wait_ms)
        return True

    def records(self) -> list[Record]:
        assert self.step is not None
        clock, throughput, step_ms = self.clock, self._throughput, self._step_ms
        clock.recycle(
            self._requested, self._fetched
        )  # not `done`, which is the next step's `requested`
        throughput.totals.add(step_ms, self._wait_ms, self._idle_ms, clock.device is not None)
        position, step, when = self.position, self.step, self._time
        wait = float_record(
            throughput.wait.columns, self._wait_ms, position=position, step=step, time=when
        )
        rate = float_record(
            throughput.rate.columns,
            1e3 / step_ms,
            position=position + 1,
            step=step,
            time=when,
            weight=step_ms,  # so that a mean of rates is the true rate
        )
        return [wait, rate]


def _length(iterable: Iterable[object]) -> int | None:
    try:
        return len(iterable) if isinstance(iterable, Sized) else None
    except TypeError:  # a DataLoader over a stream
        return None
