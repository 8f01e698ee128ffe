"""Every statistic follows from a few sums over a tensor's elements, which its device computes.

Each tensor that is measured gets a row of a table there. sums.cu fills it on NVIDIA GPUs, and
`_sum_by_torch` elsewhere.
"""

import itertools
import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from asynclog.capture.media import chunks
from asynclog.capture.validation import contiguous_in_any_order, is_plain_contiguous, plain_tensor
from asynclog.core.exact import Floats
from asynclog.device import devices, driver
from asynclog.device.ring import DTYPES
from asynclog.device.torch_private import is_dtensor, raw_stream, sparse_parts
from asynclog.watch import kernel

# A table has these columns. The first four cover only the finite elements.
COLUMNS = SQUARES, SCALED_SQUARES, LARGEST, NONZERO, NANS, INFINITIES = range(6)
# Elements are divided by this for SCALED_SQUARES, which is used if SQUARES has overflowed.
_DIVISORS = {torch.float64: 2.0**600, torch.float32: 2.0**90}
_LEAST_ROWS = 64  # of a table
_FLOATS = frozenset(dtype for dtype in DTYPES if dtype.is_floating_point)

# Each row has its position in the order of measuring, and its piece's layer and size.
Rows = list[tuple[int, int, int]]


class Piece(NamedTuple):
    """A piece holds this rank's elements of a tensor, ready to be measured."""

    layer: int
    size: int  # how many elements it represents. A sparse tensor's zeros are not in `elements`
    elements: Tensor  # plain, real, contiguous and not empty


class Table(NamedTuple):
    sums: Tensor
    rows: Rows  # the rows in use


class Totals(NamedTuple):
    """These are the sums on the host, as columns, in the order of measuring.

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


def to_piece(tensor: Tensor, layer: int) -> Piece:
    """Raise TypeError or ValueError if the tensor cannot be read."""
    if is_dtensor(tensor):
        tensor = _local(tensor)
    if is_plain_contiguous(tensor) and tensor.dtype in _FLOATS:
        return Piece(layer, tensor.numel(), tensor)
    tensor = tensor.detach()
    if tensor.is_nested:
        tensor = tensor.contiguous().values()
    size = tensor.numel()
    if tensor.layout is not torch.strided:
        tensor = _summed_values(tensor) if tensor.is_sparse else tensor.values()
    tensor = plain_tensor(tensor.abs() if tensor.is_complex() else tensor, "it")
    # An empty shard must still count in the ranks' mean, so it gets one zero.
    return Piece(
        layer, size, contiguous_in_any_order(tensor) if tensor.numel() else tensor.new_zeros(1)
    )


def count_shards(tensor: Any) -> int:
    """Return the number of distinct parts of the tensor over all ranks."""
    if not is_dtensor(tensor):
        return 1
    spread = zip(tensor.placements, tensor.device_mesh.shape, strict=True)
    return math.prod(size for placement, size in spread if not placement.is_replicate())


def _local(tensor: Any) -> Tensor:
    spread = zip(tensor.placements, tensor.device_mesh.shape, strict=True)
    if any(size > 1 and placement.is_partial() for placement, size in spread):
        raise ValueError(
            "it is a sum that the ranks have yet to take, as under SequenceParallel. To count such "
            "gradients, redistribute them to Replicate() after backward, and call watch.measure()"
        )
    with torch.no_grad():
        return tensor.to_local()


def _summed_values(sparse: Tensor) -> Tensor:
    """Return the values of `coalesce()`, among zeros. `coalesce()` itself would wait."""
    indices, values = sparse_parts(sparse)
    if sparse.is_coalesced() or not len(values):
        return values
    offsets, *others = indices
    for length, index in zip(sparse.shape[1:], others, strict=False):
        offsets = offsets * length + index
    ordered = offsets.sort().values
    wide = values.to(torch.promote_types(values.dtype, torch.float32))
    return torch.zeros_like(wide).index_add_(0, torch.searchsorted(ordered, offsets), wide)


class Sums:
    """This collects the sums of tensors in tables. Only one thread at a time may use it."""

    def __init__(self, allows_kernel: bool) -> None:
        self.tables: list[Table] = []
        self.count = 0
        self._allows_kernel = allows_kernel
        # By device and stream, as one stream does not wait for another to clear its table.
        self._open: dict[tuple[torch.device, int], Table] = {}

    def add(self, pieces: Sequence[Piece]) -> None:
        """Measure the pieces as they are now, in stream order."""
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
        """Add a row that `row_of` has made."""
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
    """Compute the sums with torch ops that never wait, and that the compiler can fuse."""
    dtype = devices.widest_float(tensor.device)
    wide = tensor.to(dtype)
    finite = wide.nan_to_num(0.0, 0.0, 0.0).abs()
    squares = finite.square().sum()
    can_overflow = tensor.dtype == torch.float64 or dtype == torch.float32
    scaled = (finite / _DIVISORS[dtype]).square().sum() if can_overflow else squares * 0
    counts = [mask.sum().to(dtype) for mask in (finite != 0, wide.isnan(), wide.isinf())]
    return torch.stack([squares, scaled, finite.max(), *counts])


def _sum_by_torch(tensor: Tensor, row: Tensor) -> None:
    """Sum one chunk at a time, as the temporaries are several times as large as the input."""
    first, *others = chunks(tensor.view(-1))
    row.copy_(row_of(first))
    for more in map(row_of, others):
        largest = more[LARGEST].maximum(row[LARGEST])
        row += more
        row[LARGEST] = largest


def to_totals(tables: Sequence[Table]) -> Totals:
    """The tables must be on the host, and have at least one row."""
    parts = []
    for table in tables:
        sums = table.sums.numpy()[: len(table.rows)].astype(np.float64).T
        with np.errstate(over="ignore"):
            scaled_norm = np.sqrt(sums[SCALED_SQUARES]) * _DIVISORS[table.sums.dtype]
        norm = np.where(np.isinf(sums[SQUARES]), scaled_norm, np.sqrt(sums[SQUARES]))
        bad = np.where(sums[NANS] > 0, np.nan, np.where(sums[INFINITIES] > 0, np.inf, 0))
        columns = [np.transpose(table.rows), norm + bad, sums[LARGEST] + bad, sums[NONZERO:]]
        parts.append(np.vstack(columns))
    joined = np.hstack(parts)
    layers, *others = joined[1:, joined[0].argsort()]
    return Totals(layers.astype(np.intp), *others)
