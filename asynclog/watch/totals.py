"""This module brings a measurement's sums to the host, and turns them into totals."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from asynclog.core.exact import Floats
from asynclog.device import devices
from asynclog.watch.kernel import ABSENT, ROW_BYTES
from asynclog.watch.sums import Rows, Source, Table
from asynclog.watch.torch_ops import DIVISORS, SCALED_SQUARES, SQUARES


class Totals(NamedTuple):
    """These are the sums on the host, as columns, in the order of measuring.

    `norm` and `largest` are NaN if an element is, and otherwise inf if one is infinite.
    """

    layer: NDArray[np.int64]
    size: NDArray[np.int64]
    norm: Floats
    largest: Floats
    nonzero: Floats
    nonfinite: Floats  # 0 if they were not counted apart, and are among the `nonzero`
    is_finite: bool  # every element


class Download:
    """The user's thread starts one copy for each table, in stream order. The worker takes them.

    It keeps no table alive, so that the worker frees no memory of the device.
    """

    def __init__(self, parts: Mapping[Source, Sequence[Rows]]) -> None:
        spans: dict[Table, tuple[int, int]] = {}  # the first row and the end
        for table, first, layers, _ in chain.from_iterable(parts.values()):
            low, high = spans.get(table, (first, first))
            end = first + len(layers)
            spans[table] = first if first < low else low, end if end > high else high
        self.devices = devices.devices_of([table.sums for table in spans])
        self.nbytes = ROW_BYTES * sum([end - first for first, end in spans.values()])
        self._copies = [table.start_copy(*span) for table, span in spans.items()]
        places = {table: (copy, span[0]) for copy, (table, span) in enumerate(spans.items())}
        self._parts = {
            source: [(*places[table], first, layers, sizes) for table, first, layers, sizes in rows]
            for source, rows in parts.items()
            if rows
        }

    def take(self) -> dict[Source, Totals]:
        """The device must have finished the copies. A source without any tensor is left out."""
        tables = [_to_float64(take()) for take in self._copies]
        totals: dict[Source, Totals] = {}
        for source, parts in self._parts.items():
            *_, layers, sizes = zip(*parts, strict=True)
            layer, size = (np.frombuffer(b"".join(each), np.int64) for each in (layers, sizes))
            sums = np.concatenate(
                [tables[copy][first - low :][: len(x)] for copy, low, first, x, _ in parts]
            )
            if size.min() == ABSENT:
                (present,) = (size != ABSENT).nonzero()
                layer, size, sums = layer[present], size[present], sums[present]
            if len(layer):
                totals[source] = _to_totals(layer, size, sums)
        self._copies, self._parts = [], {}
        return totals


def _to_float64(table: NDArray[Any]) -> Floats:
    if table.dtype == np.float64:
        return table
    sums = table.astype(np.float64)
    unscaled = sums[:, SCALED_SQUARES] * DIVISORS[torch.float32] ** 2
    np.copyto(sums[:, SQUARES], unscaled, where=np.isinf(sums[:, SQUARES]))
    return sums


def _to_totals(layer: NDArray[np.int64], size: NDArray[np.int64], sums: Floats) -> Totals:
    squares, scaled_squares, largest, nonzero, nans, infinities = sums.T
    norm, nonfinite = np.sqrt(squares), nans + infinities
    if norm.max() < np.inf and not nonfinite.any():
        return Totals(layer, size, norm, largest, nonzero, nonfinite, True)
    with np.errstate(over="ignore"):
        norm = np.where(np.isinf(norm), np.sqrt(scaled_squares) * DIVISORS[torch.float64], norm)
    # On MPS, the largest element may skip a NaN.
    has_nan, has_inf = (nans > 0) | np.isnan(squares), (infinities > 0) | np.isinf(largest)
    norm, largest = (np.select([has_nan, has_inf], [np.nan, np.inf], x) for x in (norm, largest))
    return Totals(layer, size, norm, largest, nonzero, nonfinite, not (has_nan | has_inf).any())
