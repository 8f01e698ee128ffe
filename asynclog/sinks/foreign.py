"""Calls another library's tracker from a sink's thread, as if from the user's."""

import contextvars
import sys
from collections.abc import Callable
from typing import Any

from asynclog.core.media import is_wandb_object
from asynclog.errors import Rejected
from asynclog.sinks.outages import causes, is_outage


class Caller:
    """Captures the thread-local state of trackers on one thread, for calls on another.

    trackio finds its run in a context variable, and MLflow in a thread-local list.
    """

    def __init__(self) -> None:
        self._context = contextvars.copy_context()
        stack = _mlflow_run_stack()
        self._mlflow_runs = [] if stack is None else list(stack.get())

    def call(self, function: Callable[[], object]) -> None:
        """Raise Rejected for all but an OSError or an outage, as a retry repeats part of a call."""
        try:
            self.run(function)
        except (OSError, Rejected):
            raise
        except Exception as error:
            if any(map(is_outage, causes(error))):
                raise
            raise Rejected(f"the tracker raised {error!r}") from error

    def run(self, function: Callable[[], object]) -> None:
        """Call the function, and let its errors pass unchanged."""
        if (stack := _mlflow_run_stack()) is not None:
            own_runs = stack.get()
            stack.set(self._mlflow_runs[:])
        try:
            self._context.run(function)
        finally:
            if stack is not None:
                stack.set(own_runs)


def destination_of(tracker: Any) -> Any:
    """Return the writer or run in a Lightning logger or Accelerate tracker, or else the object."""
    return getattr(tracker, "experiment", getattr(tracker, "tracker", tracker))


def wandb_run_of(tracker: Any) -> Any:
    destination = destination_of(tracker)
    if getattr(destination, "__name__", None) == "wandb":  # the module
        destination = destination.run
    is_run = is_wandb_object(destination) and hasattr(destination, "define_metric")
    return destination if is_run else None


def _mlflow_run_stack() -> Any:
    """This is private, but the public way to make a run active starts it again on the server."""
    stack = getattr(sys.modules.get("mlflow.tracking.fluent"), "_active_run_stack", None)
    return stack if hasattr(stack, "set") else None
