"""The step clock gives a step to each count, timer, tracked batch and watched optimizer step.

1. `logger.step` decides while it is set, and else the step that a framework is training.
2. Otherwise a measurement takes the step that its pass of the loop logs with. Forward passes and
   the order of the first pass tell whether that `log` comes before the measurement or after it.
3. Only the names that keep up with the measurements count, whatever they are called.
4. In a pass that logs nothing, an optimizer step gets the next number, and the rest join the next
   `log`.
5. What has waited for 25 s, or meets a flush, goes on from the last step.

Autograd numbers the nodes that it makes, which shows whether a forward pass has run.
"""

import math
import time
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from threading import get_ident

from asynclog.capture.queue import CallQueue
from asynclog.capture.steps import LogListeners, NameIds, StepCounter
from asynclog.core.entries import NO_STEP
from asynclog.core.state import State
from asynclog.device.torch_private import count_autograd_nodes
from asynclog.errors import AsyncLogError
from asynclog.limits import MAX_STEP
from asynclog.runtime.diagnostics import Diagnostics

_PATIENCE_S = 25.0  # which leaves the later stages 5 s of the 30 that are promised
_MAX_WAITING = 2_048  # of one source
_MAX_MICRO_BATCHES = 256  # in a first step that is slow
_MAX_LOGS = 1_024  # between two measurements of a source. After so many, it stops listening
_FEW_NODES = 8  # may be a compiled forward pass, or as well some arithmetic on the loss
_NO_NAMES: NameIds = frozenset()

Callback = Callable[[int], None]  # gets the step. Ctrl-C may make that happen twice


@dataclass(slots=True)
class _Log:
    step: int
    names: NameIds
    nodes: int
    thread: int


@dataclass(slots=True)
class _Waiting:
    callback: Callback
    span_id: int
    since: float


class StepClock:
    """Any thread may use it. It and its sources change, and call back, under the queue's lock."""

    def __init__(
        self,
        queue: CallQueue,
        steps: StepCounter,
        listeners: LogListeners,
        diagnostics: Diagnostics,
        has_ranks: bool,
    ) -> None:
        self.framework_step: int | None = None  # the one under way, while an integration trains
        self.first_nodes = count_autograd_nodes()
        # Until some name has had a second step, the loop is in its first pass. Then this is None.
        self._first_steps: dict[NameIds, int] | None = {}
        self.has_just_begun = False  # it is in that pass, and has logged after a forward pass
        self.steps, self.diagnostics, self.has_ranks = steps, diagnostics, has_ranks
        self._queue, self._listeners = queue, listeners
        self._by_key: dict[Hashable, MeasurementSteps] = {}
        self._sources: list[
            MeasurementSteps | OptimizerSteps
        ] = []  # that listen. It is replaced, not changed
        self._blocks: dict[Callback, None] = {}  # that run while a step is given, and have no log
        listeners.add(self)

    @property
    def is_waiting(self) -> bool:
        return any(source.waiting for source in self._sources)

    def given_step(self) -> int | None:
        return self.framework_step if (step := self.steps.fixed) is None else step

    def steps_of(self, key: Hashable) -> "MeasurementSteps":
        """Return the source for a counter, whose key is its name, or for a timer or `track`."""
        return self._by_key.get(key) or self._by_key.setdefault(key, MeasurementSteps(self, key))

    def begin(self, source: "MeasurementSteps", callback: Callback) -> None:
        """A block begins. The first `log` inside it gives it its step, and else `end` does."""
        with self._queue.lock:
            if self.given_step() is None:
                source.begin(callback)
            else:
                self._blocks[callback] = self._listeners[self] = None

    def end(
        self, source: "MeasurementSteps", callback: Callback, span_id: int, step: int | None
    ) -> None:
        """A block has ended, or a count was made. `step` is its step, if that is known."""
        self._blocks.pop(callback, None)
        source.add(callback, span_id, self.given_step() if step is None else step)

    def cancel(self, source: "MeasurementSteps", callback: Callback) -> None:
        self._blocks.pop(callback, None)
        source.running.pop(callback, None)

    def listen(self, source: "MeasurementSteps | OptimizerSteps") -> None:
        """The worker keeps the deadline, so this wakes it too."""
        if source not in self._sources:
            self._sources = [*self._sources, source]
            self._listeners.add(self)
        if self._queue.position > self._queue.unchecked_until and self._queue.state is State.OPEN:
            self._queue.accepts_calls()

    def stop_listening(self, source: "MeasurementSteps | OptimizerSteps") -> None:
        if source in self._sources:
            self._sources = [each for each in self._sources if each is not source]

    def see_log(self, step: int, names: NameIds) -> None:
        given = self.given_step()
        if (first_steps := self._first_steps) is not None:
            self.has_just_begun = count_autograd_nodes() != self.first_nodes
            if given is not None or first_steps.setdefault(names, step) != step:
                self._first_steps, self.has_just_begun = None, False
        if self._blocks:
            _call_back(self._blocks, step if given is None else given)
        if self._sources:
            log = _Log(step if given is None else given, names, count_autograd_nodes(), get_ident())
            for source in self._sources:
                source.see_log(log)
        elif self._first_steps is None:
            self._listeners.pop(self, None)

    def release(self, only_counts: bool = False) -> None:
        """The loop cannot be waited for, so give a step to all that has ended."""
        for source in self._sources:
            if not only_counts or (isinstance(source, MeasurementSteps) and source.is_counter):
                source.release()

    def release_epoch(self, span_id: int, index: int) -> None:
        """Its summary needs its counts and timings, which take its last step."""
        for source in self._sources:
            if isinstance(source, MeasurementSteps) and any(
                x.span_id == span_id for x in source.waiting
            ):
                source.release(default=index)

    def release_overdue(self) -> None:
        """For the worker, which must not wait for the lock."""
        if self._sources and self._queue.lock.acquire(blocking=False):
            try:
                for source in self._sources:
                    if source.waiting and time.monotonic() - source.waiting[0].since > _PATIENCE_S:
                        with suppress(AsyncLogError):  # the logger has closed
                            source.release(is_overdue=True)
            finally:
                self._queue.lock.release()

    def restart(self) -> None:
        self.release()
        for source in self._by_key.values():
            self.stop_listening(source)
            source.reset()


