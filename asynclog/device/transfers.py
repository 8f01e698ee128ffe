"""The two ways from a device into the ring, and the choice between them."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Literal, NamedTuple, Protocol, get_args

import numpy as np
import torch
from numpy.typing import NDArray

from asynclog.device import devices, driver, kernel
from asynclog.device.events import EventTransfer, Layout, Tensors, layout_of
from asynclog.device.kernel import CELL_BYTES, DirectLaunch, Launch
from asynclog.device.torch_private import current_device, raw_stream
from asynclog.errors import AsyncLogError
from asynclog.runtime.diagnostics import warn

TransferName = Literal["kernel", "events"]
Choice = Literal["auto", "kernel", "events"]

# Takes tensors, their elements' addresses, the first cell's index and the stamp. Starts copying
# each element into a cell.
Copy = Callable[[Tensors, Sequence[int], int, int], None]

_is_capturing = torch.cuda.is_current_stream_capturing


class Copier(Protocol):
    @property
    def copy(self) -> Copy: ...

    @property
    def launch(self) -> DirectLaunch | None:
        """How the extension does the same, if one launch of the kernel will do."""


class Transfer(Protocol):
    def prepare(self, layout: Layout) -> Copier: ...

    def collect(self) -> None:
        """From the worker: complete the cells of the copies that have finished."""

    def release(self) -> None:
        """No more copies will be made."""


class KernelTransfer:
    """One kernel launch. It needs no event: the stamps say that the cells are written."""

    def __init__(self, device: torch.device, cells: NDArray[np.uint32], choice: Choice) -> None:
        self._device = device
        self._choice = choice
        self._kernel = kernel.load(device.index)
        self._base = self._kernel.address_of(cells.ctypes.data)
        self._fallback = EventTransfer(device, cells)
        self._has_fallen_back = False

    def prepare(self, layout: Layout) -> Copier:
        count = sum(prod(shape) for _, shape in layout)
        if count > kernel.MOST_PER_LAUNCH:
            return _SeveralLaunches(self._copy_in_general)
        return _OneLaunch(
            self._kernel, self._device.index, self._base, count, self._copy_in_general
        )

    def collect(self) -> None:
        self._fallback.collect()

    def release(self) -> None:
        self._fallback.release()

    def _copy_in_general(
        self, tensors: Tensors, addresses: Sequence[int], cell: int, stamp: int
    ) -> None:
        """On any device, from any thread, and for any number of elements."""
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
            _do_without_kernel(failure, self._choice)
            self._has_fallen_back = True


class _SeveralLaunches(NamedTuple):
    copy: Copy
    launch: None = None


class _OneLaunch:
    __slots__ = (
        "_base",
        "_copy_in_general",
        "_index",
        "_is_only_device",
        "_prepare",
        "_spare",
        "_start",
        "launch",
    )

    def __init__(
        self, loaded: kernel.Kernel, index: int, base: int, count: int, copy_in_general: Copy
    ) -> None:
        self.launch = loaded.direct_launch(count, base)
        self._index, self._base, self._copy_in_general = index, base, copy_in_general
        self._prepare, self._start = partial(loaded.prepare, count), loaded.launch
        self._is_only_device = torch.cuda.device_count() <= 1
        self._spare: dict[int, Launch] = {}  # by stream. A signal handler may log while one is used

    def copy(self, tensors: Tensors, addresses: Sequence[int], cell: int, stamp: int) -> None:
        """The usual case: on the current device. No graph can capture its default stream."""
        stream = raw_stream(self._index)
        is_current = self._is_only_device or current_device() == self._index
        if is_current and not (stream and _is_capturing()):
            ready = self._spare.pop(stream, None) or self._prepare(stream)
            pack_into, block, config, function, arguments = ready
            pack_into(block, 0, self._base + cell * CELL_BYTES, stamp, *addresses)
            if not self._start(config, function, arguments, None):
                self._spare[stream] = ready
                return
        self._copy_in_general(tensors, addresses, cell, stamp)


def settle(choice: Choice) -> Choice:
    """Check the user's choice, and apply the environment's."""
    if choice not in get_args(Choice):
        raise ValueError(f"transfer is {choice!r:.80}: use 'auto', 'kernel' or 'events'")
    if choice == "kernel" and not driver.has_nvidia_gpu():
        _do_without_kernel("torch sees no NVIDIA GPU", choice)
    return "events" if choice == "auto" and os.environ.get("ASYNCLOG_KERNEL") == "0" else choice


def choose_transfer(device: torch.device, cells: NDArray[np.uint32], choice: Choice) -> Transfer:
    if choice != "events" and driver.is_nvidia(device):
        try:
            return KernelTransfer(device, cells, choice)
        except (OSError, AttributeError, driver.DriverError) as error:
            _do_without_kernel(error, choice)
    elif choice == "kernel":
        _do_without_kernel(f"{device} is no NVIDIA GPU", choice)
    return EventTransfer(device, cells)


def _do_without_kernel(reason: object, choice: Choice) -> None:
    problem = f"the gather kernel is not usable ({reason})"
    if choice == "kernel":
        raise AsyncLogError(f"{problem}: pass transfer='auto' or 'events'")
    warn(f"{problem}, so log() takes the slower transfer='events' instead")
