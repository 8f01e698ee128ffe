"""Adding records to a `SummaryWriter` that belongs to the user.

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
from asynclog.sinks import files
from asynclog.sinks.tensorboard import records
from asynclog.sinks.tensorboard.files import EventFiles, absolute, is_remote
from asynclog.sinks.tensorboard.remote import RemoteFiles

_LOCAL, _FSSPEC = "LocalFileSystem", "FSSpecFileSystem"  # classes of TensorBoard's
_STOCK_MODULES = (
    "torch.utils.tensorboard.writer",
    "tensorboardX.writer",
    "asynclog.summary_writer",
)


class GivenWriter:
    """Used by the sink's thread, while the user's thread may be writing too."""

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
        """Call the writer's `add_scalar` for each value. Yields for each row."""
        _replace_if_removed(self._writer.file_writer, self._directory)
        for step, when, values in batch._charted_rows():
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
        _replace_if_removed(file_writer, self._directory)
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
                # A torch writer's thread dies of a write into a directory that was taken away, and
                # the writer raises that for ever. It matters only if our values go through it.
                if self.overrides_add_scalar():
                    raise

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
        """The public, slow way: for remote directories, and where TensorFlow does the writing."""
        with _as_loggers_events(file_writer):
            for event in _events_in(data):
                file_writer.add_event(event, walltime=event.wall_time)
        file_writer.flush()


class WritersFile:
    """The file of a torch `FileWriter`, for the drop-in, which takes over all of its writing."""

    def __init__(self, file_writer: Any) -> None:
        self._file_writer = SimpleNamespace(event_writer=file_writer.event_writer)  # the stock one
        self.directory = absolute(str(file_writer.get_logdir()))
        # For these, the stock writer would make an upload of each record.
        self._is_remote = is_remote(self.directory) and _system_of(file_writer) == _FSSPEC
        self._remote_files: RemoteFiles | None = None
        self._unflushed = False

    def append(self, data: bytes, item: Item | None = None) -> None:
        _replace_if_removed(self._file_writer, self.directory)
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
    """What a torch writer writes through, once it has written, unless that is TensorFlow."""
    try:
        file = file_writer.event_writer._general_file_writer
        return type(file.fs).__name__ if file.write_started else None
    except AttributeError:
        return None


def _path_open_to_appends(file_writer: Any) -> str | None:
    """The file of a torch writer that opens it anew for each record, which makes sharing safe."""
    if _system_of(file_writer) != _LOCAL:
        return None
    return os.fsdecode(file_writer.event_writer._general_file_writer.filename)


def _replace_if_removed(file_writer: Any, directory: str) -> None:
    """If a writer's local file was taken away, move the writer on to a new one.

    That has a new name, as a running TensorBoard does not read a name from its start again.
    """
    if path := _path_open_to_appends(file_writer):
        path = os.path.join(directory, os.path.basename(path))
        path = path if os.path.exists(path) else EventFiles(directory).path
        file_writer.event_writer._general_file_writer.filename = os.fsencode(path)
    elif (events := _tensorboardx_events(file_writer)) is not None:
        with events._lock:  # tensorboardX keeps its file open, and would write on into nothing
            record_writer = events._py_recordio_writer
            file = record_writer._writer
            is_open = isinstance(file, io.BufferedWriter) and not file.closed
            if is_open and not os.fstat(file.fileno()).st_nlink:
                record_writer._writer = open(EventFiles(directory).path, "ab")  # noqa: SIM115
                file.close()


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
