"""Writes to a run: in this process while the loop is slow, and through a helper once it is fast."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import numpy as np

from asynclog.core.batch import Batch
from asynclog.core.entries import names_in
from asynclog.core.exact import plain_total
from asynclog.core.media import Media
from asynclog.errors import Gone, Rejected
from asynclog.sinks.base import SinkContext
from asynclog.sinks.wandb import hooks, runs, service
from asynclog.sinks.wandb.helper import Helper, HelperFailed
from asynclog.sinks.wandb.rows import (
    AXIS,
    can_be_filled_in,
    key_of,
    log_row,
    rows_of,
    safe_file_names,
)
from asynclog.sinks.wandb.shared_run import SharedRun
from asynclog.sinks.wandb.unconfirmed import Unconfirmed


class OpenRun:
    """Writes one logger's values to a run.

    The sink's thread owns it. Only `_before_finish` runs on the user's thread.
    """

    def __init__(self, run: Any, native: bool, context: SinkContext) -> None:
        self.run = run
        self._native = native and not hooks.is_in_shared_mode(run)
        self._context = context
        self.replay_arguments = runs.replay_arguments(run, native=self._native)
        self._shared = SharedRun.join(run, context, self._native)
        self.unconfirmed = Unconfirmed(run, leaves_rows_open=self._native)
        self._axes: tuple[str, ...] = () if self._native else (AXIS,)
        self._native_step = run.step if self._native else 0
        self._defined: dict[str, str] = {}  # each key's axis, where SharedRun does not set it
        self._helper: Helper | None = None
        self._helper_lock = threading.Lock()  # `run.finish()` stops it from the user's thread
        self._helping = False
        self._awaited: int | None = None  # how many of this process's messages the service has
        self._closed = False
        self._fast = _Rate(200, 4.0)  # at 50 rows a second, wandb takes 2% of the GIL
        self._too_many_rows, self._too_many_values = _Rate(1_000, 10.0), _Rate(100_000, 10.0)
        self._unhook = hooks.before_finish(run, self._before_finish)
        self._unhook_teardown = hooks.before_teardown(run, self._before_finish)
        self._warn_of_limits(wanted_native=native)

    def write(self, batch: Batch) -> Iterator[int]:
        with self.unconfirmed.watching():
            yield from self.unconfirmed.adding(batch, self._write(batch))

    def write_object(self, media: Media, content: object) -> None:
        name, step, when = media.name, media.step, media.time
        values = {name: content}
        if media.axis is not None and media.total is not None:
            values[media.axis] = plain_total(media.total)
        with self.unconfirmed.watching():
            runs.alert_if_notice(self.run, media)
            self._prepare([name], media.axis)
            try:
                with safe_file_names():
                    self._log(step, when, values)
            except (AssertionError, ValueError) as error:  # such as for an image of another run
                raise Rejected(f"wandb refuses {name!r}: {error}") from error
            if self._shared is not None:
                self._shared.restore_summary(lambda: [(name, when, step)])
            self._keep_helper_in_order()
        self.unconfirmed.add(media)

    def write_config(self, media: Media, values: dict[str, Any]) -> None:
        with self.unconfirmed.watching():
            self._prepare([])
            self.run.config.update(values, allow_val_change=True)
        self.unconfirmed.add(media)

    def flush(self) -> None:
        self.unconfirmed.flush()

    def close(self) -> None:
        if self._closed:
            return
        self._stop_helper()
        try:
            self.unconfirmed.close()
        except Gone:
            with suppress(Gone):
                self._leave()
            raise
        self._leave()

    def terminate(self) -> None:
        """An offline run that is never finished loses its last seconds."""
        with self.unconfirmed.watching():
            runs.finish(self.run, "killed")

    def _write(self, batch: Batch) -> Iterator[int]:
        self._prepare(self._names_besides_axis(batch), batch.axis)
        if self._shared and batch.totals is not None and not can_be_filled_in(str(batch.axis)):
            self._shared.note_total(key_of(str(batch.axis)), plain_total(batch.totals.item(-1)))
        rows = len(batch.row_bounds) - 1
        self._watch_rate(batch, rows)
        done = 0
        try:
            while done < rows:
                rest = batch.slice(int(batch.row_bounds[done]))
                for count in (self._through_helper if self._helping else self._in_process)(rest):
                    done += count
                    yield count
        finally:
            if self._shared is not None and done:
                self._shared.restore_summary(partial(_newest, batch, done))
                self._keep_helper_in_order()

    def _leave(self) -> None:
        self._closed = True
        self._unhook_teardown()
        if self._unhook is not None:
            self._unhook()
        if self._shared is not None:
            self._shared.leave(self._context)
        outcome = self._context.outcome
        with runs.releasing(self.run, outcome) as must_finish, self.unconfirmed.watching():
            if must_finish:
                runs.finish(self.run, outcome)
            else:
                runs.check_upload(self.run)

    def _before_finish(self) -> None:
        self.unconfirmed.expect_end()
        try:
            self._context.drain()
        finally:
            self._stop_helper()  # or finish() would wait for it for ever

    def _prepare(self, names: list[str], counter: str | None = None) -> None:
        if hooks.is_finished(self.run):
            raise Rejected("the wandb run is finished: close the logger before wandb.finish()")
        for name in names:
            if key_of(name) != name:
                self._warn_of_renaming(name)
        # The counter itself is charted against the step.
        step_axis = "_step" if self._native else AXIS
        axes = {key_of(name): key_of(counter) if counter else step_axis for name in names}
        axes |= {key_of(counter): step_axis} if counter else {}
        if self._shared is not None and axes and not self._native:
            self._axes = self._shared.put_on_axes(axes)
        else:
            for key, axis in axes.items():
                if self._defined.get(key, "_step") != axis:
                    self.run.define_metric(key, step_metric=axis, step_sync=can_be_filled_in(axis))
                    self._defined[key] = axis
        if axes and (counter or not self._native):
            self._keep_helper_in_order()

    def _names_besides_axis(self, batch: Batch) -> list[str]:
        """A metric that has the axis's name, and the step for its value, is the axis."""
        ids = {batch.names[name]: name for name in names_in(batch.ids)}
        if AXIS in ids and not self._native:
            points = batch.take(batch.ids == ids[AXIS])
            if (points.values == points.steps).all():
                del ids[AXIS]
        return list(ids)

    def _keep_helper_in_order(self) -> None:
        """The helper's next rows must not overtake what this process has sent."""
        sent = None if self._shared is None else self._shared.sent
        if self._helping and (sent is None or sent != self._awaited):
            service.wait_for_service(self.run)
            self._awaited = sent

    def _check_native_step(self, step: int) -> None:
        if self._native and step < self._native_step:
            raise Rejected(
                f"step {step} is behind wandb's own step, {self._native_step}: leave out "
                "native_step=True, and late steps are kept"
            )

    def _log(self, step: int, when: float, values: dict[str, Any]) -> None:
        self._check_native_step(step)
        log_row(self.run, step, when, values, self._axes)
        self._native_step = step

    def _in_process(self, batch: Batch) -> Iterator[int]:
        for row in rows_of(batch):
            self._log(*row)
            yield 1
            if self._helper_is_ready():
                return

    def _through_helper(self, batch: Batch) -> Iterator[int]:
        self._check_native_step(int(batch.steps[0]))
        if self._native:  # only as far as the steps rise: the next round rejects the late row
            falls = np.flatnonzero(np.diff(batch.steps) < 0)
            batch = batch.slice(0, int(falls[0]) + 1) if len(falls) else batch
        try:
            if (helper := self._helper) is None:
                self._helping = False
                return
            yield from helper.log(batch, self._axes)
            self._native_step = int(batch.steps[-1])
        except HelperFailed as error:
            self._fall_back_to_this_process(error)

    def _helper_is_ready(self) -> bool:
        try:
            if (helper := self._helper) is not None and helper.is_ready():
                service.wait_for_service(self.run)  # our rows must be in before the helper's first
                self._helping = True
        except HelperFailed as error:
            self._fall_back_to_this_process(error)
        return self._helping

    def _watch_rate(self, batch: Batch, rows: int) -> None:
        span = float(batch.times[0]), float(batch.times[-1])
        if self._fast.first_exceeded(rows, *span) and not self.run.disabled:
            try:
                self._helper = Helper(self.run)
            except HelperFailed as error:
                self._fall_back_to_this_process(error)
        too_many_rows = self._too_many_rows.first_exceeded(rows, *span)
        if self._too_many_values.first_exceeded(len(batch), *span) or too_many_rows:
            self._context.warn_once(
                "wandb rate",
                "wandb advises at most 1,000 rows and 100,000 values a minute, and this run is far "
                "over that: use Wandb(run, every=N), and the other sinks still keep every step",
            )

    def _fall_back_to_this_process(self, error: HelperFailed) -> None:
        if self._helper is not None or not self._helping:  # else `run.finish()` has stopped it
            service.wait_for_service(self.run)  # if that has died, the helper is not to blame
            self._context.warn_once(
                "wandb helper",
                f"the helper process for wandb {error}; logging goes on in this process, which "
                "loses nothing but may slow a fast loop",
            )
        self._stop_helper()
        self._helping = False

    def _stop_helper(self) -> None:
        with self._helper_lock:
            helper, self._helper = self._helper, None
            if helper is not None:
                helper.stop()

    def _warn_of_renaming(self, name: str) -> None:
        if name == AXIS:
            kind, reason = AXIS, "the name is that of the axis: pass the value as log()'s step"
        elif "*" in name or "_x" in name:
            kind, reason = "*", "wandb takes * for a glob, so here and in other names it is escaped"
        else:
            kind, reason = name, "wandb uses the name itself"
        message = f"{name!r:.80} is {key_of(name)!r:.100} in wandb, because {reason}"
        self._context.warn_once(("wandb name", kind), message)

    def _warn_of_limits(self, wanted_native: bool) -> None:
        warn = self._context.warn_once
        if wanted_native and not self._native:
            warn(
                "wandb shared",
                "wandb has no step of its own in shared mode, so native_step=True has no effect, "
                f"and charts have {AXIS} as their axis",
            )
        if not self.run.disabled and (self._unhook is None or self._shared is None):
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


