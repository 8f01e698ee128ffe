"""This is a pool of pinned host memory. Only `release_spare` ever frees a buffer.

The garbage collector must never free one, for three reasons. Torch's allocator cannot see a
kernel's raw writes, so it could reuse the buffer too early. Freeing after a device has failed
aborts the process, which hides the user's error. Freeing during a CUDA graph capture breaks the
capture.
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
_MIN_BYTES = 4096
_NOT_WORTH_FREEING_BYTES = 4 * 2**20

_free: defaultdict[int, deque[torch.Tensor]] = defaultdict(deque)
_writers: set[torch.device] = set()  # the devices that have borrowed


def borrow(nbytes: int, device: torch.device) -> torch.Tensor:
    """Return a buffer of at least `nbytes` bytes that `device` can write to."""
    size = max(_MIN_BYTES, 1 << (nbytes - 1).bit_length())
    _writers.add(device)
    try:
        return _free[size].pop()
    except IndexError:
        with torch.inference_mode(False):
            buffer = _allocate(size, device)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(buffer))  # outlives even the interpreter
        return buffer


def give_back(buffer: torch.Tensor) -> None:
    """Return a buffer to the pool. No device may still be writing to it."""
    _free[buffer.numel()].append(buffer)


def release_spare() -> None:
    """Free the unused media buffers, unless freeing could block or break something.

    Call this on a user's thread: captures and queued work are not visible from other threads.
    """
    pools = {size: pool for size, pool in list(_free.items()) if size <= PIECE_BYTES}
    spare_bytes = sum(size * len(pool) for size, pool in pools.items())
    writers = list(_writers)
    if spare_bytes <= _NOT_WORTH_FREEING_BYTES or not all(map(_is_idle, writers)):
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


def _is_idle(device: torch.device) -> bool:
    """Tell whether the device works, captures no graph, and has no queued work to wait for."""
    try:
        if device.type != "cuda":
            devices.record_event(device).query()
            return True
        if devices.is_capturing(device):
            return False
        # Another thread's capture is visible only on its own stream, which is usually this one.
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
    with torch.get_device_module(device).device(device):  # else torch starts a context on device 0
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
