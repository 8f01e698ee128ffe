"""The option `watch` of the frameworks' integrations."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from asynclog import AsyncLogger, Watch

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
    logger: AsyncLogger,
    model: Any,
    optimizers: Any,
    options: dict[str, Any],
    step: Callable[[], int],
) -> Watch:
    """`step` gives the framework's number for the optimizer step that is under way."""
    watch = logger.watch(model, optimizers, **options)
    assert watch._watcher is not None
    watch._watcher.take_steps_from(step)
    return watch
