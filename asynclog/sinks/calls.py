"""This module calls a sink so that a retry loses nothing, and repeats nothing in a built-in sink.

A cursor records how much of one item a method has written. The logger keeps a cursor for the sink
that it calls, and for each built-in sink that this sink calls on the same thread. Say a wrapper's
`write` passes a batch to sinks A and B, where B fails at row 3. The retry offers the wrapper the
whole batch again. A's cursor is at the end, so A does nothing, and B goes on from row 3.
"""

import inspect
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from numbers import Integral
from types import GeneratorType
from typing import Protocol

import numpy as np

from asynclog.core.batch import Batch
from asynclog.core.media import Media
from asynclog.errors import Rejected

Method = Callable[..., object]
Argument = Batch | Media | None  # None for a method that takes none, such as `close`
# Measures a destination. If it shrinks between attempts, it was emptied, and is written again.
Extent = Callable[[], int]


class Cancelled(BaseException):
    """The logger has stopped waiting for the sink. A wrapper's `except Exception` lets it pass."""


class TrackedRows(int):
    """This counts rows that a cursor has already recorded.

    If a wrapper yields it, it confirms nothing: the wrapper may have more to do with those rows.
    """


@dataclass(eq=False)
class _Cursor:
    method: Method
    item: Argument
    left: int  # values at the item's end that are neither written nor dropped
    confirms_rows: bool = False  # else the method writes all that it is given, or nothing
    extent: int = 0  # the destination's size after the whole item was written

    def is_for(self, method: Method, item: Argument) -> bool:
        """Match a retry, which brings the same item, an equal copy, or the item's unwritten end."""
        ours = self.item
        if method != self.method:
            return False
        if isinstance(ours, Batch) and isinstance(item, Batch):
            return item is ours or _ends_with(ours, item)
        if isinstance(ours, Media) and isinstance(item, Media):
            return (item.name, item.step, item.time) == (ours.name, ours.step, ours.time)
        return item is ours

    def rest(self, of: Batch) -> Batch:
        return of if self.left >= len(of) else of.slice(len(of) - self.left)


class Supervisor(Protocol):
    """The supervisor makes a SinkCall, and decides what its failures mean."""

    def note_progress(self, call: "SinkCall") -> None:
        """The call's counts have changed. This may raise Cancelled."""

    def note_refused(self, item: Batch | Media) -> None:
        """The item is dropped, and will not be tried again."""

    def gives_up_on(self, call: "SinkCall", error: BaseException) -> bool:
        """Tell whether to drop the data that caused the error, instead of trying it again."""


