"""Private names of torch and of Python that the finder needs, each with a fallback."""

import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import torch

F = TypeVar("F", bound=Callable[..., Any])

# Scripts replace the public hook, as `logging.captureWarnings` does. This one is called before it.
WARNING_HOOK = "_showwarnmsg" if hasattr(warnings, "_showwarnmsg") else "showwarning"


def never_compiled_alone(function: F) -> F:
    """Run as plain Python when called at a graph break, yet let the compiler trace through it.

    `torch.compiler.disable` would break the graph at every operation. Without these names, waits
    at graph breaks are not timed.
    """
    with suppress(AttributeError, TypeError):
        frames: Any = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def unwatched_compilations() -> int:
    """How many frames have been compiled, if torch lacks those names, as 2.6 does."""
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    has_names = hasattr(torch._C._dynamo.eval_frame, "set_code_exec_strategy")
    return 0 if has_names else counters.get("frames", {}).get("total", 0)


def checks_overflow_itself(optimizer: object) -> bool:
    """As a fused optimizer does, so that `GradScaler.step` need not read the result."""
    return getattr(optimizer, "_step_supports_amp_scaling", False)
