"""`AsyncLogger` is a thin handle on a pipeline, which closes when the handle is freed."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NoReturn, Self, get_args
from weakref import WeakValueDictionary

import torch
from torch import compiler  # Dynamo skips a method that has no tensor and names no torch module

from asynclog.aggregation.derived import check_totals
from asynclog.aggregation.monitor import OnNonFinite, check_on_nonfinite
from asynclog.capture import torch_compile
from asynclog.capture.torch_compile import uncompiled
from asynclog.capture.validation import check_step
from asynclog.core.exact import Number
from asynclog.core.metrics import Reduce
from asynclog.core.names import check_name
from asynclog.core.state import CloseReason, Outcome
from asynclog.device.torch_private import TRACES_SETTERS
from asynclog.device.transfers import Choice, TransferName
from asynclog.distributed import find_job
from asynclog.engine import checkpoints, media_calls
from asynclog.engine.pipeline import Options, Pipeline
from asynclog.epoch import Epoch, Epochs
from asynclog.graphs import Captured
from asynclog.limits import (
    DEFAULT_BACKLOG_BYTES,
    DEFAULT_SPILL_BYTES,
    MAX_STEP,
    RANK_TIMEOUT_S,
    SUMMARY_TIMEOUT_S,
)
from asynclog.outbox import SinkStats
from asynclog.outbox.disk import check_spill_dir
from asynclog.sinks.base import check_axis, check_count
from asynclog.sinks.targets import may_take_wandb_objects, to_sinks
from asynclog.timing.timers import Timer, TimerSource
from asynclog.watch.handle import Watch
from asynclog.watch.statistics import DEFAULT_STATISTICS

_by_token: "WeakValueDictionary[str, AsyncLogger]" = WeakValueDictionary()


class _NotALightningLogger:
    """Raises a helpful error for a member that Lightning and Fabric expect of their loggers."""

    def __get__(self, logger: object, owner: type | None = None) -> NoReturn:
        raise AttributeError(
            "an AsyncLogger is not one of Lightning's loggers. With a Trainer, write "
            "Trainer(logger=False, callbacks=[AsyncLogCallback(logger)]), with AsyncLogCallback "
            "from asynclog.integrations.lightning. With Fabric, leave it out of loggers=, and call "
            "logger.log(values, step) in place of fabric.log_dict"
        )


class AsyncLogger:
    """Logs tensors without waiting for them. Any thread may use it.

    A target is a directory (TensorBoard), a path ending in `.jsonl` or `.ndjson`, a
    `SummaryWriter`, a wandb run, a sink, or a `callable(step, values)`. `None` is skipped. With no
    target at all, TensorBoard files go under `runs/`.

    Args:
        every: One point for each name and this many distinct steps, reduced over all of them.
        reduce: `{name or glob: "mean" | "sum" | "min" | "max" | "last" | "max_rank"}`; the mean by
            default. Of a tuple of rules, each but the first gives `<name>_<rule>`.
        axis: A counter's name. Charts then run against its total.
        totals: `{counter: total}` that a restarted run starts from.
        resume_step: The step that a restarted run starts from, if it has no `state_dict`. Its
            points replace the old ones.
        on_nonfinite: What to do about each name's first NaN or inf: "warn", "raise", "ignore", or
            a `callable(name, step, value)`. "raise" and a callable act at a later call.
        strict: Raise when a sink fails or a deadline is missed, and wait instead of dropping.
        catch_sigterm: Write everything on SIGTERM, before the signal has its usual effect. It is on
            unless this is False.
        distributed: `True` or a process group: combine all ranks' values; the first one writes.
        backlog_bytes: How far one sink may fall behind in memory.
        rank_timeout: Seconds that a point waits for a missing rank.
        summary_timeout: Seconds that reading a summary waits for a rank that is alive.
        spill_dir: Where a longer backlog goes, and what a sink lacks at the end. By default
            `asynclog-spill` in the working directory. It is made only when it is needed.
        spill_bytes: How much of all backlogs together may go there.
        transfer: How values leave the device. "kernel" is one launch of our own, on NVIDIA GPUs.
            "events" is a copy to pinned memory with an event, on any device. "auto" prefers the
            kernel.
    """

    if not TYPE_CHECKING:
        log_metrics = log_hyperparams = log_graph = finalize = save_dir = _NotALightningLogger()

    def __init__(
        self,
        *targets: object,
        every: int = 1,
        reduce: Reduce | None = None,
        axis: str | None = None,
        totals: Mapping[str, Number] | None = None,
        resume_step: int | None = None,
        on_nonfinite: OnNonFinite = "warn",
        strict: bool = False,
        catch_sigterm: bool | None = None,
        distributed: "bool | torch.distributed.ProcessGroup" = False,
        backlog_bytes: int = DEFAULT_BACKLOG_BYTES,
        rank_timeout: float = RANK_TIMEOUT_S,
        summary_timeout: float = SUMMARY_TIMEOUT_S,
        spill_dir: str | os.PathLike[str] | None = None,
        spill_bytes: int = DEFAULT_SPILL_BYTES,
        transfer: Choice = "auto",
    ) -> None:
        check_on_nonfinite(on_nonfinite)
        sinks = to_sinks(targets)
        options = Options(
            every=check_count(every, "every"),
            reduce=reduce,
            axis=check_axis(axis),
            totals=check_totals(totals),
            resume_step=None if resume_step is None else check_step(resume_step, "resume_step"),
            on_nonfinite=on_nonfinite,
            strict=strict,
            backlog_bytes=check_count(backlog_bytes, "backlog_bytes"),
            spill_dir=check_spill_dir(spill_dir),
            spill_bytes=check_count(spill_bytes, "spill_bytes", least=0),
            takes_wandb_objects=may_take_wandb_objects(sinks, targets),
            job=find_job(distributed, rank_timeout, summary_timeout),
            transfer=transfer,
            catch_sigterm=catch_sigterm,
        )
        self._pipeline = Pipeline(sinks, options)
        self._recorder = self._pipeline.recorder
        self._record = self._recorder.record
        self._epochs = Epochs(self._pipeline)
        self._timer_sources: dict[str, TimerSource] = {}
        self._token = self._pipeline.token
        self._step_was_set = False  # until then, compiled code may branch on it as on any int
        _by_token[self._token] = self

    def log(
        self,
        value: Any,
        step: Any = None,
        *,
        name: str | list[str] | None = None,
        weight: float | torch.Tensor = 1,
    ) -> None:
        """Record a value as it is now, in stream order, and return at once.

        Args:
            value: A one-element tensor, a number, or a mapping of them. Nested keys join with `/`.
                A mapping may also hold None, text, short vectors, pictures and wandb's objects.
            step: By default `self.step`. Unless that was set, it moves on when a name repeats.
            name: A bare value's name ("loss"), a mapping's prefix, or a name for each element of a
                vector.
            weight: The value's weight in means.
        """
        if compiler.is_dynamo_compiling():
            torch_compile.record(self._token, value, step, name, weight)
        else:
            self._record(value, step, name, weight)

    def count(self, name: str, n: float | torch.Tensor = 1, step: Any = None) -> None:
        """Add `n` to a running total, which is written as `name` and `<name>_per_second`.

        Without a step or `self.step`, it takes that of the loop's `log`, before or after it.
        """
        if compiler.is_dynamo_compiling():
            torch_compile.count(self._token, name, n, step)
        else:
            self._pipeline.counters.count(name, n, step)

    @uncompiled
    def total(self, name: str) -> Number:
        """A counter's total so far, over all ranks. Waits for the device, but not for sinks."""
        totals, _ = checkpoints.find_totals(self._pipeline, name := check_name(name))
        return totals.get(name, 0)

    @uncompiled
    def state_dict(self) -> dict[str, Any]:
        """Flush, and return what a checkpoint needs to resume this run: plain data, for all ranks.

        Under `on_nonfinite="raise"` it raises for any NaN or inf so far, so call it before you
        write the checkpoint.
        """
        return checkpoints.save(self._pipeline)

    @uncompiled
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from that state, on every rank: the step and the counters continue from it, and
        the points at later steps are discarded."""
        checkpoints.load(self._pipeline, state)
        self._step_was_set |= self._recorder.steps.fixed is not None

    @uncompiled
    def epoch(
        self, index: int, name: str = "epoch", *, step: int | None = None, local: bool = False
    ) -> Epoch:
        """A context manager that writes `<name>/<metric>` summaries of what is logged inside it.

        They are logged at `step`, else at the current step, else at `index`. `local=True` is for
        work that not every rank does. A thread's values go to its own innermost epoch or, if it
        has none, to the training thread's.
        """
        index = check_step(index, "an epoch's index")
        step = None if step is None else check_step(step, "an epoch's step")
        return Epoch(self, self._epochs, index, check_name(name), step, local)

    def watch(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer],
        *,
        stats: str | Iterable[str] = DEFAULT_STATISTICS,
        outputs: Any = None,
        every: int = 1,
    ) -> Watch:
        """Log statistics of each layer at one of `every` optimizer steps, and where a NaN began.

        `stats` may also have "grad_zeros", "weight_max" and "update_ratio". `outputs` are module
        classes, name globs or modules, which get "output_rms" and "output_max".
        """
        return self._pipeline.watches.start(self, model, optimizer, stats, outputs, every)

    def capture(self) -> Captured:
        """A context manager to put around a CUDA graph's capture, so that it may log and watch."""
        return Captured(self, self._pipeline, self._set_record)

    def timer(self, name: str, step: int | None = None) -> AbstractContextManager[None]:
        """Log the block's time on the current device as `time/<name>`, in ms, without waiting.

        Without a step, it takes that of the next `log` after the block is entered. While
        `self.step` is set, it takes that, as it is at the block's first `log` or else at its end.
        """
        if compiler.is_dynamo_compiling():
            return compiler.disable(AsyncLogger.timer)(self, name, step)
        if step is not None and (type(step) is not int or not 0 <= step <= MAX_STEP):
            step = check_step(step, f"the step of the timer {name!r}")
        if type(name) is not str or name not in self._timer_sources:
            name = check_name(name)
            self._timer_sources[name] = TimerSource(self._recorder, name)
        return Timer(self._timer_sources[name], step)

    @uncompiled
    def histogram(self, name: str, value: Any, step: int | None = None, *, bins: int = 64) -> None:
        """Log the distribution of a tensor's finite elements, counted on its device."""
        media_calls.histogram(self._pipeline, name, value, step, bins)

    @uncompiled
    def image(
        self,
        name: str,
        value: Any,
        step: int | None = None,
        *,
        layout: str | None = None,
        value_range: tuple[float, float] | None = None,
    ) -> None:
        """Log a tensor, an array, a PIL image or a figure. A batch or a list becomes a grid.

        Without `value_range`, floats run from 0 to 1, or from -1 if many are negative, and
        integers from 0 to 255.
        `layout` is "HW", "CHW", "HWC", "NHW", "NCHW" or "NHWC". By default the shape decides.
        """
        media_calls.image(self._pipeline, name, value, step, layout, value_range)

    @uncompiled
    def text(self, name: str, value: str, step: int | None = None) -> None:
        """Log a piece of text."""
        media_calls.text(self._pipeline, name, value, step)

    @uncompiled
    def config(self, mapping: Any) -> None:
        """Log the run's settings: a mapping, or any object that has them as attributes.

        What JSON cannot hold becomes text. No entry makes it raise.
        """
        media_calls.config(self._pipeline, mapping)

    @property
    def step(self) -> int:
        """The step for calls that are given none. Unless it is set, it is the highest so far.

        Once set, it stays until it is set again, and a name that repeats combines. Set it to None
        to go back to counting. Once it has been set, compiled code reads it as a CPU tensor.
        """
        if compiler.is_dynamo_compiling() and self._step_was_set:
            return torch_compile.read_step(self._token)
        return self._recorder.steps.current_or(0)

    @step.setter
    def step(self, step: int | torch.Tensor | None) -> None:
        self._step_was_set = True
        if compiler.is_dynamo_compiling():
            torch_compile.fix_step(self._token, step)
        else:
            self._recorder.fix_step(step)

    if not TRACES_SETTERS:

        def __setattr__(self, name: str, value: Any) -> None:
            if compiler.is_dynamo_compiling() and name == "step":
                object.__setattr__(self, "_step_was_set", True)
                torch_compile.fix_step(self._token, value)
            else:
                object.__setattr__(self, name, value)

    @property
    def distributed(self) -> bool:
        """Whether this logger combines its values with those of other ranks."""
        return self._pipeline.ranks.rank is not None

    @property
    def transfer(self) -> TransferName:
        """How values leave the device: "kernel" or "events"."""
        return self._pipeline.transfer

    @property
    def latest(self) -> Mapping[str, Number]:
        """This rank's newest value for each name, and each newest summary. Never waits."""
        return self._pipeline.monitor.latest.copy()

    @uncompiled
    def flush(self, timeout: float | None = None) -> bool:
        """Wait until all that was logged is in every sink, and tell whether it is.

        It warns and gives up after `timeout` seconds, by default after 30 without progress.
        """
        return self._pipeline.flush(timeout)

    def close(self, timeout: float | None = None, *, outcome: Outcome | None = None) -> bool:
        """Flush, close what the logger opened, and end its threads. Idempotent.

        What a sink still lacks at the deadline is saved for `asynclog replay`. Sinks are told the
        `outcome`: by default "finished", or "failed" or "killed" while an exception is under way.
        """
        if outcome not in (None, *get_args(Outcome)):
            raise ValueError(f"outcome is {outcome!r}: use 'finished', 'failed' or 'killed'")
        return self._pipeline.close(CloseReason.REQUESTED, timeout, outcome)

    def stats(self) -> dict[str, SinkStats]:
        """For each sink: how many values are written, pending, dropped and saved, and more."""
        return self._pipeline.stats()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        else:
            self._pipeline.close(CloseReason.EXCEPTION)

    def __del__(self) -> None:
        if hasattr(self, "_pipeline"):
            self._pipeline.close_in_background()

    def __reduce__(self) -> tuple[Callable[..., "AsyncLogger"], tuple[object, ...]]:
        """A model or a dataset that holds a logger can be copied, saved and sent to workers."""
        handle = self._pipeline.channel.pipe_handle()
        return restore_logger, (self._token, self._pipeline.diagnostics.strict, handle)

    def _set_record(self, record: Callable[..., None]) -> None:
        self._record = self._recorder.record = record


def restore_logger(token: str, strict: bool, ticket: object = None) -> AsyncLogger:
    """Return the logger if it exists in this process, and otherwise a proxy. Pickles call this.

    The proxy can log only if it has a `ticket`, which is a handle to the parent process's pipe.
    """
    logger = _by_token.get(token)
    if logger is None:
        logger = AsyncLogger(None, strict=strict, catch_sigterm=False)
        logger.close()
        logger._pipeline.orphan(ticket)
        if ticket is not None:  # later pickles, such as a pool's tasks, have none
            _by_token[token], logger._token = logger, token
    return logger


restore_logger.__module__ = "asynclog"  # for pickles
_restore = restore_logger  # the pickles of 0.1 and 0.2 call it by this name
