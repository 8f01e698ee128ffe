"""Which step an optimizer's step belongs to: that of the loss which it came from.

The loop logs its loss before `optimizer.step()` or after it, and never says which. Autograd tells:
it numbers the nodes that it makes, and only a forward pass makes many. So a loss belongs to the
optimizer step from which no forward pass parts it. Steps that have no loss of their own are spread
evenly between those that do.
"""

import math
import time
from collections import deque
from collections.abc import Callable, Hashable

from asynclog.device.torch_private import count_autograd_nodes
from asynclog.limits import MAX_STEP
from asynclog.watch.context import Context
from asynclog.watch.losses import Loss, LossFinder

# A step that has waited this long for a loss, or behind this many others, is counted on from the
# last. Until the first loss, that is only a guess.
_PATIENCE_S, _FIRST_PATIENCE_S = 30.0, 300.0
_MOST_WAITING = 2_048
_FEW_NODES = 8  # may be a compiled forward pass, or as well some arithmetic on the loss

Take = Callable[[int, bool], None]  # gets the step, and whether that is a guess


class _Round:
    """One step of each of some optimizers, which share their step."""

    def __init__(self) -> None:
        self.since = time.monotonic()
        self.step: int | None = None
        self.optimizers: set[Hashable] = set()
        self.takers: list[Take] = []


class StepFollower:
    """A step waiter for as long as no step is given. Used under the queue's lock."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._finder = LossFinder(context.names)
        self.see_log = self._finder.see_log
        self._round = _Round()  # the newest
        self._waiting: deque[_Round] = deque()
        self._nodes = count_autograd_nodes()  # at the last optimizer step
        self._pass_nodes = math.inf  # the fewest between two of those, other than none
        self._logs_afterwards = False  # the loop has been seen to
        self._first: int | None = None  # where counting begins
        self._last: int | None = None  # the last step that was handed out
        self._last_logged = -1
        self._is_guessing = True  # it has seen no loss
        self._expects_none = False  # and has waited for one in vain
        self._last_was_counted = False

    def stop_waiting(self, span_id: int | None) -> None:
        if span_id is None and self._waiting:
            if losses := self._finder.take():
                self._settle(losses[0].step)
            while self._waiting:
                self._count_on()

    def place(self, optimizer: Hashable, take: Take, given: int | None, again: bool) -> None:
        """The optimizer's gradients are ready, perhaps `again`. `take` gets their step, in time."""
        if self._first is None:
            self._first = self._context.recorder.steps.current_or(0)
        waiters = self._context.recorder.step_waiters
        (waiters.add if given is None else waiters.discard)(self)
        self._finder.follow_this_thread()
        nodes, losses = count_autograd_nodes(), self._finder.take()
        may_join = again or optimizer not in self._round.optimizers
        if not (is_certain := given is not None) and losses:
            given = self._follow(losses, nodes, may_join)
        is_alike = not losses if given is None else given == self._round.step
        if not (is_alike and may_join and self._round.optimizers):
            self._waiting.append(_Round())
            self._round = self._waiting[-1]
        self._round.optimizers.add(optimizer)
        if nodes > self._nodes:
            self._pass_nodes = min(self._pass_nodes, nodes - self._nodes)
        self._nodes = nodes

        if self._round.step is not None:
            take(self._round.step, self._is_guessing)
            return
        self._round.takers.append(take)
        if given is not None:
            self._settle(given, is_certain)
        while len(self._waiting) > 1 and self._is_overdue():
            self._expects_none = self._is_guessing
            self._count_on()

    def pass_over_nodes(self) -> None:
        """Those since the last `place` were made within that optimizer step."""
        self._nodes = count_autograd_nodes()

    def _follow(self, losses: list[Loss], nodes: int, may_join: bool) -> int | None:
        """Share out the losses since the last optimizer step. Gives this one's, if there is one."""
        first, last = losses[0], losses[-1]
        is_own = self._is_own(losses, nodes)
        is_prompt = first.nodes <= self._nodes
        if self._waiting and (is_prompt or not is_own or first.step != last.step):
            self._logs_afterwards |= is_prompt or len(self._waiting) == 1
            self._settle(first.step)
            is_own &= first.step != last.step or may_join
        elif self._last_was_counted and not is_own:  # a flush came between that step and its loss
            self._settle(first.step)
        if not is_own:
            return None
        self._logs_afterwards = False
        return last.step

    def _is_own(self, losses: list[Loss], nodes: int) -> bool:
        """Whether the last loss is from the forward pass before this optimizer step."""
        last = losses[-1]
        if not (after := nodes - last.nodes):
            return True
        if last.nodes <= self._nodes or self._logs_afterwards:
            return False
        for earlier in reversed(losses):  # of another micro-batch, which shows how long a pass is
            if (between := last.nodes - earlier.nodes) > _FEW_NODES or earlier.step != last.step:
                return after < between
        # A loop that logs first, and at every step, leaves none waiting.
        return 2 * after < self._pass_nodes if self._waiting else last.step != self._last

    def _is_overdue(self) -> bool:
        if self._is_guessing and self._expects_none:
            return True
        patience_s = _FIRST_PATIENCE_S if self._is_guessing else _PATIENCE_S
        waited_s = time.monotonic() - self._waiting[0].since
        return len(self._waiting) > _MOST_WAITING or waited_s > patience_s

    def _settle(self, step: int, is_certain: bool = False) -> None:
        """The last round that waits is at this step."""
        count, last = len(self._waiting), self._last
        went_back, self._last_logged = step < self._last_logged, step
        if last is not None and step < last and not (went_back or is_certain):
            for _ in range(count):  # the loop's steps are too coarse, and counting has passed them
                self._count_on()
            return
        if self._is_guessing and last is not None and step - count != last:
            self._context.warn_once(
                "guessed",
                f"watch had to write its first steps before it had seen a loss, and counted them "
                f"from {self._first}, but the loop is at step {step}: set logger.step in the loop",
            )
        gap = count if last is None or step < last or self._is_guessing else step - last
        self._is_guessing = False
        for behind in reversed(range(count)):
            self._hand_out(max(step - behind * gap // count, 0))
        self._last, self._last_was_counted = step, False

    def _count_on(self) -> None:
        self._hand_out(self._first or 0 if self._last is None else min(self._last + 1, MAX_STEP))
        self._last_was_counted = True

    def _hand_out(self, step: int) -> None:
        oldest = self._waiting[0]
        oldest.step = self._last = step
        for take in oldest.takers:  # before it leaves, as this may be done twice if Ctrl-C comes
            take(step, self._is_guessing)
        del self._waiting[0]
