"""Media on its way from the device: whole tensors, copied to the host in stream order."""

import torch

from asynclog.capture.media import Draft
from asynclog.core.media import Media
from asynclog.core.tasks import Task, TaskHandler
from asynclog.device import devices, pinned


class PendingMedia(Task):
    """Made by the user's thread, finished by the worker."""

    def __init__(self, name: str, step: int, time: float, draft: Draft, nbytes: int) -> None:
        self.nbytes = nbytes
        self._envelope = name, step, time
        self._finish = draft.finish
        in_use = {tensor.device for tensor in draft.tensors if not devices.is_host(tensor)}
        for device in in_use:
            devices.refuse_capture(device)
        self._copies = [_start_copy(tensor.detach()) for tensor in draft.tensors]
        self._events = list(map(devices.record_event, in_use))

    def has_arrived(self) -> bool:
        return all(event.query() for event in self._events)

    def run(self, worker: TaskHandler) -> None:
        content = self._finish(*(_unpin(copy, buffer) for copy, buffer in self._copies))
        worker.send_media(Media(*self._envelope, content, self.nbytes), self.position)


def _start_copy(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
    if devices.is_host(tensor):
        return tensor.clone(), None
    devices.protect_from_reuse((tensor,), tensor.device)
    buffer = pinned.borrow(tensor.nbytes, tensor.device)
    return _view_like(buffer, tensor).copy_(tensor, non_blocking=True), buffer


def _unpin(copy: torch.Tensor, buffer: torch.Tensor | None) -> torch.Tensor:
    if buffer is None:
        return copy
    # Through NumPy: torch would set its whole pool of threads to copying a large tensor. The spare
    # byte is for an empty tensor, as torch cannot view an empty array as another dtype.
    kept = torch.from_numpy(buffer.numpy()[: copy.nbytes + 1].copy())
    pinned.give_back(buffer)
    return _view_like(kept, copy)


def _view_like(memory: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    return memory[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
