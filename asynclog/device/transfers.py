"""A transfer copies scalars from a device into the ring (see `ring`).

`KernelTransfer` is the faster one, and needs an NVIDIA GPU. `EventTransfer` works on any device.
`choose_transfer` picks one.
"""

import os
from collections.abc import Callable, Sequence
from math import prod
from typing import Literal, NamedTuple, Protocol, get_args

import numpy as np
import torch
from numpy.typing import NDArray

from asynclog.device import devices, driver, kernel
from asynclog.device.events import EventTransfer, Layout, Tensors, layout_of
from asynclog.device.kernel import CELL_BYTES, OneLaunch
from asynclog.device.torch_private import raw_stream
from asynclog.errors import AsyncLogError
from asynclog.runtime.diagnostics import warn

TransferName = Literal["kernel", "events"]
Choice = Literal["auto", "kernel", "events"]

# Takes tensors, their elements' addresses, the first cell's index and the stamp. Starts copying
# each element into a cell.
Copy = Callable[[Tensors, Sequence[int], int, int], None]


class Copier(Protocol):
    @property
    def copy(self) -> Copy: ...

    @property
    def one_launch(self) -> OneLaunch:
        """If one kernel launch is enough, this lets the hot paths launch it without `copy`."""


class Transfer(Protocol):
    def prepare(self, layout: Layout) -> Copier: ...

    def collect(self, is_last_chance: bool) -> None:
        """Complete the cells of the copies that have finished. The worker calls this.

        If the device has failed, this raises. With `is_last_chance`, it keeps what has arrived.
        """

    def release(self) -> None:
        """Give back pinned memory. No more copies will be made."""


class KernelTransfer:
    """This transfer is one kernel launch. It needs no event, as stamps show what has arrived."""

    def __init__(self, device: torch.device, cells: NDArray[np.uint32], choice: Choice) -> None:
        self._device = device
        self._choice = choice
        self._kernel = kernel.load(device.index)
        self._base = self._kernel.address_of(cells.ctypes.data)
        self._fallback = EventTransfer(device, cells)
        self._has_fallen_back = False

    def prepare(self, layout: Layout) -> Copier:
        count = sum(prod(shape) for _, shape in layout)
        return _KernelCopier(self._copy, self._kernel.one_launch(count, self._base))

    def collect(self, is_last_chance: bool) -> None:
        self._fallback.collect(is_last_chance)

    def release(self) -> None:
        self._fallback.release()

    def _copy(self, tensors: Tensors, addresses: Sequence[int], cell: int, stamp: int) -> None:
        """This general path works with any current device, thread and number of elements."""
        devices.refuse_capture(self._device)
        stream = raw_stream(self._device.index)
        try:
            self._kernel.gather(addresses, self._base + cell * CELL_BYTES, stamp, stream)
            return
        except driver.DriverError as error:
            failure = error
        # If the device has failed, torch now raises the error that the user needs to see.
        self._fallback.prepare(layout_of(tensors)).copy(tensors, addresses, cell, stamp)
        if not self._has_fallen_back:
            _report_unusable_kernel(failure, self._choice)
            self._has_fallen_back = True


class _KernelCopier(NamedTuple):
    copy: Copy
    one_launch: OneLaunch


def resolve_choice(choice: Choice) -> Choice:
    """Check the user's `transfer` option, and apply `ASYNCLOG_KERNEL=0` to it."""
    if choice not in get_args(Choice):
        raise ValueError(f"transfer is {choice!r:.80}: use 'auto', 'kernel' or 'events'")
    if choice == "kernel" and not driver.has_nvidia_gpu():
        _report_unusable_kernel("torch sees no NVIDIA GPU", choice)
    return "events" if choice == "auto" and os.environ.get("ASYNCLOG_KERNEL") == "0" else choice


def choose_transfer(device: torch.device, cells: NDArray[np.uint32], choice: Choice) -> Transfer:
    if choice != "events" and driver.is_nvidia(device):
        try:
            return KernelTransfer(device, cells, choice)
        except (OSError, AttributeError, driver.DriverError) as error:
            _report_unusable_kernel(error, choice)
    elif choice == "kernel":
        _report_unusable_kernel(f"{device} is no NVIDIA GPU", choice)
    return EventTransfer(device, cells)


def _report_unusable_kernel(reason: object, choice: Choice) -> None:
    problem = f"the gather kernel is not usable ({reason})"
    if choice == "kernel":
        raise AsyncLogError(f"{problem}: pass transfer='auto' or 'events'")
    warn(f"{problem}, so log() takes the slower transfer='events' instead")
