"""Keeping a tensor's memory from being reused before the device has read it for us.

torch gives freed memory straight back to the stream that allocated it. If that is not the stream on
which we read, its next tensor can overwrite the value. Nothing tells which stream it was, so all
of torch's own memory is protected, in one of two ways:

- A small storage is held until the value has arrived. That is cheap, and unlike the tensor, its
  storage keeps no autograd graph alive.
- Holding a large one would raise the peak of memory, so the allocator is told of our stream.
"""

import warnings
from contextlib import suppress
from functools import cache

import torch
from torch import Tensor, UntypedStorage

from asynclog.device import devices

MOST_HELD_BYTES = 4096


def storages_to_hold(tensors: tuple[Tensor, ...]) -> list[UntypedStorage]:
    """The other tensors are protected here."""
    storages, previous = [], None
    for tensor in tensors:
        storage = tensor.untyped_storage()
        if storage is not previous:
            previous = storage
            if storage.nbytes() > MOST_HELD_BYTES:
                protect(tensor)
            # Others borrow their memory, as the outputs of `reduce-overhead` do. If those were
            # held, the compiler would take them to be still in use.
            elif storage.resizable():
                storages.append(storage)
    return storages


def protect(tensor: Tensor) -> None:
    """Once freed, its memory will wait for what the current stream has been given by then."""
    device = tensor.device
    if device.type in ("cuda", "xpu"):
        if tensor.is_neg():  # torch would record a copy of it, and may corrupt the heap
            tensor = torch.empty(0, dtype=torch.uint8, device=device).set_(tensor.untyped_storage())
        ignore_needless_warning()
        with suppress(RuntimeError, TypeError):  # the memory is not torch's, or not its own
            tensor.record_stream(devices.stream_finder(device)()[1])


@cache
def ignore_needless_warning() -> None:
    """The allocator cudaMallocAsync warns if the stream turns out to be the tensor's own."""
    message = "Called record_stream on tensor whose original creation stream matches"
    warnings.filterwarnings("ignore", message, module="asynclog.device")
