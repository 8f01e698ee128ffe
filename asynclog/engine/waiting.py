"""How the user's thread waits for the background threads."""

import time
from collections.abc import Callable

from asynclog.core.flag import Flag

_SHORTEST_POLL_S = 0.0005
_LONGEST_POLL_S = 0.05

SecondsLeft = Callable[[], float]


def countdown(seconds: float, progress: Callable[[], object] = lambda: None) -> SecondsLeft:
    """A deadline that starts again whenever the result of `progress` changes."""
    seen, deadline = progress(), time.monotonic() + seconds

    def seconds_left() -> float:
        nonlocal seen, deadline
        if (now := progress()) != seen:
            seen, deadline = now, time.monotonic() + seconds
        return deadline - time.monotonic()

    return seconds_left


def earliest(*deadlines: SecondsLeft) -> SecondsLeft:
    return lambda: min(seconds_left() for seconds_left in deadlines)


def wait(done: Flag, seconds_left: SecondsLeft, hurry: Callable[[], None]) -> bool:
    """Whether `done` was set in time. Calls `hurry` meanwhile: often at first, then less so."""
    began = time.monotonic()
    while not done.is_set():
        hurry()
        left = seconds_left()
        if left <= 0:
            return done.is_set()
        poll = min(max((time.monotonic() - began) / 20, _SHORTEST_POLL_S), _LONGEST_POLL_S)
        done.wait(min(poll, left))
    return True
