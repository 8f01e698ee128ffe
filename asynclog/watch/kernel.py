"""This module launches the kernel of sums.cu. The constants here must match that file."""

import struct
from array import array
from collections.abc import Callable

import torch
from torch import Tensor

from asynclog.capture import extension
from asynclog.capture.validation import is_plain_dense
from asynclog.device import driver
from asynclog.device.kernel import DirectLaunch

MOST_TENSORS = 168  # in one launch
TYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}
ABSENT = -1  # the size of a tensor that a launch leaves out

Tensors = tuple[Tensor | None, ...]
Describe = Callable[[Tensors, int, int, bytearray], tuple[int, bytes, list[int]]]

_KERNELS = ("add_tensors",)
_THREADS = 256
_CHUNK = 32768
_HEADER, _TENSOR = struct.Struct("2Q"), struct.Struct("QqII")
ARGUMENT_BYTES = _HEADER.size + _TENSOR.size * MOST_TENSORS


def load(index: int) -> driver.Module | None:
    return driver.load_module(index, __package__, "sums.ptx", _KERNELS)


class Kernel:
    """Launches on one stream. Only one thread at a time may use it."""

    def __init__(self, module: driver.Module, stream: int) -> None:
        self.module, self.stream = module, stream
        self._launcher = driver.Launcher(module, _KERNELS, _THREADS, stream, ARGUMENT_BYTES)
        self._describe: Describe = describe_in_python
        # Adds a tensor to the row at an address, and returns its size as `launch` does. It returns
        # None where that is not quick and safe. Any thread may call it, on any stream.
        self.add_one: Callable[[Tensor, int], bytes | None] | None = None
        if extension.is_in_use():
            direct = DirectLaunch.of(module.context, module.functions[_KERNELS[0]])
            target = struct.pack("7Pq", *direct, stream, module.index)
            self._describe = extension.module().describe
            self.add_one = extension.module().bind_add_one(target)

    def launch(self, rows: int, tensors: Tensors, lowest_address: int) -> tuple[bytes, list[int]]:
        """Add each tensor to its row, from the address `rows` on.

        Return the tensors' sizes, and the indices of those that the kernel may not read.
        """
        argument, device = self._launcher.argument, self.module.index
        blocks, sizes, others = self._describe(tensors, device, lowest_address, argument)
        if blocks:
            _HEADER.pack_into(argument, 0, rows, len(tensors))
            self._launcher.launch(blocks)
        return sizes, others


def describe_in_python(
    tensors: Tensors, device: int, lowest_address: int, argument: bytearray
) -> tuple[int, bytes, list[int]]:
    """Write the tensors into the kernel's argument, as far as they are safe to read.

    Return the number of blocks, the sizes, and the indices of the other tensors.
    """
    blocks, sizes, others = 0, array("q"), []
    for at, tensor in enumerate(tensors):
        address, size, code = 0, ABSENT, 0
        if tensor is not None:
            is_safe = is_plain_dense(tensor, lowest_address) and tensor.get_device() == device
            if is_safe and tensor.dtype in TYPES and (tensor.is_cuda or device < 0):
                address, size, code = tensor.data_ptr(), tensor.numel(), TYPES[tensor.dtype]
            else:
                others.append(at)
        _TENSOR.pack_into(argument, _HEADER.size + at * _TENSOR.size, address, size, blocks, code)
        sizes.append(size)
        blocks += (size + _CHUNK - 1) // _CHUNK
    return blocks, sizes.tobytes(), others
