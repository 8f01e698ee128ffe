"""Pinned host memory: lent out, taken back, and never freed.

Torch's allocator cannot see a kernel's raw writes, so it could hand a freed buffer to somebody else
too early. And freeing one after a device has failed aborts the process, hiding the user's error.
"""

import ctypes
from collections import defaultdict, deque

import torch

_SMALLEST = 4096

_free: defaultdict[int, deque[torch.Tensor]] = defaultdict(deque)


def borrow(nbytes: int, device: torch.device) -> torch.Tensor:
    """At least `nbytes` bytes that `device` can write to."""
    size = max(_SMALLEST, 1 << (nbytes - 1).bit_length())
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


def _allocate(size: int, device: torch.device) -> torch.Tensor:
    if device.type not in ("cuda", "xpu"):
        return torch.empty(size, dtype=torch.uint8, device="cpu")
    with torch.get_device_module(device).device(device):  # or it starts a context on device 0
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
