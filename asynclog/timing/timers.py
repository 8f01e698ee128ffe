"""Timing a block on the device, without waiting for it."""

import time
from types import TracebackType
from typing import Any

from asynclog.capture.measures import Measure
from asynclog.capture.recorder import UNQUEUED, Recorder
from asynclog.capture.records import Record, float_record
from asynclog.capture.torch_compile import uncompiled
from asynclog.core.tasks import Task
from asynclog.device.clocks import current_clock


class Timer:
    """A context manager. It may be kept and entered again, also within itself."""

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
    """Goes to the worker once it has both its end and its step, which come in either order."""

    position = UNQUEUED

    def __init__(self, recorder: Recorder, measure: Measure, step: int | None) -> None:
        self._recorder = recorder
        self._measure = measure
        self._step = step
        self._calls = recorder.clock.calls((measure.source, measure.name))
        self._span_id = recorder.spans.of_caller()
        self._end: Any = None
        self._ms: float | None = None
        self._time = time.time()
        if step is None:
            recorder.clock.begin(self._calls, self._set_step)
        self._clock = current_clock()
        self._start = self._clock.mark()

    def stop(self) -> None:
        end, recorder = self._clock.mark(), self._recorder
        with recorder.queue.lock:
            self._end = end
            recorder.clock.end(self._calls, self._set_step, self._span_id, self._step)

    def cancel(self) -> None:
        self._recorder.clock.cancel(self._calls, self._set_step)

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
