"""This queue takes calls from the user's threads to the worker, in order."""

from collections import deque
from collections.abc import Callable

from asynclog.capture.extension import PackedRecords, count_calls
from asynclog.capture.records import Record
from asynclog.core.locks import reentrant_lock, run_with_lock
from asynclog.core.state import State
from asynclog.core.tasks import Barrier, Task
from asynclog.errors import AsyncLogError
from asynclog.runtime.diagnostics import Diagnostics

_LOCK_PATIENCE_S = 0.2


class CallQueue:
    """The user's threads add to it, under `lock`. The worker takes from `items`, without the lock.

    It holds the logger's state, because closing and refusing further calls must be one step.
    """

    __slots__ = (
        "__weakref__",
        "_diagnostics",
        "_unpark_worker",
        "_worker_is_parked",
        "closing_barrier",
        "items",
        "lock",
        "media_bytes",
        "position",
        "state",
        "unchecked_until",
        "urgent",
    )

    def __init__(self, diagnostics: Diagnostics, unpark_worker: Callable[[], None]) -> None:
        self.lock = reentrant_lock()  # reentrant: a signal handler may log in the middle of a call
        self.items: deque[Record | PackedRecords | Task] = deque()
        self.urgent: deque[Task] = deque()  # these run ahead of `items`
        self.state = State.OPEN
        self.position = 0  # the next free one: each value takes one, and so does each task
        self.media_bytes = 0  # queued so far
        # A call at a position up to this one is queued with no further check. Whatever needs the
        # next call's attention (closing, a parked worker, a full sink) sets it to -1, so that all
        # rare conditions together cost the loop one comparison.
        self.unchecked_until = -1
        self._diagnostics = diagnostics
        self._unpark_worker = unpark_worker
        self._worker_is_parked = True
        self.closing_barrier: Barrier | None = None

    @property
    def closed(self) -> bool:
        """Whether `close` has begun. A copy of a closed logger is both closed and orphaned."""
        return self.closing_barrier is not None

    def count_calls(self) -> int:
        """Count the calls that the worker has not taken yet."""
        items = (item for item in self.items.copy() if not isinstance(item, Barrier))
        return sum(count_calls(item) if isinstance(item, PackedRecords) else 1 for item in items)

    def submit(self, task: Task) -> None:
        """Queue a task behind all that was logged.

        It never waits for room, as it also runs while an exception is leaving an epoch.
        """
        with self.lock:
            if self.position > self.unchecked_until and not self._accepts_tasks():
                return
            task.position = self.position
            self.position += task.size
            self.media_bytes += task.nbytes
            self.items.append(task)

    def submit_urgent(self, task: Task) -> None:
        """Have a task run at the worker's next tick, even if the device is stuck.

        It takes no lock, and so is safe in a finalizer. The caller must wake the worker.
        """
        self.urgent.append(task)

    def put_barrier(
        self, barrier: Barrier, submit_last_tasks: Callable[[], None], force: bool
    ) -> Barrier:
        """Queue the barrier and return it. If the logger is closing, return the closing barrier.

        A call that is stuck on a hung device holds the lock, and must not hang this call. The last
        tasks need the lock, so without it the barrier is not queued yet, unless `force` is set.
        Closing still begins at once, which ends any call's wait for room.
        """

        def put(is_locked: bool) -> Barrier:
            is_due = not barrier.is_queued and self.closing_barrier in (None, barrier)
            if is_due and is_locked and barrier.ends_windows:
                submit_last_tasks()
            # Nothing is called between these lines, so Ctrl-C cannot come between them.
            if self.closing_barrier is None and barrier.close_reason is not None:
                self.closing_barrier, self.state = barrier, State.CLOSING
            if self.closing_barrier is not None and self.closing_barrier is not barrier:
                return self.closing_barrier
            self.unchecked_until = -1
            is_early = barrier.ends_windows and not is_locked
            if not barrier.is_queued and (force or not is_early):
                barrier.is_queued, barrier.is_forced = True, is_early
                self.items.append(barrier)
            return barrier

        return run_with_lock(self.lock, 0 if force else _LOCK_PATIENCE_S, put)

    def accepts_calls(self) -> bool:
        """Whether a call can be queued. If so, the worker is sure to look at the queue soon."""
        if self.state is State.ORPHANED:
            self.refuse_in_copy()
            return False
        self.refuse_if_closed()
        if self._worker_is_parked:
            self._unpark_worker()
            self._worker_is_parked = False
        return True

    def refuse_in_copy(self) -> None:
        message = (
            "this logger belongs to another process, so what is logged here is not written. Only "
            "numbers and CPU tensors reach it, from its child processes and while it is open: "
            "return the values to that process, or make a logger in this one"
        )
        if self._diagnostics.strict:
            raise AsyncLogError(message)
        self._diagnostics.warn_once("orphan", message)

    def refuse_if_closed(self) -> None:
        if self.closed:
            self.check_next_call()
            raise AsyncLogError("this logger is closed: log before close(), or make a new logger")

    def check_next_call(self) -> None:
        """Send the next call through all the checks. Any thread may call this."""
        self.unchecked_until = -1

    def park_worker(self) -> bool:
        """Tell the worker whether it may sleep until the next call, which will then wake it."""
        if not self.lock.acquire(blocking=False):  # a call is under way
            return False
        try:
            self._worker_is_parked = not (self.items or self.urgent)
            self.check_next_call()
            return self._worker_is_parked
        finally:
            self.lock.release()

    def orphan(self) -> None:
        self.lock = reentrant_lock()  # at a fork, another thread may have held the old one
        self.state = State.ORPHANED
        self.check_next_call()

    def _accepts_tasks(self) -> bool:
        """Tasks are accepted while closing too, until the closing barrier is queued."""
        closing = self.closing_barrier
        return (closing is not None and not closing.is_queued) or self.accepts_calls()
