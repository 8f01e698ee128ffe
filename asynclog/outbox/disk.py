"""Each logger has one directory for what its sinks cannot take yet."""

import errno
import os
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from asynclog.core.locks import Flag
from asynclog.limits import DEFAULT_SPILL_DIR
from asynclog.runtime.threads import BackgroundThread
from asynclog.sinks import files

_PATIENCE_S = 5.0  # for one file operation
_REST_S = 5.0  # after a write has failed
_POLL_S = 0.05


def check_spill_dir(spill_dir: object) -> str:
    if not isinstance(spill_dir, str | os.PathLike | None):
        raise TypeError(f"spill_dir must be a path, not {spill_dir!r:.80}")
    if "://" in (path := os.fspath(spill_dir or DEFAULT_SPILL_DIR)):
        raise ValueError(f"spill_dir must be a local directory, not {path!r}")
    return path


def append_privately(path: str, data: bytes) -> None:
    """The directory may be one that all users share. A failure leaves no empty file."""
    Path(path).touch(0o600)
    try:
        files.append(path, data)
    except OSError:
        if not files.size(path):
            os.remove(path)
        raise


class Disk:
    """Any thread may use it. Nothing is created until something is written.

    A sink often fails because its file system hangs, and this directory may be on the same one. So
    the files are handled on a thread of their own, which the caller can give up on.
    """

    def __init__(self, parent: str, max_bytes: int) -> None:
        self.name = time.strftime("%Y%m%d-%H%M%S-") + uuid.uuid4().hex[:8]
        self.path = os.path.join(os.path.abspath(os.path.expanduser(parent)), self.name)
        self.max_bytes = max_bytes
        self.thread = BackgroundThread("disk")  # made now, as none can start while Python exits
        self._sizes: dict[str, int] = {}  # by path, of the files that count towards `max_bytes`
        self._was_used = self._made_parent = False
        self._progress_at: float | None = None  # None while the thread is idle
        self._unwanted: str | None = None  # one at most, as no write starts while one is stuck
        self._last_failure: tuple[OSError, float] | None = None

    @property
    def is_stuck(self) -> bool:
        moved_at = self._progress_at
        return moved_at is not None and time.monotonic() - moved_at > _PATIENCE_S

    def add(self, name: str, make_data: Callable[[], bytes]) -> str:
        """Append to a file, within `max_bytes`. Return its path, or raises OSError.

        After a failure, calls fail at once for a while, so that no data is encoded in vain.
        """
        error, since = self._last_failure or (None, 0.0)
        if error is not None and time.monotonic() - since < _REST_S:
            raise error.with_traceback(None)
        path = os.path.join(self.path, name)
        try:
            self.run(partial(self._add, path, make_data()))
        except OSError as error:
            self._last_failure = error, time.monotonic()
            raise
        return path

    def remove(self, path: str) -> None:
        with suppress(OSError):
            self.run(partial(self._remove, path))

    def remove_later(self, name: str) -> None:
        """Remove a file whose write timed out, in case that write still succeeds."""
        if self._unwanted is None:
            self._unwanted = name
            self.thread.submit(self._remove_unwanted)

    def append(self, path: str, data: bytes) -> None:
        """Append without regard to `max_bytes`. Call this only inside `run`."""
        self._progress_at, self._was_used = time.monotonic(), True
        self._made_parent |= not os.path.isdir(os.path.dirname(self.path))
        os.makedirs(self.path, exist_ok=True)
        append_privately(path, data)

    def run(self, work: Callable[[], object]) -> None:
        """Run `work` on the disk's thread. Raise its error, or TimeoutError if it hangs."""
        if self.thread.is_current():
            work()
            return
        done, errors = Flag(), list[Exception]()
        if is_answering := self._is_answering():
            self.thread.submit(partial(self._run, work, errors, done))
        while is_answering and not done.wait(_POLL_S):
            is_answering = self._is_answering()
        if not done.is_set():
            raise TimeoutError(errno.ETIMEDOUT, "the disk does not answer", self.path)
        if errors:
            raise errors.pop()

    def close(self) -> None:
        """Remove the directory if it is empty, and end the thread."""
        if self._was_used:
            with suppress(OSError):
                self.run(self._remove_directories)
        self.thread.stop()

    def _is_answering(self) -> bool:
        return self.thread.is_alive() and not self.is_stuck

    def _run(self, work: Callable[[], object], errors: list[Exception], done: Flag) -> None:
        self._progress_at = time.monotonic()
        try:
            work()
        except Exception as error:
            errors.append(error)
        finally:
            self._progress_at = None
            done.set()

    def _add(self, path: str, data: bytes) -> None:
        if sum(self._sizes.values()) + len(data) > self.max_bytes:
            raise OSError(errno.EDQUOT, f"spill_bytes is {self.max_bytes:,}")
        self.append(path, data)
        self._sizes[path] = self._sizes.get(path, 0) + len(data)

    def _remove(self, path: str) -> None:
        self._sizes.pop(path, None)
        self._last_failure = None
        os.remove(path)

    def _remove_unwanted(self) -> None:
        name, self._unwanted = self._unwanted, None
        with suppress(OSError):
            self._remove(os.path.join(self.path, str(name)))

    def _remove_directories(self) -> None:
        os.rmdir(self.path)
        if self._made_parent:
            os.rmdir(os.path.dirname(self.path))
