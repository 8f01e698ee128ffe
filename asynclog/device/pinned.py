"""Pinned host memory: lent out and taken back, and freed only by `release_spare`.

Torch's allocator cannot see a kernel's raw writes, so it could hand a freed buffer to somebody else
too early. Freeing one after a device has failed aborts the process, hiding the user's error, and
during a graph capture it ruins the capture. So the garbage collector never gets to free one.
"""

import ctypes
from collections import defaultdict, deque
from contextlib import suppress

import torch

from asynclog.device import devices
from asynclog.device.torch_private import empty_host_cache

# Media come in pieces of at most this size. So the buffers of one image serve any other, and there
# are only about as many as were ever in flight at once. The larger buffers are rings.
PIECE_BYTES = 2 * 2**20
_SMALLEST = 4096
_NOT_WORTH_FREEING_BYTES = 4 * 2**20

_free: defaultdict[int, deque[torch.Tensor]] = defaultdict(deque)
_writers: set[torch.device] = set()  # the devices that have borrowed


def borrow(nbytes: int, device: torch.device) -> torch.Tensor:
    """At least `nbytes` bytes that `device` can write to."""
    size = max(_SMALLEST, 1 << (nbytes - 1).bit_length())
    _writers.add(device)
    try:
        return _free[size].pop()
    except IndexError:
        with torch.inference_mode(False):
            buffer = _allocate(size, device)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(buffer))  # outlives even the interpreter
        return buffer


def give_back(buffer: torch.Tensor) -> None:
    """Only once nothing can write to it any more."""
    _free[len(buffer)].append(buffer)


def release_spare() -> None:
    """Free the media's buffers that nobody has borrowed, unless that could wait or do harm.

    For one of the user's threads, as only there do captures and queued work show.
    """
    pools = {size: pool for size, pool in list(_free.items()) if size <= PIECE_BYTES}
    spare_bytes = sum(size * len(pool) for size, pool in pools.items())
    writers = list(_writers)
    if spare_bytes <= _NOT_WORTH_FREEING_BYTES or not all(map(_is_at_rest, writers)):
        return
    for pool in pools.values():
        with suppress(IndexError):
            while True:
                ctypes.pythonapi.Py_DecRef(ctypes.py_object(pool.pop()))
    # They are now in torch's cache, each behind an event that it has just recorded.
    if gpus := [device for device in writers if device.type == "cuda"]:
        for device in gpus:
            torch.cuda.synchronize(device)
        empty_host_cache()


def _is_at_rest(device: torch.device) -> bool:
    """It has not failed, captures no graph, and has no work that freeing would wait for."""
    try:
        if device.type != "cuda":
            devices.record_event(device).query()
            return True
        if devices.is_capturing(device):
            return False
        # Another thread's capture shows only on its stream, and this one is the usual.
        if (stream := torch.cuda.graph.default_capture_stream) is not None:
            with torch.cuda.stream(stream):
                if torch.cuda.is_current_stream_capturing():
                    return False
        return torch.cuda.current_stream(device).query()
    except RuntimeError:
        return False


def _allocate(size: int, device: torch.device) -> torch.Tensor:
    if device.type not in ("cuda", "xpu"):
        return torch.empty(size, dtype=torch.uint8, device="cpu")
    with torch.get_device_module(device).device(device):  # or it starts a context on device 0
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
