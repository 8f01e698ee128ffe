"""This module finds the steps of counts, timings and tracked batches."""

import math
import time
from collections import deque
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

from asynclog.capture.step_clock.logs import MAX_LOGS, MAX_WAITING, NO_NAMES, Log, of_the_loop
from asynclog.capture.steps import NameIds
from asynclog.core.entries import NO_STEP
from asynclog.core.tasks import Task
from asynclog.device.torch_private import count_autograd_nodes
from asynclog.limits import MAX_STEP

if TYPE_CHECKING:
    from asynclog.capture.step_clock.clock import StepClock

UNQUEUED = -1  # a task's position until it is queued, so that a retry does not queue it twice

_MAX_MICRO_BATCHES = 256  # in a first step that is slow
_RELEASED_AT_ONCE = 64  # when too many wait. All at once would stall the loop, and then the worker

_Pace = tuple[int, int]  # so many steps for so many measurements
_ONE_STEP_EACH = 1, 1


class Measurement(Task):
    """A count, a timing or a tracked batch. The clock queues it once it has ended and has a step.

    Its maker sets the fields, as between training steps an `__init__` would cost 1 µs.
    """

    __slots__ = ("position", "since", "span_id", "step", "time")

    position: int  # UNQUEUED at first
    step: Any  # None until it is known
    span_id: int
    time: float
    since: float  # when it began to wait, which the clock sets


