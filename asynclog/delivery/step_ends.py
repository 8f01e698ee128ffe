"""Telling when a name has had its last value at a step, which the loop never says."""

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from asynclog.core.entries import NO_STEP, Entries, run_bounds, sort_by
from asynclog.core.names import Names
from asynclog.core.rules import Rule
from asynclog.core.tables import table_width
from asynclog.limits import HOLD_S, RANK_TIMEOUT_S

QUIET_S = 30.0  # after this long without a further value, a point is no longer held
_STEPS_FOR_A_HABIT = 3


@dataclass(slots=True)
class _History:
    """Of one name."""

    step: int = NO_STEP  # of its last value
    heard_at: float = -math.inf
    late_at: int = NO_STEP  # the loop's step at its last late value
    left_behind: int = NO_STEP  # its last step that the loop moved on from
    outlasts_steps: bool = False  # a value came for that step even so
    value_count: int = 0
    repeats: bool = False  # it has had two values at one step


class Quiet:
    """Tells when the whole loop has logged nothing for QUIET_S. Owned by the worker."""

    def __init__(self) -> None:
        self._due_at = math.inf
        self._own_at = -math.inf  # with other ranks: when this rank last logged a value

    def has_lasted(self, has_news: bool, own: Entries | None, now: float) -> bool:
        """Call it at each turn. It is True once for each quiet spell."""
        if own is not None and len(own):
            self._own_at, has_news = now, True
        if has_news:
            # This rank's values may have waited for the other ranks, and that time counts too.
            may_be_own = now - self._own_at <= RANK_TIMEOUT_S + HOLD_S
            self._due_at = (self._own_at if may_be_own else now) + QUIET_S
        if has_lasted := now >= self._due_at:
            self._due_at = math.inf
        return has_lasted


class StepEnds:
    """Owned by the worker. A name's step is over once the name has another, and before that:

    - when a later step of the loop begins after the name's last value. A value that is *late*,
      behind the loop's step, may come from an evaluation that runs beside the loop. So it must also
      have been the last for HOLD_S. A name for which this has once proved false is not judged so
      again;
    - after HOLD_S, if the name is not summed and has never had two values at one step. So a slow
      or hanging loop still shows its last point;
    - after QUIET_S, in every case.
    """

    def __init__(self, names: Names) -> None:
        self.loop_step = NO_STEP  # the highest of all values
        self.own_step = NO_STEP  # with other ranks: the highest of this rank's, which is ahead
        self._names = names
        self._histories: defaultdict[int, _History] = defaultdict(_History)  # by name id

    def note_own(self, entries: Entries) -> None:
        """With other ranks, `note` gets entries in the order of their steps, which hides the late
        ones. So this takes this rank's own, in the order of the calls."""
        self.own_step = self._note_late(entries, self.own_step)

    def note(self, entries: Entries, now: float) -> None:
        self.loop_step = self._note_late(entries, self.loop_step)
        if width := table_width(entries):
            firsts, lasts = entries[:width], entries[-width:]
            counts = [len(entries) // width] * width
        else:
            entries = sort_by(entries, "name")
            bounds = run_bounds(entries["name"])
            firsts, lasts = entries.take(bounds[:-1]), entries.take(bounds[1:] - 1)
            counts = (bounds[1:] - bounds[:-1]).tolist()
            self._note_repeats(entries)
        columns = firsts["name"].tolist(), firsts["step"].tolist(), lasts["step"].tolist(), counts
        for name, first, last, count in zip(*columns, strict=True):
            history = self._histories[name]
            history.repeats |= first == history.step
            history.outlasts_steps |= first == history.left_behind
            history.step, history.heard_at = last, now
            history.value_count += count

    def over_at(
        self, name: int, step: int, media_step: int, has_ranks: bool, hurry: bool = False
    ) -> float:
        """For a name's newest point, the time from which it is whole: -inf if it is already.

        `media_step` is the highest of the media that were logged after it. `hurry` skips HOLD_S.
        """
        history = self._histories[name]
        if max(media_step, self.loop_step) > max(step, history.late_at):
            history.left_behind = step
        is_left_behind = history.left_behind == step and not history.outlasts_steps
        if history.step not in (step, NO_STEP) or (is_left_behind and history.late_at <= step):
            return -math.inf
        has_habit = history.value_count >= _STEPS_FOR_A_HABIT and not history.repeats
        # One rank's habit says nothing of when the others' values will come.
        is_single = has_habit and not has_ranks and self._names.rules.item(name) != Rule.SUM
        if is_left_behind or is_single:
            return -math.inf if hurry else history.heard_at + HOLD_S
        return history.heard_at + QUIET_S

    def _note_repeats(self, by_name: Entries) -> None:
        name, step = by_name["name"], by_name["step"]
        for repeated in set(name[1:][(name[1:] == name[:-1]) & (step[1:] == step[:-1])].tolist()):
            self._histories[repeated].repeats = True

    def _note_late(self, entries: Entries, highest: int) -> int:
        """Gives the highest step after these entries."""
        if not len(entries):
            return highest
        step = entries["step"]
        if step.item(0) >= highest and (step[1:] >= step[:-1]).all():
            return int(step.item(-1))
        reached = np.maximum.accumulate(np.maximum(step, highest))
        late = step < reached
        last_late = dict(zip(entries["name"][late].tolist(), reached[late].tolist(), strict=True))
        for name, at in last_late.items():
            self._histories[name].late_at = max(at, self.own_step)
        return int(reached[-1])
