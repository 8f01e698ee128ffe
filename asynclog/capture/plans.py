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

from asynclog.capture import validation
from asynclog.capture.validation import PLAIN_TENSORS, is_backed
from asynclog.core.names import WEIGHT_ID, Names
from asynclog.device.devices import Event
from asynclog.device.ring import DTYPES, LAP, Ring
from asynclog.device.torch_private import tensor_guard

# One for each value of a call. `code` is an index into DTYPES, or one of the two below.
COLUMN = np.dtype([("name", np.uint16), ("code", np.uint8), ("unused", np.uint8)])
HOST_FLOAT = len(DTYPES)
HOST_INTEGER = HOST_FLOAT + 1

Leaves = tuple[Any, ...]
Shape = tuple[bytes, int]  # all that the worker needs: the columns, and how many are on devices
Pick = Callable[[Leaves], Leaves]
Taken = tuple[Leaves, tuple[Event, ...]]
Take = Callable[[Leaves, int], Taken]

# A view of freed storage has its offset for an address. Real ones are nearly always far higher.
_LOWEST_UNSUSPICIOUS_ADDRESS = 2**40
_FEW = 3  # tensors, which Python checks faster than code that is not in the cache
_MAX_CACHED_COLUMNS = 200_000
_CACHE_ENTRY_COLUMNS = 4  # what a layout weighs apart from its columns

_data_ptr, _item = Tensor.data_ptr, Tensor.item
is_host: Callable[[Tensor], bool] = attrgetter("is_cpu")  # reading it at the call does not wait


class Unusual(Exception):
    """The values are not what the layout is for, and need the full check."""


class CallPlan:
    """Immutable. Its columns are: device tensors by device, host tensors, plain numbers.

    `snapshot(leaves, position)` reads the host values and starts copying the others. It gives the
    former and any events to wait for, or raises Unusual.
    """

    def __init__(self, ids: list[int], leaves: Leaves, ring: Ring) -> None:
        self.size = len(ids)
        self.ids = frozenset(ids) - {WEIGHT_ID}
        first_size = len(ids) - len(leaves) + 1  # above 1, the first leaf is a vector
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
        parts: list[tuple[Pick, Take]] = []
        for indices in on_device.values():
            if first_size == 1:
                indices.sort(key=lambda index: DTYPES.index(leaves[index].dtype))
            pick = _picker(indices)
            parts.append((pick, _device_copier(pick(leaves), len(columns), ring)))
            columns += [(n, DTYPES.index(leaves[i].dtype), 0) for i in indices for n in own_ids[i]]
        device_size = len(columns)
        for indices, reader in ((host_tensors, _tensor_reader), (numbers, _number_reader)):
            if indices:
                pick = _picker(indices)
                parts.append((pick, reader(pick(leaves))))
                columns += [(n, _host_code(leaves[i]), 0) for i in indices for n in own_ids[i]]
        self.shape: Shape = np.array(columns, COLUMN).tobytes(), device_size
        in_order = len(parts) == 1 and all(map(is_, parts[0][0](leaves), leaves))
        self.snapshot = parts[0][1] if in_order else _in_parts(parts)


# These are closures, and few, because between two training steps their code falls out of the
# processor's caches: in a real loop every further function on the way costs microseconds.


