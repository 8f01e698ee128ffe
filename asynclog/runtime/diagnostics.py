"""How a background thread tells the user that something is wrong."""

import sys
import warnings
from collections import deque
from collections.abc import Callable, Hashable
from contextlib import suppress

from asynclog.errors import AsyncLogError, AsyncLogWarning
from asynclog.runtime import terminal


def warn(message: str) -> None:
    """Warn without ever raising: a filter that turns warnings into errors must not end a thread."""
    if not terminal.must_avoid_locks():
        with suppress(Exception):
            warnings.warn(f"asynclog: {message}", AsyncLogWarning, stacklevel=2)
            return
    with suppress(Exception):
        terminal.write(f"asynclog: {message}", sys.stderr)


class Diagnostics:
    """Reports each trouble once, and keeps what must happen on the user's thread until then.

    Any thread may report. Only the user's threads call `deliver`.
    """

    def __init__(self, strict: bool) -> None:
        self.strict = strict
        self._reported: dict[Hashable, object] = {}
        self.deferred: deque[Callable[[], object]] = deque()

    def warn_once(self, key: Hashable, message: str) -> None:
        if self._is_new(key):
            warn(message)

    def fail_once(self, key: Hashable, message: str, cause: BaseException | None = None) -> None:
        """A warning now, or under `strict` an error at the user's next call."""
        if not self.strict:
            self.warn_once(key, message)
        elif self._is_new(key):
            error = AsyncLogError(message)
            error.__cause__ = cause
            self.raise_later(error)

    def raise_later(self, error: Exception) -> None:
        def throw() -> None:
            raise error

        self.call_later(throw)

    def call_later(self, action: Callable[[], object]) -> None:
        self.deferred.append(action)

    def deliver(self) -> None:
        """Run what was deferred. If one action raises, the others wait for the next call."""
        while True:
            try:
                action = self.deferred.popleft()
            except IndexError:
                return
            action()

    def deliver_as_warnings(self) -> None:
        """For when raising would hide the user's own exception, or nobody is left to catch it."""
        while self.deferred:
            try:
                self.deliver()
            except Exception as error:
                warn(str(error))

    def _is_new(self, key: Hashable) -> bool:
        claim = object()
        return self._reported.setdefault(key, claim) is claim  # atomic, unlike a test and a set
