"""Which epoch a value feeds, when several threads may have one open."""

import threading
import weakref
from typing import NamedTuple

from asynclog.core.entries import NO_SPAN, Span
from asynclog.errors import AsyncLogError

BY_THREAD = -1  # in place of a span's id: it depends on who asks


class _Thread:
    """Stands for one thread, and goes when that ends. Its ident might be given to a later one."""


class _Open(NamedTuple):
    id: int
    thread: "weakref.ref[_Thread]"  # that entered it
    is_named_training: bool


class OpenSpans:
    """A thread feeds its own innermost epoch. One that has none, such as autograd's in a backward
    hook, feeds that of the training thread.

    The training thread is the one whose epoch is named "epoch" or "train...", or else the home
    thread, which made the logger. Any other epoch is taken for an evaluation beside the training,
    unless the home thread takes no part, or the epoch's own thread has ended.

    Changed under the queue's lock. Any thread may read it.
    """

    __slots__ = ("_home", "_home_takes_part", "_local", "_open", "innermost")

    def __init__(self) -> None:
        self.innermost = NO_SPAN  # or BY_THREAD, which only an epoch away from home needs
        self._open: tuple[_Open, ...] = ()  # the oldest first
        self._local = threading.local()
        self._home = self._this_thread()
        self._home_takes_part = False  # it has logged, or opened an epoch

    def __contains__(self, span_id: int) -> bool:
        return span_id in [each.id for each in self._open]

    def enter(self, span: Span) -> None:
        is_named_training = span.name == "epoch" or span.name.lower().startswith("train")
        self._replace((*self._open, _Open(span.id, self.note_caller(), is_named_training)))

    def leave(self, span: Span) -> None:
        """From any thread, and in any order. Idempotent."""
        self._replace(tuple(each for each in self._open if each.id != span.id))

    def note_caller(self) -> "weakref.ref[_Thread]":
        thread = self._this_thread()
        self._home_takes_part |= thread is self._home
        return thread

    def of_caller(self) -> int:
        """The id of the span that the calling thread feeds."""
        if (innermost := self.innermost) != BY_THREAD:
            return innermost
        spans, caller = self._open, self.note_caller()
        return _innermost(spans, caller) or _innermost(spans, self._training_thread(spans))

    def of_training(self) -> int:
        """The id of the span that a child process feeds."""
        spans = self._open
        return _innermost(spans, self._training_thread(spans))

    def _training_thread(self, spans: tuple[_Open, ...]) -> object:
        def claim(span: _Open) -> tuple[bool, bool, bool]:
            is_unrivalled = not self._home_takes_part or span.thread() is None
            return span.is_named_training, span.thread is self._home, is_unrivalled

        best = max(spans, key=claim, default=None)  # of equals, the oldest
        return best.thread if best and any(claim(best)) else None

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
