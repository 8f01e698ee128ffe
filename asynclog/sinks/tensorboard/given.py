"""Adds records to a `SummaryWriter` that belongs to the user.

They go into the writer's own file, as the Python loader follows only a directory's newest file.
They bypass its queue, which costs 100 µs a record. The writers' private names are here.
"""

import io
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from asynclog.core.batch import Batch, Item
from asynclog.errors import Gone
from asynclog.sinks import files
from asynclog.sinks.tensorboard import records
from asynclog.sinks.tensorboard.files import EventFiles, RemoteFiles, absolute, is_remote

_LOCAL, _FSSPEC = "LocalFileSystem", "FSSpecFileSystem"  # classes of TensorBoard's
_DROP_IN_MODULE = "asynclog.summary_writer"
_STOCK_MODULES = ("torch.utils.tensorboard.writer", "tensorboardX.writer", _DROP_IN_MODULE)


class GivenWriter:
    """Appends on the sink's thread, while the user's thread may be using the writer too."""

    def __init__(self, writer: Any) -> None:
        self._writer = writer
        self._directory = absolute(directory_of(writer))  # the script may change its own
        self._own_files: EventFiles | RemoteFiles | None = None
        # The values of the unfinished row that `add_scalar` has taken, which a retry must skip.
        self._added: set[tuple[str, int, float]] = set()

    def overrides_add_scalar(self) -> bool:
        # Not `__module__`, which functools.wraps copies to a patch.
        module = getattr(self._writer.add_scalar, "__globals__", {}).get("__name__")
        return module not in _STOCK_MODULES

    def add_scalars(self, batch: Batch) -> Iterator[int]:
        """Call the writer's `add_scalar` for each value. Yield for each row."""
        self._check_file(self._writer.file_writer)
        for step, when, values in batch.charted_rows():
            with _as_loggers_events(self._writer.file_writer):
                for name, value in values.items():
                    if (name, step, when) not in self._added:
                        self._writer.add_scalar(name, value, step, walltime=when)
                        self._added.add((name, step, when))
            self._added.clear()
            yield 1
        self.flush()

    def append(self, data: bytes) -> None:
        file_writer = self._writer.file_writer
        self._check_file(file_writer)
        if file_writer is None:  # closed, and asking it for more would open what nobody closes
            self._append_to_own_files(data)
        elif path := _path_open_to_appends(file_writer):
            files.append(path, data)
        elif (events := _tensorboardx_events(file_writer)) is not None:
            self._append_for_tensorboardx(events, data)
        elif hasattr(file_writer, "event_writer"):  # tensorboardX has none if told not to write
            self._add_events(file_writer, data)

    def flush(self) -> None:
        for file_writer in list((self._writer.all_writers or {}).values()):
            try:
                file_writer.flush()
            except FileNotFoundError:
                # A torch writer's thread dies of a write into a directory that was removed, and
                # the writer raises that for ever. It matters only if our values go through it.
                if self.overrides_add_scalar():
                    raise

    def _check_file(self, file_writer: Any) -> None:
        """Raise Gone if another library's file was removed. The drop-in's file is ours to mend."""
        if _has_lost_file(file_writer, self._directory):
            if not type(file_writer.event_writer).__module__.startswith(_DROP_IN_MODULE):
                raise Gone(f"the SummaryWriter's file in {self._directory} was removed")
            _start_new_file(file_writer, self._directory)

    def _append_to_own_files(self, data: bytes) -> None:
        kind = RemoteFiles if is_remote(self._directory) else EventFiles
        self._own_files = self._own_files or kind(self._directory)
        if isinstance(self._own_files, RemoteFiles):
            self._own_files.append(data, may_wait=False)
        else:
            self._own_files.append(data)

    def _append_for_tensorboardx(self, events: Any, data: bytes) -> None:
        with events._lock:
            file = events._py_recordio_writer._writer
            if not getattr(file, "closed", False):
                file.write(data)
                file.flush()
                return
        self._append_to_own_files(data)

    def _add_events(self, file_writer: Any, data: bytes) -> None:
        """Take the slow public way, for remote directories and where TensorFlow writes."""
        with _as_loggers_events(file_writer):
            for event in _events_in(data):
                file_writer.add_event(event, walltime=event.wall_time)
        file_writer.flush()


