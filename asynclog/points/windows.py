"""A window combines values into one point for each name and step, or name and `every` steps."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from asynclog.core.batch import step_of
from asynclog.core.entries import (
    NO_ENTRIES,
    WINDOW,
    Entries,
    combine,
    join,
    run_starts,
    sort_by,
    table_width,
)
from asynclog.core.names import Names
from asynclog.limits import HOLD_S
from asynclog.points.assembler import Tick

UNMERGED = 0  # as `every`: each value is a point of its own, as with torch's SummaryWriter

# As a kept entry's order, this marks it as sent. As its window, this closes the window.
_WRITTEN = -1


class Windows:
    """Combines each name's values until their window is over. The worker owns it.

    A window is one step, or `every` distinct steps, and it is over when a later one begins. The
    points at its last step also leave HOLD_S after that step has begun, so that a slow loop shows
    them. A point that leaves may be provisional: if more values come for its step, they join it,
    and it leaves again as a correction.
    """

    def __init__(self, every: int, names: Names, went_back: Callable[[str, int, int], None]):
        self._every = every
        self._names = names
        self._went_back = went_back
        # Each name's last point is in one of these.
        self._written = NO_ENTRIES
        self._held = NO_ENTRIES  # in the order of the calls
        self._newest_step = -1
        self._window = 0
        self._window_steps: set[int] = set()
        self._last_step = -1  # the step that joined the open window last
        self._held_since: float | None = None

    @property
    def is_holding(self) -> bool:
        return len(self._held) > 0

    def push(self, tick: Tick) -> Entries:
        """Take the tick's entries, and return the points that are due, in call order."""
        if self._every == UNMERGED:
            return tick.entries
        if tick.own is None:  # with other ranks, this rank's media prove nothing about their steps
            for _, item in tick.extras:
                self._newest_step = max(self._newest_step, step_of(item))
        end = tick.releases_all or (tick.is_awaited and self._every == 1)
        if not len(tick.entries) and not end and self._held_since is None:
            return NO_ENTRIES
        entries = join((self._held, tick.entries))
        if self._every == 1 and not end and self._continues_table(entries):
            width = len(self._held)
            self._held, self._held_since = entries[-width:], tick.now
            self._newest_step = entries["step"].item(-1)
            return entries[:-width]
        points = self._close_windows(entries, tick.now, end)
        if end and tick.is_awaited:  # a flush starts a new window, but a pause must move no window
            self._start_window()
        return points

    def _continues_table(self, entries: Entries) -> bool:
        """Tell whether the held points start a table whose last row is at a new step."""
        width = len(self._held)
        if not width or table_width(entries) != width:
            return False
        steps = set(entries["step"][-width:].tolist())
        return len(steps) == 1 and steps.pop() > self._newest_step

    def _close_windows(self, entries: Entries, now: float, end: bool) -> Entries:
        """Return the points that are due. `entries` begin with the held points."""
        before = self._open_window()
        merged = self._merge(entries)
        is_last = np.ones(len(merged), bool)
        is_last[:-1] = merged["name"][1:] != merged["name"][:-1]
        last = merged.compress(is_last)

        # Only a name's last point can be held back, and only if it is in the newest window.
        window = last["step"] if self._every == 1 else last[WINDOW]
        held = (last["order"] != _WRITTEN) & (window == self._open_window())
        if self._held_since is None or self._open_window() != before:
            self._held_since = now
        filling = self._every > 1 and len(self._window_steps) < self._every
        # A point at an earlier step of the window could not be corrected: a value at the last step
        # would move it there.
        timed = held & (not filling) & (self._every == 1 or last["step"] >= self._last_step)
        if end:
            held[:] = False
        elif now - self._held_since >= HOLD_S:
            held &= ~timed
        if not (held & timed).any():
            self._held_since = None

        due = merged["order"] != _WRITTEN
        due[is_last] &= ~held
        self._held, self._written = sort_by(last.compress(held), "order"), last.compress(~held)
        self._written["order"] = self._written[WINDOW] = _WRITTEN
        (chosen,) = due.nonzero()
        return merged.take(chosen[merged["order"][chosen].argsort(kind="stable")])

    def _merge(self, entries: Entries) -> Entries:
        """Combine the kept and the new entries, first by step and then by window. Sort by name."""
        if len(new := entries[len(self._held) :]):
            self._newest_step = max(self._newest_step, int(new["step"].max()))
            if self._every > 1:
                new[WINDOW] = self._assign_windows(new)
        merged = join((self._written, entries)) if len(self._written) else entries
        merged = combine(sort_by(merged, "name"), self._names, "step")
        name, step = merged["name"], merged["step"]
        for at in ((step[1:] < step[:-1]) & (name[1:] == name[:-1])).nonzero()[0][:1]:
            self._went_back(self._names.table[name[at]], int(step[at]), int(step[at + 1]))
        return merged if self._every == 1 else combine(merged, self._names, WINDOW)

    def _open_window(self) -> int:
        return self._newest_step if self._every == 1 else self._window

    def _assign_windows(self, entries: Entries) -> NDArray[np.int64]:
        """Number each entry's window. An entry that `every` skips gets its own, closed window."""
        windows = _WRITTEN - 1 - np.arange(len(entries), dtype=np.int64)
        usual = ~self._names.unwindowed[entries["name"]]
        windows[usual] = self._windows_of(entries["step"][usual])
        return windows

    def _windows_of(self, steps: NDArray[np.int64]) -> NDArray[np.int64]:
        starts = run_starts(steps)
        windows = []
        for step in steps[starts].tolist():
            if len(self._window_steps) == self._every and step not in self._window_steps:
                self._start_window()
            if step not in self._window_steps:
                self._window_steps.add(step)
                self._last_step = step
            windows.append(self._window)
        return np.repeat(windows, np.diff(starts, append=len(steps)))

    def _start_window(self) -> None:
        self._window += 1
        self._window_steps.clear()