class SinkCall:
    """This is one call from a logger into its sink, with all its retries. One thread owns it."""

    def __init__(self, method: Method, item: Argument, supervisor: Supervisor) -> None:
        self.item = item
        self.dropped = 0
        self.confirmations = 0  # of rows that were not written before
        self._supervisor = supervisor
        self._size = count_values(item)
        self._outermost = _Cursor(method, item, self._size)
        self._latest = self._outermost  # the last cursor to move, or to fail
        self._error: BaseException | None = None
        # The inner sinks' cursors: those that this attempt has used, and the others.
        self._used: list[_Cursor] = []
        self._unused: list[_Cursor] = []

    @property
    def pending(self) -> int:
        """Count the unwritten values. Under a wrapper, the inner sink that ran last decides."""
        return min(self._outermost.left, self._latest.left, self._size - self.dropped)

    @property
    def written(self) -> int:
        return self._size - self.dropped - self.pending

    @property
    def rest(self) -> Batch | Media:
        """Return the part of the item that the next attempt would get."""
        assert self.item is not None
        return self._outermost.rest(self.item) if isinstance(self.item, Batch) else self.item

    @property
    def failed_in_built_in_sink(self) -> bool:
        """Whether the last error came from there, and not from the user's own code."""
        return self._latest is not self._outermost

    def attempt(self) -> None:
        """Return once all is written or dropped. Raise any error that is worth another try."""
        self._error, self._used, self._unused = None, [], self._used + self._unused
        known = set(self._unused)
        token = _current.set(self)
        try:
            self._run(self._outermost, self.item)
        finally:
            _current.reset(token)
            if not known.issuperset(self._used):  # the wrapper has gone on to other items
                self._unused.clear()

    def run_inner(self, method: Method, item: Argument, extent: Extent) -> None:
        """Within an attempt, give the method the part of the item that it has not written."""
        cursor = self._cursor_for(method, item)
        if not cursor.left and extent() < cursor.extent:
            cursor.left = count_values(item)
        if cursor.left and len(self._used) > 1:  # or it would all count as written while this hangs
            self._latest = cursor
            self._supervisor.note_progress(self)
        if cursor.left:
            self._run(cursor, item)
            cursor.extent = extent()

    def _cursor_for(self, method: Method, item: Argument) -> _Cursor:
        """Find the cursor of an earlier try at this item, or make a new one.

        Within one attempt, a finished write is never matched, since the wrapper repeats it on
        purpose. A failed write is matched, for a wrapper that does its own retries.
        """
        for cursor in self._used:
            if cursor.left and cursor.is_for(method, item):
                return cursor
        for cursor in self._unused:
            if cursor.is_for(method, item):
                self._unused.remove(cursor)
                break
        else:
            cursor = _Cursor(method, item, count_values(item))
        self._used.append(cursor)
        return cursor

    def _run(self, cursor: _Cursor, item: Argument) -> None:
        """Write the rest. Bad data is dropped here, so no wrapper runs again for each bad row."""
        used_before = len(self._used)
        while cursor.left:
            try:
                if isinstance(item, Batch):
                    self._write_rows(cursor, cursor.rest(item))
                else:
                    run_to_end(cursor.method() if item is None else cursor.method(item))
                cursor.left = 0
            except BaseException as error:
                if error is self._error:  # an inner sink raised it, and it was handled there
                    raise
                self._latest = cursor
                if not self._supervisor.gives_up_on(self, error):
                    self._error = error
                    raise
                self._drop_what_failed(cursor, item)
                # For the inner sinks, what follows is a retry.
                self._unused[:0], self._used[used_before:] = self._used[used_before:], []
                self._supervisor.note_progress(self)

    def _drop_what_failed(self, cursor: _Cursor, item: Argument) -> None:
        """Drop as little as possible: only one row, if the method confirms rows."""
        count = cursor.left
        if count and isinstance(item, Batch):
            item = cursor.rest(item)
            count = int(item.row_bounds[1]) if cursor.confirms_rows else count
            item = item.slice(0, count)
        if count and isinstance(item, Batch | Media):
            self._supervisor.note_refused(item)
        cursor.left -= count
        self.dropped = min(self.dropped + count, self._size)

    def _write_rows(self, cursor: _Cursor, batch: Batch) -> None:
        counts = _unfinished_work(cursor.method(batch))
        cursor.confirms_rows = counts is not None
        row = 0
        for count in counts or ():
            if not isinstance(count, TrackedRows) and isinstance(count, Integral):
                bounds = batch.row_bounds
                row = min(row + int(count), len(bounds) - 1)
                cursor.left = len(batch) - bounds.item(row)
                self._latest = cursor
                # If earlier cursors go unmatched, the wrapper makes up new items at each attempt,
                # and these rows are repeats. They must not keep a deadline from passing.
                self.confirmations += cursor is self._outermost or not self._unused
                self._supervisor.note_progress(self)


_current: ContextVar[SinkCall | None] = ContextVar("asynclog_sink_call", default=None)


def call_once(method: Method, item: Argument = None, extent: Extent = lambda: 0) -> None:
    """Run a sink's method to its end, but skip what it did in earlier attempts of this call."""
    if (call := _current.get()) is None:
        run_to_end(method() if item is None else method(item))
    else:
        call.run_inner(method, item, extent)


def run_to_end(result: object) -> None:
    """If a method has returned a generator, run the generator so that the work is done."""
    for _ in _unfinished_work(result) or ():
        pass


def count_values(item: Argument) -> int:
    return len(item) if isinstance(item, Batch) else 1


def _ends_with(batch: Batch, end: Batch) -> bool:
    if len(end) > len(batch):
        return False
    pairs = zip(batch.slice(len(batch) - len(end)).columns(), end.columns(), strict=True)
    return all(np.array_equal(ours, theirs, equal_nan=True) for ours, theirs in pairs) and all(
        batch.names[id] == end.names[id] for id in np.unique(end.ids).tolist()
    )


def _unfinished_work(result: object) -> Iterator[object] | None:
    if result is None or isinstance(result, GeneratorType):
        return result
    if inspect.iscoroutine(result) or inspect.isasyncgen(result):
        getattr(result, "close", lambda: None)()  # or Python warns too, that it was never awaited
        raise Rejected(
            f"{result.__qualname__} is async, and a sink's thread has no event loop: "
            "make it a plain function, which may call asyncio.run()"
        )
    # Database cursors and files are iterators too, and a sink may end in `return db.execute(...)`.
    is_cursor_or_file = hasattr(result, "fetchone") or hasattr(result, "readline")
    return result if isinstance(result, Iterator) and not is_cursor_or_file else None
