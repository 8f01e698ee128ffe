"""This module implements the integrations' options `uploads` and `watch`.

A batch is uploaded just before the framework moves it. The framework then finds those tensors on
the device, and moves whatever is left in its own way.
"""

import dataclasses
import inspect
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from asynclog import AsyncLogger, Watch
from asynclog.copies import Device, check_device
from asynclog.device.nested import Function, map_parts
from asynclog.device.uploads import upload
from asynclog.runtime.diagnostics import warn
from asynclog.watch.model import CannotWatch
from asynclog.watch.optimizers import check_optimizers

WatchOption = bool | Mapping[str, Any]  # True, or the keyword arguments of `AsyncLogger.watch`


def check_uploads(uploads: bool) -> bool:
    if not isinstance(uploads, bool):
        raise TypeError(f"uploads takes True or False, not {uploads!r:.60}")
    return uploads


def upload_first(batch: Any, device: Device, *, enters_dataclasses: bool = False) -> Any:
    """Upload only tensors that the framework would move too."""
    if (device := check_device(device)).type != "cuda":
        return batch
    return upload(batch, device, partial(_map_tensors, enters_dataclasses=enters_dataclasses))


def is_stock(method: object, function: Callable[..., object]) -> bool:
    """Tell whether a bound method is the framework's own function, and not the user's."""
    return getattr(method, "__func__", None) is function


def _map_tensors(batch: Any, function: Function, enters_dataclasses: bool) -> Any:
    """It enters only containers that each release of the framework is sure to treat alike."""

    def visit_tensor(value: Any) -> Any:
        return function(value) if isinstance(value, Tensor) else value

    def visit(value: Any) -> Any:
        if isinstance(value, Tensor):
            return function(value)
        kind = type(value)
        if hasattr(kind, "to"):  # it decides what moves. A tokenizer's batch moves its own tensors
            is_known = str(getattr(kind.to, "__module__", "")).startswith("transformers.")
            return map_parts(value, visit_tensor) if is_known else value
        if dataclasses.is_dataclass(kind):
            enters = enters_dataclasses and all(field.init for field in dataclasses.fields(kind))
        else:
            is_named_tuple = issubclass(kind, tuple) and hasattr(kind, "_make")
            enters = kind in (dict, OrderedDict, list, tuple) or is_named_tuple
        return map_parts(value, visit) if enters else value

    return visit(batch)


def check_watch(watch: WatchOption) -> dict[str, Any] | None:
    """Return the keyword arguments for `AsyncLogger.watch`, or None if the option is off."""
    if watch is None or isinstance(watch, bool):
        return {} if watch else None
    if not isinstance(watch, Mapping):
        raise TypeError(f"watch takes True, or options as in {{'outputs': ...}}, not {watch!r:.80}")
    inspect.signature(AsyncLogger.watch).bind(None, None, None, **watch)  # or raise
    return dict(watch)


def start_watch(
    logger: AsyncLogger, model: Any, optimizers: Any, options: dict[str, Any]
) -> Watch | None:
    """Returns None, after a warning, if the framework's model or optimizer cannot be watched."""
    try:
        return logger.watch(model, optimizers, **options)
    except CannotWatch as error:
        _go_on_without(error)
        return None


def follow_optimizers(watch: Watch | None, optimizers: Sequence[Any]) -> bool:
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
    """Let the watch measure a step that may have begun before `follow_optimizers`."""
    if watch is not None and watch._watcher is not None:
        for stepper in watch._watcher.steppers_of(optimizer):
            stepper.see_gradients()


def _go_on_without(error: CannotWatch) -> None:
    warn(f"training goes on without the watch, and watch=False ends this warning: {error}")
