"""This mixin logs Trainer's own curves at every optimizer step, with no wait for the device.

Trainer's own logging goes on as it is set. The private names in use are `_prepare_input`,
`_maybe_log_save_evaluate`, `_save_checkpoint` and `_globalstep_last_logged`.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch

from asynclog import AsyncLogger, Watch
from asynclog.core.pickling import ARGUMENTS, State, split_state
from asynclog.errors import needs_extra
from asynclog.integrations.feed import Feed
from asynclog.integrations.options import (
    WatchOption,
    check_uploads,
    check_watch,
    is_stock,
    start_watch,
    upload_first,
)
from asynclog.runtime.diagnostics import warn

with needs_extra("transformers"):
    from transformers import (
        ProgressCallback,
        Trainer,
        TrainerCallback,
        TrainerControl,
        TrainerState,
        TrainingArguments,
    )
    from transformers.trainer_utils import TrainOutput

    from asynclog.integrations.accelerate import set_uploads

__all__ = ["AsyncLogTrainer", "AsyncLogTrainerMixin"]

_LOSS, _GRAD_NORM = "train/loss", "train/grad_norm"
_RATE, _EPOCH, _TOKENS = "train/learning_rate", "train/epoch", "train/num_input_tokens_seen"
_COUNTERS = _RATE, _EPOCH, _TOKENS, "train/train_runtime", "train/train_tokens_per_second"
_STATE = "asynclog"  # among the callbacks' states, in a checkpoint's trainer_state.json

if TYPE_CHECKING:
    _Base = Trainer
else:
    _Base = object


class AsyncLogTrainerMixin(_Base):
    """Makes any `Trainer` log to `async_logger` too. It goes first among the bases:

        class MyTrainer(AsyncLogTrainerMixin, Seq2SeqTrainer): ...

    It keeps the logger's state in each checkpoint, flushes the logger when training ends, and never
    closes it. `watch` is True, or options for `AsyncLogger.watch`. Gradients are taken before
    clipping. `uploads=False` leaves the moving of batches to Trainer, which by default waits for
    the device.
    """

    watch: Watch | None = None  # that of the last `train()`
    _is_inside_train = False  # transformers 4 clears `is_in_train` before its last report

    def __init__(
        self,
        *args: Any,
        async_logger: AsyncLogger,
        watch: WatchOption = False,
        uploads: bool = True,
        **kwargs: Any,
    ) -> None:
        options = check_watch(watch)
        self._uploads = check_uploads(uploads)
        super().__init__(*args, **kwargs)
        self.async_logger = async_logger
        self._add_callbacks(options)

    def __getstate__(self) -> State:
        """A pickle has our arguments in place of our callbacks."""
        ours = "_reporter", "_nan_filter", "_uploads", "_is_inside_train"
        state = {name: value for name, value in vars(self).items() if name not in ours}
        state["callback_handler"] = _without_our_callbacks(self.callback_handler)
        arguments = {"watch": self._reporter._watch_options, "uploads": self._uploads}
        return state | {ARGUMENTS: arguments}

    def __setstate__(self, state: State) -> None:
        arguments, attributes = split_state("AsyncLogTrainerMixin", state)
        vars(self).update(attributes, _uploads=arguments.get("uploads", True))
        self.callback_handler = _without_our_callbacks(self.callback_handler)
        self._add_callbacks(arguments.get("watch"))

    def _add_callbacks(self, watch_options: dict[str, Any] | None) -> None:
        self._reporter = _Reporter(self, self.async_logger, watch_options)
        self._nan_filter = _NanFilter(self)
        # First, as other callbacks edit what is logged, and must see the arguments as given.
        self.callback_handler.callbacks[:0] = [self._reporter, self._nan_filter]
        if not hasattr(super(), "_maybe_log_save_evaluate"):
            self._nan_filter.is_possible = False
            warn(
                "AsyncLogTrainer does not know this version of transformers, so train/grad_norm is "
                "logged only at logging_steps, and logging_nan_inf_filter waits at every step: "
                "upgrade torch-asynclog"
            )

    def train(self, *args: Any, **kwargs: Any) -> Any:
        try:
            self._is_inside_train = True
            with _uploads_set_to(self._uploads):
                output = super().train(*args, **kwargs)
        finally:
            self._is_inside_train = False
        if self.args.world_size > 1 and isinstance(output, TrainOutput):  # see `log`
            return output._replace(training_loss=output.metrics["train_loss"])
        return output

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        with _uploads_set_to(self._uploads):
            return super().evaluation_loop(*args, **kwargs)

    def _prepare_input(self, data: Any) -> Any:
        """Trainer moves here what the loader has not, as when Accelerate did not prepare it."""
        prepare = super()._prepare_input
        is_ours_to_move = self._uploads and is_stock(prepare, Trainer._prepare_input)
        if is_ours_to_move and isinstance(data, torch.Tensor) and data.is_cpu:
            data = upload_first(data, self.args.device)
        return prepare(data)

    def training_step(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        loss = super().training_step(*args, **kwargs)
        self._reporter.add_loss(loss)
        return self._nan_filter.apply(loss)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if self._is_inside_train and self.args.world_size > 1 and "train_loss" in logs:
            # The run's last report. Trainer averages over ranks only at its own logging steps.
            own = torch.tensor(logs["train_loss"], device=self.args.device)
            logs["train_loss"] = self.accelerator.reduce(own, "mean").item()
        super().log(logs, *args, **kwargs)

    def _maybe_log_save_evaluate(
        self, tr_loss: torch.Tensor, grad_norm: Any, *args: Any, **kwargs: Any
    ) -> None:
        """This runs after each step. No public hook sees the norm from before clipping."""
        self._reporter.add_grad_norm(grad_norm)
        super()._maybe_log_save_evaluate(tr_loss, grad_norm, *args, **kwargs)
        self._nan_filter.total = tr_loss

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        """`on_save` would come too late, both for the state and to stop a spoilt checkpoint."""
        self._reporter.add_state_to(self.state)
        super()._save_checkpoint(*args, **kwargs)


class AsyncLogTrainer(AsyncLogTrainerMixin, Trainer):
    """A `Trainer` that logs every optimizer step to `async_logger`, and does not wait to do so."""


class _Reporter(TrainerCallback):
    """Gathers the values of one optimizer step, and logs them together."""

    def __init__(
        self, trainer: Trainer, logger: AsyncLogger, watch_options: dict[str, Any] | None
    ) -> None:
        self.watch: Watch | None = None
        self._watch_options = watch_options
        self._pending: dict[str, Any] = {}
        self._trainer = trainer
        self._feed = Feed(logger)
        self._feed.start(first_rank=trainer.is_world_process_zero(), counters=_COUNTERS)
        self._bar: Any = None

    def add_loss(self, loss: torch.Tensor) -> None:
        """Trainer has scaled the micro-batches' losses so that the step's is their sum."""
        if self._trainer.args.gradient_accumulation_steps > 1:
            loss = loss.float() + self._pending.get(_LOSS, 0.0)
        self._pending[_LOSS] = loss

    def add_grad_norm(self, norm: Any) -> None:
        """Trainer passes the norm once more at the end of an epoch."""
        step = self._trainer.state.global_step
        if hasattr(norm, "full_tensor"):  # on every rank: with FSDP2 it may be a partial DTensor
            norm = norm.full_tensor()
        if norm is not None and not self._feed.has_logged(_GRAD_NORM, step):
            self._feed.log({_GRAD_NORM: norm}, step, of_all_ranks=(_GRAD_NORM,))

    def add_state_to(self, state: Any) -> None:
        state.stateful_callbacks[_STATE] = self._feed.state_dict()

    def on_train_begin(self, args: TrainingArguments, state: Any, *_: Any, **kwargs: Any) -> None:
        self._pending = {}
        if state.global_step:
            self._feed.resume(state.stateful_callbacks.get(_STATE))
        self._feed.begin(self._coming_step())
        self._feed.config(args.to_dict())
        callbacks = self._trainer.callback_handler.callbacks
        self._bar = next((c for c in callbacks if isinstance(c, ProgressCallback)), None)
        self._end_watch()  # an exception may have left one open
        if self._watch_options is not None and self._feed.is_active:
            watched = self._trainer.model, kwargs["optimizer"], self._watch_options
            self.watch = start_watch(self._feed.logger, *watched)
            vars(self._trainer)["watch"] = self.watch

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._feed.note_step(self._coming_step())

    def on_optimizer_step(self, *_: Any, **kwargs: Any) -> None:
        rate = kwargs["optimizer"].param_groups[0]["lr"]  # the scheduler is about to change it
        self._pending[_RATE] = rate.clone() if torch.is_tensor(rate) else rate

    def on_step_end(self, args: TrainingArguments, state: TrainerState, *_: Any, **__: Any) -> None:
        values, self._pending = self._pending, {}
        values[_EPOCH] = state.epoch
        if args.include_num_input_tokens_seen != "no":
            values[_TOKENS] = state.num_input_tokens_seen
        self._feed.log(values, state.global_step)
        if self._bar is not None and self._bar.training_bar is not None:
            loss = self._feed.logger.latest.get(_LOSS)
            if loss is not None:
                self._bar.training_bar.set_postfix_str(f"loss={loss:.4g}", refresh=False)

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        """Log evaluation results, the run's totals, and all else that `Trainer.log` is given."""
        values = {_name(str(key)): value for key, value in kwargs["logs"].items()}
        for name in (_LOSS, _GRAD_NORM):  # the logger has had each step's own
            if self._feed.has_logged(name, state.global_step):
                values.pop(name, None)
        self._feed.log(values, state.global_step, results=True, of_all_ranks=values)

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._end_watch()
        self._feed.note_step(None)
        self._feed.flush()

    def _coming_step(self) -> int:
        return self._trainer.state.global_step + 1

    def _end_watch(self) -> None:
        if self.watch is not None:
            self.watch.close()


