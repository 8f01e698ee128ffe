"""These locks and events stay usable if Ctrl-C interrupts `log` or `close`.

A KeyboardInterrupt can come right after any call into C, and so before the result of `acquire` is
stored. Here, one call both takes the lock and notes that: `held.extend(map(acquire, ...))`.
"""

import _thread
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")


def run_with_lock(lock: "threading.RLock", timeout_s: float, work: Callable[[bool], T]) -> T:
    """Run `work` even if the wait for the lock times out, and tell it whether it has the lock."""
    held: list[bool] = []
    try:
        held.extend(map(lock.acquire, [True], [timeout_s]))
        return work(held[0])
    finally:
        if held and held[0]:
            lock.release()


class _GuardedRLock(_thread.RLock):  # type: ignore[misc]
    def __enter__(self) -> bool:  # type: ignore[override]
        held: list[bool] = []
        try:
            held.extend(map(self.acquire, [True]))
        except BaseException:
            if held:
                self.release()
            raise
        return True


def reentrant_lock() -> "threading.RLock":
    """Returns an `RLock` that is safe in a `with` statement.

    Python 3.14 runs signal handlers between a built-in `__enter__` and the block.
    """
    return _GuardedRLock() if sys.version_info >= (3, 14) else threading.RLock()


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
