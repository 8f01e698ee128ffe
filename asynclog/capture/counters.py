"""What `count` does on the caller's thread.

The amount goes the way of a logged value, under a tag and with no step. A task with the same tag
follows once the step is known. It has a mark of the device's clock, for the rate.
"""

import itertools
import math
import time
from collections import deque
from collections.abc import Callable, Container
from contextlib import suppress
from functools import partial
from typing import Any

from torch import Tensor

from asynclog.capture import validation
from asynclog.capture.open_spans import BY_THREAD
from asynclog.capture.recorder import UNQUEUED, Recorder
from asynclog.capture.steps import NameIds
from asynclog.core.entries import NO_STEP
from asynclog.core.metrics import amount_of, count_of
from asynclog.core.names import check_name
from asynclog.core.tasks import Count, Task, TaskHandler
from asynclog.device import devices
from asynclog.device.clocks import Clock, current_clock
from asynclog.limits import MAX_STEP
from asynclog.runtime.diagnostics import Diagnostics

_MAX_WAITING = 1_000  # calls of one counter, past which no `log` seems to be coming


class Counters:
    """Any of the user's threads may call this."""

    def __init__(self, recorder: Recorder, diagnostics: Diagnostics, has_ranks: bool) -> None:
        self.capture: Callable[[str, Any, int | None], None] | None = None  # for a CUDA graph
        self.frameworks_step: int | None = None  # the one under way, while an integration trains
        # In a resumed run, the counters that have their totals. None if no total is missing.
        self.resumed: Container[str] | None = None
        self._recorder = recorder
        self._diagnostics = diagnostics
        self._new_counter = partial(_Counter, recorder, diagnostics, has_ranks)
        self._by_name: dict[str, _Counter] = {}
        self.tags = itertools.count(BY_THREAD - 1, -1)  # which no span has for its id
        self.forward: Callable[[str, Any, int | None], None] | None = None  # in a child process

    def count(self, name: str, n: Any, step: Any) -> None:
        if type(name) is not str or name not in self._by_name:
            if not isinstance(name, str):
                raise TypeError(f"count takes a name and then an amount, not {name!r:.60} first")
            name = check_name(name)
            if self.forward is None:
                self._recorder.names.register([count_of(name)])
            self._by_name.setdefault(name, self._new_counter(name))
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
        if step is None and (step := self._recorder.steps.fixed) is None:
            step = self.frameworks_step
        counter, tag = self._by_name[name], next(self.tags)
        try:
            self._recorder.record(n, None, counter.label, 1, tag)
        finally:  # it may raise an earlier call's error, after it has queued the amount
            if not self._recorder.queue.closed:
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
        """None if this process itself does not count that."""
        return self._by_name[name]._last_step if name in self._by_name else None

    def stop_waiting(self) -> None:
        with self._recorder.queue.lock:
            self._recorder.collect()
            for counter in list(self._by_name.values()):
                counter.stop_waiting(None)


