"""`to_device` and `to_host` make a loop's own copies, without waiting for the GPU's other work."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from numbers import Number
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from asynclog.capture.torch_compile import uncompiled
from asynclog.capture.validation import PLAIN_TENSORS, plain_tensor
from asynclog.device.downloads import Download
from asynclog.device.nested import is_container, map_leaves
from asynclog.device.uploads import upload

Device = torch.device | str | int
T = TypeVar("T")


@uncompiled
def to_device(batch: T, device: Device) -> T:
    """Return the batch with each tensor on the device, ready for work on the current stream.

    Mappings, sequences, named tuples and dataclasses keep their types, and other things pass
    through. The source is read during the call, and may be changed afterwards. The call waits for
    the GPU's queued work only if that is hundreds of megabytes of batches behind. A container of
    your own that has no `__copy__` is rebuilt as `type(x)(items)`.
    """
    device = check_device(device)
    _check_batch_type(type(batch))  # type: ignore[arg-type]
    return upload(batch, device)


@uncompiled
def to_host(value: Any) -> "Pending":
    """Start to copy a tensor, or a structure of tensors, as it is now, and return at once."""
    if not isinstance(value, Tensor | Number) and not is_container(type(value)):
        raise TypeError(
            f"to_host takes a tensor, or a mapping or a sequence of tensors, not {value!r:.60}"
        )
    return Pending(value)


class Pending:
    """A copy on its way to the host, made by `to_host`. It may be dropped unread.

    Reading it waits for the work that was queued before `to_host`, and for none queued since.
    """

    __module__ = "asynclog"  # for pickles

    def __init__(self, value: Any) -> None:
        self._downloads: list[Download] = []
        self._structure = map_leaves(value, self._start)

    @uncompiled
    def done(self) -> bool:
        """Tell whether `item` and `result` would return without a wait."""
        return all(map(Download.has_arrived, self._downloads))

    @uncompiled
    def result(self) -> Any:
        """Return the same structure: one-element tensors as numbers, and others as CPU tensors."""
        return map_leaves(self._structure, Download.value, Download)

    def item(self) -> int | float:
        """Return the number that the tensor's own `item()` would have given at the call."""
        result = self.result()
        if isinstance(result, Tensor):
            what = f"a tensor of shape {tuple(result.shape)}"
        elif is_container(type(result)):
            what = f"a {type(result).__name__}"
        else:
            return result
        raise ValueError(f"item() gives one number, and to_host was given {what}: use result()")

    def __bool__(self) -> bool:
        raise TypeError("a Pending is neither true nor false: test its item(), or done()")

    def __reduce__(self) -> tuple[Callable[[Any], "Pending"], tuple[Any]]:
        return Pending, (self.result(),)

    def _start(self, tensor: Tensor) -> Download:
        is_plain = type(tensor) in PLAIN_TENSORS and tensor.layout is torch.strided
        if not is_plain or tensor.is_meta or tensor.is_nested:
            tensor = plain_tensor(tensor, "a value given to to_host")
        self._downloads.append(download := Download(tensor))
        return download


def check_device(device: Device) -> torch.device:
    if isinstance(device, bool) or not isinstance(device, Device):
        raise TypeError(f"device must be such as 'cuda' or a torch.device, not {device!r:.60}")
    return _existing_device(device)


@lru_cache(maxsize=64)
def _check_batch_type(kind: type) -> None:
    """Passing one of these through would only lead to a puzzling error later."""
    if issubclass(kind, DataLoader | Iterator):
        raise TypeError(
            f"to_device takes one batch, not a {kind.__name__}: use epoch.track(loader, device=...)"
        )
    if hasattr(kind, "to") and not issubclass(kind, Tensor) and not is_container(kind):
        raise TypeError(f"asynclog cannot find the tensors in a {kind.__name__}: use its own .to()")


@lru_cache(maxsize=64)
def _existing_device(name: Device) -> torch.device:
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise ValueError(f"{name!r:.60} is no device: {error}") from None
    if device.type == "cuda" and (device.index or 0) >= (count := torch.cuda.device_count()):
        raise ValueError(f"there is no device '{device}': torch sees {count} CUDA devices")
    return device
