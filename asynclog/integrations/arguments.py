"""Copies a call's arguments for later, when numbers replace their one-element tensors."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from asynclog.capture.validation import plain_tensor
from asynclog.core.exact import Number
from asynclog.limits import MAX_NESTING

_IMMUTABLE = (type(None), int, float, str, np.generic)
_BYTES_PER_LEAF = 100  # roughly


class _Placeholder(NamedTuple):
    """Marks where a tensor was among a call's arguments."""

    position: int
    kind: type | None  # of the number; None for a tensor of several elements


class Arguments:
    """Holds a copy of a call's arguments. Raises TypeError or ValueError if it cannot copy them."""

    def __init__(self, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        self.scalars: dict[str, Any] = {}
        self.arrays: list[torch.Tensor] = []
        self.nbytes = 0
        self._copy = _map_leaves((args, kwargs), self._copy_leaf)

    def filled(self, numbers: dict[str, Number], arrays: tuple[torch.Tensor, ...]) -> Any:
        def fill(leaf: object) -> object:
            if not isinstance(leaf, _Placeholder):
                return leaf
            at = leaf.position
            return arrays[at] if leaf.kind is None else leaf.kind(numbers[str(at)])

        return _map_leaves(self._copy, fill)

    def _copy_leaf(self, leaf: object) -> object:
        self.nbytes += _BYTES_PER_LEAF
        if isinstance(leaf, _IMMUTABLE):
            return leaf
        if isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject:
            self.nbytes += leaf.nbytes
            return leaf.copy()
        if not isinstance(leaf, torch.Tensor):
            raise TypeError(type(leaf))
        if leaf.numel() != 1:
            self.arrays.append(plain_tensor(leaf, "an argument"))
            return _Placeholder(len(self.arrays) - 1, None)
        self.scalars[str(index := len(self.scalars))] = leaf
        is_bool = leaf.dtype is torch.bool
        return _Placeholder(index, float if leaf.is_floating_point() else bool if is_bool else int)


def _map_leaves(value: Any, function: Callable[[Any], object], depth: int = 0) -> Any:
    """Always builds new, plain containers, as the caller may change its own after the call.

    `device.nested.map_leaves` would keep their types, and share some of them with the caller.
    """
    if depth <= MAX_NESTING:
        if isinstance(value, dict):
            return {key: _map_leaves(inner, function, depth + 1) for key, inner in value.items()}
        if type(value) in (list, tuple):
            return type(value)(_map_leaves(inner, function, depth + 1) for inner in value)
    return function(value)


def read_now(arguments: Any) -> Any:
    """Replaces one-element tensors with their numbers at once, by waiting for the device."""

    def read(leaf: object) -> object:
        return leaf.item() if isinstance(leaf, torch.Tensor) and leaf.numel() == 1 else leaf

    return _map_leaves(arguments, read)
