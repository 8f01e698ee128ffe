"""This module brings a measurement's sums to the host, and turns them into totals."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from asynclog.core.exact import Floats
from asynclog.device import devices
from asynclog.watch.kernel import ABSENT
from asynclog.watch.sums import ROW_BYTES, Rows, Table
from asynclog.watch.torch_ops import DIVISORS, NANS, SCALED_SQUARES, SQUARES

Source = Literal["grad", "weight", "update", "output"]  # a statistic's name begins with it


class Totals(NamedTuple):
    """These are the sums on the host, as columns, in the order of measuring.

    `norm` and `largest` are NaN if an element is, and otherwise inf if one is infinite.
    """

    layer: NDArray[np.int64]
    size: NDArray[np.int64]
    norm: Floats
    largest: Floats
    nonzero: Floats
    nans: Floats
    infinities: Floats
    is_finite: bool  # every element

    @property
    def nonfinite(self) -> Floats:
        return self.nans + self.infinities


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
    norm, is_finite = np.sqrt(squares), not np.count_nonzero(sums[:, NANS:])
    if not is_finite or norm.max() == np.inf:
        with np.errstate(over="ignore"):
            scaled_norm = np.sqrt(scaled_squares) * DIVISORS[torch.float64]
        norm = np.where(np.isinf(norm), scaled_norm, norm)
        cases = [nans > 0, infinities > 0]
        norm, largest = (np.select(cases, [np.nan, np.inf], each) for each in (norm, largest))
    return Totals(layer, size, norm, largest, nonzero, nans, infinities, is_finite)
