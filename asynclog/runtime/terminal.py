"""This module formats values, messages and commands, and prints them around progress bars.

`Console`, the progress bar and the epoch's report all sort names with `priority`, and cut their
line with `fit_line`. Any thread may call these functions.
"""

import os
import re
import shlex
import sys
import textwrap
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from functools import lru_cache
from itertools import islice
from typing import TextIO

from tqdm import tqdm
from tqdm.utils import disp_len

from asynclog.core.exact import Number
from asynclog.limits import MAX_NAMES

INDENT = "  "
_WIDTH_OF_A_FILE = 120
_MIN_WIDTH = 20
_ENDS_IN_LOSS = re.compile("loss(es)?(/|$)", re.IGNORECASE)  # val_loss, train/loss, Loss/train

_avoiding_locks = 0

_PLAIN = re.compile(r"[\w./:\\+=-]+")
# Within double quotes, cmd.exe still expands %NAME%, and PowerShell acts on the others.
_ACTIVE_IN_DOUBLE_QUOTES = re.compile('%.*%|[$`"\u201c-\u201e\r\n]')
_SINGLE_QUOTE = re.compile("['\u2018-\u201b]")  # PowerShell takes the curly ones too


@lru_cache(maxsize=MAX_NAMES)
def priority(name: str, globs: tuple[str, ...] | None) -> tuple[int, ...]:
    """Returns a sort key: the order of the user's globs, and within each glob the losses first."""
    matching = (i for i, glob in enumerate(globs or ()) if name == glob or fnmatchcase(name, glob))
    return (
        next(matching, 0),
        name.startswith("time/"),  # the logger's own names come last
        name.startswith("epoch/"),
        name != "loss",
        not _ENDS_IN_LOSS.search(name),
        "loss" not in name.lower(),
    )


def format_value(name: str, number: Number) -> str:
    """Returns `name=number`. Integers of up to 64 bits are counts, so they stay exact."""
    is_count = isinstance(number, int) and abs(number) < 2**64
    return f"{name}={number}" if is_count else f"{name}={number:.4g}"


def fit_line(
    items: Iterable[str], total: int, room: int, stream: TextIO | None, separator: str = " "
) -> str:
    """Joins as many of the `total` items as fit `room` columns, and counts the rest: `+287 more`.

    It never cuts inside an item, and always keeps the first one, even if that is too long.
    """
    shown: list[str] = []

    def line() -> str:
        left_out = total - len(shown)
        return separator.join([*shown, f"+{left_out:,} more"] if left_out else shown)

    used = -len(separator)
    for item in items:
        shown.append(escape(item, stream))
        used += len(separator) + columns(shown[-1])
        if used > room:
            break
    while len(shown) > 1 and columns(line()) > room:
        shown.pop()
    return line()


def wrap(line: str, stream: TextIO | None) -> str:
    """Breaks a long line at its spaces, for a terminal. In a file, one line is easier to search."""
    if not is_terminal(stream):
        return line
    return textwrap.fill(
        line,
        width(stream),
        subsequent_indent=INDENT,
        break_long_words=False,
        break_on_hyphens=False,
    )


def columns(text: str) -> int:
    return len(text) if text.isascii() else disp_len(text)


def is_terminal(stream: TextIO | None) -> bool:
    with suppress(OSError, ValueError, AttributeError):  # the stream is not a real file
        return stream is not None and stream.isatty()
    return False


def width(stream: TextIO | None) -> int:
    """Returns the smaller of the terminal's width and `COLUMNS`, which a resize may outdate."""
    widths = []
    with suppress(KeyError, ValueError):
        widths.append(int(os.environ["COLUMNS"]))
    if stream is not None and is_terminal(stream):  # a notebook has its server's descriptor
        with suppress(OSError, ValueError, AttributeError):
            widths.append(os.get_terminal_size(stream.fileno()).columns)
    return max(min((x for x in widths if x > 0), default=_WIDTH_OF_A_FILE), _MIN_WIDTH)


def printable(text: str) -> str:
    """Spells out control characters, which could otherwise move the cursor or forge a line."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def listed(names: Collection[str], most: int = 20) -> str:
    """Quotes the first names for a message, and counts the rest."""
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return (", ".join(f"{name!r:.80}" for name in islice(names, most)) or "none") + more


def escape(text: str, stream: TextIO | None) -> str:
    """Returns the user's text as it will be written to the stream, so that it can be measured."""
    return _encodable(printable(text), stream)


def _encodable(text: str, stream: TextIO | None) -> str:
    """Spells out the characters that the stream's encoding lacks."""
    return text.encode(_encoding(stream), "backslashreplace").decode(_encoding(stream))


def _encoding(stream: TextIO | None) -> str:
    return getattr(stream, "encoding", None) or "utf-8"


def write(line: str, stream: TextIO | None) -> None:
    if stream is None:
        return
    line = _encodable(line, stream)
    if _avoiding_locks:
        with suppress(OSError, ValueError, AttributeError):  # the stream is not a real file
            os.write(stream.fileno(), line.encode(_encoding(stream)) + b"\n")
            return
    tqdm.write(line, file=stream)
    stream.flush()


def must_avoid_locks() -> bool:
    return bool(_avoiding_locks)


@contextmanager
def avoiding_locks() -> Iterator[None]:
    """Makes `write` bypass the locks of the stream and of tqdm, on every thread.

    A signal handler needs this while it waits for other threads: it may have interrupted a `print`.
    """
    global _avoiding_locks
    _avoiding_locks += 1
    try:
        yield
    finally:
        _avoiding_locks -= 1


def command_line(words: Sequence[str]) -> str:
    """Quote a command. On Windows the line suits both cmd.exe and PowerShell, if it can.

    Otherwise it is for PowerShell. It then starts with `&`, so that cmd.exe refuses to run it.
    """
    if sys.platform != "win32":
        return shlex.join(words)
    is_for_both = not _ACTIVE_IN_DOUBLE_QUOTES.search(" ".join(words))
    quote = _in_double_quotes if is_for_both else _in_single_quotes
    line = " ".join(word if _PLAIN.fullmatch(word) else quote(word) for word in words)
    return line if is_for_both else f"& {line}  # in PowerShell"


def _in_double_quotes(word: str) -> str:
    """Backslashes at the end are doubled, or the last would escape the closing quote."""
    return '"' + word + word[len(word.rstrip("\\")) :] + '"'


def _in_single_quotes(word: str) -> str:
    return "'" + _SINGLE_QUOTE.sub(r"\g<0>\g<0>", word) + "'"
