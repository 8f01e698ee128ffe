"""Reads event files, local or remote, without TensorBoard's slow loader."""

import errno
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from typing import IO, Any

from asynclog.limits import MAX_DAMAGE_BYTES, MAX_ROW_BYTES
from asynclog.runtime.diagnostics import warn
from asynclog.runtime.terminal import printable
from asynclog.sinks.jsonl_rows import RUN, as_json
from asynclog.sinks.paths import without_passwords
from asynclog.sinks.tensorboard import records, settings
from asynclog.sinks.tensorboard.files import OWN_SUFFIX, absolute, is_remote
from asynclog.sinks.tensorboard.records import CONFIG_TAGS
from asynclog.sinks.tensorboard.scalars import Scalars, gather_scalars

_HEADER_BYTES, _FRAME_BYTES = 12, 16  # before an event, and on both sides of it
_LARGE_BYTES = 16 * 2**20
_BLOCK_BYTES = 2**16
# An event begins with its time, step or summary. Before that stand the upper half of its length,
# which is zero, and the length's checksum.
_EVENT_START = re.compile(rb"[\x09\x10\x2a](?<=.{4}\0{4}.{5})", re.DOTALL)
_LEVELS_SEARCHED = 4  # for the runs in a directory that is none itself
_RUNS_NAMED = 10


class EventFile:
    """Reads an open file up to the size that it has now, as a run may still be writing to it."""

    def __init__(self, name: str, file: IO[bytes]) -> None:
        self.name = name
        self.size = file.seek(0, os.SEEK_END)
        self.unread = 0  # damaged bytes so far. An unfinished last record is no damage
        self.limit_met = ""  # what to tell the user, if a limit kept something from being read
        self._file = file

    def events(self, *, gather: bool = False) -> Iterator[tuple[Any, bytes]]:
        """Yield each valid event, with its bytes. Unlike TensorBoard, this goes on after damage.

        With `gather`, events with a few scalars come together as `Scalars`, with no bytes.
        """
        from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
        from tensorboard.compat.proto.event_pb2 import Event

        for block in self._blocks():
            for data in gather_scalars(block) if gather else block:
                if isinstance(data, Scalars):
                    yield data, b""
                    continue
                try:
                    event = Event.FromString(data)
                except DecodeError:
                    event = Event()
                if event.wall_time or event.WhichOneof("what"):  # data sets use such records too
                    yield event, data
                else:
                    self.unread += len(data) + _FRAME_BYTES

    def _blocks(self) -> Iterator[list[bytes]]:
        """Yield the contents of the valid records, many at a time."""
        at = 0
        while at < self.size:
            self._file.seek(at)
            block = self._file.read(min(_BLOCK_BYTES, self.size - at))
            if any(events := records.valid_events(block) or [self._read_record(at)]):
                yield events
                at += sum(map(len, events)) + _FRAME_BYTES * len(events)
            else:
                at = self._skip_damage(at)

    def _read_record(self, at: int) -> bytes:
        """Read one record, which may be larger than a block. Return nothing if it is not valid."""
        read, length = self._file.read, self._read_length(at)
        if length is None or length > MAX_ROW_BYTES or at + length + _FRAME_BYTES > self.size:
            return b""
        if length > _LARGE_BYTES:  # check it in parts first, so that a false length takes no memory
            parts = (read(min(left, _LARGE_BYTES)) for left in range(length, 0, -_LARGE_BYTES))
            if records.checksum_of_parts(parts) != read(4):
                return b""
            self._file.seek(at + _HEADER_BYTES)
        data = read(length)
        return data if records.checksum(data) == read(4) else b""

    def _read_length(self, at: int) -> int | None:
        """Return None unless a valid header is at `at`."""
        self._file.seek(at)
        return records.length_in(self._file.read(_HEADER_BYTES))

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
        """Return the position of the next valid header, or else the file's size."""
        for start in range(first, min(first + MAX_DAMAGE_BYTES, self.size), _BLOCK_BYTES):
            self._file.seek(start)
            part = self._file.read(min(_BLOCK_BYTES + _HEADER_BYTES, self.size - start))
            for match in _EVENT_START.finditer(part):
                if self._read_length(at := start + match.start() - _HEADER_BYTES) is not None:
                    return at
        return self.size

    def _is_unfinished(self, at: int, length: int | None) -> bool:
        """Tell whether the file ends inside the record at `at`."""
        if (left := self.size - at) >= _HEADER_BYTES:
            return length is not None and left < length + _FRAME_BYTES
        self._file.seek(at)
        # The upper bytes of a length are zero, and a file's first event is under 256 bytes.
        return not any(self._file.read(left)[4 if at else 1 : 8])


def event_files(path: str) -> Iterator[EventFile]:
    """Yield the event file at `path`, or that directory's, in the order that TensorBoard reads."""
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


def listing(directory: str) -> tuple[list[str], list[str]]:
    """Return the absolute paths or the URLs of a directory's folders, and of its files."""
    if is_remote(directory):
        system, path = file_system(directory)
        system.invalidate_cache(path)
        if system.isfile(path):
            raise NotADirectoryError(without_passwords(directory))
        found = system.ls(path, detail=True)
        entries = [(x["name"].rstrip("/").rpartition("/")[2], x["type"] == "file") for x in found]
    else:
        found = os.scandir(directory := absolute(directory))
        entries = [(x.name, x.is_file()) for x in found if x.is_file() or x.is_dir()]
    paths = [(f"{directory.rstrip('/')}/{name}", is_file) for name, is_file in sorted(entries)]
    return [x for x, is_file in paths if not is_file], [x for x, is_file in paths if is_file]


