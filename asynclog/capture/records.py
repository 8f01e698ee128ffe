"""Snapshots of scalars, and how the worker turns many of them into entries at once."""

from collections.abc import Sequence
from itertools import chain
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from asynclog.capture.plans import COLUMN, HOST_FLOAT, HOST_INTEGER, Leaves, Shape
from asynclog.core.entries import ENTRY, NO_ENTRIES, Entries
from asynclog.core.exact import EXACT_BELOW, Floats, split
from asynclog.core.names import WEIGHT_ID
from asynclog.device.devices import Event
from asynclog.device.ring import DTYPES, LAP, Ring, decode

# One call: its layout's shape, position, step, time, weight, span id, host values and events.
# Plain tuples of plain values, which the garbage collector stops tracking. A queue of objects
# would set off its full collections, which stop a torch program for 100 ms.
Snapshot = tuple[Shape, int, int, float, float, int, Leaves, tuple[Event, ...]]
_FIELDS = 8


def to_entries(snapshots: Sequence[Snapshot], ring: Ring) -> Entries:
    """The values of snapshots that have arrived, in order, with their span ids as groups."""
    if not snapshots:
        return NO_ENTRIES
    fields: list[Any] = list(chain.from_iterable(snapshots))
    shapes, positions, steps, times, weights, spans, numbers, _ = (
        fields[field::_FIELDS] for field in range(_FIELDS)
    )
    each_columns = list(map(itemgetter(0), shapes))
    columns = np.frombuffer(b"".join(each_columns), COLUMN)
    sizes = np.fromiter(map(len, each_columns), np.int64, len(shapes)) // COLUMN.itemsize
    starts = np.array(positions, np.int64)
    offsets = np.arange(len(columns)) - np.repeat(np.cumsum(sizes) - sizes, sizes)

    codes = columns["code"].copy()
    values, rests = np.empty(len(codes)), np.full(len(codes), np.nan)
    on_host = codes >= HOST_FLOAT
    if on_host.any():
        flat = list(chain.from_iterable(numbers))
        values[on_host], rests[on_host] = _read_host(flat, codes[on_host] == HOST_INTEGER)
    if not on_host.all():
        cells = np.repeat(starts % LAP, sizes) + offsets
        for code in np.flatnonzero(np.bincount(codes)[:HOST_FLOAT]).tolist():
            chosen = codes == code
            values[chosen], rests[chosen] = _widen(decode(ring.read(cells[chosen]), DTYPES[code]))

    calls = np.zeros(len(shapes), ENTRY)
    calls["step"], calls["time"], calls["weight"], calls["group"] = steps, times, weights, spans
    calls["order"] = starts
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
