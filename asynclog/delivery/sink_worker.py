"""A lane carries batches to one sink: in order, on its own thread, bounded, and with retries.

A write that fails is offered again, less the rows that the sink has confirmed, so nothing is
written twice. Whatever a lane gives up is counted and reported.
"""

import inspect
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Literal, TypedDict

from asynclog.core.batch import Batch
from asynclog.core.media import Media
from asynclog.errors import Rejected
from asynclog.runtime.diagnostics import Diagnostics
from asynclog.runtime.threads import BackgroundThread
from asynclog.sinks.base import Sink

Item = Batch | Media
_Outcome = Literal["written", "dropped"]

_FIRST_RETRY_S = 0.05
_LONGEST_RETRY_S = 5.0
_AWAITED_RETRY_S = 0.25  # the longest pause while somebody waits in `flush`
_ITEM_OVERHEAD_BYTES = 1024
# These come from a bug that some data trips over, not from an outage. Retrying that data for
# ever would hold up everything behind it.
_BUGS = (TypeError, LookupError, AttributeError, NameError, ArithmeticError)
_TRIES_FOR_A_BUG = 4


class SinkStats(TypedDict):
    written: int
    pending: int
    dropped: int
    last_error: BaseException | None


class SinkWorker:
    """The worker calls `put` and `mark`; only the lane's thread calls the sink."""

    def __init__(self, label: str, sink: Sink, max_bytes: int, diagnostics: Diagnostics) -> None:
        self.label = label
        self.sink = sink
        self.progress = 0  # rises with all that the lane's own thread gets done
        self.failed_a_mark = False
        self._max_bytes = max_bytes
        self._diagnostics = diagnostics
        self._confirms_rows = inspect.isgeneratorfunction(sink.write)
        self.thread = BackgroundThread(label)
        self._failures = 0  # in a row; the lane's thread only

        self._lock = threading.RLock()  # guards all that follows
        self._queue: deque[Item] = deque()
        self._current: Item | None = None  # what is left of the item being written
        self._marks: deque[tuple[int, Callable[[], None], threading.Event]] = deque()
        self._bytes = 0
        self._items_put = 0
        self._stats = SinkStats(written=0, pending=0, dropped=0, last_error=None)
        self._stopped = False

    @property
    def full(self) -> bool:
        return self._bytes > self._max_bytes

    def stats(self) -> SinkStats:
        with self._lock:
            return self._stats.copy()

    def put(self, item: Item) -> None:
        if isinstance(item, Media) and not hasattr(self.sink, "write_media"):
            return
        with self._lock:
            if self._stopped:
                self._stats["dropped"] += _count(item)
                return
            self._queue.append(item)
            self._items_put += 1
            self._bytes += _size(item)
            self._stats["pending"] += _count(item)
            overflowed = False
            while self.full and not self._diagnostics.strict and len(self._queue) > 1:
                self._drop(self._queue.popleft())  # the oldest: the last steps matter most
                overflowed = True
        self.thread.wake(self._work)
        if overflowed:
            self._diagnostics.warn_once(
                (self.label, "full"),
                f"{self.label} is {self._max_bytes:,} bytes behind, so its oldest values are "
                "being dropped; stats() counts them, and strict=True would wait instead",
            )

    def mark(self, method: str) -> threading.Event:
        """Call a method of the sink, if it has it, after all that was put so far."""
        done = threading.Event()
        with self._lock:
            self._marks.append((self._items_put, getattr(self.sink, method, lambda: None), done))
        self.thread.wake(self._work)
        return done

    def stop(self) -> None:
        """Drop what is still queued, give each mark one last try, and end the thread."""
        with self._lock:
            self._stopped = True
            while self._queue:
                self._drop(self._queue.popleft())
        self.thread.wake(self._work)
        self.thread.stop()

    def _work(self) -> None:
        while action := self._next_action():
            try:
                action()
                self._succeeded()
            except BaseException as error:  # a sink's sys.exit() must not end the lane either
                self._recover(action, error)

    def _next_action(self) -> Callable[[], None] | None:
        with self._lock:
            if self._current is None:
                if self._marks and self._marks[0][0] <= self._items_put - len(self._queue):
                    return self._pass_mark
                if not self._queue:
                    return None
                self._current = self._queue.popleft()
            return self._write

    def _pass_mark(self) -> None:
        self._marks[0][1]()
        self._marks.popleft()[2].set()

    def _write(self) -> None:
        item = self._current
        if isinstance(item, Media):
            self.sink.write_media(item)  # type: ignore[attr-defined]
        elif item is not None and self._confirms_rows:
            self._write_rows(item)
        elif item is not None:
            self.sink.write(item)
        self._finish_current("written")

    def _write_rows(self, batch: Batch) -> None:
        bounds = batch._row_bounds.tolist()
        row = 0
        try:
            for count in self.sink.write(batch) or ():
                self._settle("written", bounds[row + count] - bounds[row])
                row += count
                self._succeeded()
                if self._stopped:
                    break
        finally:
            self._advance(batch, bounds[row])
        if self._stopped:
            self._finish_current("dropped")

    def _succeeded(self) -> None:
        self._failures = 0
        self.progress += 1

    def _recover(self, action: Callable[[], None], error: BaseException) -> None:
        self._failures += 1
        hopeless = isinstance(error, Rejected) or (
            isinstance(error, _BUGS) and self._failures >= _TRIES_FOR_A_BUG
        )
        with self._lock:
            self._stats["last_error"] = error
        outcome = "what it fails on is dropped" if hopeless else "its values are kept and retried"
        self._diagnostics.fail_once(
            (self.label, "failed", isinstance(error, Rejected)),
            f"{self.label} failed with {type(error).__name__}: {error}; {outcome}, "
            "and stats() has the counts",
            error,
        )
        if hopeless or self._stopped:
            self._give_up(action)
        else:
            self._back_off()

    def _give_up(self, action: Callable[[], None]) -> None:
        """Pass over as little as possible: a mark, a row where the sink confirms rows, an item."""
        item = self._current
        self.progress += 1
        if action == self._pass_mark:
            self.failed_a_mark = True
            self._marks.popleft()[2].set()
        elif isinstance(item, Batch) and self._confirms_rows and not self._stopped:
            first_row = int(item._row_bounds[1])
            self._settle("dropped", first_row)
            self._advance(item, first_row)
        else:
            self._finish_current("dropped")

    def _back_off(self) -> None:
        began = time.monotonic()
        pause = min(_FIRST_RETRY_S * 2 ** min(self._failures - 1, 16), _LONGEST_RETRY_S)
        while not self._stopped:
            left = began + (min(pause, _AWAITED_RETRY_S) if self._marks else pause)
            left -= time.monotonic()
            if left <= 0:
                return
            self.thread.nap(left)

    def _advance(self, batch: Batch, points: int) -> None:
        """Keep only what follows the first `points` of the current batch."""
        with self._lock:
            self._current = batch._slice(points) if points < len(batch) else None
            self._bytes -= _size(batch) - _size(self._current)

    def _finish_current(self, outcome: _Outcome) -> None:
        with self._lock:
            if self._current is not None:
                self._settle(outcome, _count(self._current))
                self._bytes -= _size(self._current)
                self._current = None

    def _drop(self, item: Item) -> None:
        self._settle("dropped", _count(item))
        self._bytes -= _size(item)

    def _settle(self, outcome: _Outcome, count: int) -> None:
        with self._lock:
            self._stats["pending"] -= count
            self._stats[outcome] += count


def _count(item: Item) -> int:
    return len(item) if isinstance(item, Batch) else 1


def _size(item: Item | None) -> int:
    if item is None:
        return 0
    return _ITEM_OVERHEAD_BYTES + (item._nbytes if isinstance(item, Batch) else item.nbytes)
