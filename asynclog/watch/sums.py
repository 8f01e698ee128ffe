"""Every statistic follows from a few sums over a tensor's elements, which its device computes.

Each tensor that is measured gets a row of a table there. sums.cu fills it on NVIDIA GPUs, and
`torch_ops` elsewhere.
"""

from array import array
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from operator import attrgetter
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from asynclog.capture.validation import LOWEST_USUAL_ADDRESS
from asynclog.core.locks import reentrant_lock
from asynclog.device import devices, driver
from asynclog.device.downloads import DriverCopy, HostCopy
from asynclog.device.torch_private import raw_stream, without_derivatives, without_dispatch_modes
from asynclog.watch import kernel, torch_ops
from asynclog.watch.kernel import ROW_BYTES
from asynclog.watch.pieces import Piece
from asynclog.watch.torch_ops import COLUMNS, Wanted

LayerNumbers: TypeAlias = "array[int]"  # of the type "q"
Source = Literal["grad", "weight", "update", "output"]  # a statistic's name begins with it

# Making a table costs as much as a launch, so it serves several steps. A graph has its own.
_ROWS, _ROWS_IN_A_GRAPH = 16_384, 256

_kind_of = attrgetter("device", "dtype")


class Table:
    """Holds rows of zeros on a device. One stream uses each row, once."""

    def __init__(self, device: torch.device, rows: int, launcher: kernel.Kernel | None) -> None:
        shape, dtype = (rows, len(COLUMNS)), devices.widest_float(device)
        # The kernel writes to its address, so it must be no fake tensor and no wrapper.
        modes = without_dispatch_modes() if launcher else nullcontext()
        with torch.inference_mode(False), modes:
            self.sums = without_derivatives(lambda: torch.zeros(shape, dtype=dtype, device=device))
        self.address, self.rows, self.used = self.sums.data_ptr(), rows, 0
        self.device, self.kernel = device, launcher

    def start_copy(self, first: int, end: int) -> Callable[[], NDArray[np.floating]]:
        """Copy rows to the host on the current stream. Call the result once they have arrived."""
        if self.kernel is not None and self.kernel.stream == raw_stream(self.device.index):
            address, nbytes = self.address + first * ROW_BYTES, (end - first) * ROW_BYTES
            with suppress(driver.DriverError):  # if the device has failed, torch will say how
                raw = DriverCopy(self.kernel.module, address, nbytes, self.kernel.stream)
                return lambda: np.frombuffer(raw.take()).reshape(-1, len(COLUMNS))
        copy = HostCopy(self.sums[first:end], is_private=False)
        return lambda: copy.take().numpy()


class Tables:
    """Hands out rows. Any thread may take some, and launch their kernel, under `lock`."""

    def __init__(self, allows_kernel: bool, statistics: Sequence[str], rows: int = _ROWS) -> None:
        self.allows_kernel, self.statistics = allows_kernel, statistics
        self.gpu: torch.device | None = None  # the last on which the kernel has run
        self.lock = reentrant_lock()
        self._rows = rows
        # By device and stream, as one stream does not wait for another to clear its table.
        self._open: dict[tuple[torch.device, int], Table] = {}

    def take(self, device: torch.device, count: int) -> tuple[Table, int]:
        """Return a table for the current stream, and the first of `count` unused rows."""
        key = device, raw_stream(device.index) if device.type == "cuda" else 0
        table = self._open.get(key)
        if table is None or table.used + count > table.rows:
            launcher = self._new_kernel(*key) if table is None else table.kernel
            table = self._open[key] = Table(device, max(count, self._rows), launcher)
        table.used += count
        return table, table.used - count

    def _new_kernel(self, device: torch.device, stream: int) -> kernel.Kernel | None:
        module = kernel.load(device.index) if self.allows_kernel and device.type == "cuda" else None
        return None if module is None else kernel.Kernel(module, stream)


class Rows(NamedTuple):
    """These are neighbouring rows of a table."""

    table: Table
    first: int
    layers: LayerNumbers
    sizes: bytearray  # an int64 for each row. It is `kernel.ABSENT` if the row has no tensor


