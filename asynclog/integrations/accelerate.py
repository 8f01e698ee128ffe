"""Accelerate: `accelerator.log` takes tensors as they are, without waiting for the device."""

from collections.abc import Callable, Mapping
from typing import Any

from asynclog import AsyncLogger
from asynclog.errors import needs_extra
from asynclog.integrations.patch import Patch
from asynclog.integrations.relay import Relay

with needs_extra("accelerate"):
    from accelerate import Accelerator
    from accelerate.tracking import GeneralTracker

__all__ = ["AsyncLogTracker", "log_in_background"]


def log_in_background(accelerator: Accelerator) -> None:
    """Have `accelerator.log` return at once, and feed the accelerator's own trackers from a thread.

    Give it tensors in place of their `.item()`. Call this before or after `init_trackers`.
    """
    if not isinstance(accelerator, Accelerator):
        raise TypeError(f"expected an Accelerator, not {accelerator!r:.60}")

    def take_over() -> None:
        for tracker in accelerator.trackers:
            if not isinstance(tracker, AsyncLogTracker) and not isinstance(tracker.log, Patch):
                Relay(tracker, later="log")  # the tracker holds it from here on

    def init_trackers(stock: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        stock(*args, **kwargs)
        take_over()

    take_over()
    if not isinstance(accelerator.init_trackers, Patch):
        Patch(accelerator, "init_trackers", init_trackers)


class AsyncLogTracker(GeneralTracker):  # type: ignore[misc]
    """For `Accelerator(log_with=AsyncLogTracker(logger))`. Give `accelerator.log` the tensors.

    `accelerator.end_training()` flushes the logger, and does not close it.
    """

    name = "asynclog"
    requires_logging_directory = False

    def __init__(self, logger: AsyncLogger) -> None:
        super().__init__()
        self._logger = logger

    @property
    def tracker(self) -> AsyncLogger:
        return self._logger

    def store_init_configuration(self, values: Mapping[str, Any]) -> None:
        self._logger.config(values)

    def log(self, values: Mapping[str, Any], step: int | None = None, **kwargs: Any) -> None:
        """`kwargs` go to `AsyncLogger.log`."""
        self._logger.log(values, step, **kwargs)

    def log_images(self, values: Mapping[str, Any], step: int | None = None, **kwargs: Any) -> None:
        """Each value is an image, a batch or a list. `kwargs` go to `AsyncLogger.image`."""
        for name, images in values.items():
            self._logger.image(name, images, step, **kwargs)

    def finish(self) -> None:
        self._logger.flush()
