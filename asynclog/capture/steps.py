"""This module picks the step for `log`, media and summaries that are given none.

Counts, timers and watches get theirs from `step_clock/`, which listens to `log`.
"""

from collections.abc import Hashable
from itertools import repeat
from typing import Protocol

from asynclog.core.entries import NO_STEP
from asynclog.limits import MAX_STEP

NameIds = frozenset[int]

_NO_NAMES: NameIds = frozenset()


class StepCounter:
    """A call without a step gets the step that the user has fixed, or else the current step.

    The current step is the highest that was given, and it goes up by one when a name repeats. So a
    given step can lower it again, below the step that some names have reached. Each name's last
    step is therefore kept too, and a name is never counted at a lower step than that.

    Any thread may read it. It changes only under the queue's lock. A step above `highest_given` is
    the usual case, and has no method: `Recorder.record` sets the four fields itself, because
    between real training steps one more call costs 1.5 µs.
    """

    __slots__ = (
        "_first",
        "_highest_counted",
        "_last_by_curve",
        "_last_by_name",
        "_restored",
        "current",
        "fixed",
        "given_names",
        "highest_given",
        "more_given_names",
    )

    def __init__(self, first: int | None) -> None:
        self.restart(first, _NO_NAMES)

    def restart(self, first: int | None, names: NameIds) -> None:
        """`names` already have their points at the step `first`, from the previous job."""
        self.fixed: int | None = None
        self.current = self.highest_given = self._first = NO_STEP if first is None else first
        # The names logged at `highest_given`: those of the first call there, and of the others.
        # Noting each name takes time, so that is left to the next call that has to count.
        self.given_names = _NO_NAMES
        self.more_given_names: set[NameIds] | None = None
        self._highest_counted = NO_STEP
        self._restored = dict.fromkeys(names, self._first)
        self._last_by_name = dict(self._restored)
        # A curve is a series that never moves the step on: media, or an epoch's summaries.
        self._last_by_curve: dict[Hashable, int] = {}

    def current_or(self, default: int) -> int:
        step = self.current if (fixed := self.fixed) is None else fixed
        return default if step == NO_STEP else step

    def logged_names(self) -> NameIds:
        """Return the names of the newest given step, and any names whose steps were counted."""
        self._note_given_names()
        return frozenset(name for name, _ in self._last_by_name.items() - self._restored.items())

    def names_at(self, step: int) -> list[int]:
        """Return the names whose last `log` was at this step, which is the current one."""
        self._note_given_names()
        return [name for name, last in self._last_by_name.items() if last == step]

    def fix(self, step: int | None) -> None:
        """With None, counting goes on from the highest step so far."""
        if step is None and self.fixed is not None:
            if self.fixed > self.highest_given:
                self.highest_given = self.fixed
                self.given_names, self.more_given_names = _NO_NAMES, None
            self.current = max(self.highest_given, self._highest_counted)
        self.fixed = step

    def peek(self, names: NameIds) -> int:
        """Return the step that a `log` of these names would get, if it were given none."""
        if self.fixed is not None:
            return self.fixed
        if self.given_names or self.more_given_names:
            self._note_given_names()
        step = self.current
        for last in map(self._last_by_name.get, names, repeat(NO_STEP)):
            if last >= step:
                step = last + 1
        return 0 if step == NO_STEP else MAX_STEP if step > MAX_STEP else step

    def count(self, names: NameIds) -> int:
        """Count and return the step of a `log` that was given none, while no step is fixed."""
        step = self.peek(names)
        # No function is called from the first change on, so Ctrl-C cannot come in between.
        self._last_by_name |= dict.fromkeys(names, step)
        self.current = step
        if step > self._highest_counted:
            self._highest_counted = step
        return step

    def revisit(self, given: int, names: NameIds) -> None:
        """Note a `log` whose step is not above `highest_given`."""
        if given == self.highest_given:
            self.more_given_names = self.more_given_names or set()
            self.current = given
            self.more_given_names |= {names}
        elif self.highest_given != self._first:  # do not go back to the step of a resume
            self.current = self.highest_given

    def step_for(self, curve: Hashable, given: int | None = None, default: int = 0) -> int:
        """Return the step of a curve's next point. `default` applies before any current step."""
        last = self._last_by_curve.get(curve, NO_STEP)
        step = self.current_or(default) if given is None else given
        if step < last and given is None and self.fixed is None and self.current != NO_STEP:
            step = max(last, self._highest_counted)
        self._last_by_curve[curve] = step
        return step

    def _note_given_names(self) -> None:
        last, step = self._last_by_name, self.highest_given
        for names in (self.given_names, *(self.more_given_names or ())):
            for name in names:
                if last.get(name, NO_STEP) < step:
                    last[name] = step
        self.given_names, self.more_given_names = _NO_NAMES, None


class LogListener(Protocol):
    def see_log(self, step: int, names: NameIds) -> None:
        """This runs inside `log`, under the queue's lock, once the call is queued."""


class LogListeners(dict[LogListener, None]):
    """An ordered set. Any thread may add and discard. While it is empty, it costs `log` no call."""

    def add(self, listener: LogListener) -> None:
        self[listener] = None

    def discard(self, listener: LogListener) -> None:
        self.pop(listener, None)
