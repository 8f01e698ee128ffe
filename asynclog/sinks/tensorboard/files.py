"""Event files of our own in a local directory, and the names of those in any directory."""

import itertools
import os
import re
import socket
import time
from collections.abc import Iterable

from asynclog.sinks import files
from asynclog.sinks.tensorboard import records

_EVENT_FILE = re.compile(r"events\.out\.tfevents\.(\d+)")
OWN_SUFFIX = ".asynclog"
_serials = itertools.count()


class EventFiles:
    """Writes whole records or none, and never touches a file that it did not start."""

    def __init__(self, directory: str, prefix: str | None = None) -> None:
        self._prefix = prefix
        self._directory = absolute(directory)
        self._start_file()
        self.append(b"")
        # Looked at after ours is created, so that of two ranks that start at once, one sees both.
        self.had_others = len(stamps(os.listdir(self._directory))) > 1

    def append(self, data: bytes) -> None:
        # Readers stop at a torn record. So if the file is not as we left it, start another.
        if files.size(self.path) != self._size:
            self._start_file()
        data = data if self._size else records.file_header() + data
        files.append(self.path, data)
        self._size += len(data)

    def _start_file(self) -> None:
        os.makedirs(self._directory, exist_ok=True)
        name = file_name(max(stamps(os.listdir(self._directory)), default=0) + 1, self._prefix)
        self.path = os.path.join(self._directory, name)
        self._size = 0


def is_remote(directory: str) -> bool:
    return "://" in directory and not directory.startswith("file://")


def absolute(directory: str) -> str:
    if is_remote(directory):
        return directory
    return os.path.abspath(os.path.expanduser(directory.removeprefix("file://")))


def file_name(least_stamp: int, prefix: str | None = None) -> str:
    """Loaders read files in the order of their names, so a new one must sort last.

    With a prefix from `prefix_between`, it sorts last of those in that place.
    """
    if prefix is not None:
        return f"{prefix}{time.time_ns()}.{next(_serials):06d}"
    stamp = max(int(time.time()), least_stamp)
    origin = f"{socket.gethostname()}.{os.getpid()}.{next(_serials):06d}"
    return f"events.out.tfevents.{stamp:010d}.{origin}{OWN_SUFFIX}"


def prefix_between(first: str, second: str, when: float) -> str | None:
    """For files that sort between these, and among their like by `when`. `first` may be empty."""
    base = first.partition(".replay.")[0] or f"events.out.tfevents.{0:010d}"
    prefix = f"{base}.replay.{when:019.6f}."
    return prefix if first < f"{prefix}{time.time_ns()}" < second else None


def stamps(paths: Iterable[str]) -> list[int]:
    """The time in the name of each event file."""
    matches = (_EVENT_FILE.match(path.rpartition("/")[2]) for path in paths)
    return [int(match[1]) for match in matches if match]
