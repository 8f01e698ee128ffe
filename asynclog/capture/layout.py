"""A layout is all that calls of one form have in common: names, dtypes and devices.

It is worked out once. After that a call costs a dictionary look-up and its snapshot, and the
worker decodes any mixture of calls without Python work for each value.
"""

from collections.abc import Callable, Sequence
from operator import attrgetter, is_, itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from asynclog.capture import checks
from asynclog.capture.checks import is_backed
from asynclog.capture.devices import Event
from asynclog.capture.ring import DTYPES, LAP, Ring
from asynclog.names import WEIGHT_ID, Names

# One for each value of a call. `code` is an index into DTYPES, or one of the two below.
COLUMN = np.dtype([("name", np.uint16), ("code", np.uint8), ("unused", np.uint8)])
HOST_FLOAT = len(DTYPES)
HOST_INTEGER = HOST_FLOAT + 1

Leaves = tuple[Any, ...]
Shape = tuple[
    bytes, int
]  # all the worker needs of a layout: its columns, and how many are on devices
Pick = Callable[[Leaves], Leaves]

# A view of freed storage has its offset for an address. Real ones are nearly always far higher.
_LOWEST_UNSUSPICIOUS_ADDRESS = 2**40
_MAX_CACHED_COLUMNS = 200_000
_CACHE_ENTRY_COLUMNS = 4  # what a layout weighs apart from its columns

_data_ptr, _item = Tensor.data_ptr, Tensor.item
is_host: Callable[[Tensor], bool] = attrgetter("is_cpu")  # reading it at the call does not wait


class Unusual(Exception):
    """The values look like their layout's, but need the full check."""


class _DevicePart:
    """A call's tensors on one device."""

    def __init__(self, leaves: Leaves, indices: list[int], offset: int, ring: Ring) -> None:
        self._pick = _picker(indices)
        tensors = self._pick(leaves)
        self._write = ring.writer(tensors[0].device).write
        self._offset = offset
        self._expected = [(t.dtype, t.get_device(), t.numel(), False) for t in tensors]
        self._vector_size = tensors[0].numel()

    def copy(self, leaves: Leaves, position: int) -> Event | None:
        """Launch only on what is known to be safe: a bad address would end the user's training."""
        tensors = self._pick(leaves)
        try:
            found = [(t.dtype, t.get_device(), t.numel(), t.is_neg()) for t in tensors]
            addresses = list(map(_data_ptr, tensors))
        except RuntimeError:  # no storage
            raise Unusual from None
        if found != self._expected or (
            min(addresses) < _LOWEST_UNSUSPICIOUS_ADDRESS and not all(map(is_backed, tensors))
        ):
            raise Unusual
        if self._vector_size > 1:
            first, width = addresses[0], tensors[0].element_size()
            addresses[:1] = range(first, first + self._vector_size * width, width)
        return self._write(tensors, addresses, position % LAP + self._offset, position // LAP + 1)


class Layout:
    """Immutable. Its columns are: device tensors by device, host tensors, plain numbers."""

    def __init__(self, ids: list[int], leaves: Leaves, ring: Ring) -> None:
        self.size = len(ids)
        self.ids = frozenset(ids) - {WEIGHT_ID}
        first_size = len(ids) - len(leaves) + 1
        self._is_vector = first_size > 1
        own_ids = [ids[:first_size], *([name] for name in ids[first_size:])]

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
        for indices in on_device.values():
            if not self._is_vector:
                indices.sort(key=lambda index: DTYPES.index(leaves[index].dtype))
            self._parts.append(_DevicePart(leaves, indices, len(columns), ring))
            columns += [(n, DTYPES.index(leaves[i].dtype), 0) for i in indices for n in own_ids[i]]
        device_size = len(columns)
        for index in host_tensors + numbers:
            columns += [(name, _host_code(leaves[index]), 0) for name in own_ids[index]]
        self.shape: Shape = np.array(columns, COLUMN).tobytes(), device_size
        self._pick_host_tensors = _picker(host_tensors) if host_tensors else None
        self._host_types = [_item_type(leaves[index]) for index in host_tensors]
        self._pick_numbers = _picker(numbers) if numbers else None

    def snapshot(self, leaves: Leaves, position: int) -> tuple[Leaves, tuple[Event, ...]]:
        """Read the host values and start copying the others. Gives the former, and any events."""
        numbers: Leaves = ()
        events: tuple[Event, ...] = ()
        if self._pick_host_tensors:
            numbers = self._read(self._pick_host_tensors(leaves))
        if self._pick_numbers:
            numbers += self._pick_numbers(leaves)
        for part in self._parts:
            if (event := part.copy(leaves, position)) is not None:
                events += (event,)
        return numbers, events

    def _read(self, tensors: Leaves) -> Leaves:
        if self._is_vector:
            return tuple(tensors[0].tolist())
        try:
            if all(map(is_host, tensors)) and all(map(_data_ptr, tensors)):
                numbers = tuple(map(_item, tensors))
                if list(map(type, numbers)) == self._host_types:
                    return numbers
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

    def likely(self, value: Any, name: object, extra: Leaves) -> tuple[Layout, Leaves]:
        """The fast way: the layout of the last plain call with these names and types."""
        try:
            if type(value) is dict:
                leaves = (*value.values(), *extra)
                return self._cache[name, tuple(value), tuple(map(type, leaves))], leaves
            return self._cache[name, type(value), *map(type, extra)], (value, *extra)
        except (KeyError, TypeError):
            raise Unusual from None

    def checked(
        self, value: Any, name: object, extra: Leaves
    ) -> tuple[Layout, Leaves, dict[str, object]]:
        """The slow way, for any call. Also gives the wandb objects in it."""
        names, values, objects = checks.flatten(value, name)
        leaves = (*values, *extra)
        kinds = [(x.dtype, x.device) if isinstance(x, Tensor) else type(x) for x in leaves]
        form = len(values), *names, *kinds  # no key of `likely` starts with a number
        layout = self._cache.get(form)
        if layout is None:
            ids = self._names.ids(names) + [WEIGHT_ID] * len(extra)
            layout = self._remember(form, Layout(ids, leaves, self._ring))

        given = list(value.values()) if type(value) is dict else [value]
        is_plain = len(given) == len(values) and all(map(is_, given, values))
        if is_plain and not isinstance(name, list | tuple):
            types = tuple(map(type, leaves))
            self._remember(
                (name, tuple(value), types) if type(value) is dict else (name, *types), layout
            )
        return layout, leaves, objects

    def _remember(self, key: Leaves, layout: Layout) -> Layout:
        if key not in self._cache:
            self._cached_columns += layout.size + _CACHE_ENTRY_COLUMNS
        if self._cached_columns > _MAX_CACHED_COLUMNS:
            self._cache.clear()
            self._cached_columns = 0
        self._cache[key] = layout
        return layout


def _picker(indices: Sequence[int]) -> Pick:
    first, count = indices[0], len(indices)
    if list(indices) == list(range(first, first + count)):
        return itemgetter(slice(first, first + count))
    return itemgetter(*indices)


def _item_type(tensor: Tensor) -> type:
    return float if tensor.is_floating_point() else bool if tensor.dtype is torch.bool else int


def _host_code(leaf: Any) -> int:
    kind = _item_type(leaf) if isinstance(leaf, Tensor) else type(leaf)
    return HOST_INTEGER if issubclass(kind, checks.INTEGERS) else HOST_FLOAT
