"""A daemon thread that refers to its owner only while there is work."""

import threading
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue

Job = Callable[[], None]


class BackgroundThread:
    """Runs the jobs that it is woken with.

    A sleeping thread holds nothing, so a logger that nobody closes can be collected even when one
    of its sinks refers back to it. `wake` is safe in signal handlers and finalizers.
    """

    def __init__(self, name: str) -> None:
        self._inbox: SimpleQueue[Job | None] = SimpleQueue()
        self._thread = threading.Thread(
            target=_serve, args=(self._inbox,), name=f"asynclog-{name}", daemon=True
        )
        self._thread.start()

    def wake(self, job: Job) -> None:
        """Run `job`, or end the nap of the job that is running."""
        # One to start the job, and one to end a nap that it starts with.
        if self._inbox.qsize() < 2:
            self._inbox.put(job)

    def nap(self, seconds: float) -> None:
        """From within a job: sleep, at most until the next `wake`."""
        with suppress(Empty):
            if self._inbox.get(timeout=seconds) is None:
                self._inbox.put(None)

    def stop(self) -> None:
        """Let the thread end after the job that is running."""
        self._inbox.put(None)

    def join(self, seconds: float) -> None:
        if not self.is_current():
            self._thread.join(seconds)

    def is_current(self) -> bool:
        return self._thread is threading.current_thread()


def _serve(inbox: SimpleQueue[Job | None]) -> None:
    while (job := inbox.get()) is not None:
        job()
        del job
