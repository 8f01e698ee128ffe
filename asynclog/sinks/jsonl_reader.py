"""Reads JSON Lines files as they really turn up: torn, joined, or saved again on Windows."""

import codecs
import json
import math
import os
import re
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Any

from asynclog.sinks.memory import History, add_row

_ROW_START = '{"step":'
_WHOLE_ROW_START = re.compile(r'\{"step": \d+, "time": [^,]+, "values": ')
_NON_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
# What can finish a row that was cut inside a token, before its brackets are closed.
_ENDINGS = ["", "0", '"', 'n"', '0000"', ":0", '":0', 'n":0', '0000":0', '"":0']
_ENDINGS += tuple(word[cut:] for word in ("true", "false", "null") for cut in range(1, len(word)))
_STRING = re.compile(r'"(?:[^"\\]|\\.)*(?:"|\\?$)')
_TORN = object()  # in place of a row


def read_jsonl(path: str | os.PathLike[str]) -> History:
    """`{name: [(step, value), ...]}` in the file's order, with corrections and restarts applied.

    Rows that a crash tore off are passed over. Any other bad line is a ValueError with its number.
    """
    parts: list[History] = [{}]  # between the restarts
    restarts: list[int] = []
    for row in read_rows(path):
        if is_restart(row):
            restarts.append(row["step"])
            parts.append({})
        add_row(parts[-1], row["step"], row["values"])
    if not restarts:
        return parts[0]
    history: History = {}
    for part, void_from in zip(parts, first_void_steps(restarts), strict=True):
        for name, points in part.items():
            for step, value in points:
                if step < void_from:
                    add_row(history, step, {name: value})
    return history


def read_rows(
    path: str | os.PathLike[str],
    check: Callable[[dict[str, Any]], None] = lambda row: None,
    note_torn: Callable[[int], None] = lambda number: None,
) -> Iterator[dict[str, Any]]:
    """Each whole row, with an integer for its step and numbers for its values.

    `check` may raise ValueError, which gets the line's number. `note_torn` is given that number.
    """
    for number, line in enumerate(_lines(os.path.expanduser(path)), 1):
        try:
            for row in _rows(line):
                if row is _TORN:
                    note_torn(number)
                else:
                    _check_row(row)
                    check(row)
                    yield row
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{os.fspath(path)}, line {number}: {error}") from None


def is_restart(row: dict[str, Any]) -> bool:
    return bool(row.get("resume") == 1)  # pandas writes `true` back as 1.0


def first_void_steps(restarts: list[int]) -> list[float]:
    """For the rows before each restart, and those after the last: the step that voids them."""
    return list(accumulate(reversed(restarts), min, initial=math.inf))[::-1]


def _lines(path: str | os.PathLike[str]) -> Iterator[str]:
    with open(path, "rb") as file:
        wide = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)  # PowerShell's `>`
    with open(path, encoding="utf-16" if wide else "utf-8", errors="surrogateescape") as text:
        for line in text:
            yield line.strip("\ufeff\0 \t\r\n")  # a power cut can leave zeros


def _rows(line: str) -> list[Any]:
    """The rows of a line. Joining files puts a row right behind a last line with no end."""
    if re.search("[\udc80-\udcff]", line) and not _is_torn(line):
        raise ValueError("it is not UTF-8")
    try:
        return [json.loads(line)] if line else []
    except json.JSONDecodeError as error:
        joint = line.rfind(_ROW_START)
        if joint > 0 and _WHOLE_ROW_START.match(line, joint):
            return _rows(line[:joint].rstrip("\ufeff\0 ")) + _rows(line[joint:])
        if _is_torn(line):
            return [_TORN]
        raise ValueError(f"it is not JSON ({error.msg}, at column {error.colno})") from None


def _is_torn(line: str) -> bool:
    """Whether the line is the beginning of a row, and only lacks its end."""
    if not _ROW_START.startswith(line[: len(_ROW_START)]):
        return False
    closers = ""
    for mark in re.findall(r"[][{}]", _STRING.sub("", line)):
        closers = {"{": "}", "[": "]"}[mark] + closers if mark in "{[" else closers[1:]
    return bool(closers) and any(_is_json(line + ending + closers) for ending in _ENDINGS)


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except ValueError:
        return False
    return True


def _check_row(row: Any) -> None:
    if not isinstance(row, dict) or not isinstance(row.get("values"), dict):
        raise ValueError('a row is an object with a "step" and an object of "values"')
    step = row.get("step")
    if isinstance(step, float) and step.is_integer():  # as pandas may write it back
        step = row["step"] = int(step)
    if type(step) is not int:
        raise ValueError(f"the step is {step!r}, which is not an integer")
    values = row["values"]
    for name, value in values.items():
        if isinstance(value, str) and value in _NON_FINITE:
            values[name] = _NON_FINITE[value]
        elif type(value) not in (int, float):
            raise ValueError(f"{name!r} is {value!r:.60}, which is not a number")
