"""A snapshot function checks that a call's leaves still fit its plan. It reads the leaves on the
host, and starts copying those on devices into the ring.

This is the hot path, and is flat on purpose. A training step pushes it out of the processor's
caches, so in a real loop each extra function call costs far more than in a microbenchmark.
"""

from collections.abc import Callable, Sequence
from itertools import chain
from operator import itemgetter

import torch
from torch import Tensor

from asynclog.capture.plans import (
    CallPlan,
    DeviceGroup,
    Group,
    HostTensorGroup,
    Leaves,
    NumberGroup,
)
from asynclog.capture.validation import LOWEST_USUAL_ADDRESS, PLAIN_TENSORS, is_backed
from asynclog.device.kernel import CELL_BYTES
from asynclog.device.ring import LAP, Copies, Ring
from asynclog.device.torch_private import (
    count_dispatch_modes,
    current_device,
    raw_stream,
    tensor_guard,
    without_dispatch_modes,
)
from asynclog.device.transfers import layout_of

# Takes a call's leaves and its position, and a list to which it adds the copies that it starts.
# Returns the values that were read on the host. Raises PlanMismatch.
TakeSnapshot = Callable[[Leaves, int, Copies], Leaves]

_MAX_STORED_SINGLY = 64  # addresses. For so few, `struct` takes longer to warm up than it saves
_MISSES_PER_GUARD = 64  # then the guard is rebuilt, as the first call may have been unusual

_data_ptr, _item = Tensor.data_ptr, Tensor.item
_is_capturing = torch.cuda.is_current_stream_capturing


class PlanMismatch(Exception):
    """The leaves are not what the plan is for, and need the full check."""


def snapshot_function(plan: CallPlan, examples: Leaves, ring: Ring) -> TakeSnapshot:
    """`examples` are the leaves that the plan was made from. They are not kept."""
    pickers = [_picker(group.leaves) for group in plan.groups]
    functions = [
        _reader(group, pick(examples), ring)
        for group, pick in zip(plan.groups, pickers, strict=True)
    ]
    if len(plan.groups) == 1 and plan.groups[0].leaves == tuple(range(len(examples))):
        return functions[0]
    return _SeveralGroups(list(zip(pickers, functions, strict=True))).take


class _DeviceTensors:
    __slots__ = (
        "_base",
        "_copy",
        "_dtype",
        "_expected",
        "_guard",
        "_has_vectors",
        "_index",
        "_is_only_device",
        "_is_scalar",
        "_misses",
        "_ndim",
        "_offset",
        "_spare",
    )

    def __init__(self, group: DeviceGroup, examples: Leaves, ring: Ring) -> None:
        copier, first = ring.transfer(group.device).prepare(group.layout), examples[0]
        self._copy, self._offset = copier.copy, group.offset
        self._spare, self._base = copier.one_launch.spare, copier.one_launch.direct.ring
        self._is_only_device = torch.cuda.device_count() <= 1
        self._dtype, self._index, self._ndim = first.dtype, first.get_device(), first.ndim
        self._expected = [(dtype, self._index, shape) for dtype, shape in group.layout]
        self._has_vectors = any(shape.numel() > 1 for _, shape in group.layout)
        self._is_scalar = len(examples) == 1 and not self._has_vectors
        if not self._is_scalar:
            self._guard, self._misses = tensor_guard(examples), 0

    def take(self, tensors: Leaves, position: int, copies: Copies) -> Leaves:
        """Launch only on what is known to be safe: a bad address would end the user's training."""
        try:
            if self._is_scalar:  # quicker than the guard
                (x,) = tensors
                if type(x) not in PLAIN_TENSORS or x.is_neg() or x.dtype is not self._dtype:
                    raise PlanMismatch
                if x.get_device() != self._index or x.ndim != self._ndim:
                    raise PlanMismatch
                if self._ndim and x.numel() != 1:
                    raise PlanMismatch
                addresses = [x.data_ptr()]
            else:
                if not self._guard(*tensors):
                    self._check_each(tensors)
                addresses = [*map(_data_ptr, tensors)]
        except RuntimeError:  # no storage
            raise PlanMismatch from None
        for address in addresses:  # quicker than `min`
            if address < LOWEST_USUAL_ADDRESS:
                if not all(map(is_backed, tensors)):
                    raise PlanMismatch
                break
        if self._has_vectors:
            addresses = _element_addresses(tensors)

        cell, stamp = position % LAP + self._offset, position // LAP + 1
        is_launched = False
        # `_copy` deals with a graph capture, another device or thread, and a launch that fails.
        if (spare := self._spare) and (self._is_only_device or current_device() == self._index):
            stream = raw_stream(self._index)  # 0 is the default one, which no graph can capture
            if not (stream and _is_capturing()) and (ready := spare.pop(stream, None)):
                pack_into, words, launch, config, function, arguments = ready
                if len(addresses) > _MAX_STORED_SINGLY:
                    pack_into(words, 0, self._base + cell * CELL_BYTES, stamp, *addresses)
                else:
                    words[0], words[1], at = self._base + cell * CELL_BYTES, stamp, 2
                    for address in addresses:
                        words[at] = address
                        at += 1
                is_launched = not launch(config, function, arguments, None)
                spare[stream] = ready
        if not is_launched:
            self._copy(tensors, addresses, cell, stamp)
        copies.append([cell + len(addresses) - 1, stamp, tensors])
        return ()

    def _check_each(self, tensors: Leaves) -> None:
        """The guard also fails on harmless changes, such as autocast and `requires_grad`."""
        for x, expected in zip(tensors, self._expected, strict=True):
            if type(x) not in PLAIN_TENSORS or x.is_neg():
                raise PlanMismatch
            if (x.dtype, x.get_device(), x.shape) != expected:
                raise PlanMismatch
        self._misses += 1
        if not self._misses % _MISSES_PER_GUARD:
            self._guard = tensor_guard(tensors)


