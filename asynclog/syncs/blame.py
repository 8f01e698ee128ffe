"""Reading the call stack: which of the user's lines a wait is charged to, if any."""

import inspect
import os
import sysconfig
from dataclasses import dataclass
from itertools import dropwhile
from types import FrameType
from typing import Self

from asynclog.syncs.kinds import Kind

_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_GENERATED = ("<frozen ", "<eval_with_key>")
_INSTALLED = ("site-packages", "dist-packages")

# Modules that only pass a call on, from the code that made it to the finder.
_GO_BETWEENS = (
    "asynclog.syncs",
    "torch._jit_internal",
    "torch._tensor",
    "torch.functional",
    "torch.overrides",
)
# Compiling and tuning kernels waits many times, but only during the first steps.
_COMPILER = (
    "torch._dynamo.convert_frame",
    "torch._inductor.runtime.benchmarking",
    "torch._inductor.runtime.triton_heuristics",
)
_SETUP = {
    ("torch.nn.modules.module", "_apply"),
    ("torch.nn.modules.module", "load_state_dict"),
    ("torch.optim.optimizer", "load_state_dict"),
    ("torch.serialization", "load"),
    ("torch.serialization", "save"),
}


@dataclass(frozen=True)
class Site:
    file: str
    line: int
    kind: Kind
    inside: str | None  # the library's line, where the user's only called it


class Stack:
    """The calling thread's frames, innermost first, from the call into torch up to the script."""

    def __init__(self, frames: list[FrameType]) -> None:
        self._frames = frames

    @classmethod
    def here(cls) -> Self:
        frames = []
        frame = inspect.currentframe()
        frame = frame and frame.f_back  # a frame that held itself would keep its callers alive
        while frame is not None and not belongs_to(frame, "asynclog.syncs.script"):
            frames.append(frame)
            frame = frame.f_back
        return cls(list(dropwhile(_is_go_between, frames)))

    def site(self, kind: Kind) -> Site | None:
        """The innermost line of the user's own, or failing that, of any library but torch."""
        if any(belongs_to(frame, *_COMPILER) for frame in self._frames):
            return None
        callers = [frame for frame in self._frames if not _is_machinery(frame)]
        if not callers:
            return None
        charged = next((frame for frame in callers if not _is_installed(frame)), callers[0])
        below = self._frames[: self._frames.index(charged)]
        if any((_module(frame), frame.f_code.co_name) in _SETUP for frame in below):
            kind = Kind.SETUP
        inside = None if charged is callers[0] else f"{_module(callers[0])}:{callers[0].f_lineno}"
        return Site(charged.f_code.co_filename, charged.f_lineno, kind, inside)

    def is_host_work(self) -> bool:
        """Whether the call's tensors would be on the CPU even in a run that had a GPU."""
        if not self._frames or any(belongs_to(f, "torch.utils.data") for f in self._frames):
            return True
        caller = self._frames[0]
        if belongs_to(caller, "torch.utils.tensorboard"):  # reads the user's tensors
            return False
        return belongs_to(caller, "torch", "asynclog")

    def caller(self) -> FrameType | None:
        return self._frames[0] if self._frames else None


def belongs_to(frame: FrameType, *packages: str) -> bool:
    module = f"{_module(frame)}."
    return any(module.startswith(f"{package}.") for package in packages)


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_go_between(frame: FrameType) -> bool:
    return belongs_to(frame, *_GO_BETWEENS) or frame.f_code.co_name == "__torch_function__"


def _is_installed(frame: FrameType) -> bool:
    return any(part in _INSTALLED for part in frame.f_code.co_filename.split(os.sep))


def _is_machinery(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    return (
        belongs_to(frame, "torch", "asynclog")
        or file.startswith(_GENERATED)
        or (file.startswith(_STANDARD_LIBRARY) and not _is_installed(frame))
    )
