"""The worker turns queued calls into rows, one for each value, and then rows into entries.

A call is queued as a record: a tuple from Python, or packed bytes from the extension. A row is an
entry whose value is not decoded yet, and may still be in the ring.
"""

from collections.abc import Sequence
from itertools import chain
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from asynclog.capture.plans import COLUMN, HOST_FLOAT, HOST_INTEGER, Leaves
from asynclog.core.entries import ENTRY, NO_SPAN, SPAN, Entries
from asynclog.core.exact import EXACT_BELOW, Floats, split
from asynclog.core.names import WEIGHT_ID
from asynclog.device.ring import DTYPES, LAP, Ring, decode

# A record is a plain tuple of plain values, which the garbage collector stops tracking. It never
# does so for objects or named tuples, and a long queue of those would set off its full collections,
# which stop a torch program for 100 ms. So the fields have their names here instead.
Record = tuple[bytes, int, int, int, float, float, int, Leaves]
COLUMNS: Final = 0  # of the call's plan
DEVICE_SIZE: Final = 1  # how many of the columns, the first ones, are in the ring
POSITION: Final = 2  # of the first column
STEP: Final = 3
TIME: Final = 4
WEIGHT: Final = 5  # NaN if it is on a device, and so has a column
SPAN_ID: Final = 6
HOST_VALUES: Final = 7  # for the other columns
_FIELD_COUNT = 8

# `Row` in c/packed.c has the same layout. From `step` on, so has ENTRY, with `value` for `word`.
ROW = np.dtype(
    [
        ("name", np.uint16),
        ("code", np.uint8),  # an index into DTYPES; beyond it, the word is a float64 with its rest
        ("is_first", np.bool_),  # of its call
        ("cell", np.int32),  # of the ring, or IN_WORD
        ("step", np.int64),
        ("time", np.float64),
        ("word", np.uint64),  # the value's bytes
        ("rest", np.float64),
        ("weight", np.float64),  # NaN if it is on a device, and so has a row
        ("order", np.int64),  # the value's position
        (SPAN, np.int64),
    ]
)
IN_WORD = -1

Rows = NDArray[np.void]


def float_record(
    columns: bytes,
    value: float,
    position: int,
    step: int,
    time: float,
    span_id: int = NO_SPAN,
    weight: float = 1,
) -> Record:
    """Make a record of a number that a task has measured."""
    return columns, 0, position, step, time, weight, span_id, (value,)


def to_rows(records: Sequence[Record]) -> Rows:
    fields: list[Any] = list(chain.from_iterable(records))

    def each(field: int) -> list[Any]:
        return fields[field::_FIELD_COUNT]

    each_columns = each(COLUMNS)
    columns = np.frombuffer(b"".join(each_columns), COLUMN)
    sizes = np.fromiter(map(len, each_columns), np.int64, len(records)) // COLUMN.itemsize
    starts = np.array(each(POSITION), np.int64)
    # Each value's index within its call.
    offsets = np.arange(len(columns)) - np.repeat(np.cumsum(sizes) - sizes, sizes)

    calls = np.zeros(len(records), ROW)
    calls["step"], calls["time"], calls["order"] = each(STEP), each(TIME), starts
    calls["weight"], calls[SPAN], calls["cell"] = each(WEIGHT), each(SPAN_ID), starts % LAP

    rows = calls.repeat(sizes)
    rows["name"], rows["code"], rows["is_first"] = columns["name"], columns["code"], offsets == 0
    rows["order"] += offsets
    rows["cell"] += offsets
    if (on_host := columns["code"] >= HOST_FLOAT).any():
        flat = list(chain.from_iterable(each(HOST_VALUES)))
        values, rests = _read_host(flat, columns["code"][on_host] == HOST_INTEGER)
        rows["word"][on_host], rows["rest"][on_host] = values.view(np.uint64), rests
        rows["cell"][on_host] = IN_WORD
    return rows


def _read_host(numbers: list[float], is_integer: NDArray[np.bool_]) -> tuple[Floats, Floats]:
    try:
        values = np.fromiter(numbers, np.float64, len(numbers))
    except OverflowError:
        values = np.array([split(n)[0] if isinstance(n, int) else n for n in numbers], np.float64)
    rests = np.where(is_integer, 0.0, np.nan)
    for index in np.flatnonzero(is_integer & (np.abs(values) >= EXACT_BELOW)).tolist():
        rests[index] = split(int(numbers[index]))[1]
    return values, rests


def to_entries(rows: Rows, ring: Ring) -> Entries:
    """Decode rows whose values have arrived. The rows become the entries, in place."""
    cells, codes, words = rows["cell"], rows["code"].copy(), rows["word"]
    if (in_ring := cells != IN_WORD).any():
        words[in_ring] = ring.read(cells[in_ring])
    entries = rows.view(ENTRY)
    values, rests = entries["value"], entries["rest"]
    for code in np.flatnonzero(np.bincount(codes)[:HOST_FLOAT]).tolist():
        chosen = codes == code
        values[chosen], rests[chosen] = _widen(decode(words[chosen], DTYPES[code]))

    # A weight that came through the ring goes to the other rows of its call, and makes no entry.
    if (is_weight := rows["name"] == WEIGHT_ID).any():
        calls = np.cumsum(rows["is_first"]) - 1
        weights = rows["weight"][rows["is_first"]]
        weights[calls[is_weight]] = values[is_weight]
        entries["weight"] = weights[calls]
        entries = entries.compress(~is_weight)
    entries["reporters"] = entries["rank"] = 0
    return entries


def _widen(numbers: NDArray[np.generic]) -> tuple[Floats, Floats | float]:
    with np.errstate(invalid="ignore"):  # a signalling NaN
        values = numbers.astype(np.float64)
    if numbers.dtype.kind == "f":
        return values, np.nan
    rests = np.zeros(len(values))
    for index in np.flatnonzero(np.abs(values) >= EXACT_BELOW).tolist():
        rests[index] = split(numbers[index].item())[1]
    return values, rests
