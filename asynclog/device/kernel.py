"""On NVIDIA GPUs, one launch of the gather kernel copies a call's scalars into the ring."""

import struct
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Sequence
from ctypes import byref, c_char, c_void_p, pointer
from functools import cache
from importlib.resources import files
from typing import NamedTuple

import numpy as np
import torch

from asynclog.device import driver, pinned

CELL_BYTES = 16
# A launch copies all of its argument block, used or not, and the block is limited to 4 KB.
MAX_PER_LAUNCH = 500
_CAPACITIES = (4, 64, MAX_PER_LAUNCH)
_HEADER = "PP"  # the first cell and the stamp. P is the fastest `struct` code for 8 bytes
_NON_BLOCKING_STREAM = 1
_DIRECT_FUNCTIONS = "cuLaunchKernelEx", "cuStreamIsCapturing", "cuCtxGetCurrent"

# A prepared launch, for one number of addresses on one stream. It holds the function that packs
# `(cell, stamp, *addresses)`, the buffer to pack into, cuLaunchKernelEx, and its first 3 arguments.
Launch = tuple[Callable[..., None], memoryview, Callable[..., int], object, object, object]
# By stream. A launch is removed while in use, as another thread or a signal handler may log too.
SpareLaunches = dict[int, Launch]


class DirectLaunch(NamedTuple):
    """The C extension needs these addresses to launch a kernel by itself."""

    launch: int
    is_capturing: int
    current_context: int
    context: int
    function: int
    ring: int  # as the device sees it

    @classmethod
    def of(cls, context: c_void_p, function: c_void_p, ring: int = 0) -> "DirectLaunch":
        launch, is_capturing, current_context = map(driver.address_of, _DIRECT_FUNCTIONS)
        handles = context.value or 0, function.value or 0
        return cls(launch, is_capturing, current_context, *handles, ring)


class OneLaunch(NamedTuple):
    """The C and Python hot paths use this if a call's values fit in one launch."""

    direct: DirectLaunch
    spare: SpareLaunches  # `gather` leaves one here for each stream


NO_LAUNCH = OneLaunch(DirectLaunch(0, 0, 0, 0, 0, 0), {})


class Kernel:
    """This is the gather kernel, loaded on one device. Any thread may launch it."""

    def __init__(self, index: int) -> None:
        self._index = index
        self._context = driver.primary_context(index)
        self.spare_launches: defaultdict[int, SpareLaunches] = defaultdict(dict)  # by count
        with driver.current(self._context):
            module = driver.create("cuModuleLoadData", source().encode())
            self._functions = {
                capacity: driver.create("cuModuleGetFunction", module, b"gather_%d" % capacity)
                for capacity in _CAPACITIES
            }
            self._self_test()

    def address_of(self, on_host: int) -> int:
        return driver.device_address(self._context, on_host)

    def gather(self, addresses: Sequence[int], cell: int, stamp: int, stream: int) -> None:
        """Copy the scalar at each address into the cells from address `cell` on."""
        with driver.current(self._context):  # this thread may have another context, or none
            for at in range(0, len(addresses), MAX_PER_LAUNCH):
                chunk = addresses[at : at + MAX_PER_LAUNCH]
                spare = self.spare_launches[len(chunk)]
                ready = spare.pop(stream, None) or self._prepare(len(chunk), stream)
                pack_into, words, _, *arguments = ready
                pack_into(words, 0, cell + at * CELL_BYTES, stamp, *chunk)
                driver.call("cuLaunchKernelEx", *arguments, None)
                spare[stream] = ready

    def one_launch(self, count: int, ring: int) -> OneLaunch:
        if count > MAX_PER_LAUNCH:
            return NO_LAUNCH
        direct = DirectLaunch.of(self._context, self._functions[_capacity_for(count)], ring)
        return OneLaunch(direct, self.spare_launches[count])

    def _prepare(self, count: int, stream: int) -> Launch:
        capacity = _capacity_for(count)
        block = bytearray(_argument_bytes(capacity))
        return (
            struct.Struct(f"{_HEADER}{count}P").pack_into,
            memoryview(block).cast("Q"),
            driver.library().cuLaunchKernelEx,
            byref(driver.LaunchConfig((1, 1, 1), (count, 1, 1), 0, stream, None, 0)),
            c_void_p.from_param(self._functions[capacity].value),
            byref(pointer(c_char.from_buffer(block))),
        )

    def _self_test(self) -> None:
        """Run each variant on known bytes. That also warms it up, as a first launch is slow."""
        size = MAX_PER_LAUNCH
        buffer = pinned.borrow(size * (CELL_BYTES + 4), torch.device("cuda", self._index))
        words = buffer.numpy().view(np.uint32)
        cells, known = words[: size * 4].reshape(size, 4), words[size * 4 : size * 5]
        known[:] = np.arange(size) * 0x01010101 % 2**32
        base = self.address_of(buffer.data_ptr())
        stream = driver.create("cuStreamCreate", _NON_BLOCKING_STREAM)
        for count in _CAPACITIES:
            cells[:] = 0
            sources = range(base + cells.nbytes, base + cells.nbytes + 4 * count, 4)
            self.gather(sources, base, count, stream.value or 0)
            driver.call("cuStreamSynchronize", stream)
            if (cells[:count, 0] != known[:count]).any() or (cells[:count, 1::2] != count).any():
                raise driver.DriverError("the gather kernel failed its self-test")
        driver.call("cuStreamDestroy_v2", stream)
        pinned.give_back(buffer)


@cache
def load(index: int) -> Kernel:
    return Kernel(index)


def _capacity_for(count: int) -> int:
    return _CAPACITIES[bisect_left(_CAPACITIES, count)]


def _argument_bytes(capacity: int) -> int:
    return struct.calcsize(f"{_HEADER}{capacity}P")


def source() -> str:
    """Return the PTX module, with one kernel for each capacity."""
    template = files(__package__).joinpath("gather.ptx").read_text()
    entries = (
        template.replace("CAPACITY", str(capacity)).replace(
            "ARGUMENT_BYTES", str(_argument_bytes(capacity))
        )
        for capacity in _CAPACITIES
    )
    return ".version 6.3\n.target sm_50\n.address_size 64\n" + "".join(entries)
