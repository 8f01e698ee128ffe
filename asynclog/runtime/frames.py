"""Reads the call stack, to tell which of its frames are the user's."""

import inspect
import os
import sysconfig
from collections.abc import Iterable, Iterator
from types import FrameType

_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_GENERATED = ("<frozen ", "<eval_with_key>")
_INSTALLED = ("site-packages", "dist-packages")


def calling_frames() -> Iterator[FrameType]:
    """Yields this thread's frames, from the caller outwards."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame


def callers(frames: Iterable[FrameType]) -> list[FrameType]:
    """Returns the frames that belong to neither Python, torch nor asynclog."""
    return [frame for frame in frames if not _is_internal(frame)]


def users_frame(frames: Iterable[FrameType]) -> FrameType | None:
    """Returns the innermost frame of the user's code, or else of a library that called us."""
    found = callers(frames)
    return next((frame for frame in found if not _is_installed(frame)), found[0] if found else None)


def belongs_to(frame: FrameType, *packages: str) -> bool:
    module = f"{module_of(frame)}."
    return any(module.startswith(f"{package}.") for package in packages)


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_installed(frame: FrameType) -> bool:
    return any(part in _INSTALLED for part in frame.f_code.co_filename.split(os.sep))


def _is_internal(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    return (
        belongs_to(frame, "torch", "asynclog")
        or file.startswith(_GENERATED)
        or (file.startswith(_STANDARD_LIBRARY) and not _is_installed(frame))
    )
