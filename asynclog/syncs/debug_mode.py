"""Listening to torch's sync debug mode, which warns each time that a call has waited."""

import os
import re
import warnings
from collections.abc import Callable
from typing import Any

import torch

from asynclog.syncs.blame import Stack
from asynclog.syncs.private import WARNING_HOOK, never_compiled_alone

_WAITED = "called a synchronizing CUDA operation"
_MESSAGES = re.compile(f"{_WAITED}|Synchronization debug mode is a prototype", re.IGNORECASE)
_FILTER = ("always", _MESSAGES, UserWarning, None, 0)


class DebugMode:
    """Calls `on_wait`, on the thread that waited, in place of showing the warning."""

    def __init__(self, on_wait: Callable[[], None]) -> None:
        self._on_wait = on_wait
        self._earlier_mode: int | None = None
        self._show = getattr(warnings, WARNING_HOOK)

    def __enter__(self) -> None:
        setattr(warnings, WARNING_HOOK, self._hear)

    def __exit__(self, *_: object) -> None:
        if self._earlier_mode is not None:
            torch.cuda.set_sync_debug_mode(self._earlier_mode)
        filters: Any = warnings.filters
        if _FILTER in filters:
            filters.remove(_FILTER)
        setattr(warnings, WARNING_HOOK, self._show)

    def has_gpu(self) -> bool:
        """Whether the program itself has started CUDA.

        Even asking whether there is a GPU would fix CUDA_VISIBLE_DEVICES and spoil later forks.
        """
        return torch.cuda.is_initialized()

    def listen(self) -> bool:
        """Be sure to hear the next wait, and tell whether there can be one."""
        if not self.has_gpu():
            return False
        if not warnings.filters or warnings.filters[0] != _FILTER:  # many scripts ignore them all
            warnings.filterwarnings("always", _MESSAGES.pattern, UserWarning)
        if self._earlier_mode is None:
            self._earlier_mode = torch.cuda.get_sync_debug_mode()
            torch.cuda.set_sync_debug_mode("warn")
        return True

    @never_compiled_alone
    def _hear(self, warning: Any, *details: Any) -> None:
        text = str(getattr(warning, "message", warning))
        if text.startswith(_WAITED):
            self._on_wait()
        elif not _MESSAGES.match(text):
            _readdress(warning)
            self._show(warning, *details)


def _readdress(warning: Any) -> None:
    """Torch blames its warnings on its caller, which is now the finder: name the real one."""
    from_finder = os.path.dirname(getattr(warning, "filename", "")) == os.path.dirname(__file__)
    if from_finder and (caller := Stack.here().caller()):
        warning.filename, warning.lineno = caller.f_code.co_filename, caller.f_lineno
