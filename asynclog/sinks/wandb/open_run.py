"""Rows go to a run in this process while the loop is slow, and through a helper once it is fast."""

import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from asynclog.core.batch import Batch
from asynclog.errors import Rejected
from asynclog.sinks.base import SinkContext
from asynclog.sinks.wandb import hooks, runs
from asynclog.sinks.wandb.helper import Helper, HelperFailed
from asynclog.sinks.wandb.rate import Rate
from asynclog.sinks.wandb.rows import key_of, log_row, wait_for_wandb


class OpenRun:
    """A run as one logger writes to it. Used by the sink's thread, but for `_before_finish`."""

    def __init__(self, run: Any, native: bool, context: SinkContext) -> None:
        self.run = run
        self._native = native
        self._context = context
        self._shared = None if native else hooks.SharedRun.of(run)
        self._native_step = run.step if native else 0
        self._helper: Helper | None = None
        self._helper_lock = threading.Lock()  # `run.finish()` retires it from the user's thread
        self._helping = False
        self._closed = False
        self._fast = Rate(200, 4.0)  # at 50 rows a second, wandb takes 2% of the GIL
        self._too_many_rows, self._too_many_values = Rate(1_000, 10.0), Rate(100_000, 10.0)
        self._unhook = hooks.before_finish(run, self._before_finish)
        self._warn_of_limits()

    def write(self, batch: Batch) -> Iterator[int]:
        self._prepare([batch.names[name] for name in np.unique(batch.ids).tolist()])
        rows = len(batch._row_bounds) - 1
        self._watch_rate(batch, rows)
        done = 0
        while done < rows:
            rest = batch._slice(int(batch._row_bounds[done]))
            for count in self._through_helper(rest) if self._helping else self._in_process(rest):
                done += count
                yield count

    def write_object(self, name: str, step: int, when: float, content: object) -> None:
        self._prepare([name])
        self._log(step, when, {name: content})
        if self._helping:
            wait_for_wandb(self.run)  # or the helper's next rows could overtake this one

    def write_config(self, values: dict[str, Any]) -> None:
        self._prepare([])
        self.run.config.update(values, allow_val_change=True)

    def close(self) -> None:
        self._retire_helper()
        if self._unhook is not None:
            self._unhook()
        if self._shared is not None and not hooks.is_finished(self.run):
            self._shared.send_open_row()
        if not self._closed:
            self._closed = True
            runs.release(self.run)

    def _before_finish(self) -> None:
        try:
            self._context.drain()
        finally:
            self._retire_helper()  # or finish() would wait for it for ever

    def _prepare(self, names: list[str]) -> None:
        if hooks.is_finished(self.run):
            raise Rejected("the wandb run is finished: close the logger before wandb.finish()")
        if self._shared is not None:
            self._shared.claim_thread()
            self._shared.put_on_axis(map(key_of, names))

    def _check_native_step(self, step: int) -> None:
        if self._native and step < self._native_step:
            raise Rejected(
                f"step {step} is behind wandb's own step, {self._native_step}: leave out "
                "native_step=True, and late steps are kept"
            )

    def _log(self, step: int, when: float, values: dict[str, Any]) -> None:
        self._check_native_step(step)
        log_row(self.run, step, when, values, self._native)
        self._native_step = step

    def _in_process(self, batch: Batch) -> Iterator[int]:
        for row in batch.rows():
            self._log(*row)
            yield 1
            if self._helper_is_ready():
                return

    def _through_helper(self, batch: Batch) -> Iterator[int]:
        self._check_native_step(int(batch.steps[0]))
        if self._native:  # only as far as the steps rise: the next round rejects the late row
            falls = np.flatnonzero(np.diff(batch.steps) < 0)
            batch = batch._slice(0, int(falls[0]) + 1) if len(falls) else batch
        try:
            if (helper := self._helper) is None:
                self._helping = False
                return
            yield from helper.log(batch)
            self._native_step = int(batch.steps[-1])
        except HelperFailed as error:
            self._do_without_helper(error)

    def _helper_is_ready(self) -> bool:
        try:
            if (helper := self._helper) is not None and helper.is_ready():
                wait_for_wandb(self.run)  # our rows must be in before the helper's first
                self._helping = True
        except HelperFailed as error:
            self._do_without_helper(error)
        return self._helping

    def _watch_rate(self, batch: Batch, rows: int) -> None:
        span = float(batch.times[0]), float(batch.times[-1])
        if self._fast.first_exceeded(rows, *span) and not self.run.disabled:
            try:
                self._helper = Helper(self.run, self._native)
            except HelperFailed as error:
                self._do_without_helper(error)
        too_many_rows = self._too_many_rows.first_exceeded(rows, *span)
        if self._too_many_values.first_exceeded(len(batch), *span) or too_many_rows:
            self._context.warn_once(
                "wandb rate",
                "wandb advises at most 1,000 rows and 100,000 values a minute, and this run is far "
                "over that: use Wandb(run, every=N), and the other sinks still keep every step",
            )

    def _do_without_helper(self, error: HelperFailed) -> None:
        if self._helper is not None or not self._helping:  # else `run.finish()` has retired it
            self._context.warn_once(
                "wandb helper",
                f"the helper process for wandb {error}; logging goes on in this process, which "
                "loses nothing but may slow a fast loop",
            )
        self._retire_helper()
        self._helping = False

    def _retire_helper(self) -> None:
        with self._helper_lock:
            helper, self._helper = self._helper, None
            if helper is not None:
                helper.retire()

    def _warn_of_limits(self) -> None:
        warn = self._context.warn_once
        if self._unhook is None or (self._shared is not None and not self._shared.guarded):
            warn(
                "wandb version",
                "asynclog cannot hook into this version of wandb: close the logger before "
                "wandb.finish(), and replace wandb.log(..., step=) with logger.log(..., step=)",
            )
        if hooks.syncs_tensorboard():
            warn(
                "wandb syncs",
                "this wandb run has sync_tensorboard=True, so it gets what goes to a SummaryWriter "
                "twice, and ignores native_step: log to the run or to the writer, not to both",
            )
