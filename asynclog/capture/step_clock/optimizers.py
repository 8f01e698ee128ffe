"""This module finds the steps of a watch's optimizer steps."""

import math
import time
from collections import deque
from collections.abc import Callable, Hashable
from threading import get_ident
from typing import TYPE_CHECKING

from asynclog.capture.step_clock.logs import MAX_LOGS, MAX_WAITING, NO_NAMES, Log, of_the_loop
from asynclog.capture.steps import NameIds
from asynclog.core.entries import NO_STEP
from asynclog.device.torch_private import count_autograd_nodes
from asynclog.limits import MAX_STEP

if TYPE_CHECKING:
    from asynclog.capture.step_clock.clock import StepClock

_FEW_NODES = 8  # may be a compiled forward pass, or as well some arithmetic on the loss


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

    def __init__(self, clock: "StepClock") -> None:
        self.waiting: deque[_Pass] = deque()
        self._clock = clock
        self._logs: deque[Log] = deque(maxlen=MAX_LOGS)  # since the last optimizer step
        self._thread: int | None = None  # that steps. Each counts its own nodes
        self._seen_optimizers: set[Hashable] = set()
        self._names = NO_NAMES  # that keep up with the optimizer
        self._newcomers = NO_NAMES  # have come once while those did not
        self._early_logs: list[Log] = []  # came before the first forward pass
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
        while len(self.waiting) > MAX_WAITING:
            self._count_on()

    def see_log(self, step: int, names: NameIds) -> None:
        """This runs inside `log`, so all decisions are left for later."""
        self._logs.append(Log(step, names))

    def ignore_nodes(self) -> None:
        """Those since the last `add` were made within that optimizer step."""
        self._nodes = count_autograd_nodes()

    def release(self) -> None:
        if self.waiting and (logs := self._take_logs()):
            self._settle(logs[0].step - self._logs_first)
        while self.waiting:
            self._count_on()

    release_overdue = release

    def _take_logs(self) -> list[Log]:
        """Return the logs of the followed names. Another must come twice to take their place."""
        logs = [self._logs.popleft() for _ in range(len(self._logs))]
        logs = [log for log in logs if log.thread == self._thread]
        if self._first is None:
            self._early_logs = [log for log in logs if log.nodes == self._first_nodes]
            logs = logs[len(self._early_logs) :]
        names = self._names  # an evaluation may share one with the loss, such as the learning rate
        logs = [x for x in logs if x.names & names in (NO_NAMES, x.names, names)]
        if not logs:
            return []
        if not (found := [log for log in logs if not log.names.isdisjoint(self._names)]):
            found = [log for log in of_the_loop(logs) if log.step >= self._last_logged]
            early = NO_NAMES.union(*(log.names for log in self._early_logs))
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
        self._names = NO_NAMES.union(*(log.names for log in found if log.step == highest))
        self._newcomers = NO_NAMES
        return [log for log in logs if not log.names.isdisjoint(self._names)]

    def _follow(self, logs: list[Log], nodes: int, may_join: bool) -> int | None:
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

    def _is_own(self, logs: list[Log], nodes: int) -> bool:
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
