"""This module decides which epoch a value belongs to, when several threads have one open."""

import threading
import weakref
from typing import NamedTuple

from asynclog.core.entries import NO_SPAN, Span
from asynclog.errors import AsyncLogError

BY_THREAD = -1  # in place of a span's id: the span depends on the calling thread


class _Thread:
    """Identifies one thread, and is freed when it ends. A thread's ident could be reused."""


class _Open(NamedTuple):
    id: int
    thread: "weakref.ref[_Thread]"  # that entered it
    is_named_training: bool


class OpenSpans:
    """A thread's values go to its own innermost epoch. If it has none, as in a backward hook on
    autograd's thread, they go to the training thread's epoch.

    The training thread is the one whose epoch is named "epoch" or "train...", or else the home
    thread, which made the logger. Any other epoch counts as an evaluation beside the training,
    unless the home thread has not used the logger, or the epoch's own thread has ended.

    It changes under the queue's lock. Any thread may read it.
    """

    __slots__ = ("_home", "_home_is_active", "_local", "_open", "innermost")

    def __init__(self) -> None:
        self.innermost = NO_SPAN  # or BY_THREAD, while another thread has an epoch open
        self._open: tuple[_Open, ...] = ()  # the oldest first
        self._local = threading.local()
        self._home = self._this_thread()
        self._home_is_active = False  # it has logged, or opened an epoch

    def __contains__(self, span_id: int) -> bool:
        return span_id in [each.id for each in self._open]

    def enter(self, span: Span) -> None:
        is_named_training = span.name == "epoch" or span.name.lower().startswith("train")
        self._replace((*self._open, _Open(span.id, self.note_caller(), is_named_training)))

    def leave(self, span: Span) -> None:
        """Any thread may leave a span, in any order. This is idempotent."""
        self._replace(tuple(each for each in self._open if each.id != span.id))

    def note_caller(self) -> "weakref.ref[_Thread]":
        thread = self._this_thread()
        self._home_is_active |= thread is self._home
        return thread

    def of_caller(self) -> int:
        """Return the id of the span that the calling thread's values go to."""
        if (innermost := self.innermost) != BY_THREAD:
            return innermost
        spans, caller = self._open, self.note_caller()
        return _innermost(spans, caller) or _innermost(spans, self._training_thread(spans))

    def of_training(self) -> int:
        """Return the id of the training thread's span, which a child process's values go to."""
        spans = self._open
        return _innermost(spans, self._training_thread(spans))

    def _training_thread(self, spans: tuple[_Open, ...]) -> object:
        def priority(span: _Open) -> tuple[bool, bool, bool]:
            is_only_candidate = not self._home_is_active or span.thread() is None
            return span.is_named_training, span.thread is self._home, is_only_candidate

        best = max(spans, key=priority, default=None)  # of equals, the oldest
        return best.thread if best and any(priority(best)) else None

    def _replace(self, spans: tuple[_Open, ...]) -> None:
        is_simple = all(each.thread is self._home for each in spans)
        self._open = spans
        self.innermost = NO_SPAN if not spans else spans[-1].id if is_simple else BY_THREAD

    def _this_thread(self) -> "weakref.ref[_Thread]":
        try:
            return self._local.reference
        except AttributeError:
            self._local.thread = thread = _Thread()
            self._local.reference = weakref.ref(thread)
            return self._local.reference


def outside_epoch(method: str) -> AsyncLogError:
    return AsyncLogError(f"epoch.{method}() belongs inside the `with logger.epoch(...)` block")


def _innermost(spans: tuple[_Open, ...], thread: object) -> int:
    for span in reversed(spans):
        if span.thread is thread:
            return span.id
    return NO_SPAN
