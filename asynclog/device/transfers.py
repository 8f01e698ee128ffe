"""A transfer copies scalars from a device into the ring (see `ring`).

`KernelTransfer` is the faster one, and needs an NVIDIA GPU. `EventTransfer` works on any device.
`choose_transfer` picks one.
"""

import os
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from math import prod
from typing import Literal, NamedTuple, Protocol, get_args

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from asynclog.device import devices, driver, kernel, pinned
from asynclog.device.kernel import CELL_BYTES, NO_LAUNCH, OneLaunch
from asynclog.device.torch_private import (
    copy_each,
    count_dispatch_modes,
    raw_stream,
    without_dispatch_modes,
)
from asynclog.errors import AsyncLogError
from asynclog.runtime.diagnostics import warn

TransferName = Literal["kernel", "events"]
Choice = Literal["auto", "kernel", "events"]
Tensors = tuple[Tensor, ...]
Layout = tuple[tuple[torch.dtype, torch.Size], ...]  # a call's tensors, grouped by dtype

# Takes tensors, their elements' addresses, the first cell's index and the stamp. Starts copying
# each element into a cell.
Copy = Callable[[Tensors, Sequence[int], int, int], None]

_PAGE_BYTES = 64 * 2**10
_WORD_BYTES = 8
_UNWRITTEN = 0xA5  # fills a free slot, so that a write shows even if no event can be queried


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


def layout_of(tensors: Iterable[Tensor]) -> Layout:
    return tuple((tensor.dtype, tensor.shape) for tensor in tensors)


class Slot:
    """A slot is a pinned view to copy into, and an event to record after the copy.

    Making a view or an event costs the loop nearly as much as the copy, so slots are reused.
    """

    __slots__ = ("bytes", "event", "target")

    def __init__(self, memory: Tensor, like: Tensor) -> None:
        with torch.inference_mode(False):
            self.target = memory.view(like.dtype).view(like.shape)
        self.event = devices.new_event(like.device)
        self.bytes = memory.numpy()
        self.bytes[:] = _UNWRITTEN

    def has_arrived(self, is_last_chance: bool) -> bool:
        try:
            return self.event.query()
        except RuntimeError:
            if not is_last_chance:
                raise
            # The device has failed, and no event answers any more.
            return bool((self.bytes[-_WORD_BYTES:] != _UNWRITTEN).any())


class _Staging:
    """This device buffer gathers several tensors, so that one copy moves all. It is per stream."""

    def __init__(self, layout: Layout, starts: list[int], device: torch.device) -> None:
        with torch.inference_mode(False):
            self.memory = torch.empty(starts[-1], dtype=torch.uint8, device=device)
            views = [
                self.memory[start : start + prod(shape) * dtype.itemsize].view(dtype).view(shape)
                for (dtype, shape), start in zip(layout, starts, strict=False)
            ]
        self._views_by_dtype = [
            tuple(alike) for _, alike in groupby(views, lambda view: view.dtype)
        ]

    def fill(self, tensors: list[Tensor]) -> Tensor:
        first = 0
        for views in self._views_by_dtype:
            copy_each(views, tensors[first : first + len(views)])
            first += len(views)
        return self.memory


