"""The kinds of call that wait for a GPU: how to know each, and its cure."""

from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any

import torch


class Kind(Enum):
    """The value names the kind in its first sentence, and then gives the cure."""

    READ = (
        "Reads a value back. Give the tensor itself to logger.log() or epoch.add(), "
        "and read the summary after the loop."
    )
    PRINT = (
        "Formats a tensor. Log it, and let epoch.track() or the Console sink show it, "
        "or print logger.latest."
    )
    BRANCH = (
        "Branches on a tensor. Use torch.where(), or test logger.latest, which is up to a second "
        "old. The logger already watches for NaN."
    )
    SHAPE = (
        "The result's shape depends on the data. Keep it fixed: multiply by a mask, "
        "use torch.where(), or pass the size."
    )
    UPLOAD = (
        "A blocking copy. Use pin_memory=True and .to(device, non_blocking=True), "
        "or make the tensor on the device once, before the loop."
    )
    SYNCHRONIZE = (
        "Waits on purpose. To time a block, use logger.timer(); to order streams, "
        "stream.wait_stream()."
    )
    SETUP = "Moves, loads or saves a model, which is harmless outside the loop."
    OTHER = (
        "Waits somewhere inside. Look for an option that turns off a check, "
        "or make the call less often."
    )


_ALWAYS = {
    name: kind
    for kind, names in {
        Kind.READ: "item tolist cpu numpy __array__ __float__ __int__ __index__ __complex__",
        Kind.PRINT: "__repr__ __format__",
        Kind.BRANCH: "__bool__ __contains__ is_nonzero equal allclose",
        Kind.SHAPE: "nonzero argwhere masked_select unique unique_consecutive bincount",
        Kind.SYNCHRONIZE: "synchronize",
    }.items()
    for name in names.split()
}


def kind_of(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Kind | None:
    """Why this call to torch would wait if its tensors were on a GPU. None if it would not."""
    match name, args:
        case "to" | "cuda", [tensor, *rest] if _is_blocking_move(name, rest, kwargs):
            return Kind.READ if tensor.is_cuda else Kind.UPLOAD
        case "copy_", [target, torch.Tensor() as source, *_] if target.is_cuda != source.is_cuda:
            return Kind.UPLOAD if target.is_cuda else Kind.READ
        case "tensor" | "as_tensor" | "asarray", [data, *_] if kwargs.get("device") is not None:
            return None if isinstance(data, torch.Tensor) else Kind.UPLOAD
        case "new_tensor", [_, data] if not isinstance(data, torch.Tensor):
            return Kind.UPLOAD
        case "__setitem__", [_, index, int() | float()] if _kind_of_index(index) is Kind.SHAPE:
            return None  # torch turns it into masked_fill_
        case "__getitem__" | "__setitem__", [_, index, *_]:
            return _kind_of_index(index)
        case "where" | "one_hot", [_] if not kwargs:
            return Kind.SHAPE
        case "repeat_interleave", [_, torch.Tensor(), *_] if "output_size" not in kwargs:
            return Kind.SHAPE
    return _ALWAYS.get(name)


def _is_blocking_move(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    if kwargs.get("non_blocking") or any(arg is True for arg in args):
        return False
    device = args[0] if args else kwargs.get("device")
    return name == "cuda" or isinstance(device, str | int | torch.device)


def _kind_of_index(index: object) -> Kind | None:
    for part in index if isinstance(index, tuple) else (index,):
        if isinstance(part, list):
            return Kind.UPLOAD
        if isinstance(part, torch.Tensor):
            if part.dtype == torch.bool:
                return Kind.SHAPE
            if part.ndim == 0:
                return Kind.READ
    return None
