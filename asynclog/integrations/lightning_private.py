"""This part of the Lightning integration depends on Lightning's private names.

Lightning's logger connector reads each tensor before a logger or the progress bar sees it, and the
public hooks show neither validation's per-step values nor the step that loggers get. So for the
length of a stage, the trainer's connector becomes a subclass that leaves tensors unread.
"""

from collections.abc import Mapping
from contextlib import ExitStack
from operator import attrgetter
from typing import Any

from torch import Tensor

from asynclog import AsyncLogger
from asynclog.integrations.lightning_loggers import StockLogger, in_background
from asynclog.integrations.patch import Function, Patch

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


def stop_reading(trainer: Any, adapter_class: type) -> "_Router | None":
    """Have adapters get tensors at every step. Return None if that cannot be done."""
    try:
        attrgetter(*NAMES)(trainer)
    except AttributeError:
        return None
    connector = trainer._logger_connector
    if not hasattr(connector, "router"):
        connector.router = _Router(trainer, adapter_class)
        connector.__class__ = _without_reads(type(connector))
    return connector.router


def wait_for_loggers(trainer: Any) -> None:
    if router := getattr(getattr(trainer, "_logger_connector", None), "router", None):
        router.wait()


def log_batch_now(trainer: Any) -> None:
    """Lightning saves a checkpoint in mid-epoch before it logs the batch that has just ended."""
    connector: Any = getattr(trainer, "_logger_connector", None)
    is_in_batch = trainer.training and not is_between_epochs(trainer)
    if hasattr(connector, "router") and is_in_batch and _ends_step(trainer):
        connector.router.send(connector.metrics["log"], None, is_due=False, only_ours=True)


def restore(trainer: Any) -> None:
    """Undo `stop_reading`, if it was done. It waits until the user's loggers have everything."""
    connector: Any = getattr(trainer, "_logger_connector", None)
    if hasattr(connector, "router"):
        connector.__class__ = type(connector).__base__
        vars(connector).pop("router").close()
        _read(connector._progress_bar_metrics)


def current_step(trainer: Any) -> int:
    """Return the step at which Lightning's own loggers put this batch's values."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def is_between_epochs(trainer: Any) -> bool:
    """Between epochs, Lightning logs what it has reduced over an epoch or a validation."""
    return getattr(getattr(trainer, "_logger_connector", None), "_first_loop_iter", True) is None


def synced(trainer: Any) -> set[str]:
    """Return the names whose values Lightning or torchmetrics has reduced over the ranks."""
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


def _ends_step(trainer: Any) -> bool:
    accumulates = trainer.fit_loop._should_accumulate()
    return not (accumulates and trainer.lightning_module.automatic_optimization)


def _without_reads(stock: Any) -> type:
    class Connector(stock):  # type: ignore[misc]
        router: _Router

        @property
        def metrics(self) -> Any:
            """Return Lightning's metrics, but with tensors for the progress bar."""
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
            """Only the bar may get older values, and not for its last line of an epoch."""
            metrics, bar = super().progress_bar_metrics, self.router.bar
            may_lag = bar.is_asking and not is_between_epochs(self.trainer)
            return bar.arrived(metrics) if may_lag else _read(metrics)

        def __reduce__(self) -> tuple[Any, ...]:
            """A copy of the trainer has Lightning's own connector."""
            state = {name: value for name, value in vars(self).items() if name != "router"}
            return object.__new__, (stock,), state

        def update_train_step_metrics(self) -> None:
            trainer = self.trainer
            if self.should_update_logs or trainer.fast_dev_run:
                super().update_train_step_metrics()
            elif _ends_step(trainer):
                self.router.send(self.metrics["log"], None, is_due=False)

        def log_metrics(self, metrics: dict[str, Any], step: int | None = None) -> None:
            self._logged_metrics.update(metrics if self.trainer.loggers else {})
            self.router.send(metrics, step, is_due=True)

    return Connector


