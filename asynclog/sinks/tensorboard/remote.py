"""Event files in an object store, which cannot append, and limits how often one may be written.

A file is uploaded anew with all that it holds until it is large, and then the next one is started.
Records that come soon after an upload wait for the next, so that a burst makes one request.
"""

import math
import threading
import time
from contextlib import suppress

from asynclog.core.batch import Item
from asynclog.sinks.base import WarnOnce, ignore_warning
from asynclog.sinks.tensorboard import records
from asynclog.sinks.tensorboard.files import file_name, stamps
from asynclog.sinks.urls import without_passwords

_INTERVAL_S = 2.0  # between uploads to one name. GCS allows about one a second
_FILE_BYTES = 256 * 1024
_WAITING_BYTES = 4 * 2**20


class RemoteFiles:
    """Used by the sink's thread and by a timer's, under a lock. `unconfirmed` needs none."""

    def __init__(
        self, url: str, warn_once: WarnOnce = ignore_warning, prefix: str | None = None
    ) -> None:
        import fsspec

        self._system, self._directory = fsspec.core.url_to_fs(url)
        self._shown_url = without_passwords(url)
        self._warn_once = warn_once
        self._prefix = prefix
        self._lock = threading.Lock()
        self._timer: threading.Timer | None = None
        self._is_closed = False
        self._waiting = bytearray()
        self._items: list[Item] = []  # those whose records are waiting
        self._uploaded = b""  # the content of the current file
        self._tried_at = -math.inf
        self._has_failed = False

        self._system.makedirs(self._directory, exist_ok=True)
        self._name = file_name(max(self._stamps(), default=0) + 1, prefix)
        self._upload()
        # Looked at after ours is created, so that of two ranks that start at once, one sees both.
        self.had_others = len(self._stamps()) > 1

    def append(self, data: bytes, item: Item | None = None, may_wait: bool = True) -> None:
        """Takes all of the data or, with an error, none. After a failed upload it tries at once."""
        with self._lock:
            self._is_closed = False  # another logger may still be using the sink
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
        """What this fails to upload is saved for replay, so the timer must not go on trying."""
        self._is_closed = True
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
            self._name = file_name(max(stamps([self._name]), default=0), self._prefix)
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
        except FileNotFoundError:  # a system with real directories, of which ours was taken away
            self._system.makedirs(self._directory, exist_ok=True)
            self._system.pipe_file(path, content)

    def _seconds_to_wait(self) -> float:
        return max(self._tried_at + _INTERVAL_S - time.monotonic(), 0)

    def _set_timer(self) -> bool:
        """False if no thread can start, as at exit."""
        if self._timer is None:
            timer = threading.Timer(self._seconds_to_wait(), self._upload_when_due)
            timer.name, timer.daemon = "asynclog-upload", True
            with suppress(RuntimeError):
                timer.start()
                self._timer = timer
        return self._timer is not None

    def _upload_when_due(self) -> None:
        with self._lock:
            self._timer = None
            if self._is_closed or not self._waiting:
                return
            try:
                if not self._seconds_to_wait():
                    self._upload()
            except Exception as error:
                self._warn_once(
                    ("upload", self._shown_url),
                    f"an upload to {self._shown_url} failed with {type(error).__name__}: "
                    f"{without_passwords(str(error))}; its values are kept and retried",
                )
            if self._waiting:
                self._set_timer()

    def _stamps(self) -> list[int]:
        self._system.invalidate_cache(self._directory)
        try:
            return stamps(self._system.ls(self._directory, detail=False))
        except FileNotFoundError:  # an object store has no empty directories
            return []
