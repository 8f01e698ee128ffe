"""Hooks into torch for the finder: tensor operations, other calls, and the sync debug mode.

The hooks stay invisible to `torch.compile`, which traces straight through them. This file has the
private names of torch and of Python that they need.
"""

import os
import re
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from functools import wraps
from typing import Any, TypeVar
from unittest import mock

import torch
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from asynclog.syncs.blame import Stack

F = TypeVar("F", bound=Callable[..., Any])
# A handler makes the call `function(*args, **kwargs)`, and returns its result.
Handler = Callable[[Callable[..., Any], Sequence[Any], Mapping[str, Any]], Any]

# Scripts replace the public hook, as `logging.captureWarnings` does. This one is called before it.
WARNING_HOOK = "_showwarnmsg"
_WAITED = "called a synchronizing CUDA operation"
_MESSAGES = re.compile(f"{_WAITED}|Synchronization debug mode is a prototype", re.IGNORECASE)
_FILTER = ("always", _MESSAGES, UserWarning, None, 0)


def never_compiled_alone(function: F) -> F:
    """Makes a function run as plain Python at a graph break, while the compiler can trace it.

    `torch.compiler.disable` would break the graph at every operation. Torch 2.6 lacks these names,
    so there waits at graph breaks are not timed.
    """
    with suppress(AttributeError, TypeError):
        frames: Any = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def unwatched_compilations() -> int:
    """Returns how many frames were compiled while `never_compiled_alone` could not work."""
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    has_names = hasattr(torch._C._dynamo.eval_frame, "set_code_exec_strategy")
    return 0 if has_names else counters.get("frames", {}).get("total", 0)


def checks_overflow_itself(optimizer: object) -> bool:
    """A fused optimizer checks on the GPU, so `GradScaler.step` need not read the result."""
    return getattr(optimizer, "_step_supports_amp_scaling", False)


class TensorCalls(TorchFunctionMode):
    """Passes each of this thread's operations on tensors to the handler."""

    def __init__(self, handler: Handler) -> None:
        self._handler = handler

    @never_compiled_alone
    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if is_dynamo_compiling():
            return func(*args, **(kwargs or {}))
        return self._handler(func, args, kwargs or {})


def intercept(owner: object, name: str, handler: Handler) -> AbstractContextManager[object]:
    """Within the block, passes every thread's calls of `owner.name` to the handler."""
    function = getattr(owner, name)

    @wraps(function)
    @never_compiled_alone
    def call(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return function(*args, **kwargs)
        return handler(function, args, kwargs)

    return mock.patch.object(owner, name, call)


class DebugMode:
    """Turns each warning of torch's sync debug mode into `on_wait()`, on the thread that waited."""

    def __init__(self, on_wait: Callable[[], None]) -> None:
        self._on_wait = on_wait
        self._earlier_mode: int | None = None
        self._show = getattr(warnings, WARNING_HOOK)

    def __enter__(self) -> None:
        setattr(warnings, WARNING_HOOK, self._on_warning)

    def __exit__(self, *_: object) -> None:
        if self._earlier_mode is not None:
            torch.cuda.set_sync_debug_mode(self._earlier_mode)
        filters: Any = warnings.filters
        if _FILTER in filters:
            filters.remove(_FILTER)
        setattr(warnings, WARNING_HOOK, self._show)

    def has_gpu(self) -> bool:
        """Tells whether the program itself has started CUDA.

        Even asking whether there is a GPU would fix CUDA_VISIBLE_DEVICES and spoil later forks.
        """
        return torch.cuda.is_initialized()

    def enable(self) -> bool:
        """Makes sure that the next wait is reported. Returns False if CUDA has not started."""
        if not self.has_gpu():
            return False
        if not warnings.filters or warnings.filters[0] != _FILTER:  # many scripts ignore them all
            warnings.filterwarnings("always", _MESSAGES.pattern, UserWarning)
        if self._earlier_mode is None:
            self._earlier_mode = torch.cuda.get_sync_debug_mode()
            torch.cuda.set_sync_debug_mode("warn")
        return True

    @never_compiled_alone
    def _on_warning(self, warning: warnings.WarningMessage) -> None:
        text = str(warning.message)
        if text.startswith(_WAITED):
            self._on_wait()
        elif not _MESSAGES.match(text):
            _point_at_real_caller(warning)
            self._show(warning)


def _point_at_real_caller(warning: warnings.WarningMessage) -> None:
    """Torch attributes its warnings to its direct caller, which is now the finder."""
    from_finder = os.path.dirname(warning.filename) == os.path.dirname(__file__)
    if from_finder and (caller := Stack().caller()):
        warning.filename, warning.lineno = caller.f_code.co_filename, caller.f_lineno
