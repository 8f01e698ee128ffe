"""The assembler decides when a point is final, since the loop never says that a step is over.

A point is final when its name has a value at another step, or when the loop has logged two later
steps. The loop's steps do not count for a name that has been *late*, or behind the loop's step.
Every point is final at a flush, and after QUIET_S without a value for its name.

One later step would not be enough. An evaluation on another thread can log its first batch while
the loop is still at that step, and its second batch just after the loop has moved on.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from asynclog.core.batch import Item
from asynclog.core.entries import ENTRY, NO_STEP, Entries, Indices, row_width
from asynclog.core.tasks import Barrier
from asynclog.limits import HOLD_S, MAX_STEP, RANK_TIMEOUT_S

QUIET_S = 30.0

Extra = tuple[int, Item]  # a position in the queue, and media or a summary, which no window reduces
Watched = tuple[str, Item]  # the scope of a watch, and its points or media

_ID_COUNT = np.iinfo(ENTRY["name"]).max + 1


class Tick(NamedTuple):
    """A tick holds all that the worker has found in one wake-up."""

    entries: Entries  # of all ranks
    own: Entries | None  # with other ranks: this rank's new entries, which are ahead of `entries`
    extras: Sequence[Extra]  # sorted by position
    watched: Sequence[Watched]  # the assembler ignores their steps
    now: float
    is_awaited: bool  # a caller waits for the sinks, so nothing waits for HOLD_S
    wanted: Sequence[int]  # the caller needs these names' points, so they are final
    releases_all: bool  # after a flush or QUIET_S without any logging, nothing is held back


class Assembler:
    """Follows the loop's step and each name's step. The worker owns it."""

    def __init__(self) -> None:
        self.loop_step = NO_STEP  # the highest step of all values
        self._previous_step = NO_STEP  # the loop's step before that one
        self._own_step = NO_STEP  # with other ranks: the highest step of this rank's values
        self._own_logged_at = -math.inf  # with other ranks: the time of this rank's last value
        self._quiet_at = math.inf  # the time at which the whole loop counts as quiet
        self._open_until = -math.inf  # the time from which all points so far are final
        # By name id:
        self._steps = np.zeros(_ID_COUNT, np.int64)  # the step of its last value
        self._logged_at = np.zeros(_ID_COUNT)  # the time of its last value
        self._late_below = np.full(_ID_COUNT, NO_STEP, np.int64)  # points below it are late

    def begin_tick(
        self,
        entries: Entries,
        own: Entries | None,
        extras: Sequence[Extra],
        watched: Sequence[Watched],
        barriers: Sequence[Barrier],
        now: float,
    ) -> Tick:
        is_quiet = self._has_gone_quiet(bool(len(entries) or extras or watched), own, now)
        releases_all = is_quiet or any(barrier.ends_windows for barrier in barriers)
        wanted = [name for barrier in barriers for name in barrier.wanted]
        return Tick(entries, own, extras, watched, now, bool(barriers), wanted, releases_all)

    def follow(self, tick: Tick) -> None:
        """Record the tick's steps. The methods below need this, and nothing else does."""
        if tick.own is not None and len(tick.own):
            # The merge of the ranks sorts entries by step, which hides the late ones.
            self._own_step = self._mark_late(tick.own, self._own_step).item(-1)
        if len(tick.entries):
            self._follow_entries(tick.entries, tick.now)
        if tick.releases_all:
            self._open_until = -math.inf

    def is_final(self, points: Entries, tick: Tick) -> NDArray[np.bool_]:
        """Tell for each point whether it is final. Pass only the newest point of a name."""
        if tick.releases_all:
            return np.ones(len(points), bool)
        names, steps = points["name"].astype(np.intp), points["step"]
        is_final: NDArray[np.bool_] = self._steps[names] != steps
        if not is_final.all():  # in a steady loop, every name has moved on
            is_final |= (steps < self._previous_step) & (self._late_below[names] == NO_STEP)
            is_final |= self._logged_at[names] <= tick.now - QUIET_S
            if tick.wanted:
                is_final |= np.isin(names, tick.wanted)
        return is_final

    def find_held(self, points: Entries, newest: Indices, tick: Tick) -> NDArray[np.bool_]:
        """Tell which points a sink that takes no corrections must not get yet.

        `newest` has the index of each name's newest point. The points of one step of the loop
        leave together, since wandb charts a value against the others in its row.
        """
        is_held = np.zeros(len(points), bool)
        provisional = newest[~self.is_final(points.take(newest), tick)]
        is_held[provisional] = True
        if len(provisional) and not tick.wanted:
            step = self._lowest_step(points.take(provisional))
            if step < self.loop_step:
                # A name that has gone back may have two points at this step, which must stay apart.
                is_held |= (points["step"] == step) & (self._late_below[points["name"]] < step)
        return is_held

    def first_open_step(self, held: Entries, tick: Tick) -> int:
        """Return the lowest step at which the loop may still complete a point, or MAX_STEP."""
        if tick.now < self._open_until:  # a window may still hold the points of the loop's step
            return min(self._lowest_step(held), self.loop_step)
        waits_for_ranks = self._own_step > self.loop_step
        return self.loop_step + 1 if waits_for_ranks else MAX_STEP

    def _follow_entries(self, entries: Entries, now: float) -> None:
        loop_steps = self._mark_late(entries, self.loop_step)
        if (highest := loop_steps.item(-1)) > self.loop_step:
            reached_at = loop_steps.searchsorted(highest)
            self._previous_step = loop_steps.item(reached_at - 1) if reached_at else self.loop_step
            self.loop_step = highest
        width = row_width(entries["name"])
        newest = entries[-width:] if width else entries
        names = newest["name"].astype(np.intp)
        self._steps[names] = newest["step"]  # of repeated indices, the last wins
        self._logged_at[names] = now
        self._open_until = now + QUIET_S

    def _lowest_step(self, points: Entries) -> int:
        """Late points do not count, as they are not at a step of the loop."""
        return int(points["step"].min(where=~self._is_late(points), initial=MAX_STEP))

    def _is_late(self, points: Entries) -> NDArray[np.bool_]:
        return points["step"] < self._late_below[points["name"]]

    def _mark_late(self, entries: Entries, loop_step: int) -> NDArray[np.int64]:
        """Record the names that have late values. Return the loop's step after each entry."""
        steps = entries["step"]
        if steps.item(0) >= loop_step and (steps[1:] >= steps[:-1]).all():
            return steps
        loop_steps: NDArray[np.int64] = np.maximum.accumulate(np.maximum(steps, loop_step))
        is_late = steps < loop_steps
        names = entries["name"][is_late]
        self._late_below[names] = np.maximum(self._late_below[names], loop_steps[is_late])
        return loop_steps

    def _has_gone_quiet(self, has_news: bool, own: Entries | None, now: float) -> bool:
        """Return True once, when the whole loop has logged nothing for QUIET_S."""
        if own is not None and len(own):
            self._own_logged_at, has_news = now, True
        if has_news:
            # This rank's values may have waited for the other ranks, and that time counts too.
            may_be_own = now - self._own_logged_at <= RANK_TIMEOUT_S + HOLD_S
            self._quiet_at = (self._own_logged_at if may_be_own else now) + QUIET_S
        if is_quiet := now >= self._quiet_at:
            self._quiet_at = math.inf
        return is_quiet