class MeasurementSteps:
    """The measurements of one counter, timer or tracked epoch.

    Each waits for the next `log`, unless the loop logs first and measures afterwards. Such a loop
    shows by logging a name again that it had logged before the first measurement.
    """

    def __init__(self, clock: StepClock, key: Hashable) -> None:
        self.is_counter = isinstance(key, str)
        self.waiting: deque[_Waiting] = deque()
        self.running: dict[Callback, None] = {}  # blocks that have begun, and lack their step
        self.default_step = 0  # while nothing has been logged. For `track`, the epoch's index
        self._clock, self._key = clock, key
        self.reset()

    def reset(self) -> None:
        self.last_step = NO_STEP  # of a measurement
        self._is_new = True  # no measurement has had to find its step yet
        self._is_listening = False
        self._names = _NO_NAMES  # that it follows
        self._last_names = _NO_NAMES  # of the log that last gave a step. Only these may go back
        self._names_before: NameIds | None = None  # empty once they have proved not to come again
        # While the first measurement waits: the nodes then, and whether it likely follows its log.
        self._first: tuple[int, bool] | None = None
        self._logged_step = NO_STEP  # of the last followed log
        self._calls_since = 0  # the measurements since that step, which had no log of their own
        self._calls_at_step = 0  # all measurements since that step
        self._pace: float | None = None  # steps for each measurement, between the last two
        # Since the last measurement:
        self._others: list[_Log] = []  # the logs of names that it does not follow
        self._log_count = 0
        self._has_followed = False
        self._open_step: int | None = None  # of a log whose measurement is still to come

    def begin(self, callback: Callback) -> None:
        self._catch_up()
        self.running[callback] = None

    def add(self, callback: Callback, span_id: int, step: int | None) -> None:
        is_new = self._is_new
        if step is None:
            self._is_new, was_running = False, callback in self.running
            self._catch_up()
            has_had_log = was_running and callback not in self.running
            step = self._logged_step if has_had_log else self._open_step
        else:
            self._others = []
        self.running.pop(callback, None)
        self._calls_at_step += 1
        if step is not None:
            self._give(step)
            callback(step)
        else:
            self.waiting.append(_Waiting(callback, span_id, time.monotonic()))
            self._calls_since += 1
            if self._has_followed:
                self._names_before = _NO_NAMES
            elif is_new and self._names_before:
                # Timers often stand between the forward pass and the log, and counts seldom do.
                self._first = count_autograd_nodes(), self._clock.has_just_begun or self.is_counter
                if self.is_counter and self._clock.has_ranks:  # another may ask for the total
                    self._give_first()
            elif len(self.waiting) >= _MAX_WAITING:
                self.release(is_overdue=True)
        self._log_count, self._has_followed, self._open_step = 0, False, None

    def see_log(self, log: _Log) -> None:
        is_other = bool(self._names) and log.names.isdisjoint(self._names)
        if (
            is_other
            and self._first
            and self._first[0] == log.nodes
            and log.step > self._logged_step
        ):
            # No forward pass has run since the first measurement, as when that timed an evaluation.
            self._names, self._names_before, is_other = log.names, _NO_NAMES, False
        if is_other:
            self._others.append(log)
        else:
            if self._first is not None and log.step != self._logged_step:
                self._adopt([each for each in self._others if each.step == self._logged_step])
            self._follow(log)
        self._log_count += 1
        if self._log_count >= _MAX_LOGS:
            self.release()
            self._others, self._log_count = [], 0
            if not self.running:
                self._is_listening = False
                self._clock.stop_listening(self)

    def release(self, default: int | None = None, is_overdue: bool = False) -> None:
        """They go on at the loop's pace. With a `default`, they stay at the last logged step."""
        clock = self._clock
        if (given := clock.given_step()) is not None:
            self._give(given if self.waiting else self.last_step)
        if self.waiting and not self._has_followed:
            self._adopt(self._others)
        if self._first is not None:
            self._give_first()
        if self.waiting and (
            default is not None or not (self._pace or self.is_counter or is_overdue)
        ):
            known = self._logged_step if self._names else clock.steps.current_or(default or 0)
            self._give(max(known, self.last_step))
        if self.waiting and self.is_counter and clock.has_ranks and not self._names:
            clock.diagnostics.warn_once(
                "counts without steps",
                f"this rank counts {self._key!r} but logs nothing, so each count is taken for "
                "one step: set logger.step in the loop, or pass the step",
            )
        # If nothing is ever logged, each count is one step. Ranks must agree, and cannot wait.
        never_logs = self._calls_since >= _MAX_MICRO_BATCHES if is_overdue else clock.has_ranks
        pace = self._pace or (never_logs and self.is_counter and not self._names)
        before = self._logged_step if self._names else clock.steps.current_or(self.default_step) - 1
        if not (self._pace or is_overdue):
            before, self._calls_since = max(before, self.last_step), len(self.waiting)
        while self.waiting:
            number = self._calls_since - len(self.waiting) + 1
            step = min(before + max(math.ceil(number * pace), 1), MAX_STEP)
            self._give(max(step, self.last_step), 1)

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

    def _adopt(self, logs: Sequence[_Log]) -> None:
        """Follow other names too, as those that were followed have not come."""
        for log in _of_the_loop(logs):
            if self.last_step == NO_STEP or log.step >= max(self.last_step, self._logged_step):
                self._follow(log)
        self._others = []

    def _follow(self, log: _Log) -> None:
        step, names = log.step, log.names
        if step < self.last_step and self._names and names.isdisjoint(self._last_names):
            return
        is_before = not names.isdisjoint(self._names_before or ())
        if self._first is not None and self._names_before and is_before:
            if is_before := self._was_logged_first(log, *self._first):
                self._give_first()
            else:  # at the same step, this may only be an evaluation that ran before the loop too
                self._names_before -= names if step == self._logged_step else self._names_before
        if step != self._logged_step:
            if self._calls_at_step and step > self._logged_step != NO_STEP:
                self._pace = (step - self._logged_step) / self._calls_at_step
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
            _call_back(self.running, step)

    def _was_logged_first(self, log: _Log, nodes: int, is_likely: bool) -> bool:
        """Whether the first measurement goes with the log before it, and not with this one."""
        if nodes == self._clock.first_nodes:  # a log before any forward pass is no training loss
            return nodes == log.nodes
        return nodes != log.nodes or (is_likely and log.step != self._logged_step)

    def _give_first(self) -> None:
        self._calls_since -= 1
        self._give(self._logged_step, 1)

    def _give(self, step: int, count: float = math.inf) -> None:
        """Ctrl-C may stop this, and a signal handler may run it again in the middle."""
        self._first, self.last_step = None, step
        while self.waiting and (count := count - 1) >= 0:
            (oldest := self.waiting[0]).callback(step)
            if self.waiting and self.waiting[0] is oldest:
                del self.waiting[0]


