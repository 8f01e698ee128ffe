"""The queue's record of one call, and how the worker turns many of them into entries at once."""

from collections.abc import Sequence
from itertools import chain
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from asynclog.capture.plans import COLUMN, HOST_FLOAT, HOST_INTEGER, Leaves
from asynclog.core.entries import ENTRY, NO_ENTRIES, SPAN, Entries
from asynclog.core.exact import EXACT_BELOW, Floats, split
from asynclog.core.names import WEIGHT_ID
from asynclog.core.spans import NO_SPAN
from asynclog.device.devices import Event
from asynclog.device.ring import DTYPES, LAP, Ring, decode

# A record is a plain tuple of plain values, which the garbage collector stops tracking. It never
# does so for objects or named tuples, and a long queue of those would set off its full collections,
# which stop a torch program for 100 ms. So the fields have their names here instead.
Record = tuple[bytes, int, int, int, float, float, int, Leaves, tuple[Event, ...]]
COLUMNS: Final = 0  # of the call's plan
DEVICE_SIZE: Final = 1  # how many of the columns, the first ones, are in the ring
POSITION: Final = 2  # of the first column
STEP: Final = 3
TIME: Final = 4
WEIGHT: Final = 5  # NaN if it is on a device, and so has a column
SPAN_ID: Final = 6
HOST_VALUES: Final = 7  # for the other columns
EVENTS: Final = 8  # that must finish before the ring is read
_FIELD_COUNT = 9


def float_record(
    columns: bytes,
    value: float,
    *,
    position: int,
    step: int,
    time: float,
    weight: float = 1,
    span_id: int = NO_SPAN,
) -> Record:
    """For a number that a task has measured."""
    return columns, 0, position, step, time, weight, span_id, (value,), ()


def to_entries(records: Sequence[Record], ring: Ring) -> Entries:
    """An entry for each value of records that have arrived, in order."""
    if not records:
        return NO_ENTRIES
    fields: list[Any] = list(chain.from_iterable(records))

    def each(field: int) -> list[Any]:
        return fields[field::_FIELD_COUNT]

    each_columns = each(COLUMNS)
    columns = np.frombuffer(b"".join(each_columns), COLUMN)
    sizes = np.fromiter(map(len, each_columns), np.int64, len(records)) // COLUMN.itemsize
    starts = np.array(each(POSITION), np.int64)
    # Of each value within its call.
    offsets = np.arange(len(columns)) - np.repeat(np.cumsum(sizes) - sizes, sizes)

    codes = columns["code"].copy()
    values, rests = np.empty(len(codes)), np.full(len(codes), np.nan)
    on_host = codes >= HOST_FLOAT
    if on_host.any():
        flat = list(chain.from_iterable(each(HOST_VALUES)))
        values[on_host], rests[on_host] = _read_host(flat, codes[on_host] == HOST_INTEGER)
    if not on_host.all():
        cells = np.repeat(starts % LAP, sizes) + offsets
        for code in np.flatnonzero(np.bincount(codes)[:HOST_FLOAT]).tolist():
            chosen = codes == code
            values[chosen], rests[chosen] = _widen(decode(ring.read(cells[chosen]), DTYPES[code]))

    calls = np.zeros(len(records), ENTRY)
    calls["step"], calls["time"], calls["order"] = each(STEP), each(TIME), starts
    calls["weight"], calls[SPAN] = each(WEIGHT), each(SPAN_ID)
    # A weight that came through the ring is a column: move it to its call, and make no entry of it.
    is_weight = columns["name"] == WEIGHT_ID
    weighted = np.flatnonzero(is_weight)
    calls["weight"][np.searchsorted(np.cumsum(sizes), weighted, "right")] = values[weighted]

    entries = calls.repeat(sizes)
    entries["name"], entries["value"], entries["rest"] = columns["name"], values, rests
    entries["order"] += offsets
    return entries.compress(~is_weight) if len(weighted) else entries


def _read_host(numbers: list[float], is_integer: NDArray[np.bool_]) -> tuple[Floats, Floats]:
    try:
        values = np.fromiter(numbers, np.float64, len(numbers))
    except OverflowError:
        values = np.array([split(n)[0] if isinstance(n, int) else n for n in numbers], np.float64)
    rests = np.where(is_integer, 0.0, np.nan)
    for index in np.flatnonzero(is_integer & (np.abs(values) >= EXACT_BELOW)).tolist():
        rests[index] = split(int(numbers[index]))[1]
    return values, rests


def _widen(numbers: NDArray[np.generic]) -> tuple[Floats, Floats | float]:
    with np.errstate(invalid="ignore"):  # a signalling NaN
        values = numbers.astype(np.float64)
    if numbers.dtype.kind == "f":
        return values, np.nan
    rests = np.zeros(len(values))
    for index in np.flatnonzero(np.abs(values) >= EXACT_BELOW).tolist():
        rests[index] = split(numbers[index].item())[1]
    return values, rests
