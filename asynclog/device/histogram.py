"""This module launches the histogram kernels on NVIDIA GPUs.

It uses no torch op, since one op costs the loop more than both launches. histogram.cu has the
kernels, and the memory layouts that are repeated here.
"""

import struct
from collections import deque
from functools import cache

import numpy as np
import torch

from asynclog.core.exact import Floats
from asynclog.core.media import Histogram
from asynclog.device import devices, driver, pinned, reuse
from asynclog.device.torch_private import dtypes_named, raw_stream
from asynclog.limits import MAX_BINS

RESULT_BYTES = 8 * (7 + MAX_BINS + 1 + MAX_BINS)

_THREADS = _MAX_BLOCKS = 512
_MIN_PER_BLOCK = 8 * _THREADS  # elements
_SCRATCH_WORDS = 1 + MAX_BINS + 6 * _MAX_BLOCKS
_RESULTS_PER_BUFFER = 63  # pinned memory is slow to allocate
_TYPE_NAMES = ("float32", "bfloat16", "float16", "float64", "int64", "int32", "int16", "int8")
TYPES = {dtype: code for code, dtype in enumerate(dtypes_named(*_TYPE_NAMES, "uint8"))}
_KERNELS = ("survey", "count")
_ARGUMENTS = struct.Struct("6P")

# A launcher, the address of its scratch memory, that memory, and the stream.
_StreamState = tuple[driver.Launcher, int, torch.Tensor, torch.Stream]


class Result:
    """The kernels write one histogram to this pinned memory. The worker owns it until `take`."""

    def __init__(self, words: Floats, address: int, kernel: "HistogramKernel") -> None:
        self.address = address  # as the device sees it
        self.bins = 0
        self._words = words
        self._is_written = words[:1].view(np.int64).data
        self._is_written[0] = 0
        self._kernel = kernel

    def query(self) -> bool:
        if not self._is_written[0]:
            self._kernel.probe.query()  # raises once the device has failed
            return False
        return True

    def extremes(self) -> list[float]:
        """Return a list with a NaN or inf element of the tensor, or with 0 if all were finite."""
        return self._words[6:7].tolist()

    def take(self) -> Histogram:
        low, high, total, squares, finite = self._words[1:6].tolist()
        edges = self._words[7:][: self.bins + 1].copy()
        counts = self._words[-MAX_BINS:][: self.bins].view(np.int64).copy()
        self._is_written[0] = 0
        self._kernel.spare_results.append(self)
        low, high = (low, high) if finite else (0.0, 0.0)
        return Histogram(edges, counts, low, high, total, squares, int(finite))


class HistogramKernel:
    """This holds the kernels and their buffers for one device. Any thread may use it."""

    def __init__(self, module: driver.Module) -> None:
        reuse.ignore_needless_warning()
        self._module = module
        self._device = module.device
        self.probe = devices.record_event(self._device)
        self.spare_results: deque[Result] = deque()
        # By stream. `start` removes the entry while it launches, so no other thread can share it.
        self._spare: dict[int, _StreamState] = {}

    def start(self, tensor: torch.Tensor, bins: int) -> Result:
        """Launch both kernels. The tensor must be contiguous, and its dtype must be in `TYPES`."""
        if stream := raw_stream(self._module.index):  # no graph can capture the default stream
            devices.refuse_capture(self._device)
        ready = self._spare.pop(stream, None) or self._prepare(stream)
        launcher, scratch, _, current = ready
        try:
            result = self.spare_results.pop()
        except IndexError:
            result = self._allocate_results()
        result.bins, size = bins, tensor.numel()
        fields = tensor.data_ptr(), size, TYPES[tensor.dtype], bins, scratch, result.address
        _ARGUMENTS.pack_into(launcher.argument, 0, *fields)
        launcher.launch(min(size // _MIN_PER_BLOCK + 1, _MAX_BLOCKS))
        self._spare[stream] = ready
        try:  # noqa: SIM105 (as `reuse.protect`, in a fraction of its time)
            tensor.record_stream(current)
        except (RuntimeError, TypeError):
            pass
        return result

    def _prepare(self, stream: int) -> _StreamState:
        launcher = driver.Launcher(self._module, _KERNELS, _THREADS, stream, _ARGUMENTS.size)
        scratch = torch.zeros(_SCRATCH_WORDS, dtype=torch.int64, device=self._device)
        return launcher, scratch.data_ptr(), scratch, devices.stream_finder(self._device)()[1]

    def _allocate_results(self) -> Result:
        nbytes = _RESULTS_PER_BUFFER * RESULT_BYTES
        buffer = pinned.borrow(nbytes, self._device)
        first = driver.device_address(self._module.context, buffer.data_ptr())
        rows = buffer.numpy()[:nbytes].view(np.float64).reshape(_RESULTS_PER_BUFFER, -1)
        result, *others = (Result(x, first + at * RESULT_BYTES, self) for at, x in enumerate(rows))
        self.spare_results += others
        return result


@cache
def load(index: int) -> HistogramKernel | None:
    devices.refuse_capture(torch.device("cuda", index))
    module = driver.load_module(index, __package__, "histogram.ptx", _KERNELS)
    return None if module is None else HistogramKernel(module)
