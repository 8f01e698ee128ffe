"""Tensors are copied to the host here, without waiting.

`HostCopy` copies a whole tensor, for media and watches. A `Download` is for `to_host`: the user's
own code reads it, so it has an event of its own.
"""

from collections import defaultdict, deque
from typing import Any

from torch import Tensor

from asynclog.core.locks import reentrant_lock
from asynclog.device import devices, events, pinned, reuse
from asynclog.device.host_copy import HostCopy

# Each download stays here until it has arrived, even if the user drops it, so that its pinned
# memory is not reused too soon.
_under_way: deque["Download"] = deque()
_spare_slots: defaultdict[object, list[events.Slot]] = defaultdict(list)
_lock = reentrant_lock()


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
            while _under_way and _under_way[0].has_arrived():
                _under_way.popleft()
        self._copy = _OneElement(tensor) if is_number else _WholeTensor(tensor)
        self._copy.event.record(stream)
        _under_way.append(self)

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
            self._slot = events.Slot(memory[: tensor.nbytes], tensor)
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
