"""For sinks that chart against a counter: items wait until their step's total is known."""

from collections.abc import Sequence

import numpy as np

from asynclog.core.axis import TotalsByStep, has_steps, on_axis, steps_of
from asynclog.core.batch import Batch, Item
from asynclog.core.entries import NO_STEP, select
from asynclog.core.metrics import total_of
from asynclog.core.names import Names
from asynclog.core.tasks import Start
from asynclog.delivery.outbox.queued import size_of
from asynclog.delivery.step_ends import StepEnds
from asynclog.delivery.turn import Turn
from asynclog.limits import HOLD_S, MAX_STEP
from asynclog.runtime.diagnostics import Diagnostics

_MAX_HELD_BYTES = 64 * 2**20  # for one sink. Only media at a step that never ends can reach it


class Axis:
    """One counter, as all sinks share it. Owned by the worker.

    Until something is counted, steps stand in for the total, so that no point hides another.
    """

    def __init__(self, counter: str, start: Start, names: Names, diagnostics: Diagnostics) -> None:
        self.counter = counter
        self.whole_through = NO_STEP  # the totals up to this step are known
        self._names = names
        self._diagnostics = diagnostics
        self._resume_step = start.step
        self._is_resumed = counter in start.totals
        self._totals = TotalsByStep(float(start.totals.get(counter, 0)))
        self._origin: int | None = None if self._is_resumed else 0  # of the steps that stand in
        self._ends = StepEnds(names)
        self._id: int | None = None  # of its totals, once it is counted

    @property
    def loop_step(self) -> int:
        return self._ends.loop_step

    @property
    def last_step(self) -> int:
        """NO_STEP until something is counted."""
        return self._totals.last_step

    def note(self, turn: Turn) -> None:
        if turn.own is not None:
            self._ends.note_own(turn.own)
        self._ends.note(turn.entries, turn.now)
        if (id := self._names.id_of(total_of(self.counter))) is None:
            return
        self._id = id
        if len(new := select(turn.entries, turn.entries["name"] == id)):
            self._totals.extend(new["step"], new["value"])
        if (step := self.last_step) != NO_STEP:
            over_at = self._ends.over_at(id, step, NO_STEP, turn.own is not None)
            self.whole_through = step if over_at <= turn.now else step - 1

    def place(self, item: Item) -> Item:
        steps = steps_of(item)
        totals = self._totals.at(steps)
        if self.last_step == NO_STEP:
            self._origin = int(steps.min()) if self._origin is None else self._origin
            if (ahead := np.maximum(steps - self._origin, 0)).any():
                self.warn_if_never_counted()
                if not self._is_resumed:
                    return item
                totals += ahead
        if self._is_resumed and steps.min() < (self._resume_step or 0) - 1:
            self._diagnostics.warn_once(
                ("before resume", self.counter),
                f"the total of {self.counter!r} at step {steps.min()} is from before this run "
                "resumed, so points there stand at the total that it resumed from",
            )
        title = self.counter if self._id is None else self._names.table[self._id]
        return on_axis(item, title, totals)

    def warn_if_never_counted(self) -> None:
        if self.last_step == NO_STEP:
            self._diagnostics.warn_once(
                ("totals", self.counter),  # so that an unused key of `totals` gets no second one
                f"the axis {self.counter!r} has not been counted, so charts go by the step until "
                f"it is: call logger.count({self.counter!r}, n)",
            )


class Gate:
    """Holds one sink's items until the axis can place them. Owned by the worker.

    A step that the counter has not reached may have no count at all. Its items go once the loop has
    left it, and they have waited for HOLD_S.
    """

    def __init__(self, axis: Axis) -> None:
        self._axis = axis
        self._held: list[tuple[Item, float]] = []  # with the time when each came
        self._highest_step = NO_STEP

    @property
    def waits_for_time(self) -> bool:
        """Whether an item is held. Each will become due without a further call."""
        return bool(self._held)

    def push(self, items: Sequence[Item], turn: Turn) -> list[Item]:
        """Gives those that are due."""
        axis = self._axis
        waiting = self._held + [(item, turn.now) for item in items]
        loop_step = axis.loop_step
        if axis.last_step == NO_STEP:  # it may never be, and the loop may log only media
            self._highest_step = max([self._highest_step, *(steps_of(x).max() for x in items)])
            loop_step = max(loop_step, self._highest_step if turn.own is None else NO_STEP)
        # The script waits for some points, but none may go before its step has a count.
        counted = axis.last_step if turn.wanted else axis.whole_through
        is_full = sum(size_of(item) for item, _ in self._held) > _MAX_HELD_BYTES
        due, self._held = [], []
        for item, since in waiting:
            has_waited = turn.hurry or turn.now - since >= HOLD_S
            through = max(counted, loop_step - 1 if has_waited else NO_STEP)
            ready, rest = _split(item, MAX_STEP if turn.end or is_full else through)
            if ready is not None:
                due.append(axis.place(ready) if has_steps(ready) else ready)
            if rest is not None:
                self._held.append((rest, since))
        return due


def _split(item: Item, step: int) -> tuple[Item | None, Item | None]:
    """What is at this step or before it, and what is after."""
    is_ready = steps_of(item) <= step
    if is_ready.all() or not has_steps(item):
        return item, None
    if isinstance(item, Batch) and is_ready.any():
        return item._where(is_ready), item._where(~is_ready)
    return None, item
