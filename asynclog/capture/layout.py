"""A layout is all that calls of one form have in common: names, dtypes and devices.

It is worked out once. After that a call costs a dictionary look-up and its snapshot, and the
worker decodes any mixture of calls without Python work for each value.
"""

from collections.abc import Callable, Sequence
from operator import is_, itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from asynclog.capture import checks
from asynclog.capture.devices import Event
from asynclog.capture.ring import DTYPES, LAP, Ring
from asynclog.capture.writers import Writer
from asynclog.names import WEIGHT_ID, Names

# One for each value of a call. `code` is an index into DTYPES, or one of the two below.
COLUMN = np.dtype([("name", np.uint16), ("code", np.uint8), ("unused", np.uint8)])
HOST_FLOAT = len(DTYPES)
HOST_INTEGER = HOST_FLOAT + 1

Leaves = tuple[Any, ...]
Pick = Callable[[Leaves], Leaves]

# A view of freed storage has its offset for an address. Real ones are nearly always far higher.
_LOWEST_UNSUSPICIOUS_ADDRESS = 2**40
_MAX_CACHED_COLUMNS = 200_000
_CACHE_ENTRY_COLUMNS = 4  # what a layout weighs apart from its columns

_Parameter = torch.nn.Parameter
_data_ptr, _is_neg, _item, _numel = Tensor.data_ptr, Tensor.is_neg, Tensor.item, Tensor.numel


class Unusual(Exception):
    """The values look like their layout's, but need the full check."""


def is_host(tensor: Tensor) -> bool:
    """Whether reading the tensor at the call is free of waiting."""
    return tensor.is_cpu


class _DevicePart(NamedTuple):
    pick: Pick
    writer: Writer
    offset: int
    sizes: list[int]


