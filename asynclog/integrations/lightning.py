"""This callback logs a Lightning module's values at every step, with no wait for the device."""

import os
from argparse import Namespace
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from torch.optim import Optimizer

from asynclog import AsyncLogError, AsyncLogger, Watch
from asynclog.core.pickling import pickled_by_arguments
from asynclog.engine import checkpoints
from asynclog.errors import needs_extra
from asynclog.integrations import lightning_private
from asynclog.integrations.feed import Feed
from asynclog.integrations.options import (
    WatchOption,
    check_uploads,
    check_watch,
    follow_optimizers,
    is_stock,
    join_step,
    start_watch,
    upload_first,
)
from asynclog.integrations.patch import Function, Patch
from asynclog.runtime.diagnostics import warn
from asynclog.sinks import Tracker
from asynclog.sinks.foreign import destination_of
from asynclog.sinks.tensorboard import is_summary_writer

with needs_extra("lightning"):
    try:
        import lightning.pytorch as pl
    except ModuleNotFoundError:
        if not TYPE_CHECKING:
            import pytorch_lightning as pl

__all__ = ["AsyncLogCallback"]

_STATES = "asynclog"  # in a checkpoint: one for each of these callbacks that has a logger


@pickled_by_arguments
class AsyncLogCallback(pl.Callback):
    """Logs `self.log`'s values from the background, under Lightning's own names and steps.

    Without a `logger`, it feeds the trainer's own loggers. With one, that gets every step, and the
    trainer's are left as they are. Checkpoints keep its state.

    Args:
        logger: An `AsyncLogger`, which is flushed after each stage and never closed. Or a path, for
            which the callback makes a logger as each stage begins, and closes it at the end.
        every_step: False keeps the trainer's own loggers to `log_every_n_steps`.
        watch: True, or options for `AsyncLogger.watch`. Gradients are taken before clipping.
        uploads: False leaves the moving of batches to Lightning. Your own hook for it always stays.
    """

    watch: Watch | None = None  # that of the last `fit`

    def __init__(
        self,
        logger: AsyncLogger | str | os.PathLike[str] | None = None,
        *,
        every_step: bool = True,
        watch: WatchOption = False,
        uploads: bool = True,
    ) -> None:
        if logger is not None and not every_step:
            raise TypeError("every_step is for the trainer's own loggers: use AsyncLogger(every=)")
        self._path: str | None = None  # in place of a logger
        if isinstance(logger, str | os.PathLike):
            self._path, logger = os.fspath(logger), None
        self._feed = None if logger is None else Feed(logger)
        self._every_step = every_step
        self._watch_options = check_watch(watch)
        self._uploads = check_uploads(uploads)
        self._watch: Watch | None = None  # as `watch`, a name that a subclass may use for itself
        self._own_logger: AsyncLogger | None = None  # takes a watch to the trainer's loggers
        self._has_new_optimizers = False
        self._last_stage: dict[str, Any] | None = None  # the state of the last logger for the path

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        if self._path is not None and stage != "predict":
            target = self._path if trainer.is_global_zero else None
            self._feed = Feed(logger := AsyncLogger(target, distributed=trainer.world_size > 1))
            if self._last_stage is not None:
                checkpoints.load(logger._pipeline, self._last_stage, discards=False)
        if self._feed is not None:
            self._feed.start(first_rank=trainer.is_global_zero, counters=("epoch",))
        self._join_loggers(trainer, pl_module)
        if self._uploads and _moves_batches_as_usual(trainer, pl_module):
            Patch(trainer.strategy, "batch_to_device", partial(_upload_and_move, trainer.strategy))
        if (router := lightning_private.stop_reading(trainer, _Adapter)) is None:
            warn(
                "AsyncLogCallback does not know this version of Lightning, so values are logged "
                "only every `log_every_n_steps` steps, with a wait: upgrade torch-asynclog"
            )
        elif self._feed is None:
            router.take_over(self._every_step)

    def _join_loggers(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """This runs again as each loop starts, since the script may have set `trainer.logger`."""
        feeds = [each.feed for each in trainer.loggers if isinstance(each, _Adapter)]
        if self._feed is not None and self._feed not in feeds:
            trainer.loggers = [*trainer.loggers, _Adapter(self._feed, trainer)]

    on_validation_start = on_test_start = _join_loggers

    def on_save_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """With `state_dict`, Lightning would refuse two of these callbacks, or miss them later."""
        if self._feed is not None:
            lightning_private.log_batch_now(trainer)
            checkpoint.setdefault(_STATES, []).append(self._feed.state_dict())
        elif self._path is not None:
            checkpoint.setdefault(_STATES, []).append(self._last_stage)

    def on_load_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Only training resumes, as a test of an older checkpoint must discard nothing."""
        if self._feed is not None and trainer.state.fn == "fit" and checkpoint.get("global_step"):
            callbacks = vars(trainer)["callbacks"]
            ours = [x for x in callbacks if isinstance(x, AsyncLogCallback) and x._feed is not None]
            self._feed.resume(dict(zip(ours, checkpoint.get(_STATES, ()), strict=False)).get(self))

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._join_loggers(trainer, pl_module)
        if self._feed is not None:
            self._feed.begin(lightning_private.current_step(trainer))
        if self._watch_options is None or not (self._feed is None or self._feed.is_active):
            return
        if self._feed is None:
            logger = self._own_logger = _logger_for(trainer)
        else:
            logger = self._feed.logger
        self.watch = self._watch = start_watch(
            logger, pl_module, trainer.optimizers, self._watch_options
        )

    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self._feed is not None:
            self._feed.note_step(lightning_private.current_step(trainer))
        elif self._own_logger is not None:
            Feed(self._own_logger).note_step(lightning_private.current_step(trainer))

    def on_before_backward(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, loss: Any
    ) -> None:
        self._has_new_optimizers = follow_optimizers(self._watch, trainer.optimizers)

    def on_before_optimizer_step(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, optimizer: Optimizer
    ) -> None:
        if self._has_new_optimizers:
            join_step(self._watch, optimizer)

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """The hooks that follow may read the loggers' files."""
        self._end_watch(None)
        lightning_private.wait_for_loggers(trainer)

    on_test_end = on_train_end

    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self._leave(trainer)
        if self._feed is not None and self._path is not None:
            self._last_stage = self._feed.state_dict()
            self._feed.logger.close()
            self._feed = None
        elif self._feed is not None:
            self._feed.flush()

    def on_exception(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException
    ) -> None:
        self._end_watch(exception)
        self._leave(trainer)
        if self._feed is not None and self._path is not None:
            logger, self._feed, self._last_stage = self._feed.logger, None, None
            logger.__exit__(type(exception), exception, None)
            with suppress(AsyncLogError):  # `OnExceptionCheckpoint` saves after this hook
                self._last_stage = logger.state_dict()

    def _end_watch(self, error: BaseException | None) -> None:
        logger, self._own_logger = self._own_logger, None
        for each in (self._watch, logger):
            if each is not None:
                each.__exit__(None if error is None else type(error), error, None)

    def _leave(self, trainer: pl.Trainer) -> None:
        trainer.loggers = [other for other in trainer.loggers if not isinstance(other, _Adapter)]
        if isinstance(patch := trainer.strategy.batch_to_device, Patch):
            patch.undo()
        lightning_private.restore(trainer)
        if self._feed is not None:
            self._feed.note_step(None)


def _moves_batches_as_usual(trainer: pl.Trainer, module: pl.LightningModule) -> bool:
    """A hook of the user's must get the batch on the host, as it may keep some of it there."""
    usual = pl.LightningModule.transfer_batch_to_device
    owners = [module, getattr(trainer, "datamodule", None)]
    return is_stock(
        trainer.strategy.batch_to_device, pl.strategies.Strategy.batch_to_device
    ) and all(x is None or is_stock(x.transfer_batch_to_device, usual) for x in owners)


def _upload_and_move(
    strategy: Any, move: Function, batch: Any, device: Any = None, *args: Any, **kwargs: Any
) -> object:
    batch = upload_first(batch, device or strategy.root_device, enters_dataclasses=True)
    return move(batch, device, *args, **kwargs)


def _logger_for(trainer: pl.Trainer) -> AsyncLogger:
    """TensorBoard's writer is given its events directly, and so takes the peaks of a watch."""
    loggers = trainer.loggers if trainer.is_global_zero else []
    targets = [
        x if is_summary_writer(x := destination_of(each)) else Tracker(each) for each in loggers
    ]
    return AsyncLogger(None, *targets, distributed=trainer.world_size > 1)


class _Adapter(pl.loggers.Logger):
    """This is one of the trainer's loggers during a stage, so `LearningRateMonitor` finds it too.

    With no name and no version, it leaves checkpoints where they are without a logger.
    """

    def __init__(self, feed: Feed, trainer: pl.Trainer) -> None:
        self.feed = feed
        self._trainer = trainer

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """In a copy of the trainer, the callback adds an adapter of its own."""
        return pl.loggers.logger.DummyLogger, ()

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
