"""An event that the user's thread can wait for, whatever interrupts it."""

import threading
from contextlib import suppress


class Bell:
    """Wakes one waiter, now or at its next wait. Safe in signal handlers and finalizers.

    It is a bare lock: a timed `SimpleQueue.get` can block for ever in Python 3.11.
    """

    def __init__(self) -> None:
        self._silence = threading.Lock()
        self._silence.acquire()

    def ring(self) -> None:
        with suppress(RuntimeError):  # it is ringing already
            self._silence.release()

    def wait(self, seconds: float) -> None:
        self._silence.acquire(timeout=max(seconds, 0))


class Flag:
    """As `threading.Event`, whose lock stays held if Ctrl-C comes at the wrong moment of a wait.

    Setting it wakes only one waiter early. Others see it when their wait is over.
    """

    def __init__(self) -> None:
        self._is_set = False
        self._bell = Bell()

    def is_set(self) -> bool:
        return self._is_set

    def set(self) -> None:
        self._is_set = True
        self._bell.ring()

    def wait(self, seconds: float) -> bool:
        if not self._is_set:
            self._bell.wait(seconds)
        return self._is_set
