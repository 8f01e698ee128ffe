"""What makes each built-in sink safe to subclass, to wrap, and to share between loggers."""

import os
import threading
from collections.abc import Callable, Iterator
from functools import wraps
from types import MethodType
from typing import TypeVar

from asynclog.core.batch import Batch
from asynclog.core.media import Media
from asynclog.runtime.diagnostics import Diagnostics
from asynclog.sinks.base import SinkContext
from asynclog.sinks.calls import Caller, Method, call_once, current_caller

S = TypeVar("S", bound=type)

_METHODS = ("open", "write", "write_media", "flush", "close", "terminate")


def guarded(sink_class: S) -> S:
    """Route a sink's methods through its guard, which promises that:

    - `write` has done its work when it returns, even if it is written as a generator;
    - a retry gives `write`, `write_media` and `close` only what they have not yet done;
    - no method but `open` runs on two threads at once, or before `open`;
    - `close` and `terminate` run only for the last logger that has the sink open.
    """
    for name in _METHODS:
        if name in vars(sink_class):
            setattr(sink_class, name, _routed(sink_class, name))
    return sink_class


def open_loggers(sink: object) -> list[SinkContext]:
    """For a guarded `open`: the loggers that have opened the sink since it was last closed.

    The list is live. The logger that is opening the sink now is added afterwards.
    """
    guard: _Guard = vars(sink)["_guard"]
    return guard.loggers


def _routed(sink_class: type, name: str) -> Callable[..., object]:
    function, route = vars(sink_class)[name], getattr(_Guard, name)

    @wraps(function)
    def method(sink: object, /, *args: object, **kwargs: object) -> object:
        return route(_guard_of(sink, sink_class), MethodType(function, sink), *args, **kwargs)

    return method


def _guard_of(sink: object, sink_class: type) -> "_Guard":
    """Made on first use, and anew in each process: sinks are copied, pickled and forked."""
    state = vars(sink)
    if "_guard" in state and getattr(state["_guard"], "pid", None) != os.getpid():
        state.pop("_guard", None)
    return state.get("_guard") or state.setdefault("_guard", _Guard(sink_class))


def _context_without_logger() -> SinkContext:
    return SinkContext(None, Diagnostics(strict=False).warn_once, lambda: True)


class _Guard:
    """Any thread may call it. Each method takes the sink's own method of that name."""

    def __init__(self, sink_class: type) -> None:
        self.pid = os.getpid()
        self.loggers: list[SinkContext] = []
        self._open = getattr(sink_class, "open", None)  # not a subclass's, which has had its turn
        self._closes = hasattr(sink_class, "close")
        self._lock = threading.RLock()  # held during any call but `open`
        self._count_lock = threading.RLock()  # apart, so that a hung write cannot hang `open`
        self._open_count = 0  # loggers that have opened the sink, and not yet closed it
        self._has_opened = False

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()  # a copy of the sink is not open, and its pickle names nothing here

    def open(self, method: Method, context: SinkContext) -> None:
        with self._count_lock:  # counted first, so that the other loggers leave the sink open
            self._open_count += 1
        try:
            method(context)
        except BaseException:
            with self._count_lock:
                self._leave()
            raise
        self._has_opened = True
        if self._closes:
            self.loggers.append(context)

    def write(self, method: MethodType, batch: Batch) -> Iterator[int]:
        """The result confirms all rows, for a subclass that has `yield from super().write(...)`."""
        self._write(method, batch)
        return iter([len(batch._row_bounds) - 1])

    def write_media(self, method: MethodType, media: Media) -> None:
        self._write(method, media)

    def flush(self, method: Method) -> None:
        with self._lock:
            if self._has_opened or self._open is None:
                method()

    def close(self, method: Method) -> None:
        with self._lock, self._count_lock:
            call_once(self._leave)  # once, even if a wrapper's `close` is tried again
            if self._has_opened and not self._open_count:
                self.loggers = []
                call_once(method)

    def terminate(self, method: Method) -> None:
        with self._lock:
            if self._has_opened and not self._open_count:
                method()

    def _write(self, method: MethodType, item: Batch | Media) -> None:
        with self._lock:
            if not self._is_open_for(caller := current_caller()):
                self._open_late(method.__self__, caller)
            call_once(method, item)

    def _is_open_for(self, caller: Caller | None) -> bool:
        if caller is None or not self._closes:
            return self._open_count > 0
        # Each logger must be counted. `drain` tells them apart, even in a copy of a context.
        return any(logger.drain == caller.context.drain for logger in self.loggers)

    def _open_late(self, sink: object, caller: Caller | None) -> None:
        """A wrapper has not passed on `open`, and so may not pass on `flush` or `close` either."""
        if self._open is not None:
            self._open(sink, _context_without_logger() if caller is None else caller.context)
        if caller is not None:
            caller.adopt(sink)

    def _leave(self) -> None:
        self._open_count = max(self._open_count - 1, 0)
