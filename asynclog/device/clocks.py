"""A clock marks moments in a device's work, and measures them once the device gets there."""

import os
import time
from collections.abc import Callable, Iterable
from types import NoneType
from typing import Any, Protocol

import torch

from asynclog.device import devices, driver
from asynclog.device.torch_private import current_device, raw_stream


class Clock(Protocol):
    """The user's threads make marks. The worker calls `milliseconds` and `recycle`."""

    device: torch.device | None
    # Makes a mark if this is the current clock and that is quick, and otherwise returns None.
    try_mark: Callable[[], Any]
    recycle: Callable[[Iterable[Any]], object]

    def mark(self) -> Any: ...

    def milliseconds(self, start: Any, end: Any) -> float | None:
        """Return the time between two marks, or None until the device has passed both."""


class HostClock:
    def __init__(self) -> None:
        self.device: torch.device | None = None
        # This gives None, as a device may have been started since. It is faster than a lambda.
        self.try_mark: Callable[[], Any] = NoneType
        self.recycle: Callable[[Iterable[Any]], object] = lambda marks: None

    def mark(self) -> float:
        return time.perf_counter()

    def milliseconds(self, start: float, end: float) -> float:
        return (end - start) * 1e3


class DeviceClock:
    """Marks are timing events on the current stream. They are reused, as new ones are slow."""

    def __init__(self, device: torch.device) -> None:
        self.device: torch.device | None = device
        self._device = device
        self._cuda_index = device.index if device.type == "cuda" else None
        self.uses_driver = driver.is_nvidia(device)
        self.spare: list[torch.Event] = []
        self.try_mark: Callable[[], Any] = NoneType  # only the extension has a quick way
        self.recycle: Callable[[Iterable[Any]], object] = self.spare.extend

    def mark(self) -> torch.Event:
        index = self._cuda_index
        if index is not None and raw_stream(index):
            devices.refuse_capture(self._device)
        try:
            event = self.spare.pop()
        except IndexError:
            event = torch.Event(self._device, enable_timing=True)
        if index is not None and index == current_device():
            event.record()
        else:
            event.record(torch.accelerator.current_stream(self._device.index))
        return event

    def milliseconds(self, start: torch.Event, end: torch.Event) -> float | None:
        if self.uses_driver:  # one call, where torch makes five
            try:
                return driver.milliseconds_between(start.event_id, end.event_id)
            except (OSError, AttributeError, driver.DriverError):
                self.uses_driver = False
        return start.elapsed_time(end) if end.query() and start.query() else None


HOST_CLOCK = HostClock()

_clocks: dict[torch.device | None, Clock] = {None: HOST_CLOCK}
_cuda_clocks: dict[int, Clock] = {}  # by index, which is quicker to get than a torch.device


def current_clock() -> Clock:
    """Return the clock of the device in use, or the host's clock if no device is in use."""
    if _cuda_clocks and (clock := _cuda_clocks.get(current_device())):
        return clock
    device = devices.device_in_use()
    if device is not None and device not in _clocks:
        _clocks[device] = DeviceClock(device)
        if device.type == "cuda":
            _cuda_clocks[device.index] = _clocks[device]
    return _clocks[device]


def _forget_devices() -> None:
    """A forked child cannot use its parent's devices."""
    _cuda_clocks.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_devices)
