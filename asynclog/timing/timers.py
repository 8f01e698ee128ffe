"""Timing a block on the device, without waiting for it."""

import time
from types import TracebackType
from typing import Any

from asynclog.capture.measures import Measure
from asynclog.capture.recorder import UNQUEUED, Recorder
from asynclog.capture.records import Record, float_record
from asynclog.capture.steps import NameIds
from asynclog.capture.torch_compile import uncompiled
from asynclog.core.tasks import Task
from asynclog.device.clocks import current_clock

_MAX_LATE_LOGS = 16  # that a timing lets pass, since each `log` looks at all that wait


class Timer:
    """A context manager. It may be kept and entered again, also within itself."""

    def __init__(self, recorder: Recorder, name: str, step: int | None) -> None:
        self._recorder = recorder
        self._measure = recorder.measure("timer", f"time/{name}")
        self._step = step
        self._running: list[_Timing] = []

    @uncompiled
    def __enter__(self) -> None:
        timing = _Timing(self._recorder, self._measure, self._step)
        if self._step is None:
            self._recorder.step_waiters.add(timing)
        self._running.append(timing)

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
            self._recorder.step_waiters.discard(timing)


class _Timing(Task):
    """Goes to the worker once it has both its end and its step, which come in either order."""

    position = UNQUEUED

    def __init__(self, recorder: Recorder, measure: Measure, step: int | None) -> None:
        self._recorder = recorder
        self._measure = measure
        self._step = step
        self._curve = measure.source, measure.name
        self._late_logs = 0
        self._span_id = recorder.spans.of_caller()
        self._end: Any = None
        self._ms: float | None = None
        self._time = time.time()
        self._clock = current_clock()
        self._start = self._clock.mark()

    def stop(self) -> None:
        end, recorder = self._clock.mark(), self._recorder
        with recorder.queue.lock:
            self._end = end
            if self._step is not None or recorder.steps.fixed is not None:
                self._take(recorder.steps.place(self._curve, self._step))
            elif recorder.step_waiters.crowded:
                recorder.stop_waiting_for_steps()

    def see_log(self, step: int, names: NameIds) -> None:
        steps = self._recorder.steps
        if self._step is not None:  # Ctrl-C stopped an earlier call
            self._take(self._step)
        elif (followed := steps.follow(self._curve, step, names)) is not None:
            self._take(followed)
        elif self._late_logs < _MAX_LATE_LOGS:
            self._late_logs += 1
        else:
            self._take(steps.place(self._curve))

    def stop_waiting(self, span_id: int | None) -> None:
        if self._end is not None and span_id in (None, self._span_id):
            self._take(self._recorder.steps.place(self._curve, self._step))

    def _take(self, step: int) -> None:
        self._step = step
        if self._end is not None:
            self._recorder.submit_once(self)
        self._recorder.step_waiters.discard(self)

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