class _Counter:
    """Finds the step of each call. Its state changes under the queue's lock.

    Without a step, a call goes with the `log` before it if the loop logs and then counts, and
    otherwise with the next. Such a loop shows by logging a name again that it had logged before its
    first count.
    """

    def __init__(
        self, recorder: Recorder, diagnostics: Diagnostics, has_ranks: bool, name: str
    ) -> None:
        self.label = amount_of(name).source
        self._name = name
        self._recorder = recorder
        self._diagnostics = diagnostics
        self._has_ranks = has_ranks
        self._waiting: deque[_Call] = deque()
        self._last_mark: tuple[Clock | None, Any] = None, None
        self._last_step = NO_STEP
        self._names_before: NameIds | None = None  # empty once they have proved not to come again
        # Since the last call: whether there was a `log`, and whether it had one of those names.
        self._has_seen_log = self._follows_log = False
        self._pace = _Pace()

    def add(self, tag: int, step: int | None) -> None:
        recorder, clock = self._recorder, current_clock()
        with recorder.queue.lock:
            mark = clock, clock.mark()
            (last_clock, start), self._last_mark = self._last_mark, mark
            marks = start if last_clock is clock else None, mark[1]
            self._waiting.append(_Call(self._name, tag, recorder.spans.of_caller(), clock, *marks))
            if step is None:
                self._find_step()
            else:
                self._take(step)

    def see_log(self, step: int, names: NameIds) -> None:
        if step >= self._recorder.steps.current:  # else it is late, as an evaluation may be
            self._take(step)
            self._pace.note_log(step)
            self._has_seen_log = True
            self._follows_log = not names.isdisjoint(self._names_before or ())
            if self._follows_log or not self._names_before:
                self._recorder.step_waiters.discard(self)

    def stop_waiting(self, span_id: int | None) -> None:
        """At an epoch's end they take its last step. Otherwise the loop may have gone further."""
        steps = self._recorder.steps
        if span_id is None and steps.fixed is None:
            # Ranks must agree on the steps, and one that never logs has only its calls to go by.
            self._guess_steps(1 if self._has_ranks else 0)
        elif any(span_id in (None, call.span_id) for call in self._waiting.copy()):
            self._take(max(steps.current_or(0), self._last_step))

    def _find_step(self) -> None:
        steps = self._recorder.steps
        self._recorder.step_waiters.add(self)
        self._pace.calls += 1
        if self._names_before is None:
            self._names_before = steps.logged_names()
            self._follows_log = bool(self._names_before)
        if self._follows_log:
            self._take(steps.current_or(0))
        elif self._has_seen_log:
            self._names_before = frozenset()
        elif len(self._waiting) >= _MAX_WAITING:
            self._guess_steps(1)
        self._has_seen_log = self._follows_log = False

    def _guess_steps(self, usual_pace: float) -> None:
        """They go on from the last call's step at the loop's pace, if that is known."""
        steps = self._recorder.steps
        if self._waiting and self._has_ranks and not steps.logged_names():
            self._diagnostics.warn_once(
                "counts without steps",
                f"this rank counts {self._name!r} but logs nothing, so each count is taken for one "
                "step: set logger.step in the loop, or pass the step",
            )
        before = max(self._last_step, steps.current_or(0) - 1)
        pace = self._pace.steps_per_call or usual_pace
        for number in range(1, len(self._waiting) + 1):
            self._take_one(min(before + max(math.ceil(number * pace), 1), MAX_STEP))

    def _take(self, step: int) -> None:
        while self._waiting:
            self._take_one(step)

    def _take_one(self, step: int) -> None:
        """Ctrl-C may stop this, and a signal handler may run it again in the middle."""
        with suppress(IndexError):
            if (call := self._waiting[0]).position == UNQUEUED:
                call.step = self._last_step = step
                self._recorder.queue.submit(call)
            if self._waiting[0] is call:
                del self._waiting[0]


class _Pace:
    """How far the loop's step moves for each call, as the last two `log` calls have shown."""

    def __init__(self) -> None:
        self.steps_per_call: float | None = None
        self.calls = 0  # since the last `log` at a new step
        self._step = NO_STEP

    def note_log(self, step: int) -> None:
        if step > self._step:
            if self.calls and self._step != NO_STEP:
                self.steps_per_call = (step - self._step) / self.calls
            self._step, self.calls = step, 0


class _Call(Task):
    position = UNQUEUED
    size = 2  # the count, and its rate
    runs_first = True
    does_without_device = True  # the amount, which came first, may be there

    def __init__(
        self, name: str, tag: int, span_id: int, clock: Clock, start: Any, end: Any
    ) -> None:
        """`start` is the mark of the call before, if that was on this clock."""
        self.step = NO_STEP
        self.span_id = span_id
        self._name, self._tag = name, tag
        self._clock, self._start, self._end = clock, start, end
        self._time = time.time()
        self._ms: float | None = None

    def has_arrived(self) -> bool:
        if self._start is not None:
            self._ms = self._clock.milliseconds(self._start, self._end)
        return self._start is None or self._ms is not None

    def run(self, worker: TaskHandler) -> None:
        if self._start is not None:
            self._clock.recycle(self._start)  # not the end, which is the next call's start
            self._start = None  # a signal handler may have queued this twice
        where = self.step, self._time, self.position, self.span_id
        worker.note_count(Count(self._name, self._tag, *where, self._ms))


def _check_amount(n: Any, name: str) -> Any:
    """Of a tensor, only the worker learns the sign."""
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
