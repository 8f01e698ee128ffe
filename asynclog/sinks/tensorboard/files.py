"""Writes and names event files of our own, in a local directory or in an object store."""

import itertools
import math
import os
import re
import socket
import threading
import time
from collections.abc import Iterable
from contextlib import suppress

from asynclog.core.batch import Item
from asynclog.sinks import files
from asynclog.sinks.tensorboard import records

_EVENT_FILE = re.compile(r"events\.out\.tfevents\.(\d+)")
OWN_SUFFIX = ".asynclog"
_file_numbers = itertools.count()

_INTERVAL_S = 2.0  # between uploads to one name. GCS allows about one a second
_FILE_BYTES = 256 * 1024
_WAITING_BYTES = 4 * 2**20


class EventFiles:
    """Writes whole records or none, and never touches a file that it did not start."""

    def __init__(self, directory: str, prefix: str | None = None) -> None:
        self._prefix = prefix
        self._directory = absolute(directory)
        self._start_file()
        self.append(b"")
        # This looks after ours is made, so that of two ranks that start at once, one sees both.
        self.had_others = len(timestamps(os.listdir(self._directory))) > 1

    def append(self, data: bytes) -> None:
        # Readers stop at a torn record. So if the file is not as we left it, start another.
        if files.size(self.path) != self._size:
            self._start_file()
        data = data if self._size else records.file_header() + data
        files.append(self.path, data)
        self._size += len(data)

    def _start_file(self) -> None:
        os.makedirs(self._directory, exist_ok=True)
        name = file_name(max(timestamps(os.listdir(self._directory)), default=0) + 1, self._prefix)
        self.path = os.path.join(self._directory, name)
        self._size = 0


class RemoteFiles:
    """Writes to an object store, which cannot append, and limits how often a file may be written.

    A file is uploaded again with all that it holds until it is large, and then the next is started.
    Records that come soon after an upload wait for a timer, so that a burst makes one request.
    The sink's thread and the timer's share this under a lock. `unconfirmed` needs no lock.
    """

    def __init__(self, url: str, prefix: str | None = None) -> None:
        import fsspec

        self._system, self._directory = fsspec.core.url_to_fs(url)
        self._prefix = prefix
        self._lock = threading.Lock()
        self._timer: threading.Timer | None = None
        self._waiting = bytearray()
        self._items: list[Item] = []  # those whose records are waiting
        self._uploaded = b""  # the content of the current file
        self._tried_at = -math.inf
        self._has_failed = False

        self._system.makedirs(self._directory, exist_ok=True)
        self._name = file_name(max(self._timestamps(), default=0) + 1, prefix)
        self._upload()
        # This looks after ours is made, so that of two ranks that start at once, one sees both.
        self.had_others = len(self._timestamps()) > 1

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()  # a pickled sink starts a file of its own

    def append(self, data: bytes, item: Item | None = None, may_wait: bool = True) -> None:
        """Take all of the data, or raise and take none. After a failed upload, try at once."""
        with self._lock:
            has_room = len(self._waiting) + len(data) <= _WAITING_BYTES
            is_early = not self._has_failed and self._seconds_to_wait() > 0
            if may_wait and has_room and is_early and self._set_timer():
                self._waiting += data
                self._items += [] if item is None else [item]
            else:
                self._upload(data)

    def flush(self) -> None:
        with self._lock:
            if self._waiting:
                self._upload()

    def close(self) -> None:
        with self._lock:
            if self._timer is not None:
                self._timer.cancel()
                self._timer = None
        self.flush()

    def unconfirmed(self) -> list[Item]:
        return self._items.copy()

    def _upload(self, data: bytes = b"") -> None:
        if self._has_failed:
            # That upload may have arrived all the same. Under another name it would be there twice.
            time.sleep(self._seconds_to_wait())
        elif len(self._uploaded) > _FILE_BYTES or self._seconds_to_wait() > 0:
            self._name = file_name(max(timestamps([self._name]), default=0), self._prefix)
            self._uploaded = b""
        content = (self._uploaded or records.file_header()) + self._waiting + data
        self._has_failed = True
        try:
            self._put(content)
        finally:
            self._tried_at = time.monotonic()
        self._has_failed = False
        self._uploaded, self._waiting, self._items = content, bytearray(), []

    def _put(self, content: bytes) -> None:
        path = f"{self._directory}/{self._name}"
        try:
            self._system.pipe_file(path, content)
        except FileNotFoundError:  # a system with real directories, of which ours was removed
            self._system.makedirs(self._directory, exist_ok=True)
            self._system.pipe_file(path, content)

    def _seconds_to_wait(self) -> float:
        return max(self._tried_at + _INTERVAL_S - time.monotonic(), 0)

    def _set_timer(self) -> bool:
        """Return False if no thread can start, as at exit."""
        if self._timer is None:
            timer = threading.Timer(self._seconds_to_wait(), self._upload_when_due)
            timer.name, timer.daemon = "asynclog-upload", True
            with suppress(RuntimeError):
                timer.start()
                self._timer = timer
        return self._timer is not None

    def _upload_when_due(self) -> None:
        """If this fails, the next `append` or `flush` tries again, and raises to the logger."""
        with self._lock:
            self._timer = None
            if self._has_failed or not self._waiting:
                return
            if self._seconds_to_wait():  # a flush has uploaded since the timer was set
                self._set_timer()
            else:
                with suppress(Exception):
                    self._upload()

    def _timestamps(self) -> list[int]:
        self._system.invalidate_cache(self._directory)
        try:
            return timestamps(self._system.ls(self._directory, detail=False))
        except FileNotFoundError:  # an object store has no empty directories
            return []


def is_remote(directory: str) -> bool:
    return "://" in directory and not directory.startswith("file://")


def absolute(directory: str) -> str:
    if is_remote(directory):
        return directory
    return os.path.abspath(os.path.expanduser(directory.removeprefix("file://")))


def file_name(least_timestamp: int, prefix: str | None = None) -> str:
    """Loaders read files in the order of their names, so a new one must sort last.

    With a prefix from `prefix_between`, it sorts last of those in that place.
    """
    if prefix is not None:
        return f"{prefix}{time.time_ns()}.{next(_file_numbers):06d}"
    timestamp = max(int(time.time()), least_timestamp)
    origin = f"{socket.gethostname()}.{os.getpid()}.{next(_file_numbers):06d}"
    return f"events.out.tfevents.{timestamp:010d}.{origin}{OWN_SUFFIX}"


def prefix_between(first: str, second: str, when: float) -> str | None:
    """Return a prefix that sorts between two names, and then by `when`. `first` may be empty."""
    base = first.partition(".replay.")[0] or f"events.out.tfevents.{0:010d}"
    prefix = f"{base}.replay.{when:019.6f}."
    return prefix if first < f"{prefix}{time.time_ns()}" < second else None


def timestamps(paths: Iterable[str]) -> list[int]:
    """Return the time in the name of each event file."""
    matches = (_EVENT_FILE.match(path.rpartition("/")[2]) for path in paths)
    return [int(match[1]) for match in matches if match]
