"""Accelerate: `accelerator.log` takes tensors as they are, without waiting for the device."""

from collections.abc import Callable, Mapping
from typing import Any

from asynclog import AsyncLogger
from asynclog.core.pickling import pickled_with
from asynclog.errors import needs_extra
from asynclog.integrations.options import check_uploads, upload_first
from asynclog.integrations.patch import Patch
from asynclog.integrations.relay import Relay

with needs_extra("accelerate"):
    from accelerate import Accelerator, data_loader
    from accelerate.tracking import GeneralTracker
    from accelerate.utils import send_to_device

__all__ = ["AsyncLogTracker", "log_in_background"]


def log_in_background(accelerator: Accelerator, *, uploads: bool = True) -> None:
    """Have `accelerator.log` return at once, and feed the accelerator's own trackers from a thread.

    Give it tensors in place of their `.item()`. Call this before or after `init_trackers`.
    Until `end_training`, all prepared loaders in the process move their batches without a wait,
    unless `uploads` is False.
    """
    if not isinstance(accelerator, Accelerator):
        raise TypeError(f"expected an Accelerator, not {accelerator!r:.60}")

    check_uploads(uploads)

    def take_over() -> None:
        set_uploads(uploads)
        for tracker in accelerator.trackers:
            if not isinstance(tracker, AsyncLogTracker) and not isinstance(tracker.log, Patch):
                Relay(tracker, later="log")  # the tracker holds it from here on

    def init_trackers(stock: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        stock(*args, **kwargs)
        take_over()

    def end_training(stock: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        set_uploads(False)
        stock(*args, **kwargs)

    take_over()
    Patch(accelerator, "init_trackers", init_trackers)
    Patch(accelerator, "end_training", end_training)


def set_uploads(is_on: bool) -> bool:
    """Choose how Accelerate's loaders in this process move batches. Return the earlier choice.

    The loaders have no hook for that, and are made anew when a run resumes. Their `non_blocking`
    would let a source change under the copy, and leave the copy in line with the GPU's work.
    """
    was_on = data_loader.send_to_device is _upload_and_send
    if is_on != was_on:
        data_loader.send_to_device = _upload_and_send if is_on else send_to_device
    return was_on


def _upload_and_send(batch: Any, device: Any, *args: Any, **kwargs: Any) -> Any:
    return send_to_device(upload_first(batch, device), device, *args, **kwargs)


@pickled_with(logger="_logger", uploads="_uploads")
class AsyncLogTracker(GeneralTracker):  # type: ignore[misc]
    """Pass it as `Accelerator(log_with=AsyncLogTracker(logger))`. It takes tensors as they are.

    `accelerator.end_training()` flushes the logger, and does not close it. Until then, all prepared
    loaders in the process move their batches without a wait, unless `uploads` is False.
    """

    name = "asynclog"
    requires_logging_directory = False
    _uploads = True  # for the pickles of 0.1 and 0.2, which had no such option

    def __init__(self, logger: AsyncLogger, *, uploads: bool = True) -> None:
        super().__init__()
        self._logger = logger
        self._uploads = check_uploads(uploads)
        self.start()

    def start(self) -> None:
        set_uploads(self._uploads)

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
        set_uploads(False)
        self._logger.flush()
