"""These helpers query accelerators, streams and events, and never initialize a device."""

from collections.abc import Callable, Iterable
from functools import cache
from operator import attrgetter
from typing import Protocol

import torch

from asynclog.device.torch_private import current_device, has_context, raw_stream
from asynclog.errors import AsyncLogError

_CANNOT_LOG = (
    "cannot log during a CUDA graph capture, as a replay would not run the call again: "
    "log the graph's output tensors after each replay(), or put the capture inside "
    "logger.capture(), which takes log(), count() and watch()"
)

# Whether a tensor can be read at the call, without waiting.
is_host: Callable[[torch.Tensor], bool] = attrgetter("is_cpu")


class Event(Protocol):
    def record(self, stream: torch.Stream, /) -> None: ...

    def query(self) -> bool: ...

    def synchronize(self) -> None: ...


def device_in_use() -> torch.device | None:
    """Return an accelerator that the program has used, the current one if possible."""
    if torch.cuda.is_initialized():
        index = current_device()
        if not has_context(index):  # `.to("cuda:1")` without `set_device`
            index = next(filter(has_context, range(torch.cuda.device_count())), -1)
        return torch.device("cuda", index) if index >= 0 else None
    if torch.xpu.is_initialized():
        return torch.device("xpu", torch.xpu.current_device())
    return None


def is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    if device.index == current_device():
        return torch.cuda.is_current_stream_capturing()
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def in_capture() -> bool:
    """Tell whether a CUDA graph is being captured on the current device."""
    # No graph can capture the default stream, which is the quicker test.
    is_on_the_side = torch.cuda.is_initialized() and raw_stream(current_device()) != 0
    return is_on_the_side and torch.cuda.is_current_stream_capturing()


def refuse_capture(device: torch.device, message: str = _CANNOT_LOG) -> None:
    if is_capturing(device):
        raise AsyncLogError(message)


@cache
def stream_finder(device: torch.device) -> Callable[[], tuple[int, torch.Stream]]:
    """Return a function that gives the current stream's id and the stream. The default has id 0."""
    known: dict[int, tuple[int, torch.Stream]] = {}

    def find_on_any_device() -> tuple[int, torch.Stream]:
        stream = torch.accelerator.current_stream(device.index)
        return stream.stream_id, stream

    def find_by_handle() -> tuple[int, torch.Stream]:
        if (handle := raw_stream(device.index)) not in known:
            known[handle] = find_on_any_device()
        return known[handle]

    return find_by_handle if device.type == "cuda" else find_on_any_device


def new_event(device: torch.device) -> Event:
    return torch.Event(device)


def record_event(device: torch.device) -> Event:
    """Return an event that finishes after the work now queued on the device's current stream."""
    event = new_event(device)
    event.record(stream_finder(device)()[1])
    return event


def devices_of(tensors: Iterable[torch.Tensor]) -> set[torch.device]:
    """Return the tensors' devices, except for the host."""
    return {tensor.device for tensor in tensors if not is_host(tensor)}


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64
