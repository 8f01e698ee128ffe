"""Copies from the host to a GPU that do not wait for the work that is queued there.

Each result is an ordinary tensor of the current stream, as from `.to(device, non_blocking=True)`.
Unlike with that call, the source has been read on return: by the GPU itself, or into pinned memory
of our own, which is called staging.

A small tensor is copied on the current stream, and staged unless that stream is idle. A large one
is copied on a side stream, beside the GPU's work, and from there on the current stream into its
result. That second copy is short, and saves giving the result to `record_stream`. Such a tensor
would pile up on the device while the host runs ahead.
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
_NEVER_SHARED_OUT = 2**15  # elements: torch copies so many on one thread
_HUGE_BYTES = 2**30  # more is rather a dataset than a batch, and must not take its memory twice
_SIDE_STREAMS = 2  # for each GPU
_MOST_STAGED_BYTES = 256 * 2**20  # for each side stream


def upload(batch: Any, device: torch.device, map_tensors: Mapper = map_leaves) -> Any:
    """The batch on the device. `map_tensors` decides which of its tensors go there."""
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
    """A source for a non-blocking copy that the user cannot change under it."""
    if type(tensor) is not Tensor or tensor.layout is not torch.strided:
        # CUDA reads pageable memory before it returns. It may wait to, but the type is kept.
        return tensor.clone() if tensor.is_pinned() else tensor
    staged = torch.empty_like(tensor, pin_memory=True)  # torch reuses it only after the copy
    is_middling = tensor.numel() > _NEVER_SHARED_OUT and tensor.nbytes <= _ONE_THREAD_BYTES
    if is_middling and _has_the_bytes_of(tensor, staged):
        ctypes.memmove(staged.data_ptr(), tensor.data_ptr(), tensor.nbytes)
        return staged
    return staged.copy_(tensor)


def _has_the_bytes_of(tensor: Tensor, dense: Tensor) -> bool:
    """Whether copying its memory as it is into `dense` gives all that `copy_` would."""
    is_lazy = tensor.is_neg() or tensor.is_conj() or not tensor.data_ptr()
    return tensor.stride() == dense.stride() and not (is_lazy or tensor.requires_grad)


def _nbytes(tensors: list[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


@cache
def _side_streams(device: torch.device) -> Iterator["_SideStream"]:
    return cycle([_SideStream(device) for _ in range(_SIDE_STREAMS)])


class _SideStream:
    """It holds one batch in device memory, and starts on the next once that one has been taken.

    Any thread may use it: the order within the streams alone keeps values right.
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
        """False if the host is to wait for the GPU's own copy instead.

        From pinned memory to an idle stream, that is the quicker way. On a busy stream, it holds
        back a host that has staged all that it may.
        """
        if self._stream.query():
            self._staged_bytes = 0
            if all(tensor.is_pinned() for tensor in tensors):
                return False
        self._staged_bytes += _nbytes(tensors)
        return self._staged_bytes <= _MOST_STAGED_BYTES

    def _order(self, first: torch.Stream, then: torch.Stream) -> torch.Event:
        """Work that `then` gets from now on waits for all that `first` has been given."""
        event = torch.Event(self._device)
        event.record(first)
        event.wait(then)
        return event
