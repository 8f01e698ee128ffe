"""The ring is the pinned buffer through which scalars leave the device.

Every logged value has a position, which only rises. A device value is written to the cell for its
position: 16 bytes, as `low half, stamp, high half, stamp`. A lap is one pass through the ring, and
the stamp is the lap's number. So a cell itself shows whether it has been written. That needs no
call to the device, and still works after the device has failed.
"""

from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from asynclog.core.exact import Floats
from asynclog.device import devices, driver, pinned
from asynclog.device.kernel import CELL_BYTES
from asynclog.device.reuse import storages_to_hold
from asynclog.device.torch_private import dtypes_named
from asynclog.device.transfers import (
    Choice,
    KernelTransfer,
    Transfer,
    TransferName,
    choose_transfer,
    resolve_choice,
)
from asynclog.limits import MAX_VALUES_PER_CALL

_CELLS = 2**18  # 4 MiB
# A call's cells are contiguous. A call near the end of a lap continues into the spare cells.
LAP = _CELLS - MAX_VALUES_PER_CALL - 1
RELEASE_EVERY = 16  # calls. Releasing the storages of several calls together is cheaper

_FLOAT8S = ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
_PLAIN = ("float64", "float32", "float16", "int64", "int32", "int16", "int8")
_UNSIGNED = ("uint64", "uint32", "uint16", "uint8", "bool")
DTYPES = dtypes_named(*_PLAIN, *_UNSIGNED, "bfloat16", *(f"float8_{kind}" for kind in _FLOAT8S))

# For each copy into the ring: its last cell, its stamp, and what keeps its source's memory alive.
Copies = list[list[Any]]


class Ring:
    """The user's threads own `held`, and call `transfer` under the queue's lock.

    The worker reads the cells.
    """

    def __init__(self, choice: Choice) -> None:
        self._choice = resolve_choice(choice)
        self.allows_kernels = self._choice != "events"  # for histograms and watches too
        self.held: Copies = []  # copies that may still read their tensors, the oldest first
        self.address = 0  # of the memory
        self._memory: torch.Tensor | None = None  # borrowed when a device first needs it
        self._cells: NDArray[np.uint32] = np.zeros((0, 4), np.uint32)  # a view of the memory
        self.stamps = self._cells.reshape(-1).data  # another view: two stamps for each cell
        self._transfers: dict[torch.device, Transfer] = {}
        self._probes: dict[torch.device, devices.Event] = {}  # queried to detect a failed device

    @property
    def transfer_name(self) -> TransferName:
        """Name the transfer in use. Before any device is used, name the one to expect here."""
        if transfers := list(self._transfers.values()):
            has_kernel = any(isinstance(each, KernelTransfer) for each in transfers)
        else:
            has_kernel = self.allows_kernels and driver.has_nvidia_gpu()
        return "kernel" if has_kernel else "events"

    def transfer(self, device: torch.device) -> Transfer:
        if device not in self._transfers:
            devices.refuse_capture(device)
            if self._memory is None:
                memory = pinned.borrow(_CELLS * CELL_BYTES, device)
                self._cells = memory.numpy().view(np.uint32).reshape(-1, 4)
                self._cells[:] = 0
                self.stamps = self._cells.reshape(-1).data[1::2]
                self._memory, self.address = memory, memory.data_ptr()
            self._probes[device] = devices.record_event(device)
            self._transfers[device] = choose_transfer(device, self._cells, self._choice)
        return self._transfers[device]

    def keep_only_storages(self, copies: Copies) -> None:
        """Replace the tensors in these new items of `held` with the storages that must be held."""
        for copy in copies:
            cell, stamp, tensors = copy
            copy[2] = storages_to_hold(tensors) if self.stamps[2 * cell] < stamp else None
        if len(self.held) % RELEASE_EVERY < len(copies):
            self.release_storages()

    def release_storages(self) -> None:
        """Drop the held storages that the device has finished reading.

        The worker must not call this: torch.compile's CUDA graphs expect no frees on other threads.
        """
        held, stamps = self.held, self.stamps
        # Other threads and signal handlers may run between a `while` loop's test and its body.
        while True:
            if not held or stamps[2 * held[0][0]] < held[0][1]:
                return
            del held[0]

    def collect(self, is_last_chance: bool) -> None:
        for transfer in list(self._transfers.values()):
            transfer.collect(is_last_chance)

    def has_arrived(self, position: int, count: int) -> bool:
        lap, cell = divmod(position, LAP)
        return self.stamps[2 * cell : 2 * (cell + count)].tolist().count(lap + 1) == 2 * count

    def probe(self) -> None:
        """Raise if a device has failed. Then every query fails, even that of a finished event."""
        for probe in list(self._probes.values()):
            probe.query()

    def read(self, cells: NDArray[np.int32]) -> NDArray[np.uint64]:
        """Return the cells' contents. Each value is in the low bytes of a 64-bit word."""
        return self._cells.take(cells, axis=0)[:, ::2].copy().view(np.uint64)[:, 0]

    def release(self) -> None:
        """Give the memory back. The queue must be empty, and no more copies may start.

        A call that Ctrl-C stopped before it was queued may still write. The memory is then never
        reused.
        """
        self.release_storages()
        for transfer in self._transfers.values():
            transfer.release()
        memory, self._memory = self._memory, None  # first, or Ctrl-C could give it back twice
        if memory is not None and not self.held:
            pinned.give_back(memory)


def decode(words: NDArray[np.uint64], dtype: torch.dtype) -> NDArray[np.generic]:
    """Convert words that were read from the ring into numbers."""
    bits = words.astype(f"u{dtype.itemsize}")
    if dtype is torch.bfloat16:
        return (bits.astype(np.uint32) << 16).view(np.float32)
    if dtype.is_floating_point and dtype.itemsize == 1:
        return _float8_values(dtype)[bits]
    if dtype is torch.bool:
        return bits != 0
    return bits.view(str(dtype).removeprefix("torch."))


@cache
def _float8_values(dtype: torch.dtype) -> Floats:
    return torch.arange(256, dtype=torch.uint8, device="cpu").view(dtype).double().numpy()