class _NanFilter(TrainerCallback):
    """Does on the device what `logging_nan_inf_filter` does, which reads every loss to do it.

    Trainer looks at that setting right after `training_step`, so it is off just for that moment.
    """

    def __init__(self, trainer: Trainer) -> None:
        self.is_possible = True
        self.total: torch.Tensor | float = 0.0  # of the losses since Trainer last logged
        self._trainer = trainer
        self._turned_off = False

    def apply(self, loss: torch.Tensor) -> torch.Tensor:
        trainer = self._trainer
        self._turn_on()
        logged_at = getattr(trainer, "_globalstep_last_logged", None)
        if not (trainer.args.logging_nan_inf_filter and self.is_possible) or logged_at is None:
            return loss
        usual = self.total / (1 + trainer.state.global_step - logged_at)
        loss = torch.where(loss.isfinite(), loss, usual)
        if trainer.args.gradient_accumulation_steps > 1:
            self.total = self.total + loss.float()
        trainer.args.logging_nan_inf_filter, self._turned_off = False, True
        return loss

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.total = 0.0
        self._turn_on()

    def _turn_on(self, *_: Any, **__: Any) -> None:
        if self._turned_off:
            self._trainer.args.logging_nan_inf_filter, self._turned_off = True, False

    on_substep_end = on_pre_optimizer_step = on_step_end = _turn_on


def _without_our_callbacks(handler: Any) -> Any:
    handler = copy.copy(handler)
    handler.callbacks = [
        each for each in handler.callbacks if not type(each).__module__.startswith("asynclog.")
    ]
    return handler


@contextmanager
def _uploads_set_to(is_on: bool) -> Iterator[None]:
    was_on = set_uploads(is_on)
    try:
        yield
    finally:
        set_uploads(was_on)


def _name(key: str) -> str:
    """As in Trainer's own reporting: `eval_loss` is `eval/loss`, and `loss` is `train/loss`."""
    return key.replace("_", "/", 1) if key.startswith(("eval_", "test_")) else f"train/{key}"
