"""The optional C extension records a call whose plan is cached. Its source is in `c/`.

It does the same as the fast path of `Recorder._record`, and hands every other call to that method.

It leaves to Python: new forms, over 500 leaves or values on the device, over 1,024 values in all,
tensors of over four dimensions or in a large storage, several devices, a launch on another than the
current device, a step that is no `int`, a weight in a CPU tensor, and whatever must wait or raise.

On NVIDIA GPUs it also records and reads the events of timers and counts, and launches a watch's
kernel.
"""

import copy
import os
import struct
from functools import cache
from importlib import import_module
from itertools import chain
from typing import Any

import numpy as np
import torch

from asynclog.capture.flattening import flatten
from asynclog.capture.open_spans import BY_THREAD
from asynclog.capture.plans import CLOSE, COLUMN, OPEN, CallPlan, DeviceGroup, Leaves
from asynclog.capture.validation import INTEGERS, LOWEST_USUAL_ADDRESS, PLAIN_TENSORS
from asynclog.core.entries import NO_STEP
from asynclog.device import clocks, driver
from asynclog.device.kernel import MAX_PER_LAUNCH, NO_LAUNCH
from asynclog.device.reuse import MAX_HELD_BYTES
from asynclog.device.ring import DTYPES, LAP, RELEASE_EVERY, Ring
from asynclog.device.torch_private import DLPACK_TABLE
from asynclog.limits import MAX_NESTING

PackedRecords = bytearray  # consecutive calls in the queue, which only the extension can read

# Raise this and `VERSION` in c/module.c when either side changes what it expects of the other.
# An editable install keeps its old build after a `git pull`.
_VERSION = 4
_DLPACK_CUDA = 2
_EVENT_FUNCTIONS = "cuEventRecord", "cuEventElapsedTime", "cuStreamIsCapturing", "cuCtxGetCurrent"


def is_in_use() -> bool:
    """Tell whether a logger that is made now will use the extension."""
    return os.environ.get("ASYNCLOG_EXTENSION") != "0" and module() is not None


@cache
def module() -> Any:
    """Return the extension, or None if it is not built, is out of date, or torch is too old."""
    try:
        compiled = import_module("asynclog.capture._extension")
        compiled.configure(
            _VERSION,
            DLPACK_TABLE,
            torch.empty(0, device="cpu"),
            torch.UntypedStorage(),
            *PLAIN_TENSORS,
            OPEN,
            CLOSE,
            flatten,
            LAP,
            MAX_HELD_BYTES,
            RELEASE_EVERY,
            MAX_NESTING,
            NO_STEP,
            BY_THREAD,
            LOWEST_USUAL_ADDRESS,
        )
    except (ImportError, TypeError):
        return None
    return compiled


def count_calls(packed: PackedRecords) -> int:
    return module().count_calls(packed)


def read_packed(packed: PackedRecords, ring: Ring, rows: bytearray) -> tuple[int, int, int]:
    """Add the rows of the calls that have arrived, up to the first that has not.

    Return that call's start and end in `packed`, and its span id. If all have arrived, the start
    is `len(packed)`.
    """
    return module().read_packed(packed, ring.address, rows)


def current_clock() -> clocks.Clock:
    """Do what `clocks.current_clock` does, but give the clock the extension's quicker methods."""
    clock = clocks.current_clock()
    if isinstance(clock, clocks.DeviceClock) and clock.uses_driver:
        return _direct_clock(clock)
    return clock


@cache
def _direct_clock(clock: Any) -> clocks.Clock:
    """Return a copy, as loggers without the extension use the original. They share their events."""
    index = clock.device.index
    try:
        addresses = *map(driver.address_of, _EVENT_FUNCTIONS), driver.primary_context(index).value
    except (OSError, AttributeError, driver.DriverError):
        return clock
    packed, direct = struct.pack("5P2i", *addresses, _DLPACK_CUDA, index), copy.copy(clock)
    direct.try_mark, direct.milliseconds = module().bind_events(
        packed, clock.spare, clock.milliseconds
    )
    return direct


def compile_plan(plan: CallPlan, examples: Leaves, ring: Ring) -> object:
    """Return the plan in the extension's form, or None if Python must handle such calls."""
    on_devices = [group for group in plan.groups if isinstance(group, DeviceGroup)]
    if len(on_devices) > 1 or plan.device_size > MAX_PER_LAUNCH:
        return None
    copy_values, launch = None, NO_LAUNCH.direct
    for group in on_devices:
        copier = ring.transfer(group.device).prepare(group.layout)
        copy_values, launch = copier.copy, copier.one_launch.direct
    order: list[tuple[int, bool]] = []  # each leaf's index, and whether it is an integer number
    dtypes: list[torch.dtype] = []
    for index in chain.from_iterable(group.leaves for group in plan.groups):
        leaf = examples[index]
        order.append((index, is_integer := isinstance(leaf, INTEGERS)))
        if isinstance(leaf, torch.Tensor):
            dtypes += [leaf.dtype] * leaf.numel()
        else:
            dtypes.append(torch.int64 if is_integer else torch.float64)
    columns = np.frombuffer(plan.columns, COLUMN).copy()
    columns["code"] = list(map(DTYPES.index, dtypes))  # it keeps host values as raw bytes too
    return module().make_plan(
        examples,
        tuple(order),
        columns.tobytes(),
        plan.name_ids,
        plan.device_size,
        copy_values,
        launch,
    )
