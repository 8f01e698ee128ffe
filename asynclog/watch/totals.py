"""This module brings measurements' sums to the host, and turns them into totals."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from asynclog.core.entries import Indices
from asynclog.core.exact import Floats
from asynclog.device import devices
from asynclog.watch.kernel import ABSENT, ROW_BYTES
from asynclog.watch.sums import LayerNumbers, Source, Sums, Table
from asynclog.watch.torch_ops import DIVISORS, SCALED_SQUARES, SQUARES


class Totals(NamedTuple):
    """These are the sums on the host, as columns, in the order of measuring.

    `norm` and `largest` are NaN if an element is, and otherwise inf if one is infinite.
    """

    measurement: Indices  # its index among the measurements that are read together
    layer: NDArray[np.int64]
    size: NDArray[np.int64]
    norm: Floats
    largest: Floats
    nonzero: Floats
    nonfinite: Floats  # 0 if they were not counted apart, and are among the `nonzero`

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.largest).all())


class Download:
    """The user's thread starts one copy for each table, in stream order. The worker takes them.

    It keeps no table alive, so that the worker frees no memory of the device.
    """

    def __init__(self, all_sums: Iterable[Sums]) -> None:
        spans: dict[Table, tuple[int, int, int]] = {}  # its copy's index, the first row and the end
        self._parts: list[tuple[Source, int, int, LayerNumbers, bytearray]] = []
        for sums in all_sums:
            for table, first, layers, sizes in sums.parts:
                end = first + len(layers)
                copy, low, high = spans.get(table) or (len(spans), first, end)
                spans[table] = copy, min(low, first), max(high, end)
                self._parts.append((sums.source, copy, first, layers, sizes))
        self.devices = devices.devices_of([table.sums for table in spans])
        self.nbytes, self._copies = 0, []
        for table, (_, first, end) in spans.items():
            self._copies.append((first, table.start_copy(first, end)))
            self.nbytes += ROW_BYTES * (end - first)

    def take(self) -> Iterator[tuple[Source, LayerNumbers, bytearray, Floats]]:
        """Yield each part's source, layers, sizes and rows. The device must have finished."""
        tables = [(low, _to_float64(take())) for low, take in self._copies]
        parts, self._copies, self._parts = self._parts, [], []
        for source, copy, first, layers, sizes in parts:
            low, rows = tables[copy]
            yield source, layers, sizes, rows[first - low : first - low + len(layers)]


def take_totals(downloads: Sequence[Download]) -> dict[Source, Totals]:
    """Join the downloads of several measurements. A source without any tensor is left out."""
    by_source = defaultdict(list)
    for measurement, download in enumerate(downloads):
        for source, *part in download.take():
            by_source[source].append((measurement, *part))
    totals = {}
    for source, parts in by_source.items():
        indices, layers, sizes, rows = zip(*parts, strict=True)
        layer, size = (np.frombuffer(b"".join(each), np.int64) for each in (layers, sizes))
        columns = [np.repeat(indices, list(map(len, layers))), layer, size, np.concatenate(rows)]
        if not (is_present := size != ABSENT).all():
            columns = [each.compress(is_present, 0) for each in columns]
        if len(columns[0]):
            totals[source] = _to_totals(*columns)
    return totals


def totals_of_one(totals: Mapping[Source, Totals], measurement: int) -> dict[Source, Totals]:
    found = {}
    for source, each in totals.items():
        first, end = each.measurement.searchsorted([measurement, measurement + 1])
        if first < end:
            found[source] = Totals._make(column[first:end] for column in each)
    return found


def _to_float64(table: NDArray[Any]) -> Floats:
    if table.dtype == np.float64:
        return table
    sums = table.astype(np.float64)
    unscaled = sums[:, SCALED_SQUARES] * DIVISORS[torch.float32] ** 2
    np.copyto(sums[:, SQUARES], unscaled, where=np.isinf(sums[:, SQUARES]))
    return sums


def _to_totals(
    measurement: Indices, layer: NDArray[np.int64], size: NDArray[np.int64], sums: Floats
) -> Totals:
    squares, scaled_squares, largest, nonzero, nans, infinities = sums.T
    norm, nonfinite = np.sqrt(squares), nans + infinities
    if not norm.max() < np.inf or nonfinite.any():
        with np.errstate(over="ignore"):
            norm = np.where(np.isinf(norm), np.sqrt(scaled_squares) * DIVISORS[torch.float64], norm)
        # On MPS, the largest element may skip a NaN.
        is_bad = [(nans > 0) | np.isnan(squares), (infinities > 0) | np.isinf(largest)]
        norm, largest = (np.select(is_bad, [np.nan, np.inf], each) for each in (norm, largest))
    return Totals(measurement, layer, size, norm, largest, nonzero, nonfinite)
