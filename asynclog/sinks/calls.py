"""Calling a sink so that a retry neither loses nor repeats anything, however the sink is wrapped.

A cursor notes how far one method has got with one item. The logger keeps a cursor for the sink that
it calls, and for each built-in sink beneath that one. Take a wrapper whose `write` passes a batch
to sinks A and B, where B fails at row 3. The retry offers the wrapper the whole batch again. A's
cursor is at the end, so A does nothing, and B goes on from row 3.
"""

import inspect
from collections.abc import Callable, Generator, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from numbers import Integral
from typing import Protocol

from asynclog.core.batch import Batch
from asynclog.core.media import Media
from asynclog.errors import Rejected
from asynclog.sinks.base import SinkContext

Method = Callable[..., object]
Argument = Batch | Media | None  # None for a method that takes none, such as `close`

# A wrapper may build new batches at every attempt. Past this many, they get no cursor that lasts.
_MAX_CURSORS = 64


class Cancelled(BaseException):
    """The logger has given up waiting for the sink. It passes through a wrapper's `except`."""


class Caller(Protocol):
    """The logger, as the sinks beneath a call see it."""

    context: SinkContext

    def note_progress(self, call: "SinkCall") -> None:
        """More rows are written. May raise Cancelled."""

    def adopt(self, sink: object) -> None:
        """Flush and close this sink along with the one that was called."""


@dataclass(eq=False)
class _Cursor:
    method: Method
    item: Argument
    left: int  # values at the item's end that are neither written nor dropped
    confirms_rows: bool = False  # else the method writes all that it is given, or nothing

    def rest(self, of: Batch) -> Batch:
        return of if self.left >= len(of) else of._slice(len(of) - self.left)


class SinkCall:
    """One call from a logger into its sink, over as many attempts as it takes. For one thread."""

    def __init__(self, method: Method, item: Argument, caller: Caller | None = None) -> None:
        self.item = item
        self.caller = caller
        self.dropped = 0
        self._size = count_values(item)
        self._outermost = _Cursor(method, item, self._size)
        self._cursors = [self._outermost]
        self._latest = self._outermost  # the last one to move, or to fail
        self._error: BaseException | None = None

    @property
    def done(self) -> bool:
        return not self._outermost.left

    @property
    def pending(self) -> int:
        """Exact for a sink that is called directly, or wrapped alone. Else it is an estimate."""
        return min(self._outermost.left, self._latest.left, self._size - self.dropped)

    @property
    def written(self) -> int:
        return self._size - self.dropped - self.pending

    def attempt(self) -> None:
        self._error = None
        token = _current.set(self)
        try:
            self.run(self._outermost.method, self.item)
        finally:
            _current.reset(token)

    def run(self, method: Method, item: Argument) -> None:
        """Within an attempt: give the method whatever it has not yet had of the item."""
        cursor = self._cursor_for(method, item)
        if not cursor.left:
            return
        try:
            if isinstance(item, Batch):
                self._write_rows(cursor, cursor.rest(item))
            else:
                run_to_end(method() if item is None else method(item))
            cursor.left = 0
        except BaseException as error:
            if error is not self._error:  # else it comes from a sink beneath this one
                self._error = error
                self._latest = cursor if cursor in self._cursors else self._outermost
            raise

    def drop_what_failed(self) -> None:
        """After a failed attempt, pass over as little as possible: a row, if rows are confirmed."""
        cursor = self._latest
        count = cursor.left
        if count and cursor.confirms_rows and isinstance(cursor.item, Batch):
            count = int(cursor.rest(cursor.item)._row_bounds[1])
        cursor.left -= count
        self.dropped = min(self.dropped + count, self._size)

    def drop_rest(self) -> None:
        self.dropped += self.pending
        self._outermost.left = 0

    def _write_rows(self, cursor: _Cursor, batch: Batch) -> None:
        result = cursor.method(batch)
        cursor.confirms_rows = _is_lazy(result)
        row = 0
        for count in _steps_of(result):
            if isinstance(count, Integral):
                bounds = batch._row_bounds
                row = min(row + int(count), len(bounds) - 1)
                cursor.left = len(batch) - bounds.item(row)
                self._latest = cursor
                if self.caller is not None:
                    self.caller.note_progress(self)

    def _cursor_for(self, method: Method, item: Argument) -> _Cursor:
        for cursor in self._cursors:
            if cursor.method == method and _is_end_of(item, cursor.item):
                return cursor
        cursor = _Cursor(method, item, count_values(item))
        if len(self._cursors) < _MAX_CURSORS:
            self._cursors.append(cursor)
        return cursor


_current: ContextVar[SinkCall | None] = ContextVar("asynclog_sink_call", default=None)


def call_once(method: Method, item: Argument = None) -> None:
    """Run a sink's method to its end, less what it did in earlier attempts of the current call."""
    if (call := _current.get()) is None:
        SinkCall(method, item).attempt()
    else:
        call.run(method, item)


def current_caller() -> Caller | None:
    """None unless this thread is a sink's own, in a call from its logger."""
    call = _current.get()
    return None if call is None else call.caller


def run_to_end(result: object) -> None:
    """If a method has only returned a generator, have it do its work."""
    for _ in _steps_of(result):
        pass


def count_values(item: Argument) -> int:
    return len(item) if isinstance(item, Batch) else 1


def _steps_of(result: object) -> Iterator[object]:
    if inspect.iscoroutine(result) or inspect.isasyncgen(result):
        getattr(result, "close", lambda: None)()  # or Python warns too, that it was never awaited
        raise Rejected(
            f"{result.__qualname__} is async, and a sink's thread has no event loop: "
            "make it a plain function, which may call asyncio.run()"
        )
    return result if _is_lazy(result) else iter(())  # type: ignore[return-value]


def _is_lazy(result: object) -> bool:
    """Not just any iterator: a sink may end in `return db.execute(...)`, whose cursor is one."""
    is_pythons_own = type(result).__module__ in ("builtins", "itertools")
    return isinstance(result, Generator) or (is_pythons_own and isinstance(result, Iterator))


def _is_end_of(item: Argument, earlier: Argument) -> bool:
    """A retry brings the same item, an equal one that a wrapper has built anew, or its rest."""
    if isinstance(item, Batch) and isinstance(earlier, Batch):
        return item is earlier or earlier._ends_with(item)
    return item == earlier
