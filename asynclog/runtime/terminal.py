"""Writing the user's names and text to a terminal, as text and beside progress bars."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

from tqdm import tqdm

_avoiding_locks = 0


def printable(text: str) -> str:
    """Spell out control characters, which could otherwise move the cursor or forge a line."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def pair(name: str, value: float) -> str:
    return f"{printable(name)}={value if isinstance(value, int) else format(value, '.4g')}"


def write(line: str, stream: TextIO | None) -> None:
    if stream is None:
        return
    encoding = getattr(stream, "encoding", None) or "utf-8"
    encoded = line.encode(encoding, "backslashreplace")
    if _avoiding_locks:
        with suppress(OSError, ValueError, AttributeError):  # it is no real file
            os.write(stream.fileno(), encoded + b"\n")
            return
    tqdm.write(encoded.decode(encoding), file=stream)
    stream.flush()


def must_avoid_locks() -> bool:
    return bool(_avoiding_locks)


@contextmanager
def avoiding_locks() -> Iterator[None]:
    """For a signal handler that waits for other threads: it may have interrupted a `print`."""
    global _avoiding_locks
    _avoiding_locks += 1
    try:
        yield
    finally:
        _avoiding_locks -= 1
