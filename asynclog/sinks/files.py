"""These helpers append to a local file, all or nothing."""

import os
from contextlib import suppress

_APPEND = os.O_WRONLY | os.O_APPEND | os.O_CREAT | getattr(os, "O_BINARY", 0)


def append(path: str, data: bytes) -> None:
    """Append the data. If the disk fills half-way, truncate it, so that a retry repeats nothing.

    The file is opened again each time: others may append to it too, and network file systems
    publish a file when it is closed.
    """
    file, written = os.open(path, _APPEND, 0o666), 0  # `open` makes two more system calls
    try:
        while written < len(data):
            written += os.write(file, data[written:])
    except OSError:
        with suppress(OSError):
            if written and os.fstat(file).st_size == (end := os.lseek(file, 0, os.SEEK_CUR)):
                os.ftruncate(file, end - written)
        raise
    finally:
        os.close(file)


def size(path: str) -> int:
    """Return 0 for a file that does not exist."""
    try:
        return os.stat(path).st_size
    except FileNotFoundError:
        return 0


def ends_mid_line(path: str) -> bool:
    """The file must not be empty."""
    with open(path, "rb") as file:
        file.seek(-1, os.SEEK_END)
        return file.read(1) != b"\n"
