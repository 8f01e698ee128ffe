"""Loading and launching the kernels that `scripts/build-kernels` has compiled to PTX."""

from collections.abc import Sequence
from ctypes import byref, c_char, pointer
from functools import cache
from importlib.resources import files

import torch

from asynclog.device import driver
from asynclog.device.torch_private import current_device
from asynclog.runtime.diagnostics import warn

_MIN_CAPABILITY = (6, 0)  # the target of the PTX


class Module:
    """A module is one PTX file, loaded on one device. Any thread may use it."""

    def __init__(self, index: int, ptx: bytes, kernels: tuple[str, ...]) -> None:
        self.index = index
        self.context = driver.primary_context(index)
        with driver.current(self.context):
            module = driver.create("cuModuleLoadData", ptx)
            self.functions = {
                name: driver.create("cuModuleGetFunction", module, name.encode())
                for name in kernels
            }


class Launcher:
    """This launches kernels that share one struct argument, on one stream and one thread."""

    def __init__(
        self, module: Module, kernels: Sequence[str], threads: int, stream: int, nbytes: int
    ) -> None:
        self.argument = bytearray(nbytes)  # the struct. A launch takes a copy
        config = driver.LaunchConfig((1, 1, 1), (threads, 1, 1), 0, stream, None, 0)
        arguments = byref(pointer(c_char.from_buffer(self.argument)))
        self._calls = [(byref(config), module.functions[x], arguments, None) for x in kernels]
        self._module, self._grid = module, config.grid
        self._launch = driver.library().cuLaunchKernelEx

    def launch(self, blocks: int) -> None:
        """Launch each of the kernels, in order."""
        self._grid[0] = blocks
        is_current = current_device() == self._module.index
        for call in self._calls:
            if not is_current or self._launch(*call):
                # This thread has another context, or none yet.
                with driver.current(self._module.context):
                    driver.call("cuLaunchKernelEx", *call)


@cache
def load(index: int, package: str, file: str, kernels: tuple[str, ...]) -> Module | None:
    """Load a PTX file that `scripts/build-kernels` made. Return None if the GPU cannot run it.

    Loading waits for the device, once.
    """
    if torch.version.hip or torch.cuda.get_device_capability(index) < _MIN_CAPABILITY:
        return None
    try:
        return Module(index, files(package).joinpath(file).read_bytes(), kernels)
    except (OSError, AttributeError, driver.DriverError) as error:
        warn(f"the kernels of {file} are not usable ({error}), so slower torch ops do their work")
        return None
