"""A call plan holds what repeated `log` calls have in common: names, dtypes and devices.

It is computed once, and is plain, immutable data. snapshots.py follows it to take a call's values.
The worker reads its columns to decode any mixture of calls without Python work for each value.

The leaves of a call are its values in the caller's order, followed by its weight if that is on a
device. For `log({"lr": 0.1, "loss": cuda_tensor})` they are `(0.1, cuda_tensor)`, and the plan is:

    groups:  DeviceGroup(leaves=(1,), ...), NumberGroup(leaves=(0,), types=(float,))
    columns: ("loss", float32), ("lr", HOST_FLOAT)
"""

from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from asynclog.capture.validation import INTEGERS
from asynclog.core.names import WEIGHT_ID
from asynclog.device import devices
from asynclog.device.ring import DTYPES
from asynclog.device.transfers import Layout, layout_of

# One for each value of a call. `code` is an index into DTYPES, or one of the two below.
COLUMN = np.dtype([("name", np.uint16), ("code", np.uint8), ("unused", np.uint8)])
HOST_FLOAT = len(DTYPES)
HOST_INTEGER = HOST_FLOAT + 1

Leaves = tuple[Any, ...]

OPEN, CLOSE = object(), object()  # they bracket a mapping's keys in a signature: see plan_cache.py


class DeviceGroup(NamedTuple):
    """The tensors on one device, which one transfer copies to neighbouring cells of the ring."""

    leaves: tuple[int, ...]  # their indices among the call's leaves
    device: torch.device
    layout: Layout
    offset: int  # of the first cell, from the call's position


class HostTensorGroup(NamedTuple):
    """The CPU tensors, which are read at the call."""

    leaves: tuple[int, ...]
    types: tuple[type, ...]  # what `.item()` gives for each
    has_vectors: bool


class NumberGroup(NamedTuple):
    leaves: tuple[int, ...]
    types: tuple[type, ...]


Group = DeviceGroup | HostTensorGroup | NumberGroup


@dataclass(frozen=True, eq=False, slots=True)
class CallPlan:
    groups: tuple[Group, ...]  # devices first
    columns: bytes  # an array of COLUMN, in the order of the groups
    size: int  # how many columns there are: the positions that a call takes
    device_size: int  # how many of them come through the ring
    name_ids: frozenset[int]


def make_plan(ids: list[int], leaves: Leaves) -> CallPlan:
    """`ids` has a name's id for each element of the leaves."""
    bounds = accumulate(map(_size, leaves), initial=0)
    ids_of_leaf = [ids[start:end] for start, end in pairwise(bounds)]

    on_device: dict[torch.device, list[int]] = {}
    host_tensors, numbers = [], []
    for index, leaf in enumerate(leaves):
        if not isinstance(leaf, Tensor):
            numbers.append(index)
        elif devices.is_host(leaf):
            host_tensors.append(index)
        else:
            on_device.setdefault(leaf.device, []).append(index)

    groups: list[Group] = []
    codes: dict[int, int] = {}  # by leaf, in the order of the columns
    device_size = 0
    for device, indices in on_device.items():
        # torch ops copy the tensors of one dtype at a time.
        indices.sort(key=lambda index: DTYPES.index(leaves[index].dtype))
        layout = layout_of(leaves[index] for index in indices)
        groups.append(DeviceGroup(tuple(indices), device, layout, device_size))
        codes.update((index, DTYPES.index(leaves[index].dtype)) for index in indices)
        device_size += sum(len(ids_of_leaf[index]) for index in indices)
    if host_tensors:
        types = tuple(_item_type(leaves[index]) for index in host_tensors)
        has_vectors = any(len(ids_of_leaf[index]) > 1 for index in host_tensors)
        groups.append(HostTensorGroup(tuple(host_tensors), types, has_vectors))
        codes.update(zip(host_tensors, map(_host_code, types), strict=True))
    if numbers:
        types = tuple(type(leaves[index]) for index in numbers)
        groups.append(NumberGroup(tuple(numbers), types))
        codes.update(zip(numbers, map(_host_code, types), strict=True))

    columns = [(name, code, 0) for index, code in codes.items() for name in ids_of_leaf[index]]
    packed = np.array(columns, COLUMN).tobytes()
    return CallPlan(tuple(groups), packed, len(ids), device_size, frozenset(ids) - {WEIGHT_ID})


def _size(leaf: Any) -> int:
    return leaf.numel() if isinstance(leaf, Tensor) else 1


def _item_type(tensor: Tensor) -> type:
    return float if tensor.is_floating_point() else bool if tensor.dtype is torch.bool else int


def _host_code(kind: type) -> int:
    return HOST_INTEGER if issubclass(kind, INTEGERS) else HOST_FLOAT
