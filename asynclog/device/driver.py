"""This module calls NVIDIA's driver API through ctypes, to load and launch our kernels."""

import ctypes
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, wraps
from importlib.resources import files
from threading import get_ident
from typing import Any
from weakref import WeakSet

import torch

from asynclog.device.torch_private import current_device
from asynclog.runtime.diagnostics import warn

_CAPTURE_MODE_RELAXED = 2
_NOT_READY = 600
_MIN_CAPABILITY = (6, 0)  # the target of the PTX

_querying: set[int] = set()  # the threads that are querying events
_capturing: WeakSet[object] = WeakSet()  # the graphs being captured, on ROCm only


class DriverError(RuntimeError):
    pass


class LaunchConfig(ctypes.Structure):
    """This has the layout of the driver's `CUlaunchConfig`."""

    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.c_void_p),
        ("attribute_count", ctypes.c_uint),
    )


def is_nvidia(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.hip is None  # ROCm calls itself cuda too


def has_nvidia_gpu() -> bool:
    return torch.version.hip is None and torch.cuda.is_available()


@cache
def library(keep_gil: bool = False) -> ctypes.CDLL:
    """Keep the GIL only for calls that never block. Releasing it costs more than such a call."""
    name = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
    return ctypes.PyDLL(name) if keep_gil else ctypes.CDLL(name)


def call(function: str, *arguments: object) -> None:
    if status := getattr(library(), function)(*arguments):
        name = ctypes.c_char_p()
        library().cuGetErrorName(status, ctypes.byref(name))
        raise DriverError(f"{function} failed with {(name.value or b'').decode() or status}")


def address_of(function: str) -> int:
    return ctypes.cast(getattr(library(), function), ctypes.c_void_p).value or 0


def create(function: str, *arguments: object) -> ctypes.c_void_p:
    """Call a function whose first argument receives a handle."""
    handle = ctypes.c_void_p()
    call(function, ctypes.byref(handle), *arguments)
    return handle


def primary_context(index: int) -> ctypes.c_void_p:
    """Return the context that torch uses for a device."""
    device = ctypes.c_int()
    call("cuDeviceGet", ctypes.byref(device), index)
    return create("cuDevicePrimaryCtxRetain", device)


@contextmanager
def current(context: ctypes.c_void_p) -> Iterator[None]:
    call("cuCtxPushCurrent_v2", context)
    try:
        yield
    finally:
        library().cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p()))


def device_address(context: ctypes.c_void_p, on_host: int) -> int:
    """Translate the host address of pinned memory into the address that the device uses."""
    with current(context):
        return create("cuMemHostGetDevicePointer_v2", ctypes.c_void_p(on_host), 0).value or 0


def milliseconds_between(start: int, end: int) -> float | None:
    """Return the time between two events, or None until both have finished."""
    elapsed = ctypes.c_float()
    handles = ctypes.c_void_p(start), ctypes.c_void_p(end)
    status = library(True).cuEventElapsedTime(ctypes.byref(elapsed), *handles)
    if status not in (0, _NOT_READY):
        raise DriverError(f"cuEventElapsedTime failed with {status}")
    return None if status else elapsed.value


@contextmanager
def capture_safe_queries() -> Iterator[bool]:
    """Yield whether this thread may query events without breaking another's CUDA graph capture.

    On NVIDIA GPUs it always may. On ROCm, a capture that begins meanwhile waits for this block.
    """
    if torch.cuda.is_initialized() and torch.version.hip is None:
        with suppress(OSError):
            mode = ctypes.c_int(_CAPTURE_MODE_RELAXED)
            library(True).cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
    _querying.add(get_ident())  # before the check, so that one of the two sides sees the other
    try:
        yield not _capturing
    finally:
        _querying.discard(get_ident())


def track_graph_captures() -> None:
    """Patch `CUDAGraph` to record captures, for ROCm.

    Most ROCm releases have no relaxed capture mode, and no way to see another thread's capture.
    """
    graph_class: Any = torch.cuda.CUDAGraph
    begin, end = graph_class.capture_begin, graph_class.capture_end

    @wraps(begin)
    def capture_begin(graph: object, *args: object, **kwargs: object) -> None:
        try:
            _capturing.add(graph)
            while _querying:
                time.sleep(0.001)
            begin(graph, *args, **kwargs)
        except BaseException:
            _capturing.discard(graph)
            raise

    @wraps(end)
    def capture_end(graph: object) -> None:
        try:
            end(graph)
        finally:
            _capturing.discard(graph)

    graph_class.capture_begin, graph_class.capture_end = capture_begin, capture_end


class Module:
    """A module is one PTX file, loaded on one device. Any thread may use it."""

    def __init__(self, index: int, ptx: bytes, kernels: tuple[str, ...]) -> None:
        self.index, self.device = index, torch.device("cuda", index)
        self.context = primary_context(index)
        with current(self.context):
            module = create("cuModuleLoadData", ptx)
            self.functions = {
                name: create("cuModuleGetFunction", module, name.encode()) for name in kernels
            }

    def call(self, function: str, *arguments: object) -> None:
        """Call the driver in this device's context. The thread may have another, or none yet."""
        if current_device() != self.index or getattr(library(), function)(*arguments):
            with current(self.context):
                call(function, *arguments)


class Launcher:
    """This launches kernels that share one struct argument, on one stream and one thread."""

    def __init__(
        self, module: Module, kernels: Sequence[str], threads: int, stream: int, nbytes: int
    ) -> None:
        self.argument = bytearray(nbytes)  # the struct. A launch takes a copy
        config = LaunchConfig((1, 1, 1), (threads, 1, 1), 0, stream, None, 0)
        arguments = ctypes.byref(ctypes.pointer(ctypes.c_char.from_buffer(self.argument)))
        self._calls = [
            (ctypes.byref(config), module.functions[x], arguments, None) for x in kernels
        ]
        self._module, self._grid = module, config.grid

    def launch(self, blocks: int) -> None:
        """Launch each of the kernels, in order."""
        self._grid[0] = blocks
        for arguments in self._calls:
            self._module.call("cuLaunchKernelEx", *arguments)


@cache
def load_module(index: int, package: str, file: str, kernels: tuple[str, ...]) -> Module | None:
    """Load a PTX file that `scripts/build-kernels` made. Return None if the GPU cannot run it.

    Loading waits for the device, once.
    """
    if torch.version.hip or torch.cuda.get_device_capability(index) < _MIN_CAPABILITY:
        return None
    try:
        return Module(index, files(package).joinpath(file).read_bytes(), kernels)
    except (OSError, AttributeError, DriverError) as error:
        warn(f"the kernels of {file} are not usable ({error}), so slower torch ops do their work")
        return None


if torch.version.hip is not None:
    track_graph_captures()
