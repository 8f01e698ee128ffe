"""transformers: Trainer's own curves, at every optimizer step, without waiting for the device."""

import copy
import logging
from numbers import Real
from typing import TYPE_CHECKING, Any

import torch

from asynclog import AsyncLogger
from asynclog.errors import needs_extra
from asynclog.integrations.feed import Feed
from asynclog.runtime.diagnostics import warn

with needs_extra("transformers"):
    from transformers import (
        IntervalStrategy,
        ProgressCallback,
        Trainer,
        TrainerCallback,
        TrainerControl,
        TrainerState,
        TrainingArguments,
    )

__all__ = ["AsyncLogTrainer", "AsyncLogTrainerMixin"]

_WITHOUT_WAITS = {
    "logging_strategy": IntervalStrategy.NO,
    "logging_first_step": False,
    "logging_nan_inf_filter": False,
}

if TYPE_CHECKING:
    _Base = Trainer
else:
    _Base = object


class AsyncLogTrainerMixin(_Base):
    """Makes any `Trainer` log to `async_logger`. It goes first among the bases:

        class MyTrainer(AsyncLogTrainerMixin, Seq2SeqTrainer): ...

    It flushes the logger when training ends, and never closes it.
    """

    def __init__(self, *args: Any, async_logger: AsyncLogger, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.async_logger = async_logger
        self.args = _without_waits(self.args)
        self._reporter = _Reporter(self, async_logger)
        self.callback_handler.callbacks.insert(0, self._reporter)  # others edit what is logged
        if not hasattr(super(), "_get_grad_norm"):
            warn(
                "AsyncLogTrainer does not know this version of transformers, so "
                "train/grad_norm is not logged: upgrade torch-asynclog"
            )

    def training_step(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        loss = super().training_step(*args, **kwargs)
        self._reporter.add_loss(loss)
        return loss

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if self.is_in_train and self.args.world_size > 1 and "train_loss" in logs:
            # The run's last report. Trainer averages over ranks only at its own logging steps.
            own = torch.tensor(logs["train_loss"], device=self.args.device)
            logs["train_loss"] = self.accelerator.reduce(own, "mean").item()
        super().log(logs, *args, **kwargs)

    def _get_grad_norm(self, *args: Any, **kwargs: Any) -> Any:
        """The one private name in use: no public hook sees the norm from before clipping."""
        norm = super()._get_grad_norm(*args, **kwargs)
        if norm is not None:
            self._reporter.pending["train/grad_norm"] = norm
        return norm


class AsyncLogTrainer(AsyncLogTrainerMixin, Trainer):
    """A `Trainer` that logs every optimizer step to `async_logger`, and does not wait to do so."""


class _Reporter(TrainerCallback):
    """Gathers the values of one optimizer step, and logs them in one call."""

    def __init__(self, trainer: Trainer, logger: AsyncLogger) -> None:
        self.pending: dict[str, Any] = {}
        self._trainer = trainer
        self._feed = Feed(logger)
        self._feed.set_rank(first=trainer.is_world_process_zero())
        self._bar: Any = None

    def add_loss(self, loss: torch.Tensor) -> None:
        """Trainer has scaled the micro-batches' losses so that the step's is their sum."""
        if self._trainer.args.gradient_accumulation_steps > 1:
            loss = loss.float() + self.pending.get("train/loss", 0.0)
        self.pending["train/loss"] = loss

    def on_train_begin(self, args: TrainingArguments, *_: Any, **__: Any) -> None:
        self.pending = {}
        self._feed.config(args.to_dict())
        callbacks = self._trainer.callback_handler.callbacks
        self._bar = next((c for c in callbacks if isinstance(c, ProgressCallback)), None)

    def on_optimizer_step(self, *_: Any, **kwargs: Any) -> None:
        rate = kwargs["optimizer"].param_groups[0]["lr"]  # the scheduler is about to change it
        self.pending["train/learning_rate"] = rate.clone() if torch.is_tensor(rate) else rate

    def on_step_end(self, args: TrainingArguments, state: TrainerState, *_: Any, **__: Any) -> None:
        values, self.pending = self.pending, {}
        values["train/epoch"] = state.epoch
        if args.include_num_input_tokens_seen != "no":
            values["train/num_input_tokens_seen"] = state.num_input_tokens_seen
        self._feed.log(values, state.global_step)
        if self._bar is not None and self._bar.training_bar is not None:
            loss = self._feed.logger.latest.get("train/loss")
            if loss is not None:
                self._bar.training_bar.set_postfix_str(f"loss={loss:.4g}", refresh=False)

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        """Evaluation results, the run's totals, and whatever else is given to `Trainer.log`."""
        scalars = {}
        for key, value in kwargs["logs"].items():
            if isinstance(value, str):
                self._feed.text(_name(key), value, state.global_step)
            elif isinstance(value, Real) or (torch.is_tensor(value) and value.numel() == 1):
                scalars[_name(key)] = value
        self._feed.log(scalars, state.global_step)

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._feed.flush()


def _name(key: str) -> str:
    """As in Trainer's own reporting: `eval_loss` is `eval/loss`, and `loss` is `train/loss`."""
    return key.replace("_", "/", 1) if key.startswith(("eval_", "test_")) else f"train/{key}"


def _without_waits(given: TrainingArguments) -> TrainingArguments:
    """A copy, as another trainer may share the arguments."""
    changes = {name: off for name, off in _WITHOUT_WAITS.items() if getattr(given, name) != off}
    if not changes:
        return given
    args = copy.copy(given)
    vars(args).update(changes)
    if args.process_index == 0:
        logging.getLogger("asynclog").warning(
            "asynclog: logging every step, and turning off what would wait for the GPU: %s",
            ", ".join(changes),
        )
    return args
