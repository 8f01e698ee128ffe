"""Timing a block on the device, without waiting for it."""

import time
from types import TracebackType

from asynclog.capture.plans import Shape
from asynclog.capture.recorder import Recorder
from asynclog.capture.records import Snapshot
from asynclog.capture.torch_compile import uncompiled
from asynclog.core.tasks import Task
from asynclog.device.clocks import current_clock


class Timer:
    """A context manager. It may be kept and entered again, also within itself."""

    def __init__(self, recorder: Recorder, name: str, step: int | None) -> None:
        self._recorder = recorder
        self._shape = recorder.shape_of(f"time/{name}")
        self._step = step
        self._running: list[_Timing] = []

    @uncompiled
    def __enter__(self) -> None:
        timing = _Timing(self._recorder, self._shape, self._step)
        self._running.append(timing)
        if self._step is None:
            self._recorder.unplaced.add(timing)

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
            self._recorder.unplaced.discard(timing)


class _Timing(Task):
    """Goes to the worker once it has both its end and its step, which come in either order."""

    def __init__(self, recorder: Recorder, shape: Shape, step: int | None) -> None:
        self._recorder = recorder
        self._shape = shape
        self._step = step
        self.span_id = recorder.span_id
        self.ended = False
        self._time = time.time()
        self._clock = current_clock()
        self._start = self._clock.mark()

    def stop(self) -> None:
        self._end, recorder = self._clock.mark(), self._recorder
        with recorder.lock:
            self.ended = True
            if self._step is not None:
                recorder.submit(self)
            elif recorder.unplaced.crowded:
                recorder.unplaced.place_ended(recorder.step)

    def place(self, step: int) -> None:
        self._step = step
        if self.ended:
            self._recorder.submit(self)

    def has_arrived(self) -> bool:
        self._ms = self._clock.milliseconds(self._start, self._end)
        return self._ms is not None

    def snapshots(self) -> list[Snapshot]:
        assert self._step is not None
        self._clock.recycle(self._start, self._end)
        return [(self._shape, self.order, self._step, self._time, 1, self.span_id, (self._ms,), ())]
