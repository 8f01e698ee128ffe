"""Provides an event that the user's thread can wait for, even if Ctrl-C interrupts `close`."""

import threading
from contextlib import suppress


class Wakeup:
    """Wakes one waiter, now or at its next wait. Safe in signal handlers and finalizers.

    It is a bare lock: a timed `SimpleQueue.get` can block for ever in Python 3.11.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()  # released while a notification is pending
        self._lock.acquire()

    def notify(self) -> None:
        with suppress(RuntimeError):  # a notification is pending already
            self._lock.release()

    def wait(self, seconds: float) -> None:
        self._lock.acquire(timeout=max(seconds, 0))


class Flag:
    """Replaces `threading.Event`, whose lock stays held if Ctrl-C comes at the wrong moment.

    Setting it wakes only one waiter early. Others see it when their wait is over.
    """

    def __init__(self) -> None:
        self._is_set = False
        self._wakeup = Wakeup()

    def is_set(self) -> bool:
        return self._is_set

    def set(self) -> None:
        self._is_set = True
        self._wakeup.notify()

    def wait(self, seconds: float) -> bool:
        if not self._is_set:
            self._wakeup.wait(seconds)
        return self._is_set
