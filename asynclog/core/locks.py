"""Takes locks so that Ctrl-C cannot leave them held, as `log` and `close` require.

A KeyboardInterrupt can come right after any call into C, and so before the result of `acquire` is
stored. Here, one call both takes the lock and notes that: `held.extend(map(acquire, ...))`.
"""

import _thread
import sys
import threading
from collections.abc import Callable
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
