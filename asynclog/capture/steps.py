"""Which step a value gets when it is given none."""

from typing import Protocol

from asynclog.capture.plans import CallPlan
from asynclog.core.entries import NO_STEP
from asynclog.limits import MAX_STEP

_MAX_WAITERS = 1_000
_NO_NAMES: frozenset[int] = frozenset()


class StepCounter:
    """A call without a step stays at the current step until a name repeats, which starts the next.

    Any thread may read `current`. It changes only under the queue's lock. A step above
    `highest_given` is the usual case, and has no method: `Recorder.record` sets the four fields
    itself, because between real training steps one more call costs 1.5 µs.
    """

    __slots__ = ("current", "highest_given", "names_at_step", "plans_at_step")

    def __init__(self, first: int | None) -> None:
        self.current = NO_STEP if first is None else first
        self.highest_given = self.current
        # The names logged at the current step are in these two together. Merging them takes time,
        # so a call that has a step only notes its plan, and a call without one does the merging.
        self.names_at_step = _NO_NAMES
        self.plans_at_step: set[CallPlan] | None = None

    def infer(self, plan: CallPlan) -> int:
        """The step of a call that was given none."""
        names = self.names_at_step.union(*(each.name_ids for each in self.plans_at_step or ()))
        if self.current == NO_STEP or not names.isdisjoint(plan.name_ids):
            self.current, names = min(self.current + 1, MAX_STEP), _NO_NAMES
        self.names_at_step, self.plans_at_step = names | plan.name_ids, None
        return self.current

    def revisit(self, given: int, plan: CallPlan) -> None:
        """Note a call whose step is not above `highest_given`."""
        self.current = self.highest_given
        if given == self.current:
            self.plans_at_step = self.plans_at_step or set()
            self.plans_at_step.add(plan)

    def current_or(self, default: int) -> int:
        return default if self.current == NO_STEP else self.current


class StepWaiter(Protocol):
    """A measurement, such as a timer's, that takes the step of the next `log`."""

    ended: bool
    span_id: int

    def assign_step(self, step: int) -> None: ...


class StepWaiters(dict[StepWaiter, None]):
    """An ordered set. Any thread may add and discard; assigning is under the queue's lock."""

    @property
    def crowded(self) -> bool:
        """So many are waiting that no `log` seems to be coming."""
        return len(self) >= _MAX_WAITERS

    def add(self, waiter: StepWaiter) -> None:
        self[waiter] = None

    def discard(self, waiter: StepWaiter) -> None:
        self.pop(waiter, None)

    def assign_all(self, step: int) -> None:
        for waiter in list(self):
            self._assign(waiter, step)

    def assign_ended(self, step: int, span_id: int | None = None) -> None:
        """For when the next `log` cannot be waited for. Those that still run may yet see one."""
        for waiter in list(self):
            if waiter.ended and span_id in (None, waiter.span_id):
                self._assign(waiter, step)

    def _assign(self, waiter: StepWaiter, step: int) -> None:
        if self.pop(waiter, True) is None:  # else another thread has just discarded it
            waiter.assign_step(step)
