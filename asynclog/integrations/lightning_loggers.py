"""These classes call one of a Lightning trainer's own loggers, at once or in the background."""

from inspect import signature
from typing import Any

from asynclog.integrations.arguments import read_now
from asynclog.integrations.relay import Relay
from asynclog.runtime.diagnostics import warn
from asynclog.sinks.foreign import wandb_run_of
from asynclog.sinks.wandb import hooks
from asynclog.sinks.wandb.user_rows import AddedRows


class StockLogger:
    """Calls the logger at once, as Lightning does."""

    def __init__(self, logger: Any) -> None:
        self.logger = logger

    def log(self, values: dict[str, Any], step: Any) -> None:
        """Log and save a step that Lightning would log too."""
        self.logger.log_metrics(metrics=read_now(values), step=int(step))
        self.logger.save()

    def log_between(self, values: dict[str, Any], step: Any) -> None:
        """Take any other step. This never saves, as saving costs more than logging."""

    def wait(self) -> None: ...

    def close(self) -> None: ...


class BackgroundLogger(StockLogger):
    def __init__(self, logger: Any) -> None:
        super().__init__(logger)
        # DVCLive saves inside log_metrics, if told to or if Lightning's functions are on the stack.
        self._saving = {"sync": True} if "sync" in signature(logger.log_metrics).parameters else {}
        self._relay = Relay(logger, later="log_metrics")
        run = wandb_run_of(logger)
        self._added = AddedRows.of(run) if run is not None and hooks.can_intercept(run) else None

    def log(self, values: dict[str, Any], step: Any) -> None:
        self._relay.call_later(self._log, values, step, **self._saving)
        self._relay.call_later(self.logger.save)  # apart, as only what fails is tried again

    def log_between(self, values: dict[str, Any], step: Any) -> None:
        self._relay.call_later(self._log, values, step)
        if self._added is not None:
            self._added.count += 1

    def wait(self) -> None:
        self._relay.wait()

    def close(self) -> None:
        self._relay.close()

    def _log(self, values: dict[str, Any], step: float, **options: object) -> None:
        self.logger.log_metrics(metrics=values, step=int(step), **options)


def in_background(logger: Any, trainer: Any) -> StockLogger:
    """The logger stays synchronous if a late call from another thread could do harm."""
    held = list(getattr(logger, "__dict__", {}).values())
    if any(each is trainer or each is trainer.lightning_module for each in held):
        reason = "holds the trainer or the module, whose state would have moved on"
    elif trainer.world_size > 1 and not hasattr(type(logger).log_metrics, "__wrapped__"):
        reason = "logs on every rank, and so may run collectives; if not, add @rank_zero_only"
    else:
        return BackgroundLogger(logger)
    warn(f"{type(logger).__name__} is called as before, with a wait, because it {reason}")
    return StockLogger(logger)
