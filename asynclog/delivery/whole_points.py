"""For sinks that cannot replace a point, such as wandb: each goes out once, when it is whole."""

from collections.abc import Sequence
from itertools import compress

import numpy as np

from asynclog.core.batch import Item
from asynclog.core.entries import NO_ENTRIES, NO_STEP, Entries, join, run_bounds, sort_by
from asynclog.core.names import Names
from asynclog.core.tables import table_width
from asynclog.delivery.step_ends import StepEnds
from asynclog.delivery.turn import Extra, Turn, step_of
from asynclog.limits import MAX_STEP


class WholePoints:
    """Stands behind the windows, and holds each name's newest point until its step is over.

    A correction replaces the point that is held. One that comes after the point has gone, as after
    a flush in the middle of a step, is passed on: that beats losing its values.

    Owned by the worker.
    """

    def __init__(self, names: Names) -> None:
        self._ends = StepEnds(names)
        self._held = NO_ENTRIES
        self._waiting: list[tuple[int, Item]] = []  # extras, with the step that each waits for

    @property
    def waits_for_time(self) -> bool:
        """Whether a point is held. Each will become due without a further call."""
        return len(self._held) > 0

    def push(self, points: Entries, turn: Turn) -> tuple[Entries, list[Extra]]:
        """Take what the windows gave in this turn. Give the points and the extras that are due."""
        if turn.own is not None:
            self._ends.note_own(turn.own)
        self._ends.note(turn.entries, turn.now)
        has_news = len(turn.entries) or len(points) or turn.extras
        if has_news or self.waits_for_time:
            points = self._release(points, turn)
        return points, list(turn.extras) if turn.own is None else self._place_extras(points, turn)

    def _release(self, points: Entries, turn: Turn) -> Entries:
        points = join((self._held, points))
        if width := table_width(points):
            places: Sequence[int] = range(len(points) - width, len(points))
            newest = points[-width:]
        else:
            points = sort_by(points, "name")
            points = points.take(run_bounds(points["name"], points["step"])[1:] - 1)
            places = (run_bounds(points["name"])[1:] - 1).tolist()
            newest = points.take(places)
        held = list(compress(places, self._find_open(newest, turn)))
        self._held = points.take(held) if held else NO_ENTRIES
        due = np.delete(points, held) if held else points
        return due if width else sort_by(due, "order")

    def _find_open(self, newest: Entries, turn: Turn) -> list[bool]:
        """For each name's newest point, whether it is to be held."""
        has_ranks, wanted = turn.own is not None, set(turn.wanted)
        # With other ranks, this rank's media prove nothing about their steps.
        media_steps = _highest_step_after(newest, () if has_ranks else turn.extras)
        is_open = []
        columns = newest["name"].tolist(), newest["step"].tolist(), media_steps
        for name, step, media_step in zip(*columns, strict=True):
            over_at = self._ends.over_at(name, step, media_step, has_ranks, turn.hurry)
            is_open.append(over_at > turn.now and name not in wanted and not turn.end)
        return is_open

    def _place_extras(self, points: Entries, turn: Turn) -> list[Extra]:
        """Points wait for the other ranks, and media do not. So media wait here for the points of
        earlier steps, which wandb's own step would refuse after them."""
        ends = self._ends
        waiting = self._waiting + [(min(step_of(x), ends.own_step), x) for _, x in turn.extras]
        reached = MAX_STEP if turn.end else ends.loop_step
        self._waiting = [(step, item) for step, item in waiting if step > reached]
        due = [(step, item) for step, item in waiting if step <= reached]
        if not due:
            return []
        steps = np.maximum.accumulate(points["step"])
        positions = np.append(points["order"], MAX_STEP)
        placed = [(int(positions[steps.searchsorted(step, "right")]), item) for step, item in due]
        return sorted(placed, key=lambda extra: extra[0])


def _highest_step_after(points: Entries, extras: Sequence[Extra]) -> list[int]:
    """For each point, that of the extras which were logged after it."""
    if not extras:
        return [NO_STEP] * len(points)
    positions = np.array([position for position, _ in extras], np.int64)
    steps = np.array([*(step_of(item) for _, item in extras), NO_STEP], np.int64)
    from_each_on = np.maximum.accumulate(steps[::-1])[::-1]
    return from_each_on[positions.searchsorted(points["order"], "right")].tolist()
