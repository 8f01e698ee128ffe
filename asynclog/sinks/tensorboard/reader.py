"""Reading event files, local or remote, without TensorBoard's slow loader."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import IO, Any

from asynclog.limits import MAX_DAMAGE_BYTES, MAX_ROW_BYTES
from asynclog.sinks.tensorboard import records
from asynclog.sinks.tensorboard.files import absolute, is_remote

_HEADER_BYTES, _FRAME_BYTES = 12, 16  # before an event, and on both sides of it
_LARGE_BYTES = 16 * 2**20
_SEARCH_BYTES = 2**16
# An event begins with its time, step or summary. Before that stand the upper half of its length,
# which is zero, and the length's checksum.
_EVENT_START = re.compile(rb"[\x09\x10\x2a](?<=.{4}\0{4}.{5})", re.DOTALL)


class EventFile:
    """Reads an open file up to the size that it has now, as a run may still be writing to it."""

    def __init__(self, name: str, file: IO[bytes]) -> None:
        self.name = name
        self.size = file.seek(0, os.SEEK_END)
        self.unread = 0  # damaged bytes so far. An unfinished last record is no damage
        self.limit_met = ""  # what to tell the user, if a limit kept something from being read
        self._file = file

    def events(self) -> Iterator[tuple[Any, bytes]]:
        """Each valid event, with its bytes. Unlike TensorBoard, this goes on after damage."""
        from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
        from tensorboard.compat.proto.event_pb2 import Event

        at = self._file.seek(0)
        while at < self.size:
            data = self._read_record(at)
            try:
                event = Event.FromString(data)
            except DecodeError:
                event = Event()
            if event.wall_time or event.WhichOneof("what"):  # data sets use such records too
                at += len(data) + _FRAME_BYTES
                yield event, data
            else:
                at = self._file.seek(self._skip_damage(at))

    def _read_record(self, at: int) -> bytes:
        """The content of the record at the file's position `at`, or nothing if it is not valid."""
        read, length = self._file.read, self._read_length()
        if length is None or length > MAX_ROW_BYTES or at + length + _FRAME_BYTES > self.size:
            return b""
        if length > _LARGE_BYTES:  # check it in parts first, so that a false length takes no memory
            parts = (read(min(left, _LARGE_BYTES)) for left in range(length, 0, -_LARGE_BYTES))
            if records.checksum_of_parts(parts) != read(4):
                return b""
            self._file.seek(at + _HEADER_BYTES)
        data = read(length)
        return data if records.checksum(data) == read(4) else b""

    def _read_length(self, at: int | None = None) -> int | None:
        """None unless a valid header stands at `at`, which by default is the file's position."""
        if at is not None:
            self._file.seek(at)
        header = self._file.read(_HEADER_BYTES)
        length = int.from_bytes(header[:8], "little")
        return length if header == records.record_header(length) else None

    def _skip_damage(self, at: int) -> int:
        """Count the damage that begins at `at`, and give the position where it ends."""
        length = self._read_length(at)
        end = at + _FRAME_BYTES + (length or 0)
        if length is None or end >= self.size or self._read_length(end) is None:
            end = self._find_record(at + 1)
        if length is not None and length > MAX_ROW_BYTES:
            self.limit_met = f"an event is over the limit of {MAX_ROW_BYTES >> 30} GiB"
        elif end == self.size and self._is_unfinished(at, length):
            return end
        elif end == self.size and end - at > MAX_DAMAGE_BYTES:
            self.limit_met = f"no event follows within the limit of {MAX_DAMAGE_BYTES >> 20} MiB"
        self.unread += end - at
        return end

    def _find_record(self, first: int) -> int:
        """Where the next valid header stands, or else the file's size."""
        for start in range(first, min(first + MAX_DAMAGE_BYTES, self.size), _SEARCH_BYTES):
            self._file.seek(start)
            part = self._file.read(min(_SEARCH_BYTES + _HEADER_BYTES, self.size - start))
            for match in _EVENT_START.finditer(part):
                if self._read_length(at := start + match.start() - _HEADER_BYTES) is not None:
                    return at
        return self.size

    def _is_unfinished(self, at: int, length: int | None) -> bool:
        """Whether the file ends inside the record at `at`."""
        if (left := self.size - at) >= _HEADER_BYTES:
            return length is not None and left < length + _FRAME_BYTES
        self._file.seek(at)
        # The upper bytes of a length are zero, and a file's first event is under 256 bytes.
        return not any(self._file.read(left)[4 if at else 1 : 8])


def event_files(path: str) -> Iterator[EventFile]:
    """The event file at `path`, or those of that directory in the order that TensorBoard reads."""
    open_file: Callable[..., Any] = open
    paths = []
    with suppress(FileNotFoundError, NotADirectoryError):
        if is_remote(path):
            system, path = file_system(path)
            system.invalidate_cache(path)
            open_file = system.open
            if is_event_file(path) and system.isfile(path):
                paths = [path]
            else:
                paths = [x["name"] for x in system.ls(path, detail=True) if x["type"] == "file"]
        elif os.path.isfile(path := absolute(path)):
            paths = [path]
        else:
            paths = [each.path for each in os.scandir(path) if each.is_file()]
    for each in sorted(filter(is_event_file, paths)):
        with open_file(each, "rb") as file:
            yield EventFile(os.path.basename(each), file)


def is_event_file(path: str) -> bool:
    return "tfevents" in os.path.basename(path)


def file_system(directory: str) -> tuple[Any, str]:
    """fsspec's, and the directory's path in it."""
    import fsspec

    if is_remote(directory):
        return fsspec.core.url_to_fs(directory)
    return fsspec.filesystem("file"), absolute(directory)
