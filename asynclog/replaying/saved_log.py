"""`SavedLog` checks JSON Lines files, and reads them as one log of final points.

A restart or a correction may come any number of rows after the point that it discards. To keep
memory use low, the files are read several times: the first pass finds restarts and corrections, and
the last pass leaves out the discarded points.
"""

import base64
import heapq
import json
import math
import os
from array import array
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from operator import itemgetter
from typing import Any

import numpy as np

from asynclog.core.batch import Batch, Item, TotalsByStep, has_steps, on_axis, steps_of
from asynclog.core.entries import NO_STEP
from asynclog.core.names import ID_COUNT, check_name
from asynclog.limits import LAST_TIME, MAX_STEP
from asynclog.runtime.diagnostics import warn
from asynclog.sinks.jsonl_rows import Decoder, first_discarded_steps, is_restart, read_rows

_VALUES_PER_BATCH = 10_000
NAMED_MEDIA = ("text", "histogram", "image")
_MEDIA = frozenset({"config", *NAMED_MEDIA})

_Row = dict[str, Any]

_NON_FINITE = ("NaN", "Infinity", "-Infinity")
_STATISTICS = ("min", "max", "sum", "sum_squares")


class SavedLog:
    """The constructor checks every line. Rows that are appended after that are ignored."""

    def __init__(
        self, paths: Sequence[str], note_row: Callable[[], object], axis: str | None = None
    ) -> None:
        """With an `axis`, rows that were not saved with one get the totals of that counter."""
        self.size = 0  # points and media
        self.torn: list[str] = []  # the lines whose row a crash cut off
        self._paths = paths
        self._note_row = note_row
        self._check = RowCheck()
        self._times = list(map(os.path.getmtime, paths))  # for rows that give none
        self._row_counts = [0] * len(paths)
        self._restarts: list[int] = []
        self._kinds = {"values"}  # of the rows
        self._corrected = bytearray()  # a bit for each point that no restart discards
        self._find_corrected(self._first_pass())
        if self._restarts:  # they change which points are neighbours
            self._find_corrected(self.kept_rows())
        self._axis = None if axis is None else (axis, self._find_totals(axis))

    def items(self, by_step: bool = False) -> Iterator[Item]:
        """Yield each kind of item in the log's order. `by_step` merges the kinds by step."""
        decoder, at = Decoder([]), 0
        for rows in _in_chunks(self._rows_by_step() if by_step else self.kept_rows()):
            for item in map(self._with_axis, decoder.to_items(rows)):
                if not isinstance(item, Batch):
                    yield item
                    continue
                final = item.take(~self._are_corrected(at, len(item)))
                at += len(item)
                if len(final):
                    yield final

    def _with_axis(self, item: Item) -> Item:
        if self._axis is None or item.axis is not None or not has_steps(item):
            return item
        axis, totals = self._axis
        return on_axis(item, axis, totals.at(steps_of(item)))

    def _find_totals(self, axis: str) -> TotalsByStep:
        totals, steps_without_total = TotalsByStep(0), array("q")
        for rows in _in_chunks(self.kept_rows()):
            steps_without_total.extend({x["step"] for x in rows if x["values"] and "axis" not in x})
            points = [(x["step"], x["values"][axis]) for x in rows if axis in x["values"]]
            if points:
                steps, values = np.array([x for x, _ in points]), [x for _, x in points]
                if (np.diff(steps, prepend=totals.last_step) < 0).any() or not all(
                    0 <= x < 1e308 for x in values
                ):
                    raise ValueError(
                        f"{axis!r} cannot be the axis: it goes back to an earlier step, or has a "
                        "value that is negative or not finite"
                    )
                totals.extend(steps, np.array(values, np.float64))
        if steps_without_total and totals.last_step == NO_STEP:
            raise ValueError(f"the log has no counter {axis!r} to be the axis")
        if len(gaps := totals.gaps_among(np.array(steps_without_total))):
            warn(
                f"the log has no total of {axis!r} at {len(gaps):,} of its steps, such as "
                f"{gaps[0]}, so their points get the total before. If it was written with "
                "every=, that is too early"
            )
        return totals

    def _first_pass(self) -> Iterator[_Row]:
        for index, path in enumerate(self._paths):
            for row in read_rows(path, self._check, partial(self._note_torn, path)):
                self._row_counts[index] += 1
                if is_restart(row):
                    self._restarts.append(row["step"])
                yield row

    def _note_torn(self, path: str, number: int) -> None:
        self.torn.append(f"{path}, line {number}")

    def kept_rows(self) -> Iterator[_Row]:
        """Yield the rows that no restart discards. A restart never discards a config."""
        discard_steps = iter(first_discarded_steps(self._restarts))
        discard_from = next(discard_steps)
        for path, count, when in zip(self._paths, self._row_counts, self._times, strict=True):
            left = count
            for row in islice(read_rows(path, self._check), count):
                left -= 1
                when = row.setdefault("time", when)
                if is_restart(row):
                    discard_from = next(discard_steps, math.inf)
                if row["step"] < discard_from:
                    yield row
                elif "config" in row:
                    yield {"step": row["step"], "time": when, "values": {}, "config": row["config"]}
            if left:
                raise ValueError(f"{path} has lost rows since it was checked")

    def _rows_by_step(self) -> Iterator[_Row]:
        """Merge the kinds by step. A backlog spills each kind separately, so they are unordered."""

        def rows_of(kind: str) -> Iterator[_Row]:
            return (row for row in self.kept_rows() if _kind_of(row) == kind)

        return heapq.merge(*map(rows_of, sorted(self._kinds)), key=itemgetter("step"))

    def _find_corrected(self, rows: Iterator[_Row]) -> None:
        bits = self._corrected = bytearray()
        last: dict[str, tuple[int, int]] = {}  # each name's step, and its index among the points
        at = self.size = 0
        for row in rows:
            self._note_row()
            step = row["step"]
            for name in row["values"]:
                if (earlier := last.get(name)) and earlier[0] == step:
                    byte, bit = divmod(earlier[1], 8)
                    bits += bytes(max(byte + 1 - len(bits), 0))
                    bits[byte] |= 1 << bit
                    self.size -= 1
                last[name] = step, at
                at += 1
            if not _MEDIA.isdisjoint(row):
                self._kinds.add(_kind_of(row))
                self.size += ("config" in row) + sum(len(row.get(x, ())) for x in NAMED_MEDIA)
        self.size += at

    def _are_corrected(self, start: int, count: int) -> Any:
        byte, bit = divmod(start, 8)
        size = (bit + count) // 8 + 1
        packed = np.frombuffer(self._corrected[byte : byte + size].ljust(size, b"\0"), np.uint8)
        return np.unpackbits(packed, bitorder="little")[bit : bit + count].astype(bool)


def _kind_of(row: _Row) -> str:
    return "values" if row["values"] else min(_MEDIA.intersection(row), default="values")


def _in_chunks(rows: Iterator[_Row]) -> Iterator[list[_Row]]:
    chunk: list[_Row] = []
    size = 0
    for row in rows:
        chunk.append(row)
        size += len(row["values"]) or 1
        if size >= _VALUES_PER_BATCH or not _MEDIA.isdisjoint(row):
            yield chunk
            chunk, size = [], 0
    yield chunk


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
        for kind in _MEDIA_CHECKS.keys() & row.keys():
            for name, content in _object(row, kind).items():
                _MEDIA_CHECKS[kind](content, f"the {kind} {check_name(name)!r:.80}")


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


_MEDIA_CHECKS = {"text": _check_unicode, "histogram": _check_histogram, "image": _check_image}
