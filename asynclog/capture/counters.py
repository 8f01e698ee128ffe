"""This module runs `count` on the caller's thread.

The amount is recorded like a logged value, under a tag and with no step. A task with the same tag
follows once the step is known. That task has a mark of the device's clock, for the rate.
"""

import itertools
import math
import time
from collections.abc import Callable, Container
from typing import Any

from torch import Tensor

from asynclog.capture import validation
from asynclog.capture.open_spans import BY_THREAD
from asynclog.capture.recorder import Recorder
from asynclog.capture.step_clock import UNQUEUED, Measurement
from asynclog.core.metrics import amount_of, count_of
from asynclog.core.names import check_name
from asynclog.core.tasks import Count, TaskHandler
from asynclog.device import devices
from asynclog.device.clocks import HOST_CLOCK, Clock
from asynclog.limits import MAX_STEP
from asynclog.runtime.diagnostics import Diagnostics


class Counters:
    """Any of the user's threads may call this."""

    def __init__(self, recorder: Recorder, diagnostics: Diagnostics) -> None:
        self.capture: Callable[[str, Any, int | None], None] | None = None  # for a CUDA graph
        # In a resumed run, the counters whose totals are known. None if no total is missing.
        self.resumed: Container[str] | None = None
        self._recorder = recorder
        self._diagnostics = diagnostics
        self._by_name: dict[str, _Counter] = {}
        self.tags = itertools.count(BY_THREAD - 1, -1)  # no span has such an id
        self.forward: Callable[[str, Any, int | None], None] | None = None  # in a child process

    def count(self, name: str, n: Any, step: Any) -> None:
        if type(name) is not str or name not in self._by_name:
            if not isinstance(name, str):
                raise TypeError(f"count takes a name and then an amount, not {name!r:.60} first")
            name = check_name(name)
            if self.forward is None:
                self._recorder.names.register([count_of(name)])
            self._by_name.setdefault(name, _Counter(self._recorder, name))
            self.warn_unless_among(self.resumed, name)
        if step is not None and (type(step) is not int or not 0 <= step <= MAX_STEP):
            step = validation.check_step(step, f"the step of {name!r}")
        if not (n >= 0 if type(n) is int else type(n) is Tensor and n.numel() == 1):
            n = _check_amount(n, name)
        if self.forward is not None:
            self.forward(name, n, step)
            return
        if self.capture is not None and devices.in_capture():
            self.capture(name, n, step)
            return
        counter, tag = self._by_name[name], next(self.tags)
        try:
            self._recorder.record(n, None, counter.label, 1, tag)
        finally:  # it may raise an earlier call's error, after it has queued the amount
            if self._recorder.queue.closing_barrier is None:
                counter.add(tag, step)

    def warn_unless_among(self, resumed: Container[str] | None, name: str) -> None:
        if resumed is not None and name not in resumed:
            self._diagnostics.warn_once(
                ("no total", name),
                f"this run resumes, but the total of {name!r} starts from 0 again: pass "
                f"totals={{{name!r}: ...}}, or use state_dict() and load_state_dict()",
            )

    def restart(self) -> None:
        self._by_name, self.resumed = {}, None

    def last_step(self, name: str) -> int | None:
        """Return the counter's last step, or None if only child processes count it."""
        return self._by_name[name].steps.last_step if name in self._by_name else None


class _Counter:
    """Tracks the calls of one counter. Its state changes under the queue's lock."""

    def __init__(self, recorder: Recorder, name: str) -> None:
        self.label = amount_of(name).source
        self.steps = recorder.step_clock.steps_of(name)
        self._name = name
        self._recorder = recorder
        self._clock: Clock = HOST_CLOCK
        self._last_mark: Any = None  # on that clock

    def add(self, tag: int, step: int | None) -> None:
        recorder, call = self._recorder, _Call()
        call.name, call.tag, call.step, call.position = self._name, tag, step, UNQUEUED
        with recorder.queue.lock:
            if (span_id := recorder.spans.innermost) == BY_THREAD:
                span_id = recorder.spans.of_caller()
            call.time, call.span_id = time.time(), span_id
            if (mark := (clock := self._clock).try_mark()) is None:
                mark = (clock := recorder.current_clock()).mark()
            call.start = self._last_mark if clock is self._clock else None
            call.clock = self._clock = clock
            call.end = self._last_mark = mark
            self.steps.end(call)


class _Call(Measurement):
    __slots__ = ("clock", "end", "ms", "name", "start", "tag")

    name: str
    tag: int
    clock: Clock
    start: Any  # the mark of the previous call, or None if that used another clock
    end: Any
    ms: float | None

    size = 2  # the count, and its rate
    runs_first = True
    does_without_device = True  # the amount was queued earlier, and may have arrived

    def has_arrived(self) -> bool:
        self.ms = None
        if self.start is not None:
            self.ms = self.clock.milliseconds(self.start, self.end)
        return self.start is None or self.ms is not None

    def run(self, worker: TaskHandler) -> None:
        if self.start is not None:
            self.clock.recycle((self.start,))  # not the end, which is the next call's start
            self.start = None  # a signal handler may have queued this twice
        worker.note_count(
            Count(self.name, self.tag, self.step, self.time, self.position, self.span_id, self.ms)
        )


def _check_amount(n: Any, name: str) -> Any:
    """The worker checks a tensor's sign, as reading it here would wait for the device."""
    if math.prod(shape := getattr(n, "shape", ())) != 1:
        raise ValueError(f"the count of {name!r} has the shape {tuple(shape)}: count its .sum()")
    try:
        n = validation.plain(n, f"the count of {name!r}")
    except TypeError as error:
        if isinstance(n, Tensor):
            raise
        raise TypeError(
            f"the count of {name!r} is of type {type(n).__name__}: pass a number or a tensor"
        ) from error
    if not isinstance(n, Tensor) and not 0 <= n < math.inf:
        raise ValueError(f"the count of {name!r} must be finite and not negative, not {n}")
    return n
