"""The part of the Lightning integration that depends on Lightning's private names.

Lightning's logger connector reads each tensor before a logger or the progress bar sees it, and the
public hooks show neither validation's per-step values nor the step that loggers get. So for the
length of a stage, the trainer's connector becomes a subclass that leaves tensors unread.
"""

from collections.abc import Mapping
from operator import attrgetter
from typing import Any

from torch import Tensor

from asynclog import AsyncLogger

NAMES = (  # paths from a trainer; if one is missing, the connector is left as it is
    "__class__._results",
    "_logger_connector.__class__.metrics",
    "_logger_connector.__class__.progress_bar_metrics",
    "_logger_connector.__class__.should_update_logs",
    "_logger_connector._first_loop_iter",
    "_logger_connector._progress_bar_metrics",
    "_logger_connector.log_metrics",
    "_logger_connector.update_train_step_metrics",
    "fit_loop._should_accumulate",
    "fit_loop.epoch_loop._batches_that_stepped",
    "test_loop._results._forked_name",
    "test_loop._results._get_cache",
    "test_loop._results.valid_items",
)


def stop_reading(trainer: Any, takes_tensors: type) -> bool:
    """Have loggers of the given class get tensors, at every step. False if that cannot be done."""
    try:
        attrgetter(*NAMES)(trainer)
    except AttributeError:
        return False
    connector = trainer._logger_connector
    if not hasattr(connector, "relay"):
        connector.__class__ = _without_reads(type(connector))
        connector.relay = _Relay(trainer, takes_tensors)
    return True


def restore(trainer: Any) -> None:
    """Undo `stop_reading`, if it was done."""
    connector: Any = getattr(trainer, "_logger_connector", None)
    if hasattr(connector, "relay"):
        connector.relay.bar.close()
        del connector.relay
        connector.__class__ = type(connector).__base__
        _read(connector._progress_bar_metrics)


def _without_reads(stock: Any) -> type:
    class Connector(stock):  # type: ignore[misc]
        relay: _Relay

        @property
        def metrics(self) -> Any:
            """Lightning's own, but with tensors for the progress bar."""
            results = self.trainer._results
            shown = [result for _, result in results.valid_items() if result.meta.prog_bar]
            if not shown:
                return super().metrics
            # Lightning reads whatever is meant for the bar, so hide that flag from it.
            for result in shown:
                result.meta.prog_bar = False
            try:
                metrics = super().metrics
            finally:
                for result in shown:
                    result.meta.prog_bar = True
            on_step = self._first_loop_iter is not None
            for result in shown:
                if (value := results._get_cache(result, on_step)) is not None:
                    metrics["pbar"][results._forked_name(result, on_step)[1]] = value
            return metrics

        @property
        def progress_bar_metrics(self) -> dict[str, Any]:
            """Between epochs they are read, as the line that a bar leaves behind must be exact."""
            metrics = super().progress_bar_metrics
            between_epochs = self._first_loop_iter is None
            return _read(metrics) if between_epochs else self.relay.bar.arrived(metrics)

        def update_train_step_metrics(self) -> None:
            trainer = self.trainer
            if self.should_update_logs or trainer.fast_dev_run:
                super().update_train_step_metrics()
            elif not (
                trainer.fit_loop._should_accumulate()
                and trainer.lightning_module.automatic_optimization
            ):
                self.relay.send(self.metrics["log"], None)

        def log_metrics(self, metrics: dict[str, Any], step: int | None = None) -> None:
            self.relay.send(metrics, step)
            loggers = self.trainer.loggers
            if others := [other for other in loggers if not isinstance(other, self.relay.takers)]:
                self.trainer.loggers = others
                try:
                    super().log_metrics(metrics, step)
                finally:
                    self.trainer.loggers = loggers

    return Connector


class _Relay:
    """Passes on what is new, at the step that Lightning would give it."""

    def __init__(self, trainer: Any, takers: type) -> None:
        self.takers = takers
        self.bar = _BarValues()
        self._trainer = trainer
        self._sent: dict[str, Any] = {}

    def send(self, metrics: Mapping[str, Any], step: int | None) -> None:
        if not metrics:
            return
        fresh = {name: v for name, v in metrics.items() if not _is_same(v, self._sent.get(name))}
        self._sent.update(fresh)
        if step is None and "step" in metrics:
            step = int(metrics["step"])
            fresh.pop("step", None)
        elif step is None:
            step = self._trainer.fit_loop.epoch_loop._batches_that_stepped
            fresh.setdefault("epoch", self._trainer.current_epoch)
        for logger in self._trainer.loggers:  # a tuner's trial runs take ours out
            if isinstance(logger, self.takers):
                logger.log_metrics(fresh, step)  # type: ignore[attr-defined]


class _BarValues:
    """Brings the bar's tensors to the host. It has its own logger, as some are not to be logged."""

    def __init__(self) -> None:
        self._logger: AsyncLogger | None = None

    def arrived(self, metrics: Mapping[str, Any]) -> dict[str, Any]:
        """The metrics, with each tensor replaced by the newest number of that name, if any."""
        tensors = {name: value for name, value in metrics.items() if isinstance(value, Tensor)}
        if not tensors:
            return dict(metrics)
        self._logger = self._logger or AsyncLogger(None, on_nonfinite="ignore")
        self._logger.log(tensors)
        latest = self._logger.latest
        return {
            name: latest[name] if name in tensors else value
            for name, value in metrics.items()
            if name in latest or name not in tensors
        }

    def close(self) -> None:
        if self._logger is not None:
            self._logger.close()


def _is_same(value: Any, sent: Any) -> bool:
    """Lightning repeats a name's last value until the epoch ends, as a new view of the same memory.

    `self.log` copies each value, and no copy can take the address of one that is still held.
    """
    return (
        isinstance(value, Tensor)
        and isinstance(sent, Tensor)
        and value.data_ptr() == sent.data_ptr() != 0
    )


def _read(metrics: dict[str, Any]) -> dict[str, Any]:
    metrics.update({name: v.item() for name, v in metrics.items() if isinstance(v, Tensor)})
    return metrics
