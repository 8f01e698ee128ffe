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
    """Sends `self.log`'s values to `logger`, under the names and steps of Lightning's own loggers.

    Use it with `Trainer(logger=False, callbacks=[AsyncLogCallback(logger)])`. It logs every step,
    whatever `log_every_n_steps` is. It flushes the logger after each stage, and never closes it.
    """

    def __init__(self, logger: AsyncLogger) -> None:
        self._feed = Feed(logger)

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self._feed.set_rank(first=trainer.is_global_zero)
        adapter = _Adapter(self._feed, trainer.default_root_dir)
        trainer.loggers = [*trainer.loggers, adapter]
        if not lightning_private.stop_reading(trainer, _Adapter):
            warn(
                "AsyncLogCallback does not know this version of Lightning, so values are logged "
                "only every `log_every_n_steps` steps, with a wait: upgrade torch-asynclog"
            )

    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self._leave(trainer)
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

    def __init__(self, feed: Feed, root: str) -> None:
        self._feed = feed
        self._root = root

    @property
    def name(self) -> str:
        return ""

    @property
    def version(self) -> str:
        return ""

    @property
    def save_dir(self) -> str:
        return self._root

    @property
    def experiment(self) -> AsyncLogger:
        return self._feed.logger

    def log_metrics(self, metrics: dict[str, Any], step: int | None = None) -> None:
        self._feed.log(metrics, step)

    def log_hyperparams(self, params: dict[str, Any] | Namespace, *_: Any, **__: Any) -> None:
        self._feed.config(vars(params) if isinstance(params, Namespace) else params)
