"""Reads JSON Lines files as they really turn up: torn, joined, or saved again on Windows."""

import codecs
import json
import math
import os
import re
from collections.abc import Iterator
from typing import Any

from asynclog.core.exact import Number
from asynclog.sinks.memory import History, add_row, forget_from

_ROW_START = '{"step":'
_WHOLE_ROW_START = re.compile(r'\{"step": \d+, "time": [^,]+, "values": ')
_NON_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
# What can finish a row that was cut inside a token, before its brackets are closed.
_ENDINGS = ["", "0", '"', 'n"', '0000"', ":0", '":0', 'n":0', '0000":0', '"":0']
_ENDINGS += tuple(word[cut:] for word in ("true", "false", "null") for cut in range(1, len(word)))
_STRING = re.compile(r'"(?:[^"\\]|\\.)*(?:"|\\?$)')


def read_jsonl(path: str | os.PathLike[str]) -> History:
    """`{name: [(step, value), ...]}` in the file's order, with corrections and restarts applied.

    Rows that a crash tore off are passed over. Any other bad line is a ValueError with its number.
    """
    history: History = {}
    for number, line in enumerate(_lines(path), 1):
        try:
            for row in _rows(line):
                step, values = _check_row(row)
                if row.get("resume") is True:
                    forget_from(history, step)
                add_row(history, step, values)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{os.fspath(path)}, line {number}: {error}") from None
    return history


def _lines(path: str | os.PathLike[str]) -> Iterator[str]:
    with open(path, "rb") as file:
        wide = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)  # PowerShell's `>`
    with open(path, encoding="utf-16" if wide else "utf-8", errors="surrogateescape") as text:
        for line in text:
            yield line.strip("\ufeff\0 \t\r\n")  # a power cut can leave zeros


def _rows(line: str) -> list[Any]:
    """The whole rows of a line. Joining files puts a row right behind a last line with no end."""
    if re.search("[\udc80-\udcff]", line) and not _is_torn(line):
        raise ValueError("it is not UTF-8")
    try:
        return [json.loads(line)] if line else []
    except json.JSONDecodeError as error:
        joint = line.rfind(_ROW_START)
        if joint > 0 and _WHOLE_ROW_START.match(line, joint):
            return _rows(line[:joint].rstrip("\ufeff\0 ")) + _rows(line[joint:])
        if _is_torn(line):
            return []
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


def _check_row(row: Any) -> tuple[int, dict[str, Number]]:
    if not isinstance(row, dict) or not isinstance(row.get("values"), dict):
        raise ValueError('a row is an object with a "step" and an object of "values"')
    step = row.get("step")
    if isinstance(step, float) and step.is_integer():  # as pandas may write it back
        step = int(step)
    if type(step) is not int:
        raise ValueError(f"the step is {step!r}, which is not an integer")
    values = row["values"]
    for name, value in values.items():
        if isinstance(value, str) and value in _NON_FINITE:
            values[name] = _NON_FINITE[value]
        elif type(value) not in (int, float):
            raise ValueError(f"{name!r} is {value!r:.60}, which is not a number")
    return step, values
