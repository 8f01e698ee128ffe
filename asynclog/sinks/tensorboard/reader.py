"""Reading the event files of one directory, local or remote, without TensorBoard's slow loader."""

import os
import struct
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import IO, Any

from asynclog.sinks.tensorboard import records
from asynclog.sinks.tensorboard.files import absolute, is_remote


def event_files(directory: str) -> Iterator[tuple[str, IO[bytes]]]:
    """Each one's name, and the open file, in the order in which TensorBoard reads them."""
    open_file: Callable[..., Any] = open
    paths = []
    with suppress(FileNotFoundError, NotADirectoryError):
        if is_remote(directory):
            system, path = file_system(directory)
            system.invalidate_cache(path)
            open_file = system.open
            paths = [x["name"] for x in system.ls(path, detail=True) if x["type"] == "file"]
        else:
            paths = [each.path for each in os.scandir(absolute(directory)) if each.is_file()]
    for path in sorted(paths):
        if is_event_file(path):
            with open_file(path, "rb") as file:
                yield os.path.basename(path), file


def is_event_file(path: str) -> bool:
    return "tfevents" in os.path.basename(path)


def file_system(directory: str) -> tuple[Any, str]:
    """fsspec's, and the directory's path in it."""
    import fsspec

    if is_remote(directory):
        return fsspec.core.url_to_fs(directory)
    return fsspec.filesystem("file"), absolute(directory)


def read_events(file: IO[bytes]) -> Iterator[Any]:
    """Up to the first record that is torn, where TensorBoard stops too."""
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
    from tensorboard.compat.proto.event_pb2 import Event

    with suppress(DecodeError, struct.error):
        while header := file.read(12):
            (length,) = struct.unpack_from("<Q", header)
            if header != records.record_header(length):
                return
            event = file.read(length)
            # A power cut can leave zeros for the end of an event, which would pass for its value.
            if header + event + file.read(4) != records.frame([event]):
                return
            yield Event.FromString(event)