def _newest(batch: Batch, rows: int) -> Iterator[tuple[str, float, int]]:
    """Return each name's last point in the first rows."""
    last = batch.slice(0, int(batch.row_bounds[rows])).newest()
    return zip((last.names[name] for name in last.ids), last.times, last.steps, strict=True)


class InnerRun:
    """Follows a run inside a tracker, which makes the `run.log` calls for one logger.

    The sink's thread owns it. Only `_before_finish` runs on the user's thread.
    """

    def __init__(self, run: Any, context: SinkContext) -> None:
        self._run = run
        self._context = context
        self.unconfirmed = Unconfirmed(run, leaves_rows_open=True)
        self._unhook = ExitStack()
        self._unhook.callback(hooks.before_teardown(run, self._before_finish))
        if unhook := hooks.before_finish(run, self._before_finish):
            self._unhook.callback(unhook)

    def close(self) -> None:
        self._unhook.close()
        self.unconfirmed.close()
        with self.unconfirmed.watching():
            runs.check_upload(self._run)

    def terminate(self) -> None:
        with self.unconfirmed.watching():
            runs.finish(self._run, "killed")

    def _before_finish(self) -> None:
        self.unconfirmed.expect_end()
        self._context.drain()


class _Rate:
    """Notices, once, that `count` things were logged within `seconds`."""

    def __init__(self, count: int, seconds: float) -> None:
        self._count, self._seconds = count, seconds
        self._seen, self._since = 0, 0.0
        self._exceeded = False

    def first_exceeded(self, count: int, first: float, last: float) -> bool:
        if self._exceeded:
            return False
        if not self._seen:
            self._since = first
        self._seen += count
        if self._seen >= self._count:
            self._exceeded = (last - self._since) * self._count < self._seconds * self._seen
            self._seen = 0
        return self._exceeded
