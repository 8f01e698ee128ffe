"""Accelerate: a tracker that takes tensors as they are, without waiting for the device."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from asynclog import AsyncLogger
from asynclog.errors import needs_extra

with needs_extra("accelerate"):
    from accelerate.tracking import GeneralTracker

__all__ = ["AsyncLogTracker"]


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
        """Strings are logged as text, and `None` is skipped. `kwargs` go to `AsyncLogger.log`."""
        scalars = {name: v for name, v in values.items() if not isinstance(v, str | None)}
        if scalars:
            self._logger.log(scalars, step, **kwargs)
        for name, value in values.items():
            if isinstance(value, str):
                self._logger.text(name, value, step)

    def log_images(self, values: Mapping[str, Any], step: int | None = None, **kwargs: Any) -> None:
        """Each value is an image, a batch or a list. `kwargs` go to `AsyncLogger.image`."""
        for name, images in values.items():
            if isinstance(images, list | tuple):
                images = torch.stack(images) if torch.is_tensor(images[0]) else np.stack(images)
            self._logger.image(name, images, step, **kwargs)

    def finish(self) -> None:
        self._logger.flush()
