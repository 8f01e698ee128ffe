"""Following a call plan: check that the leaves still fit it, read those on the host, and start
copying those on devices into the ring.

This is the hot path, and is flat on purpose. A training step pushes it out of the processor's
caches, so in a real loop each further function on the way costs far more than it does alone.
"""

from collections.abc import Callable, Sequence
from itertools import chain
from operator import itemgetter

from torch import Tensor

from asynclog.capture.plans import (
    CallPlan,
    DeviceGroup,
    Group,
    HostTensorGroup,
    Leaves,
    NumberGroup,
)
from asynclog.capture.validation import PLAIN_TENSORS, is_backed
from asynclog.device.devices import Event
from asynclog.device.ring import LAP, Ring
from asynclog.device.torch_private import tensor_guard

# The values that were read on the host, and any events that the device's copies end with.
Snapshot = tuple[Leaves, tuple[Event, ...]]
# Takes a call's leaves and its position. Raises PlanMismatch.
TakeSnapshot = Callable[[Leaves, int], Snapshot]

# A view of freed storage has its offset for an address. Real ones are nearly always far higher.
_LOWEST_UNSUSPICIOUS_ADDRESS = 2**40
_FEW = 3  # Python checks this many tensors faster than torch's guard does from a cold cache

_data_ptr, _item = Tensor.data_ptr, Tensor.item


class PlanMismatch(Exception):
    """The leaves are not what the plan is for, and need the full check."""


def snapshot_function(plan: CallPlan, examples: Leaves, ring: Ring) -> TakeSnapshot:
    """`examples` are the leaves that the plan was made from. They are not kept."""
    pickers = [_picker(group.leaves) for group in plan.groups]
    functions = [
        _reader(group, pick(examples), ring).take
        for group, pick in zip(plan.groups, pickers, strict=True)
    ]
    if len(plan.groups) == 1 and plan.groups[0].leaves == tuple(range(len(examples))):
        return functions[0]
    return _SeveralGroups(list(zip(pickers, functions, strict=True))).take


class _DeviceTensors:
    __slots__ = ("_copy", "_expected", "_guard", "_has_vectors", "_offset")

    def __init__(self, group: DeviceGroup, examples: Leaves, ring: Ring) -> None:
        self._copy = ring.transfer(group.device).prepare(sum(group.sizes))
        self._offset = group.offset
        self._guard = tensor_guard(examples) if len(examples) > _FEW else None
        index = examples[0].get_device()
        self._expected = [(t, index, n) for t, n in zip(group.dtypes, group.sizes, strict=True)]
        self._has_vectors = max(group.sizes) > 1

    def take(self, tensors: Leaves, position: int) -> Snapshot:
        """Launch only on what is known to be safe: a bad address would end the user's training."""
        try:
            if self._guard and self._guard(*tensors):
                addresses = list(map(_data_ptr, tensors))
                lowest = min(addresses)
            else:
                addresses, lowest = [], _LOWEST_UNSUSPICIOUS_ADDRESS
                for x in tensors:
                    if type(x) not in PLAIN_TENSORS or x.is_neg():
                        raise PlanMismatch
                    if (x.dtype, x.get_device(), x.numel()) != self._expected[len(addresses)]:
                        raise PlanMismatch
                    addresses.append(address := x.data_ptr())
                    if address < lowest:
                        lowest = address
        except RuntimeError:  # no storage
            raise PlanMismatch from None
        if lowest < _LOWEST_UNSUSPICIOUS_ADDRESS and not all(map(is_backed, tensors)):
            raise PlanMismatch
        if self._has_vectors:
            addresses = _element_addresses(tensors)
        cell, stamp = position % LAP + self._offset, position // LAP + 1
        return (), self._copy(tensors, addresses, cell, stamp)


class _HostTensors:
    __slots__ = ("_guard", "_types")

    def __init__(self, group: HostTensorGroup, examples: Leaves) -> None:
        self._types = list(group.types)
        self._guard = tensor_guard(examples)

    def take(self, tensors: Leaves, position: int) -> Snapshot:
        try:
            if self._guard and self._guard(*tensors):
                return tuple(map(_item, tensors)), ()
            for x in tensors:
                if type(x) not in PLAIN_TENSORS or not x.is_cpu or not x.data_ptr():
                    raise PlanMismatch
            numbers = tuple(map(_item, tensors))
        except RuntimeError:
            raise PlanMismatch from None
        if list(map(type, numbers)) != self._types:
            raise PlanMismatch
        return numbers, ()


class _HostVectors:
    def take(self, tensors: Leaves, position: int) -> Snapshot:
        """It checks nothing, as a call with a vector always goes through the full check."""
        numbers: list[object] = []
        for x in tensors:
            numbers += x.flatten().tolist()
        return tuple(numbers), ()


class _Numbers:
    __slots__ = ("_types",)

    def __init__(self, group: NumberGroup) -> None:
        self._types = list(group.types)

    def take(self, numbers: Leaves, position: int) -> Snapshot:
        if list(map(type, numbers)) != self._types:
            raise PlanMismatch
        return numbers, ()


class _SeveralGroups:
    __slots__ = ("_groups",)

    def __init__(self, groups: list[tuple[Callable[[Leaves], Leaves], TakeSnapshot]]) -> None:
        self._groups = groups

    def take(self, leaves: Leaves, position: int) -> Snapshot:
        numbers: Leaves = ()
        events: tuple[Event, ...] = ()
        for pick, take_group in self._groups:
            more_numbers, more_events = take_group(pick(leaves), position)
            numbers += more_numbers
            events += more_events
        return numbers, events


def _reader(
    group: Group, examples: Leaves, ring: Ring
) -> _DeviceTensors | _HostTensors | _HostVectors | _Numbers:
    if isinstance(group, DeviceGroup):
        return _DeviceTensors(group, examples, ring)
    if isinstance(group, HostTensorGroup):
        return _HostVectors() if group.has_vectors else _HostTensors(group, examples)
    return _Numbers(group)


def _element_addresses(tensors: Leaves) -> list[int]:
    """The full check has made each vector contiguous."""
    each = (range(x.data_ptr(), x.data_ptr() + x.nbytes, x.element_size()) for x in tensors)
    return list(chain.from_iterable(each))


def _picker(indices: Sequence[int]) -> Callable[[Leaves], Leaves]:
    first, count = indices[0], len(indices)
    if list(indices) == list(range(first, first + count)):
        return itemgetter(slice(first, first + count))
    return itemgetter(*indices)
