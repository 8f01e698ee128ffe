"""A stream makes a window's points into batches, and puts media and summaries between them.

A sink that takes corrections gets each point as it leaves the window. Any other sink gets a point
once, when the assembler says that it is final.
"""

from collections.abc import Sequence
from itertools import pairwise
from operator import itemgetter

import numpy as np

from asynclog.core.batch import Item, batch_of, step_of
from asynclog.core.entries import NO_ENTRIES, Entries, join, run_bounds, sort_by, table_width
from asynclog.core.names import Names
from asynclog.limits import MAX_STEP
from asynclog.points.assembler import QUIET_S, Assembler, Extra, Tick


class Stream:
    """Sinks with equal options share a stream, and so its batches. The worker owns it."""

    def __init__(
        self, every: int, takes_corrections: bool, assembler: Assembler, names: Names
    ) -> None:
        self.every = every
        self.takes_corrections = takes_corrections
        self._assembler = assembler
        self._names = names
        self._held = NO_ENTRIES
        self._extras = StepOrder()

    @property
    def is_holding(self) -> bool:
        return len(self._held) > 0 or self._extras.is_holding

    def first_open_step(self, tick: Tick) -> int:
        """Points at this step, or at later steps, may still follow."""
        if self.takes_corrections or tick.releases_all or tick.wanted:
            return MAX_STEP
        return self._assembler.first_open_step(self._held, tick)

    def push(self, points: Entries, tick: Tick, steps_only_rise: bool) -> list[Item]:
        """Take the points that left the window in this tick. Return the items that are due."""
        extras = tick.extras
        if not self.takes_corrections:
            points = self._final_points(points, tick)
            if steps_only_rise:
                extras = self._extras.push(extras, self, tick)
                extras = extras if tick.own is None else _ordered_by_step(extras, points)
        return self._interleave(points, extras)

    def _final_points(self, points: Entries, tick: Tick) -> Entries:
        """Hold back the provisional points. A correction replaces the point that is held.

        A correction that comes after its point was final, as after a flush in the middle of a
        step, becomes a second point. That is better than losing its values.
        """
        if len(self._held):
            points = join((self._held, points))
        if not len(points):
            return points
        if width := table_width(points):
            newest = np.arange(len(points) - width, len(points))
        else:
            points = sort_by(points, "name")
            points = points.take(run_bounds(points["name"], points["step"])[1:] - 1)
            newest = run_bounds(points["name"])[1:] - 1
        is_held = self._assembler.find_held(points, newest, tick)
        if is_held.any():
            self._held, points = points.compress(is_held), points.compress(~is_held)
        else:
            self._held = NO_ENTRIES
        return points if width else sort_by(points, "order")

    def _interleave(self, points: Entries, extras: Sequence[Extra]) -> list[Item]:
        cuts = points["order"].searchsorted([at for at, _ in extras]).tolist() if extras else []
        items: list[Item] = []
        for index, (start, end) in enumerate(pairwise([0, *cuts, len(points)])):
            if index:
                items.append(extras[index - 1][1])
            if start < end:
                items.append(batch_of(points[start:end], self._names.table))
        return items


class StepOrder:
    """Holds items until a stream has sent the points of earlier steps, for at most QUIET_S.

    A sink whose steps only rise would refuse those points afterwards. The worker owns it.
    """

    def __init__(self) -> None:
        self._held: list[tuple[Extra, float]] = []  # each with its deadline

    @property
    def is_holding(self) -> bool:
        return bool(self._held)

    def push(self, extras: Sequence[Extra], stream: Stream, tick: Tick) -> list[Extra]:
        """Return the items that are due."""
        if not extras and not self._held:
            return []
        through = stream.first_open_step(tick)
        waiting = self._held + [(extra, tick.now + QUIET_S) for extra in extras]
        due, self._held = [], []
        for extra, deadline in waiting:
            if step_of(extra[1]) <= through or tick.now >= deadline:
                due.append(extra)
            else:
                self._held.append((extra, deadline))
        return due


def _ordered_by_step(extras: Sequence[Extra], points: Entries) -> Sequence[Extra]:
    """Put each extra after the points of its step. The ranks' merge has renumbered the points."""
    if not extras:
        return extras
    steps = np.maximum.accumulate(points["step"])
    positions = np.append(points["order"], MAX_STEP)
    positioned = [(positions.item(steps.searchsorted(step_of(x), "right")), x) for _, x in extras]
    return sorted(positioned, key=itemgetter(0))