class EventTransfer:
    """This transfer works on any device: it copies into a `Slot`, and records the slot's event.

    The user's threads copy, under the queue's lock. The worker calls `collect`, which moves the
    values from the slots into the ring. A signal handler may log in the middle of a copy, so a copy
    removes each shared object from its container while it uses that object.
    """

    def __init__(self, device: torch.device, cells: NDArray[np.uint32]) -> None:
        self.device = device
        self.in_flight: deque[tuple[_EventCopier, Slot, int, int]] = deque()  # ints: cell, stamp
        self._cells = cells
        self._copiers: dict[Layout, _EventCopier] = {}
        self._slot_count = 0
        self._pages: list[Tensor] = []
        self._unused: Tensor | None = None  # the rest of the newest page

    def prepare(self, layout: Layout) -> "_EventCopier":
        if layout not in self._copiers:
            self._copiers[layout] = _EventCopier(self, layout)
        return self._copiers[layout]

    def collect(self, is_last_chance: bool) -> None:
        """Fill the ring's cells for each copy that has finished."""
        for _ in range(len(self.in_flight)):
            has_arrived = self.in_flight[0][1].has_arrived(is_last_chance)  # first: it may raise
            copier, slot, cell, stamp = copy = self.in_flight.popleft()
            if has_arrived:
                cells = self._cells[cell : cell + len(copier.bytes_of_value)]
                cells[:, ::2] = slot.bytes[copier.bytes_of_value].view(np.uint32)
                cells[:, 1::2] = stamp
                slot.bytes[:] = _UNWRITTEN
                copier.free_slots.append(slot)
            else:
                self.in_flight.append(copy)

    def release(self) -> None:
        """Give the pinned pages back, but only if every slot is free.

        After Ctrl-C, a copy may have started and yet be missing from `in_flight`.
        """
        copiers = list(self._copiers.values())
        if sum(len(copier.free_slots) for copier in copiers) == self._slot_count:
            # A view that outlived its page would leave the freeing to the garbage collector.
            pages, self._pages, self._unused = self._pages, [], None
            for copier in copiers:
                copier.free_slots.clear()
            self._copiers.clear()
            for page in pages:
                pinned.give_back(page)

    def new_slot(self, like: Tensor) -> Slot:
        unused, self._unused = self._unused, None
        if unused is None or len(unused) < like.nbytes:
            unused = pinned.borrow(max(like.nbytes, _PAGE_BYTES), self.device)
            self._pages.append(unused)
        self._unused = unused[_aligned(like.nbytes) :]
        self._slot_count += 1
        return Slot(unused[: like.nbytes], like)


class _EventCopier:
    """This copies the tensors of one layout through slots."""

    one_launch = NO_LAUNCH

    def __init__(self, transfer: EventTransfer, layout: Layout) -> None:
        self.free_slots: deque[Slot] = deque()
        self._transfer = transfer
        self._layout = layout
        self._find_stream = devices.stream_finder(transfer.device)
        self._stagings: dict[int, _Staging] = {}  # by stream
        self._starts = [0]  # each tensor's offset in a slot, and then the total size
        value_offsets: list[int] = []
        for dtype, shape in layout:
            end = self._starts[-1] + prod(shape) * dtype.itemsize
            value_offsets += range(self._starts[-1], end, dtype.itemsize)
            self._starts.append(_aligned(end))
        # As the kernel does, this takes a whole word for each value, whatever its size.
        last = value_offsets[-1] + layout[-1][0].itemsize - 1
        self.bytes_of_value = np.add.outer(value_offsets, np.arange(_WORD_BYTES)).clip(max=last)

    def copy(self, tensors: Tensors, addresses: Sequence[int], cell: int, stamp: int) -> None:
        if count_dispatch_modes():
            with without_dispatch_modes():
                return self.copy(tensors, addresses, cell, stamp)
        transfer, staging = self._transfer, None
        stream_id, stream = self._find_stream()
        if stream_id:  # no graph can capture the default stream
            devices.refuse_capture(transfer.device)
        # `.data` replaces `no_grad`, which Ctrl-C at the wrong moment would leave switched on.
        if len(tensors) == 1:
            source = tensors[0].data if tensors[0].requires_grad else tensors[0]
        else:
            staging = self._stagings.pop(stream_id, None)
            staging = staging or _Staging(self._layout, self._starts, transfer.device)
            source = staging.fill([each.data if each.requires_grad else each for each in tensors])
        slot = self.free_slots.pop() if self.free_slots else transfer.new_slot(source)
        slot.target.copy_(source, True)
        slot.event.record(stream)
        transfer.in_flight.append((self, slot, cell, stamp))
        if staging:
            self._stagings[stream_id] = staging
        return None


def _aligned(nbytes: int) -> int:
    return -(-nbytes // _WORD_BYTES) * _WORD_BYTES