class _Pass:
    """One step of each of some optimizers, which share their step."""

    def __init__(self) -> None:
        self.since = time.monotonic()
        self.step: int | None = None
        self.optimizers: set[Hashable] = set()
        self.callbacks: list[Callable[[int, bool], None]] = []


class OptimizerSteps:
    """The optimizer steps of one watch.

    A `log` belongs to the optimizer step from which no forward pass parts it. Steps that have no
    `log` of their own are spread evenly between those that do.
    """

    def __init__(self, clock: StepClock) -> None:
        self.waiting: deque[_Pass] = deque()
        self._clock = clock
        self._logs: deque[_Log] = deque(maxlen=_MAX_LOGS)  # since the last optimizer step
        self.see_log = self._logs.append  # this is inside `log`, so all thought is left for later
        self._thread: int | None = None  # that steps. Each counts its own nodes
        self._seen_optimizers: set[Hashable] = set()
        self._names = _NO_NAMES  # that keep up with the optimizer
        self._newcomers = _NO_NAMES  # have come once while those did not
        self._early_logs: list[_Log] = []  # came before the first forward pass
        self._pass = _Pass()  # the newest
        self._first_nodes = self._nodes = count_autograd_nodes()  # at the last optimizer step
        self._pass_nodes = math.inf  # the fewest between two of those, other than none
        self._logs_afterwards = False  # the loop has been seen to
        self._logs_first = False  # it logs only before its forward pass
        self._first: int | None = None  # where counting begins
        self._last: int | None = None  # the last step that was given
        self._last_logged = NO_STEP
        self._is_guessing = True  # no `log` has backed a step
        self._last_was_counted = False

    def add(self, optimizer: Hashable, callback: Callable[[int, bool], None], again: bool) -> None:
        """The optimizer's gradients are ready, perhaps `again`.

        The callback gets their step, and whether that is only a guess.
        """
        clock, given = self._clock, self._clock.given_step()
        (clock.listen if given is None else clock.stop_listening)(self)
        self._thread = get_ident()
        self._seen_optimizers.add(optimizer)
        nodes, logs = count_autograd_nodes(), self._take_logs()
        if self._first is None:
            self._first = clock.steps.current_or(0)
        may_join = again or optimizer not in self._pass.optimizers
        if not (is_certain := given is not None) and logs:
            given = self._follow(logs, nodes, may_join)
        is_alike = not logs if given is None else given == self._pass.step
        if not (is_alike and may_join and self._pass.optimizers):
            self.waiting.append(_Pass())
            self._pass = self.waiting[-1]
        self._pass.optimizers.add(optimizer)
        if nodes > self._nodes:
            self._pass_nodes = min(self._pass_nodes, nodes - self._nodes)
        self._nodes = nodes

        if self._pass.step is not None:
            callback(self._pass.step, self._is_guessing)
            return
        self._pass.callbacks.append(callback)
        if given is not None:
            self._settle(given, is_certain)
        while len(self.waiting) > _MAX_WAITING:
            self._count_on()

    def ignore_nodes(self) -> None:
        """Those since the last `add` were made within that optimizer step."""
        self._nodes = count_autograd_nodes()

    def release(self, is_overdue: bool = False) -> None:
        if self.waiting and (logs := self._take_logs()):
            self._settle(logs[0].step - self._logs_first)
        while self.waiting:
            self._count_on()

    def _take_logs(self) -> list[_Log]:
        """Return the logs of the followed names. Another must come twice to take their place."""
        logs = [self._logs.popleft() for _ in range(len(self._logs))]
        logs = [log for log in logs if log.thread == self._thread]
        if self._first is None:
            self._early_logs = [log for log in logs if log.nodes == self._first_nodes]
            logs = logs[len(self._early_logs) :]
        names = self._names  # an evaluation may share one with the loss, such as the learning rate
        logs = [x for x in logs if x.names & names in (_NO_NAMES, x.names, names)]
        if not logs:
            return []
        if not (found := [log for log in logs if not log.names.isdisjoint(self._names)]):
            found = [log for log in _of_the_loop(logs) if log.step >= self._last_logged]
            early = _NO_NAMES.union(*(log.names for log in self._early_logs))
            if self._names:
                again = [log for log in found if not log.names.isdisjoint(self._newcomers)]
                self._newcomers = self._newcomers.union(*(log.names for log in found))
                found = [log for log in again if log.names.isdisjoint(early)]
            found = [log for log in found if log.names.isdisjoint(early)] or found
            if not found:
                return []
            self._logs_first = len(self.waiting) > 1 and any(
                log.names == found[0].names and log.step + len(self.waiting) == found[0].step
                for log in self._early_logs
            )
        highest = max(log.step for log in found)
        self._names = _NO_NAMES.union(*(log.names for log in found if log.step == highest))
        self._newcomers = _NO_NAMES
        return [log for log in logs if not log.names.isdisjoint(self._names)]

    def _follow(self, logs: list[_Log], nodes: int, may_join: bool) -> int | None:
        """Share out the logs since the last optimizer step. Return this one's step, if known."""
        first, last = logs[0], logs[-1]
        if self._logs_first:
            self._settle(first.step - 1)
            return last.step
        is_own = self._is_own(logs, nodes)
        is_prompt = first.nodes <= self._nodes
        if self.waiting and (is_prompt or not is_own or first.step != last.step):
            self._logs_afterwards |= is_prompt or len(self.waiting) == 1
            self._settle(first.step)
            is_own &= first.step != last.step or may_join
        elif self._last_was_counted and not is_own:  # a flush came between that step and its log
            self._settle(first.step)
        if not is_own:
            return None
        self._logs_afterwards = False
        return last.step

    def _is_own(self, logs: list[_Log], nodes: int) -> bool:
        """Whether the last log is from the forward pass before this optimizer step."""
        last = logs[-1]
        if not (after := nodes - last.nodes):
            return True
        if last.nodes <= self._nodes or self._logs_afterwards:
            return False
        for earlier in reversed(logs):  # of another micro-batch, which shows how long a pass is
            if (between := last.nodes - earlier.nodes) > _FEW_NODES or earlier.step != last.step:
                return after < between
        # A loop that logs first, and at every step, leaves none waiting.
        return 2 * after < self._pass_nodes if self.waiting else last.step != self._last

    def _settle(self, step: int, is_certain: bool = False) -> None:
        """The last pass that waits is at this step, unless that would merge optimizer steps."""
        count, last = len(self.waiting), self._last
        went_back, self._last_logged = step < self._last_logged, step
        starts_anew = last is None or went_back or (self._is_guessing and step > last)
        # Of several optimizers, one may well step more often than the loop, as a GAN's critic does.
        needed = min(
            sum(x in each.optimizers for each in self.waiting) for x in self._seen_optimizers
        )
        if not is_certain and needed > (step + 1 if last is None or went_back else step - last):
            self._clock.diagnostics.warn_once(
                "coarse steps",
                f"the loop has logged step {step} after more optimizer steps than that, so watch "
                "numbers them itself: set logger.step in the loop to choose their steps",
            )
            while self.waiting:
                self._count_on()
            return
        if self._is_guessing and last is not None and step - count != last:
            self._clock.diagnostics.warn_once(
                "guessed",
                f"watch had to write its first steps before it had seen a log, and counted them "
                f"from {self._first}, but the loop is at step {step}: set logger.step in the loop",
            )
        gap = count if starts_anew or last is None or step < last else step - last
        self._is_guessing = False
        for behind in reversed(range(count)):
            self._give(max(step - behind * gap // count, 0))
        self._last, self._last_was_counted = step, False

    def _count_on(self) -> None:
        self._give(self._first or 0 if self._last is None else min(self._last + 1, MAX_STEP))
        self._last_was_counted = True

    def _give(self, step: int) -> None:
        if not self.waiting:  # a signal handler has flushed
            return
        oldest = self.waiting[0]
        oldest.step = self._last = step
        for callback in oldest.callbacks:  # before it leaves, so that Ctrl-C loses none
            callback(step, self._is_guessing)
        if self.waiting and self.waiting[0] is oldest:
            del self.waiting[0]


def _of_the_loop(logs: Sequence[_Log]) -> list[_Log]:
    """Leave out names whose step moves without a forward pass, as a validation's batch number."""
    first_steps: dict[tuple[NameIds, int], int] = {}
    others = {x.names for x in logs if first_steps.setdefault((x.names, x.nodes), x.step) != x.step}
    return [log for log in logs if log.names not in others]


def _call_back(blocks: dict[Callback, None], step: int) -> None:
    for callback in list(blocks):
        callback(step)
        blocks.pop(callback, None)
