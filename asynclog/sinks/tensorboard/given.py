"""Adding records to a `SummaryWriter` that belongs to the user.

They go into the writer's own file, as the Python loader follows only a directory's newest file.
They bypass its queue, which costs 100 µs a record. The writers' private names are here.
"""

import os
from collections.abc import Iterator
from typing import Any

from asynclog.core.batch import Batch
from asynclog.sinks import files
from asynclog.sinks.tensorboard import records
from asynclog.sinks.tensorboard.files import EventFiles

_STOCK_MODULES = (
    "torch.utils.tensorboard.writer",
    "tensorboardX.writer",
    "asynclog.capture.torch_compile",  # where the wrapper on our drop-in's method is defined
)


class GivenWriter:
    """Used by the sink's thread, while the user's thread may be writing too."""

    def __init__(self, writer: Any) -> None:
        self._writer = writer
        self._own_files: EventFiles | None = None
        # The values of the unfinished row that `add_scalar` has taken, which a retry must skip.
        self._added: set[tuple[str, int, float]] = set()

    def overrides_add_scalar(self) -> bool:
        # Not `__module__`, which functools.wraps copies to a patch.
        module = getattr(self._writer.add_scalar, "__globals__", {}).get("__name__")
        return module not in _STOCK_MODULES

    def add_scalars(self, batch: Batch) -> Iterator[int]:
        """Call the writer's `add_scalar` for each value. Yields for each row."""
        for step, when, values in batch.rows():
            for name, value in values.items():
                if (name, step, when) not in self._added:
                    self._writer.add_scalar(name, value, step, walltime=when)
                    self._added.add((name, step, when))
            self._added.clear()
            yield 1
        self.flush()

    def append(self, data: bytes) -> None:
        file_writer = self._writer.file_writer
        if file_writer is None:  # closed, and asking it for more would open what nobody closes
            self._append_to_own_files(data)
        elif path := _path_open_to_appends(file_writer):
            if os.path.exists(path):
                files.append(path, data)
            else:  # it was removed, perhaps with its directory
                self._append_to_own_files(data)
        elif (events := _tensorboardx_events(file_writer)) is not None:
            self._append_for_tensorboardx(events, data)
        elif hasattr(file_writer, "event_writer"):  # tensorboardX has none if told not to write
            self._add_events(file_writer, data)

    def flush(self) -> None:
        for file_writer in list((self._writer.all_writers or {}).values()):
            file_writer.flush()

    def _append_to_own_files(self, data: bytes) -> None:
        self._own_files = self._own_files or EventFiles(directory_of(self._writer))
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
        for event in _events_in(data):
            file_writer.add_event(event, walltime=event.wall_time)
        file_writer.flush()


class WritersFile:
    """The file of a torch `FileWriter`, for the drop-in, which takes over all of its writing."""

    def __init__(self, file_writer: Any) -> None:
        directory = file_writer.get_logdir()
        self.directory: str = directory if "://" in directory else os.path.abspath(directory)
        self._event_writer = file_writer.event_writer
        path = _path_open_to_appends(file_writer)
        self._path = path and os.path.abspath(path)  # the script may change its directory
        self._successors: EventFiles | None = None
        self._unflushed = False

    def append(self, data: bytes) -> None:
        if self._path is None:
            for event in _events_in(data):
                self._event_writer.add_event(event)
            self._unflushed = True
        elif self._successors is None and os.path.exists(self._path):
            files.append(self._path, data)
        else:  # it was removed, perhaps with its directory
            self._successors = self._successors or EventFiles(os.path.dirname(self._path))
            self._successors.append(data)

    def flush(self) -> None:
        if self._unflushed:
            self._event_writer.flush()
            self._unflushed = False


def directory_of(writer: Any) -> str:
    return str(writer.logdir if hasattr(writer, "logdir") else writer.get_logdir())


def _events_in(data: bytes) -> Iterator[Any]:
    from tensorboard.compat.proto.event_pb2 import Event

    return map(Event.FromString, records.unframe(data))


def _path_open_to_appends(file_writer: Any) -> str | None:
    """The file of a torch writer that opens it anew for each record, which makes sharing safe."""
    try:
        file = file_writer.event_writer._general_file_writer
        if type(file.fs).__name__ == "LocalFileSystem" and file.write_started:
            return os.fsdecode(file.filename)
    except AttributeError:
        pass
    return None


def _tensorboardx_events(file_writer: Any) -> Any:
    events = getattr(getattr(file_writer, "event_writer", None), "_ev_writer", None)
    usable = hasattr(events, "_lock") and hasattr(events, "_py_recordio_writer")
    return events if usable else None
