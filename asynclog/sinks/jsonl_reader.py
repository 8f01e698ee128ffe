"""Reads JSON Lines files as they really turn up: torn, joined, or saved again on Windows."""

import io
import json
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate
from typing import Any

from asynclog.limits import MAX_DAMAGE_BYTES, MAX_ROW_BYTES

_ROW_START = '{"step":'
_JOINT = re.compile(r'(?=\{"step": \d+, "time": [^,]+, "values": )')
_NON_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
_ONE_WORD = re.compile(r"[\w.+\\-]*")  # what a cut leaves of a number, a `true` or an escape
_UNDECODED = re.compile(r"\\x[0-9a-f]{2}")
_PADDING = "\ufeff\0 \t\r\n"  # a power cut can leave zeros
_EXTRA = "Extra data"
_TORN = object()  # in place of a row

_decode = json.JSONDecoder().raw_decode  # `json.loads` takes half as long again for a short row


def read_rows(
    path: str | os.PathLike[str],
    check: Callable[[dict[str, Any]], None] = lambda row: None,
    note_torn: Callable[[int], None] = lambda number: None,
) -> Iterator[dict[str, Any]]:
    """Yield each whole row, with an integer for its step and numbers for its values.

    `check` may raise ValueError, which gets the line's number. `note_torn` is given that number.
    """
    number = 1
    try:
        for line in _lines(os.path.expanduser(path)):
            for row in _rows(line):
                if row is _TORN:
                    note_torn(number)
                else:
                    _check_row(row)
                    check(row)
                    yield row
            number += 1
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{os.fspath(path)}, line {number}: {error}") from None


def is_restart(row: dict[str, Any]) -> bool:
    return bool(row.get("resume") == 1)  # pandas writes `true` back as 1.0


def first_discarded_steps(restarts: list[int]) -> list[float]:
    """Return the first discarded step of the rows before each restart, and after the last."""
    return list(accumulate(reversed(restarts), min, initial=math.inf))[::-1]


def _lines(path: str) -> Iterator[str]:
    """An undecodable byte becomes an escape that JSON forbids, so the parser reports its line."""
    with (
        open(path, "rb") as file,
        # Three bytes hold a byte-order mark. In four, a power cut's zeros would pass for UTF-32.
        io.TextIOWrapper(file, json.detect_encoding(file.peek()[:3]), "backslashreplace") as text,
    ):
        while line := text.readline(MAX_DAMAGE_BYTES):
            if len(line) == MAX_DAMAGE_BYTES and line[-1] != "\n":
                line += _rest_of_long_line(line, text)
            yield line.strip(_PADDING)


def _rest_of_long_line(start: str, text: io.TextIOWrapper) -> str:
    """Measure the line before reading it, so that a refusal takes little memory."""
    if not start.lstrip(_PADDING).startswith(_ROW_START) or start[-1] == "\0":
        raise ValueError(f"it is no row, and is over the limit of {MAX_DAMAGE_BYTES >> 20} MiB")
    position, size = text.tell(), len(start)
    while (part := text.readline(2**20)) and part[-1] != "\n":
        if (size := size + len(part)) > MAX_ROW_BYTES:
            raise ValueError(f"it is over the limit of {MAX_ROW_BYTES >> 30} GiB for a row")
    text.seek(position)
    return text.readline()


def _rows(line: str) -> Iterable[Any]:
    """Parse the rows of a line. Joining files puts a row right behind a last line with no end."""
    if not line:
        return []
    try:
        row, end = _decode(line)
        if end < len(line):
            raise json.JSONDecodeError(_EXTRA, line, end)
    except json.JSONDecodeError as error:
        if _JOINT.search(line, 1):
            return (row for part in _JOINT.split(line) for row in _rows(part.rstrip(_PADDING)))
        if _is_torn(line, error):
            return [_TORN]
        if byte := _UNDECODED.match(line, error.pos):
            raise ValueError(f"it is not valid text (the byte {byte[0]}): use UTF-8") from None
        raise ValueError(f"it is not JSON ({error.msg}, at column {error.colno})") from None
    return [row]


def _is_torn(line: str, error: json.JSONDecodeError) -> bool:
    """A torn line begins as a row does, and is valid up to its last word or unfinished string."""
    if not _ROW_START.startswith(line[: len(_ROW_START)]) or error.msg == _EXTRA:
        return False
    return error.msg.startswith("Unterminated string") or bool(_ONE_WORD.fullmatch(line, error.pos))


def _check_row(row: Any) -> None:
    if type(row) is not dict or type(values := row.get("values")) is not dict:
        raise ValueError('a row is an object with a "step" and an object of "values"')
    if type(step := row.get("step")) is not int:
        if type(step) is not float or not step.is_integer():
            raise ValueError(f"the step is {step!r}, which is not an integer")
        row["step"] = int(step)  # pandas may write it back as a float
    for name, value in values.items():
        if type(value) is not float and type(value) is not int:
            if type(value) is not str or value not in _NON_FINITE:
                raise ValueError(f"{name!r} is {value!r:.60}, which is not a number")
            values[name] = _NON_FINITE[value]
