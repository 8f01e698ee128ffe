"""What a row must be to be sent. The reader has checked only its step and its values' types."""

import base64
import json
import math
from collections.abc import Callable
from typing import Any

from asynclog.core.names import ID_COUNT, check_name
from asynclog.limits import LAST_TIME, MAX_STEP

_NON_FINITE = ("NaN", "Infinity", "-Infinity")
_STATISTICS = ("min", "max", "sum", "sum_squares")


class RowCheck:
    """This raises ValueError for a row that cannot be sent.

    The reader has checked only the step and the values' types. A `null` counts as an absent key,
    since pandas writes absent keys that way.
    """

    def __init__(self) -> None:
        self._names: set[str] = set()

    def __call__(self, row: dict[str, Any]) -> None:
        if not 0 <= row["step"] <= MAX_STEP:
            raise ValueError(f"the step is {row['step']}, which is not from 0 to 2**63 - 1")
        if None in row.values():
            for key in [key for key, value in row.items() if value is None]:
                del row[key]
        when = row.get("time", 0)
        if type(when) not in (int, float) or not 0 <= when < LAST_TIME:
            raise ValueError(f"the time is {when!r:.60}, which is not in seconds since 1970")
        if not self._names.issuperset(row["values"]):
            self._names.update(map(check_name, row["values"]))
        if len(row["values"]) > ID_COUNT:
            raise ValueError(f"the row has more than {ID_COUNT:,} names")
        if "axis" in row:
            _check_axis(_object(row, "axis"))
        if "config" in row:
            _check_unicode(json.dumps(_object(row, "config"), ensure_ascii=False), "the config")
        for kind in _MEDIA.keys() & row.keys():
            for name, content in _object(row, kind).items():
                _MEDIA[kind](content, f"the {kind} {check_name(name)!r:.80}")


def _object(row: dict[str, Any], key: str) -> dict[str, Any]:
    if not isinstance(row[key], dict):
        raise ValueError(f'"{key}" is {row[key]!r:.60}, which is not an object')
    return row[key]


def _check_unicode(text: Any, what: str) -> None:
    if not isinstance(text, str):
        raise ValueError(f"{what} is {text!r:.60}, which is not a string")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError(f"{what} is not valid Unicode: drop its surrogates") from None


def _check_axis(axis: dict[str, Any]) -> None:
    totals = [x for x in axis.values() if type(x) in (int, float) and 0 <= x < 1e308]
    if not len(axis) == len(totals) == 1:
        raise ValueError(f'"axis" is {axis!r:.60}, which is not one counter with its total')
    check_name(*axis)


def _check_histogram(fields: Any, what: str) -> None:
    if not (
        isinstance(fields, dict)
        and _is_list_of(_is_number, fields.get("edges"))
        and _is_list_of(_is_count, fields.get("counts"))
        and len(fields["edges"]) == len(fields["counts"]) + 1
        and all(_is_number(fields.get(key)) for key in _STATISTICS)
        and _is_count(fields.get("finite"))
    ):
        raise ValueError(
            f'{what} needs n whole "counts", n + 1 "edges", and the numbers "min", "max", "sum", '
            '"sum_squares" and "finite"'
        )


def _check_image(fields: Any, what: str) -> None:
    try:
        shape, pixels = fields["shape"], base64.b64decode(fields["pixels"], validate=True)
    except (TypeError, KeyError, ValueError):
        shape, pixels = None, b""
    if not (
        _is_list_of(lambda size: type(size) is int and size > 0, shape)
        and shape[2:] in ([1], [3], [4])
        and math.prod(shape) == len(pixels)
    ):
        raise ValueError(
            f'{what} needs a "shape" of height, width and 1, 3 or 4 channels, and that many bytes '
            'as base64 in "pixels"'
        )


def _is_list_of(test: Callable[[Any], bool], value: Any) -> bool:
    return isinstance(value, list) and all(map(test, value))


def _is_number(value: Any) -> bool:
    return (
        type(value) is float or value in _NON_FINITE or (type(value) is int and abs(value) < 1e308)
    )


def _is_count(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value <= MAX_STEP and value == int(value)


_MEDIA = {"text": _check_unicode, "histogram": _check_histogram, "image": _check_image}
