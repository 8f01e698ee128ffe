"""These types say whether a logger is open, why it closes, and how its run ended."""

import signal
from enum import Enum, auto
from typing import Literal

Outcome = Literal["finished", "failed", "killed"]

# A shell reports these statuses for a process that a signal ended. Handlers often exit with them.
_KILLED_STATUSES = (128 + signal.SIGINT, 128 + signal.SIGTERM)


class State(Enum):
    OPEN = auto()
    CLOSING = auto()  # it takes no more calls, and is writing what it has
    CLOSED = auto()
    ORPHANED = auto()  # a copy in another process, which has neither the threads nor the sinks


class CloseReason(Enum):
    REQUESTED = auto()  # `close()`, or the end of a `with` block
    EXIT = auto()  # the interpreter is shutting down
    COLLECTED = auto()  # nothing refers to the logger any more
    EXCEPTION = auto()  # an exception has left the `with` block, or ended the script
    SIGNAL = auto()  # SIGTERM is about to end the process

    @property
    def is_failure(self) -> bool:
        return self in (CloseReason.EXCEPTION, CloseReason.SIGNAL)


def outcome_of(error: BaseException | None) -> Outcome:
    """Return the outcome of a run that ends with this exception."""
    if isinstance(error, SystemExit):
        if error.code in _KILLED_STATUSES:
            return "killed"
        return "finished" if error.code in (None, 0) else "failed"
    if isinstance(error, KeyboardInterrupt):
        return "killed"
    return "finished" if isinstance(error, StopIteration | GeneratorExit | None) else "failed"
