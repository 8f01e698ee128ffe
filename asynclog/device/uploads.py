"""`upload` copies tensors to a GPU without waiting for the work that is queued there.

Each result is an ordinary tensor of the current stream, as from `.to(device, non_blocking=True)`.
Unlike that call, `upload` has read the source when it returns. Either the GPU has read it, or it
was staged: copied into pinned memory of our own.

A small tensor is copied on the current stream, and is staged unless that stream is idle. A large
tensor is copied on a side stream, in parallel with the GPU's work, and then cloned on the current
stream. The clone is quick, and avoids `record_stream`, with which tensors would pile up on the
device while the host runs ahead.
"""

import ctypes
from collections.abc import Iterator
from functools import cache
from itertools import cycle
from typing import Any

import torch
from torch import Tensor

from asynclog.device import devices
from asynclog.device.nested import Mapper, map_leaves
from asynclog.device.torch_private import current_device

_SMALL_BYTES = 2**20  # up to here, a side stream costs the host more than it saves
# Up to here, one thread stages a tensor, and CUDA's own copy from pageable memory is as quick.
# Waking torch's other threads for such a copy slows a CPU-bound loop by about a tenth.
_ONE_THREAD_BYTES = 16 * 2**20
_ONE_THREAD_ELEMENTS = 2**15  # torch copies up to this many on one thread
_HUGE_BYTES = 2**30  # more than this is probably a dataset, and must not need its memory twice
_SIDE_STREAMS = 2  # for each GPU
_MAX_STAGED_BYTES = 256 * 2**20  # for each side stream


def upload(batch: Any, device: torch.device, map_tensors: Mapper = map_leaves) -> Any:
    """Return the batch on the device. `map_tensors` decides which of its tensors go there."""
    if device.type != "cuda":
        return map_tensors(batch, lambda tensor: tensor.to(device))
    if device.index in (None, index := current_device()):
        return _upload_to_current_gpu(batch, torch.device("cuda", index), map_tensors)
    with torch.cuda.device(device):  # or pinning memory could start a context on another GPU
        return _upload_to_current_gpu(batch, device, map_tensors)


def _upload_to_current_gpu(batch: Any, device: torch.device, map_tensors: Mapper) -> Any:
    stream_id, current = devices.stream_finder(device)()
    if stream_id:  # no graph can capture the default stream
        devices.refuse_capture(
            device,
            "cannot upload a batch during a CUDA graph capture, as a replay would not read the "
            "next one: upload it before each replay(), and copy_ it into the graph's input",
        )
    is_idle = current.query()  # as in a CPU-bound loop, where staging would only cost time
    small_bytes = _ONE_THREAD_BYTES if is_idle else _SMALL_BYTES
    large: list[Tensor] = []

    def move_if_small(tensor: Tensor) -> Tensor:
        if not tensor.is_cpu:
            return tensor.to(device)
        if tensor.layout is torch.strided and tensor.nbytes > small_bytes:
            large.append(tensor)
            return tensor
        return (tensor if is_idle else _stage(tensor)).to(device, non_blocking=True)

    batch = map_tensors(batch, move_if_small)
    if is_idle:
        devices.record_event(device).synchronize()
    if not large:
        return batch
    if _nbytes(large) > _HUGE_BYTES:
        return map_tensors(batch, lambda tensor: tensor.to(device))
    moved = iter(next(_side_streams(device)).upload(large, current))
    return map_tensors(batch, lambda tensor: next(moved) if tensor.is_cpu else tensor)


def _stage(tensor: Tensor) -> Tensor:
    """Return a source for a non-blocking copy that the user cannot change during the copy."""
    if type(tensor) is not Tensor or tensor.layout is not torch.strided:
        # CUDA reads pageable memory before it returns. That may block, but it keeps the type.
        return tensor.clone() if tensor.is_pinned() else tensor
    staged = torch.empty_like(tensor, pin_memory=True)  # torch reuses it only after the copy
    is_medium = tensor.numel() > _ONE_THREAD_ELEMENTS and tensor.nbytes <= _ONE_THREAD_BYTES
    if is_medium and _can_copy_raw_bytes(tensor, staged):
        ctypes.memmove(staged.data_ptr(), tensor.data_ptr(), tensor.nbytes)
        return staged
    return staged.copy_(tensor)


def _can_copy_raw_bytes(tensor: Tensor, dense: Tensor) -> bool:
    """Tell whether a raw memory copy into `dense` gives the same result as `copy_`."""
    is_lazy = tensor.is_neg() or tensor.is_conj() or not tensor.data_ptr()
    return tensor.stride() == dense.stride() and not (is_lazy or tensor.requires_grad)


def _nbytes(tensors: list[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


@cache
def _side_streams(device: torch.device) -> Iterator["_SideStream"]:
    return cycle([_SideStream(device) for _ in range(_SIDE_STREAMS)])


class _SideStream:
    """A side stream holds one batch on the device, and copies the next after that one is cloned.

    Any thread may use it: stream order alone keeps the values right.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._staged_bytes = 0  # since the stream was last idle

    def upload(self, tensors: list[Tensor], current: torch.Stream) -> list[Tensor]:
        is_staged = self._reserve_staging(tensors)
        with torch.cuda.stream(self._stream):
            sources = map(_stage, tensors) if is_staged else tensors
            copies = [source.to(self._device, non_blocking=True) for source in sources]
        copied = self._order(self._stream, current)
        results = [copy.clone() for copy in copies]
        # The side stream gets the copies' memory back, and must not reuse it before the clones.
        self._order(current, self._stream)
        if not is_staged:
            copied.synchronize()
            self._staged_bytes = 0
        return results

    def _reserve_staging(self, tensors: list[Tensor]) -> bool:
        """Return False if the host should not stage, and should wait for the GPU's copy instead.

        Waiting is quicker for pinned memory and an idle stream. On a busy stream, waiting slows
        down a host that has reached the limit of staged bytes.
        """
        if self._stream.query():
            self._staged_bytes = 0
            if all(tensor.is_pinned() for tensor in tensors):
                return False
        self._staged_bytes += _nbytes(tensors)
        return self._staged_bytes <= _MAX_STAGED_BYTES

    def _order(self, first: torch.Stream, then: torch.Stream) -> torch.Event:
        """Make future work on `then` wait for all work that is now queued on `first`."""
        event = torch.Event(self._device)
        event.record(first)
        event.wait(then)
        return event
