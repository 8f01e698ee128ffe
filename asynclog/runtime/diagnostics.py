"""Tells the user that something is wrong, from any thread."""

import sys
import warnings
from collections import deque
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any

from asynclog.errors import AsyncLogError, AsyncLogWarning
from asynclog.runtime import frames, terminal

_Line = tuple[str, int, str]  # file, number, module
_Deferred = tuple[Exception, None] | tuple[None, Callable[[], object]]
_NO_LINE = ("asynclog", 0, "asynclog")

_shown: dict[Any, Any] = {}  # where `warnings` notes what it need not repeat


def warn(message: str, fallback: _Line = _NO_LINE) -> None:
    """Warn at the user's line that led here or, if the stack has none, at `fallback`.

    It never raises: a filter that turns warnings into errors must not end a thread.
    """
    message = f"asynclog: {message}"
    if not terminal.must_avoid_locks():
        with suppress(Exception):
            file, number, module = _users_line() or fallback
            warnings.warn_explicit(message, AsyncLogWarning, file, number, module, _shown)
            return
    with suppress(Exception):
        terminal.write(message, sys.stderr)


def _users_line() -> _Line | None:
    frame = frames.users_frame(frames.calling_frames())
    return frame and (frame.f_code.co_filename, frame.f_lineno, frames.module_of(frame))


class Diagnostics:
    """Gives one logger's warnings, and defers errors and callbacks to the user's next call.

    Any thread may report. Only the user's threads run what is deferred.
    """

    holds: Callable[[Hashable], bool] | None = None  # which of `warn_once`'s keys go into `held`

    def __init__(self, strict: bool) -> None:
        self.strict = strict
        self.deferred: deque[_Deferred] = deque()
        self.held: dict[Hashable, str] = {}  # warnings that `load_state_dict` may yet make needless
        self._reported: dict[Hashable, object] = {}
        self._made_at = _users_line() or _NO_LINE

    def warn(self, message: str) -> None:
        """If none of the user's code led here, this points at the line that made the logger."""
        warn(message, self._made_at)

    def warn_once(self, key: Hashable, message: str) -> None:
        if self.holds is not None and self.holds(key):
            self.held[key] = message
        elif self._is_new(key):
            self.warn(message)

    def warn_held(self) -> None:
        held, self.held = self.held, {}
        for key, message in held.items():
            self.warn_once(key, message)

    def fail_once(self, key: Hashable, message: str, cause: BaseException | None = None) -> None:
        """Warns now or, under `strict`, raises an error at the user's next call."""
        if not self.strict:
            self.warn_once(key, message)
        elif self._is_new(key):
            error = AsyncLogError(message)
            error.__cause__ = cause
            self.raise_later(error)

    def raise_later(self, error: Exception) -> None:
        self.deferred.append((error, None))

    def call_later(self, action: Callable[[], object]) -> None:
        self.deferred.append((None, action))

    def run_deferred(self) -> None:
        """Run what was deferred. If one action raises, the others wait for the next call."""
        while True:
            try:
                error, action = self.deferred[0]
            except IndexError:
                return
            # `log` runs this. No function is called between the read above and the `raise`, so
            # neither Ctrl-C nor another thread can lose the error.
            del self.deferred[0]
            if error is not None:
                raise error
            if action is not None:
                action()

    def run_deferred_as_warnings(self) -> None:
        """Use this when raising would hide the user's exception, or nobody is left to catch it."""
        while self.deferred:
            try:
                self.run_deferred()
            except Exception as error:
                self.warn(str(error))

    def set_deferred_aside(self) -> None:
        """A forked child must not free deferred errors: a traceback may hold a device's events."""
        self._set_aside = self.deferred.copy()
        self.deferred.clear()

    def _is_new(self, key: Hashable) -> bool:
        claim = object()
        return self._reported.setdefault(key, claim) is claim  # atomic, unlike a test and a set
