"""Lightning: what a module gives `self.log`, at every step, without waiting for the device."""

from argparse import Namespace
from typing import TYPE_CHECKING, Any

from asynclog import AsyncLogger
from asynclog.errors import needs_extra
from asynclog.integrations import lightning_private
from asynclog.integrations.feed import Feed
from asynclog.runtime.diagnostics import warn

with needs_extra("lightning"):
    try:
        import lightning.pytorch as pl
    except ModuleNotFoundError:
        if not TYPE_CHECKING:
            import pytorch_lightning as pl

__all__ = ["AsyncLogCallback"]


class AsyncLogCallback(pl.Callback):
    """Logs `self.log`'s values from the background, under Lightning's own names and steps.

    Without a `logger`, it feeds the trainer's own loggers. With one, that gets every step, and the
    trainer's are left as they are. It flushes the logger after each stage, and never closes it.

    Args:
        every_step: False keeps the trainer's own loggers to `log_every_n_steps`.
    """

    def __init__(self, logger: AsyncLogger | None = None, *, every_step: bool = True) -> None:
        if logger is not None and not every_step:
            raise TypeError("every_step is for the trainer's own loggers: use AsyncLogger(every=)")
        self._feed = None if logger is None else Feed(logger)
        self._every_step = every_step

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        if self._feed is not None:
            self._feed.start(first_rank=trainer.is_global_zero, counters=("epoch",))
        self._join_loggers(trainer, pl_module)
        if (router := lightning_private.stop_reading(trainer, _Adapter)) is None:
            warn(
                "AsyncLogCallback does not know this version of Lightning, so values are logged "
                "only every `log_every_n_steps` steps, with a wait: upgrade torch-asynclog"
            )
        elif self._feed is None:
            router.take_over(self._every_step)

    def _join_loggers(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Again as each loop starts, since the script may have set `trainer.logger` meanwhile."""
        feeds = [each.feed for each in trainer.loggers if isinstance(each, _Adapter)]
        if self._feed is not None and self._feed not in feeds:
            trainer.loggers = [*trainer.loggers, _Adapter(self._feed, trainer)]

    on_train_start = on_validation_start = on_test_start = _join_loggers

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """The hooks that follow may read the loggers' files."""
        lightning_private.wait_for_loggers(trainer)

    on_test_end = on_train_end

    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self._leave(trainer)
        if self._feed is not None:
            self._feed.flush()

    def on_exception(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException
    ) -> None:
        self._leave(trainer)

    def _leave(self, trainer: pl.Trainer) -> None:
        trainer.loggers = [other for other in trainer.loggers if not isinstance(other, _Adapter)]
        lightning_private.restore(trainer)


class _Adapter(pl.loggers.Logger):
    """Stands among the trainer's loggers during a stage, where `LearningRateMonitor` finds it too.

    With no name and no version, it leaves checkpoints where they are without a logger.
    """

    def __init__(self, feed: Feed, trainer: pl.Trainer) -> None:
        self.feed = feed
        self._trainer = trainer

    @property
    def name(self) -> str:
        return ""

    @property
    def version(self) -> str:
        return ""

    @property
    def save_dir(self) -> str:
        return self._trainer.default_root_dir

    @property
    def log_dir(self) -> str:
        return self.save_dir

    @property
    def experiment(self) -> AsyncLogger:
        return self.feed.logger

    def log_metrics(self, metrics: dict[str, Any], step: int | None = None) -> None:
        results = lightning_private.is_between_epochs(self._trainer)
        synced = () if self._trainer.is_global_zero else lightning_private.synced(self._trainer)
        self.feed.log(metrics, step, results=results, of_all_ranks=synced)

    def log_hyperparams(self, params: dict[str, Any] | Namespace, *_: Any, **__: Any) -> None:
        self.feed.config(vars(params) if isinstance(params, Namespace) else params)
