"""The NVIDIA path: one launch of the gather kernel copies a call's scalars into the ring."""

import struct
from collections.abc import Callable, Sequence
from ctypes import byref, c_char_p, c_void_p
from functools import cache
from importlib.resources import files

import numpy as np
import torch

from asynclog.capture import driver, pinned
from asynclog.capture.torch_private import current_device

CELL_BYTES = 16
# A launch copies all of its argument block, used or not, and the block is limited to 4 KB.
_CAPACITIES = (4, 64, 500)
_HEADER = "<QI4x"
_NON_BLOCKING_STREAM = 1


class Kernel:
    """The gather kernel, loaded on one device. Any thread may launch it."""

    def __init__(self, index: int) -> None:
        self._index = index
        self._context = driver.primary_context(index)
        self._launch = driver.library().cuLaunchKernelEx
        self._plans: dict[tuple[int, int], tuple[Callable[..., bytes], object, c_void_p]] = {}
        with driver.current(self._context):
            module = driver.create("cuModuleLoadData", source().encode())
            self._functions = {
                capacity: driver.create("cuModuleGetFunction", module, b"gather_%d" % capacity)
                for capacity in _CAPACITIES
            }
            self._test_itself()

    def address_of(self, buffer: torch.Tensor) -> int:
        """Where this device sees a pinned buffer."""
        with driver.current(self._context):
            mapped = driver.create("cuMemHostGetDevicePointer_v2", c_void_p(buffer.data_ptr()), 0)
        return mapped.value or 0

    def gather(self, addresses: Sequence[int], cell: int, stamp: int, stream: int) -> None:
        """Copy the scalar at each address into the cells from address `cell` on."""
        count = len(addresses)
        plan = self._plans.get((count, stream))
        if plan is None:
            if count > (most := _CAPACITIES[-1]):
                for at in range(0, count, most):
                    self.gather(addresses[at : at + most], cell + at * CELL_BYTES, stamp, stream)
                return
            plan = self._plan(count, stream)
        pack, config, function = plan
        arguments = byref(c_char_p(pack(cell, stamp, *addresses)))
        if current_device() != self._index or self._launch(config, function, arguments, None):
            with driver.current(self._context):  # another device, or a thread with no context yet
                driver.call("cuLaunchKernelEx", config, function, arguments, None)

    def _plan(self, count: int, stream: int) -> tuple[Callable[..., bytes], object, c_void_p]:
        capacity = next(capacity for capacity in _CAPACITIES if capacity >= count)
        block = struct.Struct(f"{_HEADER}{count}Q{8 * (capacity - count)}x")
        config = driver.LaunchConfig((1, 1, 1), (count, 1, 1), 0, stream, None, 0)
        plan = self._plans[count, stream] = block.pack, byref(config), self._functions[capacity]
        return plan

    def _test_itself(self) -> None:
        """Run each variant on known bytes, which also gets its slow first launch over with."""
        most = _CAPACITIES[-1]
        buffer = pinned.borrow(most * (CELL_BYTES + 4), torch.device("cuda", self._index))
        words = buffer.numpy().view(np.uint32)
        cells, known = words[: most * 4].reshape(most, 4), words[most * 4 : most * 5]
        known[:] = np.arange(most) * 0x01010101 % 2**32
        base = self.address_of(buffer)
        stream = driver.create("cuStreamCreate", _NON_BLOCKING_STREAM)
        for count in _CAPACITIES:
            cells[:] = 0
            sources = range(base + cells.nbytes, base + cells.nbytes + 4 * count, 4)
            self.gather(sources, base, count, stream.value or 0)
            driver.call("cuStreamSynchronize", stream)
            if (cells[:count, 0] != known[:count]).any() or (cells[:count, 1::2] != count).any():
                raise driver.DriverError("the gather kernel failed its self-test")
        driver.call("cuStreamDestroy_v2", stream)
        self._plans.clear()
        pinned.give_back(buffer)


@cache
def load(index: int) -> Kernel:
    return Kernel(index)


def source() -> str:
    """The PTX module, with one entry for each capacity."""
    template = files(__package__).joinpath("gather.ptx").read_text()
    entries = (
        template.replace("CAPACITY", str(capacity)).replace(
            "ARGUMENT_BYTES", str(struct.calcsize(f"{_HEADER}{capacity}Q"))
        )
        for capacity in _CAPACITIES
    )
    return ".version 6.3\n.target sm_50\n.address_size 64\n" + "".join(entries)
