"""Telling when a name has had its last value at a step, which the loop never says."""

import numpy as np
from numpy.typing import NDArray

from asynclog.core.entries import NO_STEP, Entries, run_starts
from asynclog.core.names import ID_COUNT, Names, Rule
from asynclog.limits import HOLD_S

_STEPS_FOR_A_HABIT = 3


class StepEnds:
    """Owned by the worker. A name's step is over once the name has another, and before that:

    - when a later step of the loop begins after the name's last value. A value that is *late*,
      behind the loop's step, may come from an evaluation that runs beside the loop. So it must also
      have been the last for HOLD_S. A name for which this has once proved false is not judged so
      again;
    - after HOLD_S, if the name is not summed and has never had two values at one step. So a slow
      or hanging loop still shows its last point.
    """

    def __init__(self, names: Names) -> None:
        self.loop_step = NO_STEP  # the highest of all values
        self.own_step = NO_STEP  # with other ranks: the highest of this rank's, which is ahead
        self._names = names
        # All by name id.
        self._step = np.full(ID_COUNT, NO_STEP)  # of its last value
        self._heard_at = np.full(ID_COUNT, -np.inf)
        self._late_at = np.full(ID_COUNT, NO_STEP)  # the loop's step at its last late value
        self._left_behind = np.full(ID_COUNT, NO_STEP)  # its last step that the loop moved on from
        self._outlasts_steps = np.zeros(ID_COUNT, bool)  # a value came for that step even so
        self._value_count = np.zeros(ID_COUNT, np.int64)
        self._repeats = np.zeros(ID_COUNT, bool)  # it has had two values at one step

    def note_own(self, entries: Entries) -> None:
        """With other ranks, `note` gets entries in the order of their steps, which hides the late
        ones. So this takes this rank's own, in the order of the calls."""
        self.own_step = self._note_late(entries, self.own_step)

    def note(self, entries: Entries, now: float) -> None:
        self.loop_step = self._note_late(entries, self.loop_step)
        if not len(entries):
            return
        by_name = np.argsort(entries["name"], kind="stable")
        name, step = entries["name"][by_name], entries["step"][by_name]
        firsts = run_starts(name)
        ends = np.append(firsts[1:], len(name))
        present = name[firsts]
        before = np.roll(step, 1)
        before[firsts] = self._step[present]
        self._repeats[name[step == before]] = True
        self._outlasts_steps[present] |= step[firsts] == self._left_behind[present]
        self._step[present], self._heard_at[present] = step[ends - 1], now
        self._value_count[present] += ends - firsts

    def over_at(
        self, points: Entries, media_steps: NDArray[np.int64], has_ranks: bool
    ) -> NDArray[np.float64]:
        """For each name's newest point, the time from which it is whole: -inf if it is already,
        and inf if only a later call can tell.

        `media_steps` has for each the highest step of the media that were logged after it.
        """
        name, step = points["name"], points["step"]
        late_at = self._late_at[name]
        moved_on = np.maximum(media_steps, self.loop_step) > np.maximum(step, late_at)
        self._left_behind[name[moved_on]] = step[moved_on]
        left_behind = (self._left_behind[name] == step) & ~self._outlasts_steps[name]

        # One rank's habit says nothing of when the others' values will come.
        single = ~self._repeats[name] & (self._names.rules[name] != Rule.SUM) & (not has_ranks)
        single &= self._value_count[name] >= _STEPS_FOR_A_HABIT
        has_another_step = (self._step[name] != step) & (self._step[name] != NO_STEP)
        return np.select(
            [has_another_step | (left_behind & (late_at <= step)), left_behind | single],
            [-np.inf, self._heard_at[name] + HOLD_S],
            np.inf,
        )

    def _note_late(self, entries: Entries, highest: int) -> int:
        """Gives the highest step after these entries."""
        reached = np.maximum.accumulate(np.maximum(entries["step"], highest))
        late = entries["step"] < reached
        self._late_at[entries["name"][late]] = np.maximum(reached[late], self.own_step)
        return int(reached.max(initial=highest))
