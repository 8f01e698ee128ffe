"""Where a logger is in its life, and why it closes."""

from enum import Enum, auto


class State(Enum):
    OPEN = auto()
    CLOSING = auto()  # it takes no more calls, and is writing what it has
    CLOSED = auto()
    ORPHANED = auto()  # a copy in another process, which has neither the threads nor the sinks


class CloseReason(Enum):
    REQUESTED = auto()  # `close()`, or the end of a `with` block
    EXIT = auto()  # the interpreter is shutting down
    COLLECTED = auto()  # nothing refers to the logger any more
    EXCEPTION = auto()  # one has left the `with` block, or ended the script
    SIGNAL = auto()  # SIGTERM is about to end the process

    @property
    def is_failure(self) -> bool:
        return self in (CloseReason.EXCEPTION, CloseReason.SIGNAL)
