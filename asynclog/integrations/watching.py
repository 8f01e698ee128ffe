"""The option `watch` of the frameworks' integrations."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from asynclog import AsyncLogger, Watch
from asynclog.runtime.diagnostics import warn
from asynclog.watch.model import CannotWatch
from asynclog.watch.optimizers import check_optimizers

Option = bool | Mapping[str, Any]  # True, or the keyword arguments of `AsyncLogger.watch`


def check_option(watch: Option) -> dict[str, Any] | None:
    """The keyword arguments, or None if it is off."""
    if watch is None or isinstance(watch, bool):
        return {} if watch else None
    if not isinstance(watch, Mapping):
        raise TypeError(f"watch takes True, or options as in {{'outputs': ...}}, not {watch!r:.80}")
    inspect.signature(AsyncLogger.watch).bind(None, None, None, **watch)  # or raise
    return dict(watch)


def start(
    logger: AsyncLogger, model: Any, optimizers: Any, options: dict[str, Any]
) -> Watch | None:
    """Returns None, after a warning, if the framework's model or optimizer cannot be watched."""
    try:
        return logger.watch(model, optimizers, **options)
    except CannotWatch as error:
        _go_on_without(error)
        return None


def follow(watch: Watch | None, optimizers: Sequence[Any]) -> bool:
    """Move the watch to these optimizers if they are new, and tell whether they were."""
    if watch is None or (watcher := watch._watcher) is None or not watcher.is_open:
        return False
    try:
        if (inner := check_optimizers(optimizers)) == watcher.optimizers:
            return False
        watcher.follow(inner)
    except CannotWatch as error:
        _go_on_without(error)
        watch.close()
        return False
    return True


def join_step(watch: Watch | None, optimizer: Any) -> None:
    """For a step that may have begun before `follow`, so that the watch has missed its start."""
    if watch is not None and watch._watcher is not None:
        for stepper in watch._watcher.steppers_of(optimizer):
            stepper.see_gradients()


def _go_on_without(error: CannotWatch) -> None:
    warn(f"training goes on without the watch, and watch=False ends this warning: {error}")
