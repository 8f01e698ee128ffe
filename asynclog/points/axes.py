"""An axis gives items a counter's total as their x value, once their step's total is known."""

from collections.abc import Sequence

import numpy as np

from asynclog.core.batch import Batch, Item, TotalsByStep, has_steps, on_axis, steps_of
from asynclog.core.entries import NO_ENTRIES, NO_STEP, select
from asynclog.core.metrics import total_of
from asynclog.core.names import Names
from asynclog.core.tasks import Start
from asynclog.limits import HOLD_S, MAX_STEP
from asynclog.outbox.queued import size_of
from asynclog.points.assembler import Assembler, Tick
from asynclog.runtime.diagnostics import Diagnostics

_MAX_HELD_BYTES = 64 * 2**20  # for one sink. Only media at a step that never ends can reach it


class Axis:
    """Keeps one counter's totals for all sinks that use it. The worker owns it.

    Until something is counted, the step is the x value, so that no point hides another.
    """

    def __init__(
        self,
        counter: str,
        start: Start,
        assembler: Assembler,
        names: Names,
        diagnostics: Diagnostics,
    ) -> None:
        self.counter = counter
        self.final_through = NO_STEP  # the totals up to this step are final
        self._assembler = assembler
        self._names = names
        self._diagnostics = diagnostics
        self._resume_step = start.step
        self._is_resumed = counter in start.totals
        self._totals = TotalsByStep(float(start.totals.get(counter, 0)))
        # Until something is counted, x is the start total plus the steps since this step.
        self._origin: int | None = None if self._is_resumed else 0
        self._newest = NO_ENTRIES  # the counter's newest point
        self._id: int | None = None  # of its totals, once it is counted

    @property
    def loop_step(self) -> int:
        return self._assembler.loop_step

    @property
    def last_step(self) -> int:
        """This is the step of the last count, or NO_STEP."""
        return self._totals.last_step

    def follow(self, tick: Tick) -> None:
        """Record the tick's totals, after the assembler has followed the tick."""
        if (id := self._names.id_of(total_of(self.counter))) is None:
            return
        self._id = id
        if len(new := select(tick.entries, tick.entries["name"] == id)):
            self._totals.extend(new["step"], new["value"])
            self._newest = new[-1:].copy()
        if (step := self.last_step) != NO_STEP:
            is_final = self._assembler.is_final(self._newest, tick).item()
            self.final_through = step if is_final else step - 1

    def with_totals(self, item: Item) -> Item:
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
                "resumed, so points there get the total that it resumed from",
            )
        output_name = self.counter if self._id is None else self._names.table[self._id]
        return on_axis(item, output_name, totals)

    def warn_if_never_counted(self) -> None:
        if self.last_step == NO_STEP:
            self._diagnostics.warn_once(
                ("totals", self.counter),  # so that an unused key of `totals` gets no second one
                f"the axis {self.counter!r} has not been counted, so charts go by the step until "
                f"it is: call logger.count({self.counter!r}, n)",
            )


class Gate:
    """Holds one sink's items until the axis has their totals. The worker owns it.

    A step that the counter has not reached may have no count at all. Its items go once the loop has
    left it and they have waited for HOLD_S.
    """

    def __init__(self, axis: Axis) -> None:
        self.axis = axis
        self._held: list[tuple[Item, float]] = []  # with the time when each came
        self._highest_step = NO_STEP

    @property
    def is_holding(self) -> bool:
        return bool(self._held)

    def push(self, items: Sequence[Item], tick: Tick) -> list[Item]:
        """Return the items that are due, with their totals."""
        axis = self.axis
        waiting = self._held + [(item, tick.now) for item in items]
        loop_step = axis.loop_step
        if axis.last_step == NO_STEP:  # it may never be counted, and the loop may log only media
            self._highest_step = max([self._highest_step, *(steps_of(x).max() for x in items)])
            loop_step = max(loop_step, self._highest_step if tick.own is None else NO_STEP)
        # The script waits for some points, but none may go before its step has a count.
        counted = axis.last_step if tick.wanted else axis.final_through
        is_full = sum(size_of(item) for item, _ in self._held) > _MAX_HELD_BYTES
        due, self._held = [], []
        for item, since in waiting:
            has_waited = tick.is_awaited or tick.now - since >= HOLD_S
            through = max(counted, loop_step - 1 if has_waited else NO_STEP)
            ready, rest = _split(item, MAX_STEP if tick.releases_all or is_full else through)
            if ready is not None:
                due.append(axis.with_totals(ready) if has_steps(ready) else ready)
            if rest is not None:
                self._held.append((rest, since))
        return due


def _split(item: Item, step: int) -> tuple[Item | None, Item | None]:
    """Split the item into the part up to this step and the part after it."""
    is_ready = steps_of(item) <= step
    if is_ready.all() or not has_steps(item):
        return item, None
    if isinstance(item, Batch) and is_ready.any():
        return item.take(is_ready), item.take(~is_ready)
    return None, item