class Layout:
    """Immutable. Its columns are: device tensors by device, host tensors, plain numbers."""

    def __init__(self, ids: list[int], leaves: Leaves, ring: Ring) -> None:
        self.size = len(ids)
        self.ids = frozenset(ids) - {WEIGHT_ID}
        self._vector_size = len(ids) - len(leaves) + 1  # above 1: the first leaf is a vector
        own_ids = [ids[: self._vector_size], *([name] for name in ids[self._vector_size :])]

        on_device: dict[torch.device, list[int]] = {}
        host_tensors, numbers = [], []
        for index, leaf in enumerate(leaves):
            if not isinstance(leaf, Tensor):
                numbers.append(index)
            elif is_host(leaf):
                host_tensors.append(index)
            else:
                on_device.setdefault(leaf.device, []).append(index)

        columns: list[tuple[int, int, int]] = []
        self._parts = []
        for device, indices in on_device.items():
            indices.sort(key=lambda i: (len(own_ids[i]) == 1, DTYPES.index(leaves[i].dtype)))
            sizes = [len(own_ids[index]) for index in indices]
            self._parts.append(
                _DevicePart(_picker(indices), ring.writer(device), len(columns), sizes)
            )
            columns += [(n, DTYPES.index(leaves[i].dtype), 0) for i in indices for n in own_ids[i]]
        self.device_size = len(columns)
        for index in host_tensors + numbers:
            columns += [(name, _host_code(leaves[index]), 0) for name in own_ids[index]]
        self.columns = np.array(columns, COLUMN).tobytes()
        self._pick_host_tensors = _picker(host_tensors) if host_tensors else None
        self._pick_numbers = _picker(numbers) if numbers else None

    def snapshot(self, leaves: Leaves, position: int) -> tuple[Leaves, tuple[Event, ...]]:
        """Read the host values and start copying the others. Gives the former, and any events."""
        numbers: Leaves = ()
        events: tuple[Event, ...] = ()
        if self._pick_host_tensors:
            numbers = self._read(self._pick_host_tensors(leaves))
        if self._pick_numbers:
            numbers += self._pick_numbers(leaves)
        for pick, writer, offset, sizes in self._parts:
            tensors = pick(leaves)
            addresses = _addresses(tensors, sizes)
            if sizes[0] > 1:
                width = tensors[0].element_size()
                addresses[:1] = range(addresses[0], addresses[0] + sizes[0] * width, width)
            event = writer.write(tensors, addresses, position % LAP + offset, position // LAP + 1)
            if event is not None:
                events += (event,)
        return numbers, events

    def _read(self, tensors: Leaves) -> Leaves:
        if self._vector_size > 1:
            return tuple(tensors[0].tolist())
        try:
            if all(map(_data_ptr, tensors)):
                return tuple(map(_item, tensors))
        except RuntimeError:
            pass
        raise Unusual


class Layouts:
    """Finds the layout of a call. Used under the recorder's lock."""

    def __init__(self, names: Names, ring: Ring) -> None:
        self._names = names
        self._ring = ring
        self._cache: dict[Leaves, Layout] = {}
        self._cached_columns = 0

    def known(self, value: Any, name: object, extra: Leaves) -> tuple[Layout, Leaves]:
        """The fast way, for a plain call of a form seen before. Else raises Unusual."""
        if type(value) is dict:
            keys, leaves = tuple(value), (*value.values(), *extra)
        else:
            keys, leaves = None, (value, *extra)
        try:
            return self._cache[_form(name, keys, leaves)], leaves
        except (KeyError, TypeError):
            raise Unusual from None

    def checked(
        self, value: Any, name: object, extra: Leaves
    ) -> tuple[Layout, Leaves, dict[str, object]]:
        """The slow way, for any call. Also gives the wandb objects in it."""
        names, values, objects = checks.flatten(value, name)
        leaves = (*values, *extra)
        form = _form((Layouts, len(values)), tuple(names), leaves)  # apart from the fast forms
        layout = self._cache.get(form)
        if layout is None:
            ids = self._names.ids(names) + [WEIGHT_ID] * len(extra)
            layout = self._remember(form, Layout(ids, leaves, self._ring))
        keys, given = (tuple(value), value.values()) if type(value) is dict else (None, [value])
        unchanged = len(given) == len(values) == len(names) and all(map(is_, given, values))
        if unchanged and not isinstance(name, list | tuple):
            self._remember(_form(name, keys, leaves), layout)
        return layout, leaves, objects

    def _remember(self, form: Leaves, layout: Layout) -> Layout:
        self._cached_columns += layout.size + _CACHE_ENTRY_COLUMNS
        if self._cached_columns > _MAX_CACHED_COLUMNS:
            self._cache.clear()
            self._cached_columns = 0
        self._cache[form] = layout
        return layout


def _form(name: object, keys: Leaves | None, leaves: Leaves) -> Leaves:
    form = [name, keys]
    for leaf in leaves:
        kind = type(leaf)
        if kind is Tensor or kind is _Parameter:
            form += (leaf.dtype, leaf.get_device())
        else:
            form.append(kind)
    return tuple(form)


def _addresses(tensors: Leaves, sizes: list[int]) -> list[int]:
    """The tensors' addresses, if each is safe to read: a bad one would end the user's training."""
    try:
        addresses = list(map(_data_ptr, tensors))
    except RuntimeError:
        raise Unusual from None
    if (
        list(map(_numel, tensors)) != sizes
        or any(map(_is_neg, tensors))
        or (
            min(addresses) < _LOWEST_UNSUSPICIOUS_ADDRESS
            and not all(map(checks.is_backed, tensors))
        )
    ):
        raise Unusual
    return addresses


def _picker(indices: Sequence[int]) -> Pick:
    first, count = indices[0], len(indices)
    if list(indices) == list(range(first, first + count)):
        return itemgetter(slice(first, first + count))
    return itemgetter(*indices)


def _host_code(leaf: Any) -> int:
    if isinstance(leaf, Tensor):
        return HOST_FLOAT if leaf.is_floating_point() else HOST_INTEGER
    return HOST_INTEGER if isinstance(leaf, checks.INTEGERS) else HOST_FLOAT
