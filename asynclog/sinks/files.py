"""Appending to a local file, all or nothing."""

import os
from contextlib import suppress


def append(path: str, data: bytes) -> None:
    """If the disk fills half-way, take the part back, so that a retry writes nothing twice.

    The file is opened anew each time: others may append to it too, and network file systems
    publish a file when it is closed.
    """
    with open(path, "ab", buffering=0) as file:
        written = 0
        try:
            while written < len(data):
                written += file.write(memoryview(data)[written:])
        except OSError:
            with suppress(OSError):
                if written and os.fstat(file.fileno()).st_size == file.tell():
                    file.truncate(file.tell() - written)
            raise


def size(path: str) -> int:
    """0 for a file that does not exist."""
    try:
        return os.path.getsize(path)
    except FileNotFoundError:
        return 0


def ends_mid_line(path: str) -> bool:
    """Of a file that is not empty."""
    with open(path, "rb") as file:
        file.seek(-1, os.SEEK_END)
        return file.read(1) != b"\n"
