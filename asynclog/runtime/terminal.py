"""Writing the user's names and text to a terminal, as text and beside progress bars."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

from tqdm import tqdm

_WIDTH_OF_A_FILE = 120
_LEAST_WIDTH = 20

_avoiding_locks = 0


def width(stream: TextIO | None) -> int:
    """The stream's terminal's, or `COLUMNS` if that is less: it may date from before a resize."""
    widths = []
    with suppress(KeyError, ValueError):
        widths.append(int(os.environ["COLUMNS"]))
    with suppress(OSError, ValueError, AttributeError):  # it is no real file
        if stream is not None and stream.isatty():  # a notebook's has its server's descriptor
            widths.append(os.get_terminal_size(stream.fileno()).columns)
    return max(min((x for x in widths if x > 0), default=_WIDTH_OF_A_FILE), _LEAST_WIDTH)


def printable(text: str) -> str:
    """Spell out control characters, which could otherwise move the cursor or forge a line."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def encodable(text: str, stream: TextIO | None) -> str:
    """Spell out the characters that the stream's encoding lacks."""
    return text.encode(_encoding(stream), "backslashreplace").decode(_encoding(stream))


def _encoding(stream: TextIO | None) -> str:
    return getattr(stream, "encoding", None) or "utf-8"


def write(line: str, stream: TextIO | None) -> None:
    if stream is None:
        return
    line = encodable(line, stream)
    if _avoiding_locks:
        with suppress(OSError, ValueError, AttributeError):  # it is no real file
            os.write(stream.fileno(), line.encode(_encoding(stream)) + b"\n")
            return
    tqdm.write(line, file=stream)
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
