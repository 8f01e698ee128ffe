"""Event files of our own, in a local or a remote directory."""

import itertools
import os
import re
import socket
import time
from typing import Any

from asynclog.sinks import files
from asynclog.sinks.tensorboard import records

_REMOTE_FILE_BYTES = 256 * 1024
_EVENT_FILE = re.compile(r"events\.out\.tfevents\.(\d+)")
_serials = itertools.count()


class EventFiles:
    """Writes whole records or none, and never touches a file that it did not start."""

    def __init__(self, directory: str) -> None:
        import fsspec

        self._remote = "://" in directory and not directory.startswith("file://")
        self._system: Any
        self._uploaded = b""  # the content of the current file, if it is remote
        if self._remote:
            self._system, self._directory = fsspec.core.url_to_fs(directory)
        else:
            self._system = fsspec.filesystem("file")
            self._directory = os.path.abspath(os.path.expanduser(directory.removeprefix("file://")))
        self._start_file()
        self.append(b"")
        # Looked at after ours is created, so that of two ranks that start at once, one sees both.
        self.had_others = len(self._event_files()) > 1

    def append(self, data: bytes) -> None:
        if self._remote:
            self._upload(data)
            return
        # Readers stop at a torn record. So if the file is not as we left it, start another.
        if files.size(self._path) != self._size:
            self._start_file()
        data = data if self._size else records.file_header() + data
        files.append(self._path, data)
        self._size += len(data)

    def _upload(self, data: bytes) -> None:
        """Object stores cannot append, so a small file is written again whole, then left."""
        if len(self._uploaded) > _REMOTE_FILE_BYTES:
            self._start_file()
        content = (self._uploaded or records.file_header()) + data
        self._system.pipe_file(self._path, content)
        self._uploaded = content

    def _start_file(self) -> None:
        """Loaders read files in the order of their names, so the new one must sort last."""
        self._system.makedirs(self._directory, exist_ok=True)
        second = max([int(time.time()), *(stamp + 1 for stamp in self._event_files())])
        origin = f"{socket.gethostname()}.{os.getpid()}.{next(_serials)}"
        self._path = f"{self._directory}/events.out.tfevents.{second:010d}.{origin}.asynclog"
        self._size = 0
        self._uploaded = b""

    def _event_files(self) -> list[int]:
        """The time in the name of each."""
        self._system.invalidate_cache(self._directory)
        try:
            paths = self._system.ls(self._directory, detail=False)
        except FileNotFoundError:  # an object store has no empty directories
            return []
        matches = (_EVENT_FILE.match(path.rpartition("/")[2]) for path in paths)
        return [int(match[1]) for match in matches if match]
