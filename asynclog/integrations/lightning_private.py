"""The part of the Lightning integration that depends on Lightning's private names.

Lightning's logger connector reads each tensor before a logger or the progress bar sees it, and the
public hooks show neither validation's per-step values nor the step that loggers get. So for the
length of a stage, the trainer's connector becomes a subclass that leaves tensors unread.
"""

from collections.abc import Mapping
from functools import partial
from inspect import signature
from operator import attrgetter
from typing import Any

from torch import Tensor

from asynclog import AsyncLogger
from asynclog.integrations.relay import Relay

NAMES = (  # paths from a trainer; if one is missing, the connector is left as it is
    "__class__._results",
    "_logger_connector.__class__.metrics",
    "_logger_connector.__class__.progress_bar_metrics",
    "_logger_connector.__class__.should_update_logs",
    "_logger_connector._first_loop_iter",
    "_logger_connector._logged_metrics",
    "_logger_connector._progress_bar_metrics",
    "_logger_connector.log_metrics",
    "_logger_connector.update_train_step_metrics",
    "fit_loop._should_accumulate",
    "fit_loop.epoch_loop._batches_that_stepped",
    "test_loop._results._forked_name",
    "test_loop._results._get_cache",
    "test_loop._results.valid_items",
)


def stop_reading(trainer: Any, adapter_class: type, every_step: bool) -> bool:
    """Have adapters get tensors at every step, and feed other loggers from the background.

    False if that cannot be done.
    """
    try:
        attrgetter(*NAMES)(trainer)
    except AttributeError:
        return False
    connector = trainer._logger_connector
    if not hasattr(connector, "router"):
        connector.router = _Router(trainer, adapter_class)
        connector.__class__ = _without_reads(type(connector))
    connector.router.every_step |= every_step
    return True


def restore(trainer: Any) -> None:
    """Undo `stop_reading`, if it was done. It waits until the user's loggers have everything."""
    connector: Any = getattr(trainer, "_logger_connector", None)
    if hasattr(connector, "router"):
        connector.__class__ = type(connector).__base__
        vars(connector).pop("router").close()
        _read(connector._progress_bar_metrics)


def is_between_epochs(trainer: Any) -> bool:
    """Then Lightning logs what it has reduced over an epoch or a validation."""
    return getattr(getattr(trainer, "_logger_connector", None), "_first_loop_iter", True) is None


def synced(trainer: Any) -> set[str]:
    """The names whose values Lightning or torchmetrics has reduced over the ranks."""
    try:
        results: Any = trainer._results or {}
        on_step = not is_between_epochs(trainer)
        return {
            results._forked_name(result, on_step)[1]
            for result in results.values()
            if result.meta.sync.should or not (result.is_tensor or on_step)
        }
    except AttributeError:
        return set()


def _without_reads(stock: Any) -> type:
    class Connector(stock):  # type: ignore[misc]
        router: _Router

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
            between_epochs = is_between_epochs(self.trainer)
            return _read(metrics) if between_epochs else self.router.bar.arrived(metrics)

        def update_train_step_metrics(self) -> None:
            trainer = self.trainer
            if self.should_update_logs or trainer.fast_dev_run:
                super().update_train_step_metrics()
            elif not (
                trainer.fit_loop._should_accumulate()
                and trainer.lightning_module.automatic_optimization
            ):
                self.router.send(self.metrics["log"], None, is_due=False)

        def log_metrics(self, metrics: dict[str, Any], step: int | None = None) -> None:
            self._logged_metrics.update(metrics if self.trainer.loggers else {})
            self.router.send(metrics, step, is_due=True)

    return Connector


class _Router:
    """Passes values on to the loggers, at the step that Lightning would give them."""

    def __init__(self, trainer: Any, adapter_class: type) -> None:
        self.bar = _BarValues()
        self.every_step = False  # for the user's own loggers too
        self._trainer = trainer
        self._adapter_class = adapter_class
        self._sent: dict[str, Any] = {}
        theirs = [each for each in trainer.loggers if not isinstance(each, adapter_class)]
        self._relay = Relay(theirs, later="log_metrics") if theirs else None

    def send(self, metrics: Mapping[str, Any], step: Any, *, is_due: bool) -> None:
        """`is_due`: Lightning itself would log now."""
        if not metrics:
            return
        trainer, values = self._trainer, dict(metrics)
        if step is None and (step := values.pop("step", None)) is None:
            step = trainer.fit_loop.epoch_loop._batches_that_stepped
            values.setdefault("epoch", trainer.current_epoch)
        fresh = None
        for logger in trainer.loggers:  # a tuner's trial runs put in others
            if isinstance(logger, self._adapter_class):
                fresh = self._take_fresh(values) if fresh is None else fresh
                logger.log_metrics(fresh, int(step))  # type: ignore[attr-defined]
            elif self._relay and (is_due or (self.every_step and trainer.log_every_n_steps)):
                self._relay.call_later(partial(_log_to, logger, is_due), values, step)

    def close(self) -> None:
        self.bar.close()
        if self._relay is not None:
            self._relay.close()

    def _take_fresh(self, values: dict[str, Any]) -> dict[str, Any]:
        fresh = {name: v for name, v in values.items() if not _is_same(v, self._sent.get(name))}
        self._sent.update(fresh)
        return fresh


def _log_to(logger: Any, is_due: bool, values: dict[str, Any], step: float) -> None:
    """Saving costs more than logging, so it keeps to Lightning's own pace."""
    # DVCLive saves inside log_metrics, if told to or if Lightning's functions are on the stack.
    can_be_told = is_due and "sync" in signature(logger.log_metrics).parameters
    logger.log_metrics(metrics=values, step=int(step), **({"sync": True} if can_be_told else {}))
    if is_due:
        logger.save()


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