def hparams_among(folders: list[str]) -> dict[str, dict[str, Any]]:
    """Return the settings in each of a run's subdirectories that `add_hparams` made.

    If they contradict each other, they are runs of their own, and the result is empty.
    """
    found: dict[str, dict[str, Any]] = {}
    merged: dict[str, Any] = {}
    for folder in folders:
        with suppress(OSError):  # it is then no part of this run, and fails where it is read
            for file in islice(event_files(folder), 1):
                values = [x for event, _ in islice(file.events(), 3) for x in event.summary.value]
                if [x.tag for x in values] == [settings.EXPERIMENT_TAG, settings.SESSION_TAG]:
                    found[folder] = settings.of_other_writer(values[1])
        for key, value in as_json(found.get(folder, {})).items():
            if merged.setdefault(key, value) != value:
                return {}
    return found


def is_event_file(path: str) -> bool:
    return "tfevents" in os.path.basename(path)


def file_system(directory: str) -> tuple[Any, str]:
    """Return fsspec's file system, and the directory's path in it."""
    import fsspec

    if is_remote(directory):
        return fsspec.core.url_to_fs(directory)
    return fsspec.filesystem("file"), absolute(directory)


class EventRows:
    """Yields each event of a directory or a file as a row of JSON Lines. It can be read once.

    For speed, one row may stand for many events. In place of a step and values, it has "scalars".

    A run begins with a header, which is a file's first event. But a logger also goes on in new
    files, and so does a replay. They show by events that are older than the file's header. A run
    that has a restart continues the run before it.
    """

    def __init__(self, path: str) -> None:
        self.damage: list[str] = []  # a text for each damaged file
        self.others_settings: dict[str, Any] = {}  # as opposed to a logger's config, in the rows
        self.path = path
        self._plugins: dict[str, str] = {}  # by tag: a writer may name it only in the first event
        self._has_events = False
        self._run = 1
        self._header_times: list[float] = []  # since a logger's last scalars

    def __iter__(self) -> Iterator[dict[str, Any]]:
        has_files = False
        for file in event_files(self.path):
            has_files, earlier = True, len(self._header_times)
            yield from self._rows_of(file)
            if not file.name.endswith(OWN_SUFFIX):  # no logger goes on from another writer's file
                del self._header_times[earlier:]
            if file.unread:
                self.damage.append(_describe_damage(file))
        if not has_files:
            raise _no_run_in(self.path)
        shown = without_passwords(self.path)
        if self.damage and not self._has_events:
            raise ValueError(f"{shown} holds no valid event: {self.damage[0]}")
        for text in self.damage:
            warn(printable(f"points may be missing from {shown}: {text}"))

    def _rows_of(self, file: EventFile) -> Iterator[dict[str, Any]]:
        headers = self._header_times
        for number, (event, data) in enumerate(file.events(gather=True)):
            self._has_events = True
            if data:
                when, row = event.wall_time, self._to_row(event)
                is_loggers = bool(row["values"]) and records.is_from_logger(data)
            else:
                when, row, is_loggers = event.times[0], {"scalars": event}, event.is_from_logger
                self._plugins.update(dict.fromkeys(event.names, "scalars"))
            if number == 1 and headers and when < headers[-1]:
                headers.pop()
            if is_loggers and headers:
                self._run += when >= min(headers)
                headers.clear()
            elif row.get("resume"):
                headers.clear()
            elif data and not row["values"] and event.file_version:
                headers.append(when)
            row[RUN] = self._run if is_loggers else 0
            yield row

    def _to_row(self, event: Any) -> dict[str, Any]:
        row = {"step": event.step, "time": event.wall_time, "values": {}}
        if event.HasField("session_log"):
            row["resume"] = event.session_log.status == event.session_log.START
        for value in event.summary.value[:]:  # protobuf's own iterator is slower than a list
            if (number := value.simple_value) or value.HasField("simple_value"):
                row["values"][value.tag] = number
                continue
            if value.tag in settings.OTHERS_TAGS:
                self.others_settings |= settings.of_other_writer(value)
            if value.HasField("tensor"):
                plugin = value.metadata.plugin_data.plugin_name or self._plugins.get(value.tag, "")
                self._plugins[value.tag] = plugin
                if plugin == "scalars":
                    row["values"][value.tag] = _to_number(value.tensor)
                elif value.tag in CONFIG_TAGS and value.tensor.string_val:
                    row["config"] = settings.of_logger(value.tensor.string_val[0])
        return row


def _describe_damage(file: EventFile) -> str:
    text = f"{file.unread:,} of the {file.size:,} bytes of {file.name} are damaged or are no events"
    return f"{text}, and were not read" + f" ({file.limit_met})" * bool(file.limit_met)


def _to_number(tensor: Any) -> float:
    if tensor.float_val:  # the usual case, at a fraction of the cost
        return tensor.float_val[0]
    from tensorboard.util.tensor_util import make_ndarray

    return float(make_ndarray(tensor).item())


def _no_run_in(directory: str) -> Exception:
    system, root = file_system(directory)
    shown = without_passwords(directory)
    if not system.exists(root):
        return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), shown)
    runs = set()
    for path in system.find(root, maxdepth=_LEVELS_SEARCHED):
        if is_event_file(path):
            runs.add(os.path.relpath(os.path.dirname(path), root))
        elif path.endswith(".jsonl"):
            runs.add(os.path.relpath(path, root))
    if not runs:
        return ValueError(f"{shown} has no event files")
    named = ", ".join(sorted(runs)[:_RUNS_NAMED])
    more = f" and {len(runs) - _RUNS_NAMED} more" if len(runs) > _RUNS_NAMED else ""
    fix = f"give a run in it ({named}{more}), or use read_runs"
    return ValueError(f"{shown} has no event files of its own: {fix}")
