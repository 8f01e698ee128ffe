"""The pinned memory through which scalars leave the device.

Every logged value has a position, which only rises. A device value lands in the cell for its
position: 16 bytes, as `low half, stamp, high half, stamp`. The stamp numbers the lap of the ring,
so the cell itself says whether it has been written, with no call to the device, and still says so
after the device has failed.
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
    settle,
)
from asynclog.limits import MAX_VALUES_PER_CALL

_CELLS = 2**18  # 4 MiB
# A call's cells are neighbours: one that starts near the end of a lap runs on into the spare ones.
LAP = _CELLS - MAX_VALUES_PER_CALL - 1
LET_GO_EVERY = 16  # calls: doing it for several at once costs each less

_FLOAT8S = ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
_PLAIN = ("float64", "float32", "float16", "int64", "int32", "int16", "int8")
_UNSIGNED = ("uint64", "uint32", "uint16", "uint8", "bool")
DTYPES = dtypes_named(*_PLAIN, *_UNSIGNED, "bfloat16", *(f"float8_{kind}" for kind in _FLOAT8S))

# For each copy into the ring: its last cell, its stamp, and what keeps its source's memory alive.
Copies = list[list[Any]]


class Ring:
    """The user's threads own `held`, and call `transfer` under the queue's lock.

    The worker reads.
    """

    def __init__(self, choice: Choice) -> None:
        self._choice = settle(choice)
        self.allows_kernels = self._choice != "events"  # also those of histograms and watches
        self.held: Copies = []  # those that may still read their tensors, the oldest first
        self.address = 0  # of the memory
        self._memory: torch.Tensor | None = None  # borrowed when a device first needs it
        self._cells: NDArray[np.uint32] = np.zeros((0, 4), np.uint32)  # a view of the memory
        self.stamps = self._cells.reshape(-1).data  # another: two stamps for each cell
        self._transfers: dict[torch.device, Transfer] = {}
        self._probes: dict[torch.device, devices.Event] = {}  # to learn of failures

    @property
    def transfer_name(self) -> TransferName:
        """Until a device is used, that which the machine's own would get."""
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
        """A call has just added these to `held`, with their tensors."""
        for copy in copies:
            cell, stamp, tensors = copy
            copy[2] = storages_to_hold(tensors) if self.stamps[2 * cell] < stamp else None
        if len(self.held) % LET_GO_EVERY < len(copies):
            self.let_go()

    def let_go(self) -> None:
        """Of the storages that the device is done with.

        The worker does not do it: the compiler's CUDA graphs expect no frees on other threads.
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
        """After a device-side assert every query fails, even that of a long finished event."""
        for probe in list(self._probes.values()):
            probe.query()

    def read(self, cells: NDArray[np.int32]) -> NDArray[np.uint64]:
        """The cells' contents: each value in the low bytes of a word."""
        return self._cells.take(cells, axis=0)[:, ::2].copy().view(np.uint64)[:, 0]

    def release(self) -> None:
        """Only once the queue is empty, and no more writes will be made.

        A call that Ctrl-C kept from the queue may still write. The memory is then never reused.
        """
        self.let_go()
        for transfer in self._transfers.values():
            transfer.release()
        memory, self._memory = self._memory, None  # first, or Ctrl-C could give it back twice
        if memory is not None and not self.held:
            pinned.give_back(memory)


def decode(words: NDArray[np.uint64], dtype: torch.dtype) -> NDArray[np.generic]:
    """The numbers in words that were read from the ring."""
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