class _HostTensors:
    __slots__ = ("_guard", "_types")

    def __init__(self, group: HostTensorGroup, examples: Leaves) -> None:
        self._types = list(group.types)
        self._guard = tensor_guard(examples)

    def take(self, tensors: Leaves, position: int, copies: Copies) -> Leaves:
        try:
            if self._guard(*tensors):
                return tuple(map(_item, tensors))
            for x in tensors:
                if type(x) not in PLAIN_TENSORS or not x.is_cpu or not x.data_ptr():
                    raise PlanMismatch
            numbers = tuple(map(_item, tensors))
        except RuntimeError:
            if not count_dispatch_modes():
                raise PlanMismatch from None
            with without_dispatch_modes():
                return self.take(tensors, position, copies)
        if list(map(type, numbers)) != self._types:
            raise PlanMismatch
        return numbers


class _HostVectors:
    __slots__ = ("_layout",)

    def __init__(self, examples: Leaves) -> None:
        self._layout = layout_of(examples)

    def take(self, tensors: Leaves, position: int, copies: Copies) -> Leaves:
        for x in tensors:
            if type(x) not in PLAIN_TENSORS or not x.is_cpu or not is_backed(x):
                raise PlanMismatch
        if layout_of(tensors) != self._layout:
            raise PlanMismatch
        return tuple(chain.from_iterable(x.flatten().tolist() for x in tensors))


class _Numbers:
    __slots__ = ("_types",)

    def __init__(self, group: NumberGroup) -> None:
        self._types = list(group.types)

    def take(self, numbers: Leaves, position: int, copies: Copies) -> Leaves:
        if list(map(type, numbers)) != self._types:
            raise PlanMismatch
        return numbers


class _SeveralGroups:
    __slots__ = ("_groups",)

    def __init__(self, groups: list[tuple[Callable[[Leaves], Leaves], TakeSnapshot]]) -> None:
        self._groups = groups

    def take(self, leaves: Leaves, position: int, copies: Copies) -> Leaves:
        numbers: Leaves = ()
        for pick, take_group in self._groups:
            numbers += take_group(pick(leaves), position, copies)
        return numbers


def _reader(group: Group, examples: Leaves, ring: Ring) -> TakeSnapshot:
    if isinstance(group, NumberGroup):
        return _Numbers(group).take
    if isinstance(group, HostTensorGroup):
        return (_HostVectors(examples) if group.has_vectors else _HostTensors(group, examples)).take
    return _DeviceTensors(group, examples, ring).take


def _element_addresses(tensors: Leaves) -> list[int]:
    addresses: list[int] = []
    for x in tensors:
        if not x.is_contiguous() or (x.numel() > 1 and not is_backed(x)):
            raise PlanMismatch
        addresses += range(first := x.data_ptr(), first + x.nbytes, x.element_size())
    return addresses


def _picker(indices: Sequence[int]) -> Callable[[Leaves], Leaves]:
    first, count = indices[0], len(indices)
    if list(indices) == list(range(first, first + count)):
        return itemgetter(slice(first, first + count))
    return itemgetter(*indices)