class WritersFile:
    """Writes the file of a torch `FileWriter` for the drop-in, which takes over all its writing."""

    def __init__(self, file_writer: Any) -> None:
        self._file_writer = SimpleNamespace(event_writer=file_writer.event_writer)  # the stock one
        self.directory = absolute(str(file_writer.get_logdir()))
        # For these, the stock writer would make an upload of each record.
        self._is_remote = is_remote(self.directory) and _system_of(file_writer) == _FSSPEC
        self._remote_files: RemoteFiles | None = None
        self._unflushed = False

    def append(self, data: bytes, item: Item | None = None) -> None:
        if _has_lost_file(self._file_writer, self.directory):
            _start_new_file(self._file_writer, self.directory)
        if self._is_remote:
            self._remote_files = self._remote_files or RemoteFiles(self.directory)
            self._remote_files.append(data, item)
        elif path := _path_open_to_appends(self._file_writer):
            files.append(path, data)
        else:
            for event in _events_in(data):
                self._file_writer.event_writer.add_event(event)
            self._unflushed = True

    def unconfirmed(self) -> list[Item]:
        return [] if self._remote_files is None else self._remote_files.unconfirmed()

    def publish(self) -> None:
        """Have what was appended appear soon."""
        if self._unflushed:
            self._file_writer.event_writer.flush()
            self._unflushed = False

    def flush(self) -> None:
        self.publish()
        if self._remote_files is not None:
            self._remote_files.flush()


def directory_of(writer: Any) -> str:
    return str(writer.logdir if hasattr(writer, "logdir") else writer.get_logdir())


def _events_in(data: bytes) -> Iterator[Any]:
    from tensorboard.compat.proto.event_pb2 import Event

    return map(Event.FromString, records.unframe(data))


def _system_of(file_writer: Any) -> str | None:
    """Name the file system of a torch writer that has written, unless TensorFlow writes for it."""
    try:
        file = file_writer.event_writer._general_file_writer
        return type(file.fs).__name__ if file.write_started else None
    except AttributeError:
        return None


def _path_open_to_appends(file_writer: Any) -> str | None:
    """Return the file of a torch writer that reopens it for each record, so sharing it is safe."""
    if _system_of(file_writer) != _LOCAL:
        return None
    return os.fsdecode(file_writer.event_writer._general_file_writer.filename)


def _has_lost_file(file_writer: Any, directory: str) -> bool:
    """Tell whether the writer's local file was removed.

    This also makes a torch writer's path absolute, in case the script changes its directory.
    """
    if path := _path_open_to_appends(file_writer):
        _set_path(file_writer, path := os.path.join(directory, os.path.basename(path)))
        return not os.path.exists(path)
    if (events := _tensorboardx_events(file_writer)) is None:
        return False
    with events._lock:  # tensorboardX keeps its file open, and would write on into nothing
        file = events._py_recordio_writer._writer
        is_open = isinstance(file, io.BufferedWriter) and not file.closed
        return is_open and not os.fstat(file.fileno()).st_nlink


def _start_new_file(file_writer: Any, directory: str) -> None:
    """The file gets a new name, as a running TensorBoard does not read a name twice."""
    _set_path(file_writer, EventFiles(directory).path)


def _set_path(file_writer: Any, path: str) -> None:
    file_writer.event_writer._general_file_writer.filename = os.fsencode(path)


@contextmanager
def _as_loggers_events(file_writer: Any) -> Iterator[None]:
    """Mark this thread's events as a logger's, so that readers apply their corrections.

    For tensorboardX, also write them at once, as its `flush` ignores its queue.
    """
    if (writer := getattr(file_writer, "event_writer", None)) is None:
        yield
        return
    events, thread = _tensorboardx_events(file_writer), threading.current_thread()

    def add_event(event: Any) -> None:
        if is_ours := threading.current_thread() is thread:
            event.MergeFromString(records.LOGGERS_FIELD)
        if is_ours and events is not None and not writer._closed:
            events.write_event(event)
        else:
            type(writer).add_event(writer, event)

    writer.add_event = add_event
    try:
        yield
    finally:
        vars(writer).pop("add_event", None)  # another logger's sink may have removed it


def _tensorboardx_events(file_writer: Any) -> Any:
    events = getattr(getattr(file_writer, "event_writer", None), "_ev_writer", None)
    usable = hasattr(events, "_lock") and hasattr(events, "_py_recordio_writer")
    return events if usable else None
