"""`timer` and `epoch.track` measure time on the device, without waiting for it.

`track` marks the device's clock before and after each fetch. A busy device passes both marks at
once, however long the fetch took. So the time between the marks is the time that it was idle.
"""

import time
from collections.abc import Callable, Generator, Iterable, Sized
from typing import Any, TypeVar

import torch
from torch.compiler import is_dynamo_compiling

from asynclog.capture.measures import Measure
from asynclog.capture.open_spans import BY_THREAD
from asynclog.capture.recorder import Recorder
from asynclog.capture.records import Record, float_record
from asynclog.capture.step_clock import UNQUEUED, Measurement
from asynclog.core.entries import Span
from asynclog.core.tasks import Task, TaskHandler
from asynclog.device.clocks import HOST_CLOCK, Clock
from asynclog.timing import progress_bar

T = TypeVar("T")


class TimerSource:
    """Holds what all the timers of one name share. Any thread may use it."""

    def __init__(self, recorder: Recorder, name: str) -> None:
        self.recorder = recorder
        self.measure = recorder.measure("timer", f"time/{name}")
        self.steps = recorder.step_clock.steps_of((self.measure.source, self.measure.name))
        self.clock: Clock = HOST_CLOCK  # the one that was used last


class Timer:
    """This context manager may be kept and entered again, even inside itself.

    Its methods do by hand what `uncompiled` does, which saves a call each.
    """

    __slots__ = ("_running", "_source", "_step")

    def __init__(self, source: TimerSource, step: int | None) -> None:
        self._source, self._step = source, step
        self._running: list[_Timing] = []

    def __enter__(self) -> None:
        if is_dynamo_compiling():
            return torch.compiler.disable(Timer.__enter__)(self)
        source, timing = self._source, _Timing()
        recorder = source.recorder
        timing.measure, timing.step, timing.position = source.measure, self._step, UNQUEUED
        if (span_id := recorder.spans.innermost) == BY_THREAD:
            span_id = recorder.spans.of_caller()
        timing.time, timing.span_id = time.time(), span_id
        if timing.step is None:
            source.steps.begin(timing)
        if (start := (clock := source.clock).try_mark()) is None:
            source.clock = clock = recorder.current_clock()
            start = clock.mark()
        timing.clock, timing.start = clock, start
        return self._running.append(timing)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if is_dynamo_compiling():
            return torch.compiler.disable(Timer.__exit__)(self, kind)
        source, timing = self._source, self._running.pop()
        if kind is not None:
            return source.steps.cancel(timing)
        timing.end = timing.clock.try_mark() or timing.clock.mark()
        return source.steps.end(timing)


class _Timing(Measurement):
    __slots__ = ("clock", "end", "measure", "ms", "start")

    measure: Measure
    clock: Clock
    start: Any
    end: Any
    ms: Any

    def has_arrived(self) -> bool:
        self.ms = self.clock.milliseconds(self.start, self.end)
        return self.ms is not None

    def records(self) -> list[Record]:
        self.clock.recycle((self.start, self.end))
        columns = self.measure.columns
        return [float_record(columns, self.ms, self.position, self.step, self.time, self.span_id)]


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
        self.span_id = span.id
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
        recorder = self._recorder
        clock, queue = recorder.current_clock(), recorder.queue
        requested, began = clock.mark(), time.perf_counter()
        try:
            for batch in iterable:
                iteration = _Iteration(self, clock, requested, time.perf_counter() - began)
                try:
                    self._steps.begin(iteration)
                    yield batch if move is None else move(batch)
                except BaseException:  # as when the loop breaks out
                    self._steps.cancel(iteration)
                    raise
                bar.advance()
                requested = iteration.done = clock.try_mark() or clock.mark()
                self._steps.end(iteration)
                if clock.device is None and (clock := recorder.current_clock()).device is not None:
                    requested = clock.mark()  # the first step has only now started the device
                began = time.perf_counter()
        finally:
            if self._shown and not queue.closed:
                with queue.lock:  # the report needs every iteration
                    self._steps.release_at_last_step()
                    queue.submit(self)


class _Iteration(Measurement):
    """Times one step by three marks: the batch was requested, it was fetched, the step was done."""

    size = 2

    def __init__(self, throughput: Throughput, clock: Clock, requested: Any, wait_s: float) -> None:
        self.position, self.step, self.span_id = UNQUEUED, None, throughput.span_id
        self.clock = clock
        self.done: Any = None
        self._fetched = clock.try_mark() or clock.mark()
        self._requested = requested
        self._throughput = throughput
        self._wait_ms = wait_s * 1e3
        self._step_ms = self._idle_ms = 0.0  # known once it has arrived
        self.time = time.time()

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
        clock, throughput, step_ms = self.clock, self._throughput, self._step_ms
        clock.recycle((self._requested, self._fetched))  # `done` is the next step's `requested`
        throughput.totals.add(step_ms, self._wait_ms, self._idle_ms, clock.device is not None)
        position, step, when = self.position, self.step, self.time
        wait = float_record(throughput.wait.columns, self._wait_ms, position, step, when)
        # With this weight, a mean of rates is the true rate.
        rate = float_record(
            throughput.rate.columns, 1e3 / step_ms, position + 1, step, when, weight=step_ms
        )
        return [wait, rate]


def _length(iterable: Iterable[object]) -> int | None:
    try:
        return len(iterable) if isinstance(iterable, Sized) else None
    except TypeError:  # a DataLoader over a stream
        return None
