"""Tensors are copied to the host here, without waiting.

`HostCopy` copies a whole tensor, for media and watches. A `Download` is for `to_host`: the user's
own code reads it, so it has an event of its own.
"""

import ctypes
from collections import defaultdict, deque
from typing import Any

import numpy as np
import torch
from torch import Tensor

from asynclog.core.locks import reentrant_lock
from asynclog.device import devices, driver, pinned, reuse, transfers

# Each download stays here until it has arrived, even if the user drops it, so that its pinned
# memory is not reused too soon.
_in_flight: deque["Download"] = deque()
_spare_slots: defaultdict[object, list[transfers.Slot]] = defaultdict(list)
_lock = reentrant_lock()


class HostCopy:
    """This copies a tensor's current value to pinned buffers, in pieces if the tensor is large.

    `is_private` means that the user cannot change the tensor, so a CPU tensor needs no copy.
    """

    def __init__(self, tensor: torch.Tensor, is_private: bool) -> None:
        self._pieces: list[tuple[torch.Tensor, int]] = []  # a buffer, and how many bytes it holds
        if devices.is_host(tensor):
            self._tensor = tensor if is_private else tensor.clone()
            return
        reuse.protect(tensor)
        self._tensor = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        per_piece = pinned.PIECE_BYTES // tensor.element_size()
        is_large = tensor.numel() > per_piece
        for piece in tensor.reshape(-1).split(per_piece) if is_large else [tensor]:
            buffer = pinned.borrow(piece.nbytes, tensor.device)
            self._pieces.append((buffer, piece.nbytes))
            _view_like(buffer, piece).copy_(piece, non_blocking=True)

    def take(self) -> torch.Tensor:
        """Return the copy, and give the buffers back. The device must have finished copying."""
        if not self._pieces:
            return self._tensor
        # NumPy joins them, because torch would use its whole thread pool for a large tensor. The
        # spare byte is for an empty tensor, as torch cannot view an empty array as another dtype.
        parts = (buffer.numpy()[:nbytes] for buffer, nbytes in self._pieces)
        joined = np.concatenate([*parts, np.zeros(1, np.uint8)])
        tensor = _view_like(torch.from_numpy(joined), self._tensor)
        self._tensor, self._pieces, pieces = tensor, [], self._pieces
        for buffer, _ in pieces:
            pinned.give_back(buffer)
        return tensor


def _view_like(memory: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    return memory[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)


class DriverCopy:
    """This copies bytes from an NVIDIA GPU, in a tenth of the host's time that `HostCopy` takes.

    The memory must belong to the stream, as nothing protects it from reuse on another.
    """

    def __init__(self, module: driver.Module, address: int, nbytes: int, stream: int) -> None:
        self._buffer = pinned.borrow(nbytes, module.device)
        self._address, self._nbytes = self._buffer.data_ptr(), nbytes
        arguments = map(ctypes.c_void_p, (self._address, address, nbytes, stream))
        module.call("cuMemcpyDtoHAsync_v2", *arguments)

    def take(self) -> bytes:
        """Call this once, when the device has finished copying."""
        copy = ctypes.string_at(self._address, self._nbytes)
        pinned.give_back(self._buffer)
        return copy


class Download:
    """A download copies a tensor's current value. Any thread may read it, even after Ctrl-C."""

    _copy: "_OneElement | _WholeTensor | None" = None  # until the value is taken from it
    _value: Any = None

    def __init__(self, tensor: Tensor) -> None:
        tensor = tensor.detach() if tensor.requires_grad else tensor
        is_number = tensor.numel() == 1
        if devices.is_host(tensor):
            self._value = tensor.item() if is_number else tensor.clone()
            return
        stream_id, stream = devices.stream_finder(device := tensor.device)()
        if stream_id:  # no graph can capture the default stream
            devices.refuse_capture(
                device,
                "cannot use to_host during a CUDA graph capture, as a replay would not run the "
                "call again: give it the graph's output after each replay()",
            )
        with _lock:
            while _in_flight and _in_flight[0].has_arrived():
                _in_flight.popleft()
        self._copy = _OneElement(tensor) if is_number else _WholeTensor(tensor)
        self._copy.event.record(stream)
        _in_flight.append(self)

    def has_arrived(self) -> bool:
        if self._copy is not None:
            with _lock:
                if (copy := self._copy) is not None and copy.event.query():
                    self._value, self._copy = copy.take(), None
                    copy.release()
        return self._copy is None

    def value(self) -> Any:
        while not self.has_arrived():
            if (copy := self._copy) is not None:
                copy.event.synchronize()
        return self._value


class _OneElement:
    """A single number is copied through a `Slot`, which is much quicker than a `HostCopy`."""

    def __init__(self, tensor: Tensor) -> None:
        self._spare = _spare_slots[tensor.device, tensor.dtype, tensor.ndim]
        try:
            self._slot = self._spare.pop()
        except IndexError:
            memory = pinned.borrow(tensor.nbytes, tensor.device)
            self._slot = transfers.Slot(memory[: tensor.nbytes], tensor)
        self._held = reuse.storages_to_hold((tensor,))
        self._slot.target.copy_(tensor, True)
        self.event = self._slot.event

    def take(self) -> Any:
        return self._slot.target.item()

    def release(self) -> None:
        self._spare.append(self._slot)


class _WholeTensor(HostCopy):
    def __init__(self, tensor: Tensor) -> None:
        super().__init__(tensor, is_private=False)
        self.event = devices.new_event(tensor.device)

    def release(self) -> None:
        """`take` has already given the buffers back."""
