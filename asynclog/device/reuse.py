"""This module keeps a tensor's memory from being reused before the device has copied it.

torch gives freed memory straight back to the stream that allocated it. If we read on another
stream, the first stream's next tensor can overwrite the value. torch does not say which stream
allocated a tensor, so all memory that torch owns is protected, in one of two ways:

- A small storage is held until the value has arrived. That is cheap, and unlike the tensor, its
  storage keeps no autograd graph alive.
- Holding a large storage would raise peak memory, so it gets `record_stream` instead.
"""

import warnings
from contextlib import suppress
from functools import cache

import torch
from torch import Tensor, UntypedStorage

from asynclog.device import devices

MAX_HELD_BYTES = 4096


def storages_to_hold(tensors: tuple[Tensor, ...]) -> list[UntypedStorage]:
    """Return the small storages, which the caller must hold. Call `protect` on the large ones."""
    storages, previous = [], None
    for tensor in tensors:
        storage = tensor.untyped_storage()
        if storage is not previous:
            previous = storage
            if storage.nbytes() > MAX_HELD_BYTES:
                protect(tensor)
            # A storage that is not resizable borrows its memory, as the outputs of
            # `reduce-overhead` do. If we held it, the compiler would think it is still in use.
            elif storage.resizable():
                storages.append(storage)
    return storages


def protect(tensor: Tensor) -> None:
    """Make the allocator wait for the current stream's work before it reuses this memory."""
    device = tensor.device
    if device.type in ("cuda", "xpu"):
        if tensor.is_neg():  # torch would record a copy of it, and may corrupt the heap
            tensor = torch.empty(0, dtype=torch.uint8, device=device).set_(tensor.untyped_storage())
        ignore_needless_warning()
        with suppress(RuntimeError, TypeError):  # torch's allocator does not own the memory
            tensor.record_stream(devices.stream_finder(device)()[1])


@cache
def ignore_needless_warning() -> None:
    """The allocator cudaMallocAsync warns if the stream turns out to be the tensor's own."""
    message = "Called record_stream on tensor whose original creation stream matches"
    warnings.filterwarnings("ignore", message, module="asynclog.device")
