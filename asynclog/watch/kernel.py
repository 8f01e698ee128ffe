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
from asynclog.watch.torch_ops import COLUMNS

TYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}
ABSENT = -1  # the size of a tensor that a launch leaves out
ROW_BYTES = 8 * len(COLUMNS)  # in float64

Tensors = tuple[Tensor | None, ...]
# An int64 with each tensor's size, and the indices of the tensors that the kernel may not read.
Launched = tuple[bytes, list[int]]

_KERNELS = ("add_tensors",)
_THREADS = 256
_CHUNK = 32768
_MOST_TENSORS = 168  # in one launch
_HEADER, _TENSOR = struct.Struct("2Q"), struct.Struct("QqII")
_ARGUMENT_BYTES = _HEADER.size + _TENSOR.size * _MOST_TENSORS


def load(index: int) -> driver.Module | None:
    return driver.load_module(index, __package__, "sums.ptx", _KERNELS)


class Kernel:
    """Launches on one stream. Only one thread at a time may use it."""

    def __init__(self, module: driver.Module, stream: int) -> None:
        self.module, self.stream = module, stream
        self._launcher = driver.Launcher(module, _KERNELS, _THREADS, stream, _ARGUMENT_BYTES)
        # The extension's twin of `_launch`. It returns None, with nothing launched, on another
        # stream or device, and during a graph capture.
        self.try_launch: Callable[[int, Tensors, int], Launched | None] = lambda *_: None
        if extension.is_in_use():
            direct = DirectLaunch.of(module.context, module.functions[_KERNELS[0]])
            target = struct.pack("7Pq", *direct, stream, module.index)
            self.try_launch = extension.module().bind_sums(target)

    def add(self, rows: int, tensors: Tensors, lowest_address: int) -> Launched:
        """Add each tensor to its row, from the address `rows` on, if it is safe to read."""
        all_sizes, all_others = b"", []
        for first in range(0, len(tensors), _MOST_TENSORS):
            some = rows + first * ROW_BYTES, tensors[first : first + _MOST_TENSORS], lowest_address
            if (launched := self.try_launch(*some)) is None:
                with driver.current(self.module.context):  # the thread may be on another GPU
                    launched = self.try_launch(*some) or self._launch(*some)
            sizes, others = launched
            all_sizes += sizes
            if others:
                all_others += [first + at for at in others]
        return all_sizes, all_others

    def _launch(self, rows: int, tensors: Tensors, lowest_address: int) -> Launched:
        argument, device = self._launcher.argument, self.module.index
        blocks, sizes, others = 0, array("q"), []
        for at, tensor in enumerate(tensors):
            address, size, code = 0, ABSENT, 0
            if tensor is not None:
                is_safe = is_plain_dense(tensor, lowest_address) and tensor.get_device() == device
                if is_safe and tensor.dtype in TYPES and (tensor.is_cuda or device < 0):
                    address, size, code = tensor.data_ptr(), tensor.numel(), TYPES[tensor.dtype]
                else:
                    others.append(at)
            offset = _HEADER.size + at * _TENSOR.size
            _TENSOR.pack_into(argument, offset, address, size, blocks, code)
            sizes.append(size)
            blocks += (size + _CHUNK - 1) // _CHUNK
        if blocks:
            _HEADER.pack_into(argument, 0, rows, len(tensors))
            self._launcher.launch(blocks)
        return sizes.tobytes(), others
