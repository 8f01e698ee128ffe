"""A daemon thread that refers to its owner only while there is work."""

import threading
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import TypeVar

Work = Callable[[], object]
T = TypeVar("T")


def run_with_lock(lock: "threading.RLock", patience_s: float, work: Callable[[bool], T]) -> T:
    """Run `work` even if the lock cannot be had in time, and tell it which.

    A KeyboardInterrupt can come right after any call, so the lock would leak if `acquire` returned
    its result here. Instead, one call into C both takes the lock and notes that.
    """
    held: list[bool] = []
    try:
        held.extend(map(lock.acquire, [True], [patience_s]))
        return work(held[0])
    finally:
        if held and held[0]:
            lock.release()


class BackgroundThread:
    """Runs the functions that it is woken with.

    An idle thread holds nothing, so a logger that nobody closes can be collected even when one of
    its sinks refers back to it. `wake` is safe in signal handlers and finalizers.
    """

    def __init__(self, name: str) -> None:
        self._inbox: SimpleQueue[Work | None] = SimpleQueue()
        self._thread = threading.Thread(
            target=_serve, args=(self._inbox,), name=f"asynclog-{name}", daemon=True
        )
        self._thread.start()

    def wake(self, work: Work) -> None:
        """Run `work` or, if earlier work is napping, only end that nap."""
        # Further wake-ups would change nothing. Two are kept because the first may start work that
        # begins with a nap, which the second must then end.
        if self._inbox.qsize() < 2:
            self._inbox.put(work)

    def submit(self, work: Work) -> None:
        """Run `work` in its turn. For a thread that never naps."""
        self._inbox.put(work)

    def nap(self, seconds: float) -> None:
        """From the thread itself: sleep, at most until the next `wake`."""
        with suppress(Empty):
            if self._inbox.get(timeout=seconds) is None:
                self._inbox.put(None)

    def stop(self) -> None:
        """Let the thread end after the work that it has."""
        self._inbox.put(None)

    def join(self, seconds: float) -> None:
        if not self.is_current():
            self._thread.join(seconds)

    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def is_current(self) -> bool:
        return self._thread is threading.current_thread()


def _serve(inbox: SimpleQueue[Work | None]) -> None:
    while (work := inbox.get()) is not None:
        work()
        del work
