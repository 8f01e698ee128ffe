"""Sums over a tensor's elements, from which every statistic follows. They are taken on its device.

Each tensor that is measured gets a row of a table there. sums.cu fills it on NVIDIA GPUs, and
`_sum_by_torch` elsewhere.
"""

import itertools
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from asynclog.capture.media import chunks
from asynclog.core.exact import Floats
from asynclog.device import devices, driver
from asynclog.device.torch_private import raw_stream
from asynclog.watch import kernel

# Those of a table. The first four are over the finite elements.
COLUMNS = SQUARES, SCALED_SQUARES, LARGEST, NONZERO, NANS, INFINITIES = range(6)
# Elements are divided by this for SCALED_SQUARES, which stands in when SQUARES has overflowed.
_DIVISORS = {torch.float64: 2.0**600, torch.float32: 2.0**90}
_LEAST_ROWS = 64  # of a table

# For each: a serial that rises in the order of measuring, and its piece's layer and size.
Rows = list[tuple[int, int, int]]


class Piece(NamedTuple):
    """A tensor to be measured."""

    layer: int
    size: int  # how many elements it stands for. A sparse tensor's zeros are not among `elements`
    elements: Tensor  # plain, real, contiguous and not empty


class Table(NamedTuple):
    sums: Tensor
    rows: Rows  # those in use


class Totals(NamedTuple):
    """Tables that have arrived, as columns, in the order of measuring.

    `norm` and `largest` are NaN if an element is, and otherwise inf if one is infinite.
    """

    layer: NDArray[np.intp]
    size: Floats
    norm: Floats
    largest: Floats
    nonzero: Floats
    nans: Floats
    infinities: Floats

    @property
    def nonfinite(self) -> Floats:
        return self.nans + self.infinities


class Sums:
    """For one thread at a time."""

    def __init__(self, allows_kernel: bool) -> None:
        self.tables: list[Table] = []
        self.count = 0
        self._allows_kernel = allows_kernel
        # By device and stream, as one stream does not wait for another to clear its table.
        self._open: dict[tuple[torch.device, int], Table] = {}

    def add(self, pieces: Sequence[Piece]) -> None:
        """Measure them as they are now, in stream order."""
        groups: dict[tuple[torch.device, torch.dtype], list[Piece]] = {}
        for piece in pieces:
            groups.setdefault((piece.elements.device, piece.elements.dtype), []).append(piece)
        for (device, _), group in groups.items():
            table = self._table_with_room(device, len(group))
            layers, sizes, tensors = zip(*group, strict=True)
            for at in range(0, len(group), kernel.MOST_TENSORS):
                some = tensors[at : at + kernel.MOST_TENSORS]
                self._fill(table.sums, len(table.rows) + at, some)
            table.rows.extend(zip(itertools.count(self.count), layers, sizes))
            self.count += len(group)

    def add_row(self, layer: int, size: int, row: Tensor) -> None:
        """One that `row_of` has made."""
        table = self._table_with_room(row.device, 1)
        table.sums[len(table.rows)].copy_(row)
        table.rows.append((self.count, layer, size))
        self.count += 1

    def _table_with_room(self, device: torch.device, rows: int) -> Table:
        key = device, raw_stream(device.index) if device.type == "cuda" else 0
        table = self._open.get(key)
        if table is None or len(table.rows) + rows > table.sums.shape[0]:
            shape = max(rows, self.count, _LEAST_ROWS), len(COLUMNS)
            sums = torch.zeros(shape, dtype=devices.widest_float(device), device=device)
            self.tables.append(table := Table(sums, []))
            self._open[key] = table
        return table

    def _fill(self, sums: Tensor, first: int, tensors: Sequence[Tensor]) -> None:
        fits = self._allows_kernel and sums.is_cuda and tensors[0].dtype in kernel.KERNELS
        if fits and (module := kernel.load(sums.get_device())) is not None:
            with suppress(driver.DriverError):  # if the device has failed, torch will say how
                return kernel.launch(module, sums, first, tensors)
        for row, tensor in enumerate(tensors, first):
            _sum_by_torch(tensor.detach(), sums[row])
        return None


def row_of(tensor: Tensor) -> Tensor:
    """Its sums, by torch ops that never wait, and that the compiler can fuse."""
    dtype = devices.widest_float(tensor.device)
    wide = tensor.to(dtype)
    finite = wide.nan_to_num(0.0, 0.0, 0.0).abs()
    squares = finite.square().sum()
    can_overflow = tensor.dtype == torch.float64 or dtype == torch.float32
    scaled = (finite / _DIVISORS[dtype]).square().sum() if can_overflow else squares * 0
    counts = [mask.sum().to(dtype) for mask in (finite != 0, wide.isnan(), wide.isinf())]
    return torch.stack([squares, scaled, finite.max(), *counts])


def _sum_by_torch(tensor: Tensor, row: Tensor) -> None:
    """A chunk at a time, as the temporaries are several times as large."""
    first, *others = chunks(tensor.view(-1))
    row.copy_(row_of(first))
    for more in map(row_of, others):
        largest = more[LARGEST].maximum(row[LARGEST])
        row += more
        row[LARGEST] = largest


def to_totals(tables: Sequence[Table]) -> Totals:
    """Of tables whose sums are on the host, with one row or more."""
    parts = []
    for table in tables:
        sums = table.sums.numpy()[: len(table.rows)].astype(np.float64).T
        with np.errstate(over="ignore"):
            scaled_norm = np.sqrt(sums[SCALED_SQUARES]) * _DIVISORS[table.sums.dtype]
        norm = np.where(np.isinf(sums[SQUARES]), scaled_norm, np.sqrt(sums[SQUARES]))
        bad = np.select([sums[NANS] > 0, sums[INFINITIES] > 0], [np.nan, np.inf])
        columns = [np.transpose(table.rows), norm + bad, sums[LARGEST] + bad, sums[NONZERO:]]
        parts.append(np.vstack(columns))
    joined = np.hstack(parts)
    layers, *others = joined[1:, joined[0].argsort()]
    return Totals(layers.astype(np.intp), *others)
