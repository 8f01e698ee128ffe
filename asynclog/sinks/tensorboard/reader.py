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
            import fsspec

            system, path = fsspec.core.url_to_fs(directory)
            system.invalidate_cache(path)
            open_file = system.open
            paths = [x["name"] for x in system.ls(path, detail=True) if x["type"] == "file"]
        else:
            paths = [each.path for each in os.scandir(absolute(directory)) if each.is_file()]
    for path in sorted(paths):
        if "tfevents" in (name := os.path.basename(path)):
            with open_file(path, "rb") as file:
                yield name, file


def read_events(file: IO[bytes]) -> Iterator[Any]:
    """Up to the first record that is torn, where TensorBoard stops too."""
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
    from tensorboard.compat.proto.event_pb2 import Event

    with suppress(DecodeError, struct.error):
        while header := file.read(12):
            (length,) = struct.unpack_from("<Q", header)
            if header != records.record_header(length):
                return
            if len(data := file.read(length + 4)) == length + 4:
                yield Event.FromString(data[:length])
