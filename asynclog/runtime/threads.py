"""Provides a daemon thread that refers to its owner only while there is work."""

import threading
import time
from collections.abc import Callable
from queue import SimpleQueue

from asynclog.core.locks import Flag, Wakeup

Work = Callable[[], object]


class BackgroundThread:
    """Runs the functions that it is woken with.

    An idle thread holds nothing, so a logger that nobody closes can be collected even when one of
    its sinks refers back to it. `wake` is safe in signal handlers and finalizers.
    """

    def __init__(self, name: str) -> None:
        self._inbox: SimpleQueue[Work | None] = SimpleQueue()
        self._wakeup = Wakeup()
        self._is_napping = False
        # Ctrl-C inside `Thread.is_alive` or `join` can mark a living thread as ended.
        self._ended = Flag()
        self._thread = threading.Thread(
            target=_serve, args=(self._inbox, self._ended), name=f"asynclog-{name}", daemon=True
        )
        self._thread.start()

    def wake(self, work: Work) -> None:
        """Run `work` or, if earlier work is napping, only end that nap."""
        # Further wake-ups would change nothing. Two are kept because the first may start work that
        # begins with a nap, which the second must then end.
        if self._inbox.qsize() < 2:
            self._inbox.put(work)
        if self._is_napping:
            self._wakeup.notify()

    def submit(self, work: Work) -> None:
        """Queue `work` behind all earlier work. Use this only for a thread that never naps."""
        self._inbox.put(work)

    def nap(self, seconds: float) -> None:
        """Sleep until the time is up or `wake` is called. Only the thread itself calls this."""
        until = time.monotonic() + seconds
        self._is_napping = True  # first: `wake` either sees this, or has filled the inbox
        while self._inbox.empty() and (left := until - time.monotonic()) > 0:
            self._wakeup.wait(left)
        self._is_napping = False
        if not self._inbox.empty() and self._inbox.get() is None:
            self._inbox.put(None)

    def stop(self) -> None:
        """Let the thread end after the work that it has."""
        self._inbox.put(None)
        self._wakeup.notify()

    def join(self, seconds: float) -> None:
        if not self.is_current() and self._ended.wait(seconds):
            self._thread.join(seconds)

    def is_alive(self) -> bool:
        return not self._ended.is_set()

    def is_current(self) -> bool:
        return self._thread is threading.current_thread()


def _serve(inbox: SimpleQueue[Work | None], ended: Flag) -> None:
    try:
        while (work := inbox.get()) is not None:
            work()
            del work
    finally:
        ended.set()
