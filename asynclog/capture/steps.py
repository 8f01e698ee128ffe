"""Which step a value gets when it is given none."""

from collections.abc import Hashable
from itertools import repeat
from typing import Protocol

from asynclog.core.entries import NO_STEP
from asynclog.limits import MAX_STEP

NameIds = frozenset[int]

_MAX_WAITERS = 1_000
_NO_NAMES: NameIds = frozenset()
_NOWHERE = NO_STEP, _NO_NAMES


class StepCounter:
    """What is given no step takes the one that the user has fixed, or else the current one.

    The current step is the highest that was given, and a name that repeats counts on from it. A
    given step can thus take it back, below names that were counted further. So each name's last
    step is kept too, and no name is put behind that.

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
        """`names` have had their points at the step `first`, in the job before."""
        self.fixed: int | None = None
        self.current = self.highest_given = self._first = NO_STEP if first is None else first
        # The names logged at `highest_given`: those of the first call there, and of the others.
        # Noting each name takes time, so that is left to the next call that has to count.
        self.given_names = _NO_NAMES
        self.more_given_names: set[NameIds] | None = None
        self._highest_counted = NO_STEP
        self._restored = dict.fromkeys(names, self._first)
        self._last_by_name = dict(self._restored)
        # A curve is a series that never moves the step on: media, a timer, an epoch's summaries.
        # Each has its last step, and the names of the last `log` that it took a step from.
        self._last_by_curve: dict[Hashable, tuple[int, NameIds]] = {}

    def current_or(self, default: int) -> int:
        step = self.current if (fixed := self.fixed) is None else fixed
        return default if step == NO_STEP else step

    def logged_names(self) -> NameIds:
        """Those of the newest step that was given, and any that were counted."""
        self._note_given_names()
        return frozenset(name for name, _ in self._last_by_name.items() - self._restored.items())

    def names_at(self, step: int) -> list[int]:
        """Those whose last `log` was at this step, which is the current one."""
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
        """The step that a `log` of these names would get, if it were given none."""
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
        """The step of a `log` that was given none, while none is fixed."""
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
        elif self.highest_given != self._first:  # where a run resumed is no step to go back to
            self.current = self.highest_given

    def place(self, curve: Hashable, given: int | None = None, default: int = 0) -> int:
        """The step of a curve's next point. `default` is for when there is no current step yet."""
        last, names = self._last_by_curve.get(curve, _NOWHERE)
        step = self.current_or(default) if given is None else given
        if step < last and given is None and self.fixed is None and self.current != NO_STEP:
            step = max(last, self._highest_counted)
        self._last_by_curve[curve] = step, names
        return step

    def follow(self, curve: Hashable, step: int, names: NameIds) -> int | None:
        """The step of a curve's point that goes with a `log` of these names at `step`.

        None if that `log` is behind the curve, as a late evaluation is. A curve goes back only with
        the names that it followed before: then the user has started their steps again.
        """
        last, followed = self._last_by_curve.get(curve, _NOWHERE)
        if self.fixed is not None:
            step = self.fixed
        elif step < last and names.isdisjoint(followed):
            return None
        self._last_by_curve[curve] = step, names
        return step

    def _note_given_names(self) -> None:
        last, step = self._last_by_name, self.highest_given
        for names in (self.given_names, *(self.more_given_names or ())):
            for name in names:
                if last.get(name, NO_STEP) < step:
                    last[name] = step
        self.given_names, self.more_given_names = _NO_NAMES, None


class StepWaiter(Protocol):
    """A measurement, such as a timer's, that takes the step of the next `log`.

    It discards itself once it has dealt with its step, so that Ctrl-C cannot lose it on the way.
    """

    def see_log(self, step: int, names: NameIds) -> None: ...

    def stop_waiting(self, span_id: int | None) -> None:
        """Take the current step, if it has ended and belongs to this span (None: to any)."""


class StepWaiters(dict[StepWaiter, None]):
    """An ordered set. Any thread may add and discard; the rest is under the queue's lock."""

    @property
    def crowded(self) -> bool:
        """So many are waiting that no `log` seems to be coming."""
        return len(self) >= _MAX_WAITERS

    def add(self, waiter: StepWaiter) -> None:
        self[waiter] = None

    def discard(self, waiter: StepWaiter) -> None:
        self.pop(waiter, None)

    def see_log(self, step: int, names: NameIds) -> None:
        for waiter in list(self):
            waiter.see_log(step, names)

    def stop_waiting(self, span_id: int | None = None) -> None:
        """For when the next `log` cannot be waited for. Those that still run may yet see one."""
        for waiter in list(self):
            waiter.stop_waiting(span_id)
