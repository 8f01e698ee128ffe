"""The two ways from a device into the ring. Both fill its cells alike."""

import os
from collections.abc import Callable, Sequence
from ctypes import byref, c_char_p
from functools import partial
from itertools import groupby
from typing import Protocol

import torch

from asynclog.device import devices, driver, kernel
from asynclog.device.devices import Event
from asynclog.device.kernel import CELL_BYTES
from asynclog.device.torch_private import current_device, raw_stream
from asynclog.runtime.diagnostics import warn

Tensors = tuple[torch.Tensor, ...]


# Takes tensors, their elements' addresses, the first cell's index and the stamp. Starts copying
# each element into a cell, and gives any events to wait for.
Copy = Callable[[Tensors, Sequence[int], int, int], tuple[Event, ...]]


class Transfer(Protocol):
    def prepare(self, count: int) -> Copy:
        """A function that copies this many elements."""


class EventTransfer:
    """Torch ops and an event: for ROCm, XPU and MPS, and the reference for the kernel."""

    def __init__(self, device: torch.device, memory: torch.Tensor) -> None:
        self._device = device
        self._cells = memory.view(torch.int32).view(-1, 4)

    def prepare(self, count: int) -> Copy:
        return self.copy

    def copy(
        self, tensors: Tensors, addresses: Sequence[int], cell: int, stamp: int
    ) -> tuple[Event, ...]:
        devices.refuse_capture(self._device)
        devices.protect_from_reuse(tensors, self._device)
        count = len(addresses)
        # Build whole cells on the device, so that one copy brings them to the host.
        cells = torch.full((count, 4), stamp, dtype=torch.int32, device=self._device)
        halves = cells.view(torch.uint8).view(count, 2, 8)
        at = 0
        # Not under `no_grad`, which Ctrl-C at the wrong moment would leave on.
        detached = (each.detach() if each.requires_grad else each for each in tensors)
        for dtype, alike in groupby(detached, lambda tensor: tensor.dtype):
            width = min(dtype.itemsize, 4)
            raw = torch.cat([tensor.reshape(-1) for tensor in alike]).view(torch.uint8)
            raw = raw.view(-1, dtype.itemsize // width, width)
            halves[at : at + len(raw), : raw.shape[1], :width] = raw
            at += len(raw)
        self._cells[cell : cell + count].copy_(cells, non_blocking=True)
        return (devices.record_event(self._device),)


class KernelTransfer:
    """One kernel launch. It needs no event: the stamps say that the cells are written."""

    def __init__(self, device: torch.device, memory: torch.Tensor) -> None:
        self._device = device
        self._fallback = partial(EventTransfer, device, memory)
        self._kernel = kernel.load(device.index)
        self._base = self._kernel.address_of(memory)
        self._warned = False

    def prepare(self, count: int) -> Copy:
        if count > kernel.MOST_PER_LAUNCH:
            return self._copy_in_general
        index, base, copy_in_general = self._device.index, self._base, self._copy_in_general
        pack, config, function = self._kernel.prepare(count, 0)
        launch, only_device = self._kernel.launch, torch.cuda.device_count() == 1

        def copy(
            tensors: Tensors, addresses: Sequence[int], cell: int, stamp: int
        ) -> tuple[Event, ...]:
            """The usual case: the current device's default stream, which no graph can capture."""
            if not raw_stream(index) and (only_device or current_device() == index):
                arguments = c_char_p(pack(base + cell * CELL_BYTES, stamp, *addresses))
                if not launch(config, function, byref(arguments), None):
                    return ()
            return copy_in_general(tensors, addresses, cell, stamp)

        return copy

    def _copy_in_general(
        self, tensors: Tensors, addresses: Sequence[int], cell: int, stamp: int
    ) -> tuple[Event, ...]:
        """On any stream, from any thread, and for any number of elements."""
        devices.refuse_capture(self._device)
        devices.protect_from_reuse(tensors, self._device)
        stream = raw_stream(self._device.index)
        try:
            self._kernel.gather(addresses, self._base + cell * CELL_BYTES, stamp, stream)
            return ()
        except driver.DriverError as error:
            failure = error
        # If the device has failed, torch now raises the error that the user needs to see.
        events = self._fallback().copy(tensors, addresses, cell, stamp)
        if not self._warned:
            self._warned = True
            _warn_of_fallback(failure)
        return events


def choose_transfer(device: torch.device, memory: torch.Tensor) -> Transfer:
    if driver.is_nvidia(device) and os.environ.get("ASYNCLOG_KERNEL") != "0":
        try:
            return KernelTransfer(device, memory)
        except (OSError, AttributeError, driver.DriverError) as error:
            _warn_of_fallback(error)
    return EventTransfer(device, memory)


def _warn_of_fallback(error: Exception) -> None:
    warn(f"the gather kernel is not usable ({error}), so log() takes slower torch ops instead")