class _Router:
    """Passes values on to the loggers, at the step that Lightning would give them."""

    def __init__(self, trainer: Any, adapter_class: type) -> None:
        self.bar = _BarValues(trainer.progress_bar_callback)
        self._trainer = trainer
        self._adapter_class = adapter_class
        self._sent_to_ours: dict[str, Any] = {}
        self._sent_to_theirs: dict[str, Any] = {}
        self._theirs: dict[int, StockLogger] = {}  # by id: a script may add loggers at any time
        self._in_background = self._every_step = False

    def take_over(self, every_step: bool) -> None:
        """Feed the trainer's own loggers from the background."""
        self._in_background, self._every_step = True, every_step
        for logger in self._trainer.loggers:
            if not isinstance(logger, self._adapter_class):
                self._own(logger)

    def send(
        self, metrics: Mapping[str, Any], step: Any, *, is_due: bool, only_ours: bool = False
    ) -> None:
        """`is_due` says that Lightning itself would log now."""
        if not metrics:
            return
        trainer, values = self._trainer, dict(metrics)
        if step is None and (step := values.pop("step", None)) is None:
            step = current_step(trainer)
            values.setdefault("epoch", trainer.current_epoch)
        ours: list[Any] = [x for x in trainer.loggers if isinstance(x, self._adapter_class)]
        fresh = _not_yet_sent(values, self._sent_to_ours) if ours else {}
        for logger in ours:
            logger.log_metrics(fresh, int(step))
        theirs = [] if only_ours else [x for x in trainer.loggers if x not in ours]
        fresh = _not_yet_sent(values, self._sent_to_theirs) if theirs else {}
        for logger in theirs:
            if is_due:
                self._own(logger).log(values, step)
            elif self._every_step and trainer.log_every_n_steps and fresh.keys() - {"epoch"}:
                self._own(logger).log_between(fresh, step)

    def wait(self) -> None:
        for each in self._theirs.values():
            each.wait()

    def close(self) -> None:
        with ExitStack() as closing:
            closing.callback(self.bar.close)
            for each in self._theirs.values():
                closing.callback(each.close)

    def _own(self, logger: Any) -> StockLogger:
        if id(logger) not in self._theirs:
            self._theirs[id(logger)] = (
                in_background(logger, self._trainer) if self._in_background else StockLogger(logger)
            )
        return self._theirs[id(logger)]


class _BarValues:
    """Brings the bar's tensors to the host. It has its own logger, as some are not to be logged."""

    def __init__(self, bar: object) -> None:
        self.is_asking = False
        self._logger: AsyncLogger | None = None
        self._patch = None if bar is None else Patch(bar, "get_metrics", self._ask)

    def arrived(self, metrics: Mapping[str, Any]) -> dict[str, Any]:
        """Replace each tensor with the newest number of its name, or else leave it out."""
        tensors = {name: value for name, value in metrics.items() if isinstance(value, Tensor)}
        if not tensors:
            return dict(metrics)
        if self._logger is None:
            self._logger = AsyncLogger(None, on_nonfinite="ignore", catch_sigterm=False)
            self._logger._pipeline.hangs.is_enabled = False  # its steps are not the trainer's
        self._logger.log(tensors)
        latest = self._logger.latest
        return {
            name: latest[name] if name in tensors else value
            for name, value in metrics.items()
            if name in latest or name not in tensors
        }

    def close(self) -> None:
        if self._patch is not None:
            self._patch.undo()
        if self._logger is not None:
            self._logger.close()

    def _ask(self, get_metrics: Function, /, *args: object, **kwargs: object) -> object:
        self.is_asking = True
        try:
            return get_metrics(*args, **kwargs)
        finally:
            self.is_asking = False


def _not_yet_sent(values: Mapping[str, Any], sent: dict[str, Any]) -> dict[str, Any]:
    """Return the values that are new, and add them to `sent`."""
    fresh = {name: value for name, value in values.items() if not _is_same(value, sent.get(name))}
    sent.update(fresh)
    return fresh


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
