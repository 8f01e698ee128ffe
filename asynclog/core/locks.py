"""Taking a lock on the user's thread, so that Ctrl-C cannot leave it held.

A KeyboardInterrupt can come right after any call into C, and so before the result of `acquire` is
stored. Here, one call both takes the lock and notes that: `held.extend(map(acquire, ...))`.
"""

import _thread
import sys
import threading
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def run_with_lock(lock: "threading.RLock", patience_s: float, work: Callable[[bool], T]) -> T:
    """Run `work` even if the lock cannot be had in time, and tell it which."""
    held: list[bool] = []
    try:
        held.extend(map(lock.acquire, [True], [patience_s]))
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
    """For `with`. Python 3.14 runs signal handlers between a built-in `__enter__` and the block."""
    return _GuardedRLock() if sys.version_info >= (3, 14) else threading.RLock()
