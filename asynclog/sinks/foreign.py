"""Calling another library's tracker from a sink's thread, as if from the user's."""

import contextvars
import errno
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from asynclog.core.media import is_wandb_object
from asynclog.errors import Rejected
from asynclog.sinks.outages import causes, is_outage


class Caller:
    """What trackers keep for each thread, as it is on the thread that makes this.

    trackio finds its run in a context variable, and MLflow in a thread-local list.
    """

    def __init__(self) -> None:
        self._context = contextvars.copy_context()
        stack = _mlflow_run_stack()
        self._mlflow_runs = [] if stack is None else list(stack.get())

    def call(self, function: Callable[[], object]) -> None:
        """Only an OSError or an outage is worth another try, which repeats what the tracker did."""
        try:
            with rejecting_bad_file_names():
                self.run(function)
        except (OSError, Rejected):
            raise
        except Exception as error:
            if any(map(is_outage, causes(error))):
                raise
            raise Rejected(f"the tracker raised {error!r}") from error

    def run(self, function: Callable[[], object]) -> None:
        """The same, with the tracker's errors as they are."""
        if (stack := _mlflow_run_stack()) is not None:
            own_runs = stack.get()
            stack.set(self._mlflow_runs[:])
        try:
            self._run_in_its_directory(function)
        finally:
            if stack is not None:
                stack.set(own_runs)

    def _run_in_its_directory(self, function: Callable[[], object]) -> None:
        """Trackers make their directory only once, and so fail for good if it is removed."""
        try:
            self._context.run(function)
        except FileNotFoundError as error:
            directory = os.path.dirname(error.filename or "")
            if not directory or os.path.exists(directory):
                raise
            os.makedirs(directory, exist_ok=True)
            self._context.run(function)


@contextmanager
def rejecting_bad_file_names() -> Iterator[None]:
    """Some libraries name files after metrics. Such an OSError is no outage, and will not pass."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENAMETOOLONG, errno.EILSEQ):
            raise Rejected(f"no file can have that name: {error}") from error
        raise


def destination_of(tracker: Any) -> Any:
    """The writer or run in a Lightning logger or an Accelerate tracker. Else the object itself."""
    return getattr(tracker, "experiment", getattr(tracker, "tracker", tracker))


def wandb_run_of(tracker: Any) -> Any:
    destination = destination_of(tracker)
    if getattr(destination, "__name__", None) == "wandb":  # the module
        destination = destination.run
    is_run = is_wandb_object(destination) and hasattr(destination, "define_metric")
    return destination if is_run else None


def _mlflow_run_stack() -> Any:
    """Private. The public way to make a run active would start it again on the server."""
    stack = getattr(sys.modules.get("mlflow.tracking.fluent"), "_active_run_stack", None)
    return stack if hasattr(stack, "set") else None