def _device_copier(examples: Leaves, offset: int, ring: Ring) -> Take:
    size = sum(example.numel() for example in examples)
    write = ring.transfer(examples[0].device).prepare(size)
    quickly_alike = tensor_guard(examples) if len(examples) > _FEW else None
    expected = [(x.dtype, x.get_device(), x.numel()) for x in examples]
    vector_bytes = examples[0].nbytes if size > len(examples) else 0

    def copy(tensors: Leaves, position: int) -> Taken:
        """Launch only on what is known to be safe: a bad address would end the user's training."""
        try:
            if quickly_alike and quickly_alike(*tensors):
                addresses = list(map(_data_ptr, tensors))
                lowest = min(addresses)
            else:
                addresses, lowest = [], _LOWEST_UNSUSPICIOUS_ADDRESS
                for x in tensors:
                    if type(x) not in PLAIN_TENSORS or x.is_neg():
                        raise Unusual
                    if (x.dtype, x.get_device(), x.numel()) != expected[len(addresses)]:
                        raise Unusual
                    addresses.append(address := x.data_ptr())
                    if address < lowest:
                        lowest = address
        except RuntimeError:  # no storage
            raise Unusual from None
        if lowest < _LOWEST_UNSUSPICIOUS_ADDRESS and not all(map(is_backed, tensors)):
            raise Unusual
        if vector_bytes:
            first = addresses[0]
            addresses[:1] = range(first, first + vector_bytes, tensors[0].element_size())
        return (), write(tensors, addresses, position % LAP + offset, position // LAP + 1)

    return copy


def _tensor_reader(examples: Leaves) -> Take:
    if examples[0].numel() > 1:  # vectors always come the checked way
        return lambda tensors, _: (tuple(tensors[0].tolist()), ())
    types = list(map(_item_type, examples))
    quickly_alike = tensor_guard(examples)

    def read(tensors: Leaves, _: int) -> Taken:
        try:
            if quickly_alike and quickly_alike(*tensors):
                return tuple(map(_item, tensors)), ()
            for x in tensors:
                if type(x) not in PLAIN_TENSORS or not x.is_cpu or not x.data_ptr():
                    raise Unusual
            numbers = tuple(map(_item, tensors))
        except RuntimeError:
            raise Unusual from None
        if list(map(type, numbers)) != types:
            raise Unusual
        return numbers, ()

    return read


def _number_reader(examples: Leaves) -> Take:
    types = list(map(type, examples))

    def read(numbers: Leaves, _: int) -> Taken:
        if list(map(type, numbers)) != types:
            raise Unusual
        return numbers, ()

    return read


def _in_parts(parts: list[tuple[Pick, Take]]) -> Take:
    def take(leaves: Leaves, position: int) -> Taken:
        numbers: Leaves = ()
        events: tuple[Event, ...] = ()
        for pick, take_part in parts:
            more_numbers, more_events = take_part(pick(leaves), position)
            numbers += more_numbers
            events += more_events
        return numbers, events

    return take


class PlanCache:
    """The layouts of one logger. Used under the recorder's lock."""

    def __init__(self, names: Names, ring: Ring) -> None:
        # By the recorder's key for a call: the layout of the last such call that was plain.
        self.likely: dict[Leaves, CallPlan] = {}
        self._by_form: dict[Leaves, CallPlan] = {}
        self._names = names
        self._ring = ring
        self._cached_columns = 0

    def checked(
        self, key: Leaves, given: Leaves, value: Any, name: object, weight: Leaves
    ) -> tuple[CallPlan, Leaves, dict[str, object]]:
        """The slow way, for any call: its layout, its plain values, and its wandb objects."""
        names, values, objects = validation.flatten(value, name)
        leaves = (*values, *weight)
        layout = self.of(names, leaves, len(weight))
        is_plain = len(given) == len(leaves) and all(map(is_, given, leaves))
        if is_plain and not isinstance(name, list | tuple):
            self._remember(self.likely, key, layout)
        return layout, leaves, objects

    def of(self, names: list[str], leaves: Leaves, weights: int = 0) -> CallPlan:
        kinds = [(x.dtype, x.device) if isinstance(x, Tensor) else type(x) for x in leaves]
        form = weights, *names, *kinds
        layout = self._by_form.get(form)
        if layout is None:
            layout = CallPlan(self._names.ids(names) + [WEIGHT_ID] * weights, leaves, self._ring)
            self._remember(self._by_form, form, layout)
        return layout

    def _remember(self, cache: dict[Leaves, CallPlan], key: Leaves, layout: CallPlan) -> None:
        if key not in cache:
            self._cached_columns += layout.size + _CACHE_ENTRY_COLUMNS
        if self._cached_columns > _MAX_CACHED_COLUMNS:
            self.likely.clear()
            self._by_form.clear()
            self._cached_columns = 0
        cache[key] = layout


def _picker(indices: Sequence[int]) -> Pick:
    first, count = indices[0], len(indices)
    if list(indices) == list(range(first, first + count)):
        return itemgetter(slice(first, first + count))
    return itemgetter(*indices)


def _item_type(tensor: Tensor) -> type:
    return float if tensor.is_floating_point() else bool if tensor.dtype is torch.bool else int


def _host_code(leaf: Any) -> int:
    kind = _item_type(leaf) if isinstance(leaf, Tensor) else type(leaf)
    return HOST_INTEGER if issubclass(kind, validation.INTEGERS) else HOST_FLOAT