class MeasurementSteps:
    """The measurements of one counter, timer or tracked epoch.

    Each waits for the next `log`, unless the loop logs first and measures afterwards. Such a loop
    shows by logging a name again that it had logged before the first measurement.

    `begin`, `end` and `see_log` run between training steps, where each further call costs 1 to
    2 µs. So in a steady loop they call as little as they can.
    """

    def __init__(self, clock: "StepClock", key: Hashable) -> None:
        self.is_counter = isinstance(key, str)
        self.waiting: deque[Measurement] = deque()
        self.running: dict[Measurement, None] = {}  # blocks that have begun, and lack their step
        self._clock, self._queue, self._key = clock, clock.queue, key
        self.reset()

    def reset(self) -> None:
        self.last_step = NO_STEP  # of a measurement
        self._is_new = True  # no measurement has had to find its step yet
        self._is_behind = True  # it has not been listening, or has logs in `_others`
        self._is_listening = False
        self._names = NO_NAMES  # that it follows
        self._last_names = NO_NAMES  # of the log that last gave a step. Only these may go back
        self._names_before: NameIds | None = None  # empty once they have proved not to come again
        # While the first measurement waits: the nodes then, and whether it likely follows its log.
        self._first: tuple[int, bool] | None = None
        self._logged_step = NO_STEP  # of the last followed log
        self._calls_since = 0  # the measurements since that step, which had no log of their own
        self._calls_at_step = 0  # all measurements since that step
        self._pace: _Pace | None = None  # between the last two such steps, if it measured there
        # Since the last measurement:
        self._others: list[Log] = []  # the logs of names that it does not follow
        self._log_count = 0
        self._has_followed = False
        self._open_step: int | None = None  # of a log whose measurement is still to come

    def begin(self, block: Measurement) -> None:
        """A block begins. The first `log` inside it gives it its step, and else `end` does."""
        clock = self._clock
        with self._queue.lock:
            if clock.steps.fixed is not None or clock.framework_step is not None:
                clock.add_block(block)
                return
            if self._is_behind:
                self._catch_up()
            self.running[block] = None

    def cancel(self, block: Measurement) -> None:
        self._clock.blocks.pop(block, None)
        self.running.pop(block, None)

    def end(self, measurement: Measurement) -> None:
        """A block has ended, or a count was made. It is queued once it has its step."""
        clock, queue = self._clock, self._queue
        with queue.lock:
            if clock.blocks:
                clock.remove_block(measurement)
            if (step := measurement.step) is None and (step := clock.steps.fixed) is None:
                step = clock.framework_step
            is_new = self._is_new
            if step is None:
                self._is_new = False
                if self._is_behind:
                    self._catch_up()  # which may find a log inside the block
                step = self._open_step if measurement.step is None else self._logged_step
            elif self._others:
                self._others = []
            self.running.pop(measurement, None)
            self._calls_at_step += 1

            if step is not None:
                if self.waiting:
                    self._give(step)
                self.last_step = measurement.step = step
                queue.submit(measurement)
            else:
                measurement.since = time.monotonic()
                if queue.position > queue.unchecked_until:
                    clock.wake_worker()
                self.waiting.append(measurement)
                self._calls_since += 1
                if self._has_followed:
                    self._names_before = NO_NAMES
                elif is_new and self._names_before:
                    self._note_first()
                elif len(self.waiting) >= MAX_WAITING:
                    self.release_overdue(_RELEASED_AT_ONCE)
            self._log_count, self._has_followed, self._open_step = 0, False, None

    def see_log(self, step: int, names: NameIds) -> None:
        if self._first is None and step >= self.last_step and not names.isdisjoint(self._names):
            self._move_to(step, names, not names.isdisjoint(self._names_before or ()))  # as usual
        else:
            self._see_unusual_log(Log(step, names))
        self._log_count += 1
        if self._log_count >= MAX_LOGS:
            self.release()
            self._others, self._log_count = [], 0
            if not self.running:
                self._is_listening, self._is_behind = False, True
                self._clock.stop_listening(self)

    def release(self) -> None:
        """A flush or a total cannot wait for the next `log`. The loop may have gone on since."""
        if not self._give_known_steps():
            return
        if self._pace or self._is_counted_by_silent_rank():
            self._give_at_pace(self._pace or _ONE_STEP_EACH)
        elif self.is_counter:  # the last step's total is complete, so these are the next step's
            self._give(min(max(self._step_under_way(0), self.last_step + 1), MAX_STEP))
        else:
            self.release_at_last_step()

    def release_overdue(self, count: float = math.inf) -> None:
        """The loop has not logged for a long time, or for very many measurements."""
        if not self._give_known_steps():
            return
        are_many = self._calls_since >= _MAX_MICRO_BATCHES
        if self._pace or (are_many and self._is_counted_by_silent_rank()):
            self._give_at_pace(self._pace or _ONE_STEP_EACH, count)
            return
        if are_many and self.is_counter and not (self._names or self._clock.is_in_epoch):
            self._clock.diagnostics.warn_once(
                "counts without steps",
                f"nothing has been logged, so the counts of {self._key!r} stay at one step, and "
                "have no rate: set logger.step in the loop, or pass the step",
            )
        self._give(max(self._step_under_way(self._fallback_step()), self.last_step), count)

    def release_at_last_step(self) -> None:
        """The loop is over, as at the end of an epoch, so no later step will come."""
        if self._give_known_steps():
            current = self._clock.steps.current_or(self._fallback_step())
            self._give(max(self._logged_step if self._names else current, self.last_step))

    def _give_known_steps(self) -> bool:
        """Use the step that is set, and the logs so far. Return whether any still wait."""
        if (given := self._clock.given_step()) is not None:
            self._give(given if self.waiting else self.last_step)
        if self.waiting and not self._has_followed:
            self._adopt(self._others)
        if self._first is not None:
            self._give_first()
        return bool(self.waiting)

    def _give_at_pace(self, pace: _Pace, count: float = math.inf) -> None:
        (steps, calls), before = pace, self._step_under_way(0) - 1
        while self.waiting and (count := count - 1) >= 0:
            number = self._calls_since - len(self.waiting) + 1
            step = before + max(math.ceil(number * steps / calls), 1)
            self._give(max(min(step, MAX_STEP), self.last_step), 1)

    def _step_under_way(self, fallback: int) -> int:
        if self._names:
            return min(self._logged_step + 1, MAX_STEP)
        return self._clock.steps.current_or(fallback)

    def _fallback_step(self) -> int:
        return self._clock.fallback_step(self.waiting[-1].span_id)

    def _is_counted_by_silent_rank(self) -> bool:
        """Ranks must agree on their steps, and one that logs nothing has only its counts."""
        if is_silent := self.is_counter and self._clock.has_ranks and not self._names:
            self._clock.diagnostics.warn_once(
                "counts without steps",
                f"this rank counts {self._key!r} but logs nothing, so each count is taken for "
                "one step: set logger.step in the loop, or pass the step",
            )
        return is_silent

    def _catch_up(self) -> None:
        """Take note of the logs since the last measurement that have not been followed."""
        self._clock.listen(self)
        if self._others:
            self._adopt([] if self._has_followed else self._others)
        if not self._is_listening:
            steps, self._is_listening = self._clock.steps, True
            names, self._logged_step = steps.logged_names(), steps.current_or(NO_STEP)
            if self._names_before is None:
                self._names = self._names_before = names
            elif not names.isdisjoint(self._names_before):
                self._open_step = self._logged_step
        self._is_behind = False

    def _see_unusual_log(self, log: Log) -> None:
        """Its names are not followed yet, its step went back, or the first measurement waits."""
        is_other = bool(self._names) and log.names.isdisjoint(self._names)
        if (
            is_other
            and self._first
            and self._first[0] == log.nodes
            and log.step > self._logged_step
        ):
            # No forward pass has run since the first measurement, as when that timed an evaluation.
            self._names, self._names_before, is_other = log.names, NO_NAMES, False
        if is_other:
            self._is_behind = True
            self._others.append(log)
        else:
            if self._first is not None and log.step != self._logged_step:
                self._adopt([each for each in self._others if each.step == self._logged_step])
            self._follow(log)

    def _adopt(self, logs: Sequence[Log]) -> None:
        """Follow other names too, as those that were followed have not come."""
        for log in of_the_loop(logs):
            if self.last_step == NO_STEP or log.step >= max(self.last_step, self._logged_step):
                self._follow(log)
        self._others = []

    def _follow(self, log: Log) -> None:
        step, names = log.step, log.names
        if step < self.last_step and self._names and names.isdisjoint(self._last_names):
            return
        is_before = not names.isdisjoint(self._names_before or ())
        if self._first is not None and self._names_before and is_before:
            if is_before := self._was_logged_first(log, *self._first):
                self._give_first()
            else:  # at the same step, this may only be an evaluation that ran before the loop too
                self._names_before -= names if step == self._logged_step else self._names_before
        self._move_to(step, names, is_before)

    def _move_to(self, step: int, names: NameIds, is_before: bool) -> None:
        """The loop has logged this step. With `is_before`, its measurement is still to come."""
        if step != self._logged_step:
            if step > self._logged_step != NO_STEP:
                calls = self._calls_at_step
                self._pace = (step - self._logged_step, calls) if calls else None
            self._calls_at_step = 0
        self._logged_step, self._calls_since, self._has_followed = step, 0, True
        self._open_step = step if is_before else None
        if not names <= self._names:
            self._names |= names
        if self.waiting or self.running or is_before:
            self._last_names = names
        if self.waiting:
            self._give(step)
        if self.running:
            give_to_blocks(self.running, step)

    def _note_first(self) -> None:
        """The first measurement may go with the log before it. The next log will tell."""
        # Timers often stand between the forward pass and the log, and counts seldom do.
        self._first = count_autograd_nodes(), self._clock.has_just_begun or self.is_counter
        if self.is_counter and self._clock.has_ranks:  # another may ask for the total
            self._give_first()

    def _was_logged_first(self, log: Log, nodes: int, is_likely: bool) -> bool:
        """Whether the first measurement goes with the log before it, and not with this one."""
        if nodes == self._clock.first_nodes:  # a log before any forward pass is no training loss
            return nodes == log.nodes
        return nodes != log.nodes or (is_likely and log.step != self._logged_step)

    def _give_first(self) -> None:
        self._calls_since -= 1
        self._give(self._logged_step, 1)

    def _give(self, step: int, count: float = math.inf) -> None:
        """Ctrl-C may stop this, and a signal handler may run it again in the middle."""
        self._first, self.last_step, waiting = None, step, self.waiting
        while waiting and (count := count - 1) >= 0:
            if (oldest := waiting[0]).position == UNQUEUED:
                oldest.step = step
                self._queue.submit(oldest)
            if waiting and waiting[0] is oldest:
                del waiting[0]


def give_to_blocks(blocks: dict[Measurement, None], step: int) -> None:
    for block in list(blocks):
        block.step = step
        blocks.pop(block, None)
