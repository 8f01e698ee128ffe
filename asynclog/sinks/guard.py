"""`guarded` makes a built-in sink safe to subclass, to wrap, and to share between loggers."""

import dataclasses
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from functools import wraps
from types import MethodType
from typing import TypeVar, cast

from asynclog.core.batch import Batch
from asynclog.core.media import Media
from asynclog.errors import Rejected
from asynclog.runtime.diagnostics import Diagnostics
from asynclog.sinks.base import BuiltInSink, SinkContext, select
from asynclog.sinks.binding import current_binding
from asynclog.sinks.calls import TrackedRows, call_once

S = TypeVar("S", bound=type)

# An attribute of a sink that has been opened: "logger", or "user" if that was outside any logger.
_OPENED_BY = "_asynclog_opened_by"


def guarded(sink_class: S) -> S:
    """Route a sink's methods through a guard, which promises that:

    - `write` has done its work when it returns, even if it is written as a generator;
    - a retry gives `write` and `write_media` only what they have not yet written;
    - `write`, `write_media` and `flush` never run on two threads at once;
    - nothing runs before `open`, even under a wrapper that does not pass `open` on;
    - its `only` holds, even under a wrapper that hides it from the logger.

    The sink's `close` must be safe to call twice. The sink keeps its state for each logger in that
    logger's binding.
    """
    guard = _Guard(sink_class)
    for name in ("open", "write", "write_media", "flush", "close", "terminate"):
        if name in vars(sink_class):
            setattr(sink_class, name, _routed(vars(sink_class)[name], getattr(guard, name)))
    return sink_class


def _routed(function: Callable[..., object], route: Callable[..., object]) -> Callable[..., object]:
    @wraps(function)
    def method(sink: object, /, *args: object, **kwargs: object) -> object:
        return route(MethodType(function, sink), *args, **kwargs)

    return method


class _Guard:
    """This guards one class. Each method takes the sink's unguarded method, and its argument."""

    def __init__(self, sink_class: type) -> None:
        # The built-in `open`. If a subclass overrides it, the logger has called that one already.
        self._open = getattr(sink_class, "open", None)

    def open(self, method: MethodType, context: SinkContext) -> None:
        sink, binding = method.__self__, current_binding()
        method(context)
        setattr(sink, _OPENED_BY, "user" if binding is None else "logger")
        if binding is not None:
            binding.note_opened(sink)

    def write(self, method: MethodType, batch: Batch) -> Iterator[int]:
        """The result is for subclasses that iterate over it, or `yield from` it."""
        self._write(method, batch)
        return _tracked_rows(batch)

    def write_media(self, method: MethodType, media: Media) -> None:
        self._write(method, media)

    def flush(self, method: MethodType) -> None:
        with _lock_of(method.__self__):
            method()

    def close(self, method: MethodType) -> None:
        """This takes no lock, since finishing a wandb run waits for other loggers' writes to it."""
        if self._is_open(method.__self__):
            method()

    terminate = close

    def _write(self, method: MethodType, item: Batch | Media) -> None:
        sink = cast(BuiltInSink, method.__self__)
        if not self._is_open(sink):
            self._open_late(sink)
        if (taken := select(item, sink._only_globs)) is not None:
            with _lock_of(sink):
                call_once(method, taken, sink._extent)

    def _is_open(self, sink: object) -> bool:
        """Tell whether the sink is open for the calling logger, or at all if no logger calls."""
        opened_by, binding = getattr(sink, _OPENED_BY, None), current_binding()
        if binding is None or opened_by == "user":
            return opened_by is not None
        return binding.has_opened(sink)

    def _open_late(self, sink: object) -> None:
        """A wrapper has not passed on `open`, and so may not pass on `flush` or `close` either."""
        binding = current_binding()
        if self._open is not None:
            context = _context_without_logger() if binding is None else binding.context
            if binding is not None and sink is binding.target:
                # A subclass has skipped `open`, perhaps to keep the points that a restart discards.
                context = dataclasses.replace(context, resume_step=None)
            try:
                self.open(MethodType(self._open, sink), context)
            except ValueError as error:  # such as a finished run, which no retry will fix
                raise Rejected(str(error)) from error
        if binding is not None:
            binding.adopt(sink)


def _context_without_logger() -> SinkContext:
    return SinkContext(None, Diagnostics(strict=False).warn_once, lambda: True)


def _tracked_rows(batch: Batch) -> Iterator[int]:
    if isinstance(batch, Batch):
        yield TrackedRows(len(batch.row_bounds) - 1)


# The locks are kept here, by id, and not in the sinks, which users copy and pickle.
_locks: "dict[int, threading.RLock]" = {}


def _lock_of(sink: object) -> "threading.RLock":
    if id(sink) not in _locks:
        _locks.setdefault(id(sink), threading.RLock())  # another thread may have come first
        weakref.finalize(sink, _locks.pop, id(sink), None).atexit = False
    return _locks[id(sink)]


if hasattr(os, "register_at_fork"):  # a forked child has none of the threads that held them
    os.register_at_fork(after_in_child=_locks.clear)
