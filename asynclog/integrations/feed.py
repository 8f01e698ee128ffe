"""How a framework's reports get into a logger: from the right ranks, and without false means."""

from collections.abc import Mapping
from typing import Any

from asynclog import AsyncLogger


class Feed:
    """Owned by the training thread."""

    def __init__(self, logger: AsyncLogger) -> None:
        if not isinstance(logger, AsyncLogger):
            raise TypeError(f"expected an AsyncLogger, not {logger!r:.60}: pass AsyncLogger(...)")
        self.logger = logger
        self._active = True
        self._last_steps: dict[str, int | None] = {}

    def set_rank(self, *, first: bool) -> None:
        """As with the frameworks' own loggers, only the first rank writes.

        Another takes part only if its logger sends its values to the first.
        """
        self._active = first or self.logger.distributed

    def log(self, values: dict[str, Any], step: int | None) -> None:
        """Log values that the framework has already reduced.

        A second value for one name and step is another result, such as the best checkpoint's after
        the last one's, and their mean would be true of neither. It gets no weight, so the first
        stands, unless the logger's rule for that name is "last".
        """
        if not self._active:
            return
        last_steps = self._last_steps
        if step is not None and step in map(last_steps.get, values):
            repeats = {name: v for name, v in values.items() if last_steps.get(name) == step}
            self.logger.log(repeats, step, weight=0)
            values = {name: v for name, v in values.items() if name not in repeats}
        if values:
            self.logger.log(values, step)
            last_steps.update(dict.fromkeys(values, step))

    def text(self, name: str, text: str, step: int) -> None:
        if self._active:
            self.logger.text(name, text, step)

    def config(self, settings: Mapping[str, Any]) -> None:
        if self._active and settings:
            self.logger.config(settings)

    def flush(self) -> None:
        if self._active:
            self.logger.flush()
