"""This module launches the kernels of sums.cu. The constants here must match that file."""

import struct
from collections.abc import Sequence

import torch
from torch import Tensor

from asynclog.device import driver
from asynclog.device.torch_private import raw_stream

MOST_TENSORS = 168  # in one launch
KERNELS = {
    torch.float32: "sum_float32",
    torch.float16: "sum_float16",
    torch.bfloat16: "sum_bfloat16",
}

_THREADS = 256
_CHUNK = 32768
_ARGUMENT_BYTES = 16 + 24 * MOST_TENSORS


def load(index: int) -> driver.Module | None:
    return driver.load_module(index, __package__, "sums.ptx", tuple(KERNELS.values()))


def launch(module: driver.Module, table: Tensor, first: int, tensors: Sequence[Tensor]) -> None:
    """Add each tensor to a row of the table, from row `first` on.

    The tensors are contiguous and not empty, and have one dtype.
    """
    words, blocks = [table.data_ptr(), len(tensors)], 0
    for row, tensor in enumerate(tensors, first):
        size = tensor.numel()
        words += tensor.data_ptr(), size, blocks | row << 32
        blocks += (size + _CHUNK - 1) // _CHUNK
    kernels, stream = [KERNELS[tensors[0].dtype]], raw_stream(module.index)
    launcher = driver.Launcher(module, kernels, _THREADS, stream, _ARGUMENT_BYTES)
    struct.pack_into(f"{len(words)}P", launcher.argument, 0, *words)
    launcher.launch(blocks)
