"""A deferred call keeps a copy of its arguments, in which numbers replace one-element tensors."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch

from asynclog.capture.flattening import flatten
from asynclog.capture.validation import check_step, plain_tensor
from asynclog.core.batch import Item
from asynclog.core.exact import Number
from asynclog.limits import MAX_NESTING
from asynclog.sinks.jsonl_rows import Decoder

_IMMUTABLE = (type(None), int, float, str, np.generic)
_BYTES_PER_CALL, _BYTES_PER_LEAF = 1000, 100  # roughly


class _Placeholder(NamedTuple):
    """Marks where a tensor was among a call's arguments."""

    position: int
    kind: type | None  # of the number; None for a tensor of several elements


class Arguments:
    """Holds a copy of a call's arguments. Raises TypeError or ValueError if it cannot copy them.

    The user's thread makes it, and removes `scalars` and `arrays` to send them to the worker. Once
    the worker has called `fill`, any thread may read it.
    """

    def __init__(self, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        self.scalars: dict[str, Any] = {}
        self.arrays: list[torch.Tensor] = []
        self.nbytes = _BYTES_PER_CALL
        self._numbers: dict[str, Number] = {}
        self._copy = _map_leaves((args, kwargs), self._copy_leaf)

    def fill(self, numbers: dict[str, Number], arrays: list[torch.Tensor]) -> None:
        """Take the numbers for `scalars`, and the host's copies of `arrays`."""
        self._numbers, self.arrays = numbers, arrays

    def get(self) -> Any:
        """Return the args and kwargs. They are new each time, as a tracker may change them."""
        return _map_leaves(self._copy, self._fill_leaf)

    def step_after(self, last_step: int) -> int:
        """Return the step of a call like `log(values, step)`. By default it follows `last_step`.

        Raises TypeError or ValueError if the call has something else in the place of a step.
        """
        args, kwargs = self._copy
        step = self._fill_leaf(kwargs.get("step", args[1] if len(args) > 1 else None))
        if isinstance(step, float) and step.is_integer():  # Lightning's, from a metric named "step"
            step = int(step)
        return last_step + bool(args or kwargs) if step is None else check_step(step, "step")

    def to_items(self, last_step: int, time: float) -> list[Item] | None:
        """Return the numbers and text of such a call, or None for a call of any other form."""
        args, kwargs = self.get()
        if not args and not kwargs:  # such as `save()`, which holds nothing to lose
            return []
        values = next((x for x in (*args, *kwargs.values()) if isinstance(x, Mapping)), None)
        with suppress(TypeError, ValueError):
            call, step = flatten(values, None), self.step_after(last_step)
            leaves = (x.reshape(-1).tolist() if hasattr(x, "reshape") else [x] for x in call.leaves)
            numbers = dict(zip(call.names, (x for leaf in leaves for x in leaf), strict=True))
            texts = {name: text for name, text in call.media.items() if isinstance(text, str)}
            row = {"step": step, "time": time, "values": numbers, "text": texts}
            return list(Decoder([]).to_items([row]))
        return None

    def _fill_leaf(self, leaf: object) -> object:
        if not isinstance(leaf, _Placeholder):
            return leaf
        at = leaf.position
        return self.arrays[at] if leaf.kind is None else leaf.kind(self._numbers[str(at)])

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