class Sums:
    """Measures tensors as they are now, in stream order. Only one thread at a time may use it."""

    def __init__(self, tables: Tables, source: Source, in_capture: bool) -> None:
        self.source = source
        self.parts: list[Rows] = []
        if in_capture:  # the graph must clear these rows itself, at each replay
            tables = Tables(tables.allows_kernel, tables.statistics, _ROWS_IN_A_GRAPH)
        self._tables = tables

    def add_usual(self, layers: LayerNumbers, tensors: kernel.Tensors) -> list[int]:
        """Measure what the kernel can read as it is, on the GPU that it ran on last.

        Return the indices of the other tensors, except for each None.
        """
        rows, others = self._launch(self._tables.gpu, layers[:], tensors, LOWEST_USUAL_ADDRESS)
        if rows is not None:
            self.parts.append(rows)
        return others

    def add_next(self, layer: LayerNumbers, tensor: Tensor) -> bool:
        """Measure one tensor in the row after the last, by a single call. Tell whether it did."""
        table, first, layers, sizes = self.parts[-1]
        with self._tables.lock:
            row = first + len(layers)
            if table.kernel is None or row != table.used or row == table.rows:
                return False
            table.used = row + 1  # first, or Ctrl-C could leave a written row for the next tensor
            address = table.address + row * ROW_BYTES
            launched = table.kernel.try_launch(address, (tensor,), LOWEST_USUAL_ADDRESS)
            if launched is None or launched[1]:
                table.used = row
                return False
        layers += layer  # no calls, so Ctrl-C cannot come between these two
        sizes += launched[0]
        return True

    def add(self, pieces: Sequence[Piece]) -> None:
        groups: dict[object, list[Piece]] = defaultdict(list)
        for piece in pieces:
            groups[_kind_of(piece[-1])].append(piece)
        for group in groups.values():
            self._add_alike(*zip(*group, strict=True))

    def add_rows(self, layers: Sequence[int], sizes: Sequence[int], rows: Tensor) -> None:
        """Add rows that `torch_ops` has made."""
        with self._tables.lock:
            table, first = self._tables.take(rows.device, len(layers))
        table.sums[first : first + len(layers)].copy_(rows)
        self.parts.append(Rows(table, first, array("q", layers), bytearray(array("q", sizes))))

    def _add_alike(
        self, layers: Sequence[int], sizes: Sequence[int], tensors: tuple[Tensor, ...]
    ) -> None:
        like, tables = tensors[0], self._tables
        fits = tables.allows_kernel and like.is_cuda and like.dtype in kernel.TYPES
        gpu = like.device if fits else None
        # A piece's memory is checked already, wherever it lies.
        rows, left = self._launch(gpu, array("q", layers), tensors, lowest_address=1)
        if rows is None or left:
            wanted = Wanted(
                largest=f"{self.source}_max" in tables.statistics,
                nonzero=f"{self.source}_zeros" in tables.statistics,
            )
            without_derivatives(
                lambda: self.add_rows(layers, sizes, torch_ops.rows_of(tensors, wanted))
            )
        else:
            self.parts.append(rows._replace(sizes=bytearray(array("q", sizes))))
            tables.gpu = gpu

    def _launch(
        self,
        gpu: torch.device | None,
        layers: LayerNumbers,
        tensors: kernel.Tensors,
        lowest_address: int,
    ) -> tuple[Rows | None, list[int]]:
        """Return the rows that the kernel fills, and the indices of the tensors that are left."""
        if gpu is not None and tensors:
            try:
                with self._tables.lock:
                    table, first = self._tables.take(gpu, len(tensors))
                    if table.kernel is not None:
                        address = table.address + first * ROW_BYTES
                        sizes, left = table.kernel.add(address, tensors, lowest_address)
                        return Rows(table, first, layers, bytearray(sizes)), left
            except driver.DriverError:  # if the device has failed, torch will say how
                pass
        return None, [at for at, each in enumerate(tensors) if each is not None]
