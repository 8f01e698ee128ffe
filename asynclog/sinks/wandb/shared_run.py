"""Keeps the user's own calls to a run working as before, while loggers write to it too."""

import atexit
import os
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

from asynclog.core.exact import Number
from asynclog.core.locks import reentrant_lock
from asynclog.sinks.base import SinkContext
from asynclog.sinks.binding import current_binding
from asynclog.sinks.wandb import hooks, service
from asynclog.sinks.wandb.axes import Axes
from asynclog.sinks.wandb.hooks import Message, Send
from asynclog.sinks.wandb.rows import AXIS, is_sending_our_row, key_of
from asynclog.sinks.wandb.user_rows import UserRows, is_from_watch

_ATTRIBUTE = "_asynclog_shared"
_LOCK_TIMEOUT_S = 2.0


class _SummaryEdit(NamedTuple):
    message: Message
    time: float
    loop_step: int | None


class SharedRun:
    """Serves one run for the rest of the run's life, because our rows have moved its step.

    The user's threads and the sinks' all pass through it, under one lock.
    """

    def __init__(self, run: Any, context: SinkContext) -> None:
        self.sent = 0  # rises after each row, definition or summary edit that this process sends
        self._run = run
        self._pid = os.getpid()
        self._lock = reentrant_lock()
        self._loggers: list[SinkContext] = []  # those that are open
        self._closed_at: int | None = None  # the step of the last logger to close
        self._counts_rows = False  # a logger has come that does not use wandb's own step
        self._axes = Axes(self._sender(hooks.DEFINITION), self._warn_once)
        self._user_rows = UserRows(self._sender(hooks.ROW), self._axes)
        self._send_summary = self._sender(hooks.SUMMARY)
        self._summary_edits: dict[str, _SummaryEdit] = {}
        self._learn_definitions(context)
        handlers: dict[str, Callable[..., object]] = {
            hooks.ROW: self._on_row,
            hooks.DEFINITION: self._on_definition,
            hooks.SUMMARY: self._on_summary_edit,
            hooks.SUMMARY_READ: self._on_summary_read,
            hooks.STEP_READ: self._on_step_read,
        }
        for method, handler in handlers.items():
            hooks.intercept(run, method, hooks.Layer.SHARED_RUN, handler)
        hooks.before_finish(run, self._finish, "last")
        self._unhook = hooks.before_teardown(run, self._finish)
        atexit.register(self._finish)  # the exit, too, ends a run without `finish()`

    @classmethod
    def join(cls, run: Any, context: SinkContext, native: bool) -> "SharedRun | None":
        """Return None if the run is disabled, or of a version that cannot be followed."""
        if not hooks.can_intercept(run):
            return None
        shared: SharedRun | None = vars(run).get(_ATTRIBUTE)
        if shared is None or shared._pid != os.getpid():
            shared = vars(run)[_ATTRIBUTE] = cls(run, context)
        if not (native or shared._counts_rows or hooks.is_in_shared_mode(run)):
            shared._take_over_from_wandb()
        with shared._locked():
            shared._loggers.append(context)
            shared._counts_rows |= not native
        return shared

    def leave(self, context: SinkContext) -> None:
        with self._locked():
            self._closed_at = self._loop_step()
            self._loggers.remove(context)

    def put_on_axes(self, axes: dict[str, str]) -> tuple[str, ...]:
        """Set each key's axis. Return the keys under which a row must carry its step."""
        with self._locked():
            self._axes.add(axes, axes)
            self._axes.check_row(axes, is_ours=True)
            return AXIS, *self._axes.aliases

    def note_total(self, axis: str, total: Number) -> None:
        with self._locked():
            self._axes.totals[axis] = total

    def restore_summary(self, written: Callable[[], Iterable[tuple[str, float, int]]]) -> None:
        """wandb has just put points in the summary. Undo that where the user came later.

        `written` gives each name's newest, with its time and its step.
        """
        with self._locked():
            for name, when, step in written() if self._summary_edits else ():
                edit = self._summary_edits.pop(key := key_of(name), None)
                if edit is not None and self._came_later(edit, when, step):
                    self._summary_edits[key] = edit
                    self._send_summary(edit.message)

    def _sender(self, method: str) -> Send:
        return partial(self._send, hooks.sender(self._run, method))

    def _send(self, send: Send, message: Message) -> None:
        try:
            send(message)
        finally:
            self.sent += 1

    def _locked(self) -> AbstractContextManager[object]:
        """The main thread takes the lock itself, as Ctrl-C could leave a wrapper holding it."""
        is_main = threading.current_thread() is threading.main_thread()
        return self._lock if is_main else self._locked_unless_stuck()

    @contextmanager
    def _locked_unless_stuck(self) -> Iterator[None]:
        """A signal handler that flushes may have stopped the lock's holder, and wait for us."""
        is_held = self._lock.acquire(timeout=_LOCK_TIMEOUT_S)
        try:
            yield
        finally:
            if is_held:
                self._lock.release()

    def _take_over_from_wandb(self) -> None:
        """Until now, wandb's own step has been the axis."""
        run, step = self._run, self._run.step
        if (step or run.resumed) and AXIS not in (keys := set(run.summary.keys())):
            self._axes.earlier = keys
        if not run.resumed or hooks.has_had_steps(run):  # else the step may be a count of our rows
            self._user_rows.start_at(step, is_open=hooks.has_had_steps(run))

    def _came_later(self, edit: _SummaryEdit, when: float, step: int) -> bool:
        if edit.loop_step is not None and any(each._loop.has_ranks for each in self._loggers):
            return step <= edit.loop_step  # the point's time may be that of a slower rank
        return when <= edit.time

    def _learn_definitions(self, context: SinkContext) -> None:
        try:
            if hooks.has_defined_metrics(self._run):
                for definition in service.read_definitions(self._run):
                    self._axes.note(definition)
        except OSError as error:
            context.warn_once(
                "wandb definitions",
                f"cannot read this run's earlier define_metric() calls ({error}), and so may "
                "override them: make them after the logger",
            )

    def _on_row(self, send: Send, call: Message) -> None:
        if is_sending_our_row():
            self._send(send, call)
        elif self._counts_rows:
            # The summary has the value that came last, so one of ours must not follow the user's.
            self._catch_up([item.key for item in call.item])
            with self._locked():
                self._user_rows.log(call, self._loop_step())
                self._follow_loop()
        else:
            if is_from_watch(call):
                self._warn_once(
                    "wandb watch",
                    "with native_step=True, what run.watch() logs joins rows of earlier steps, "
                    "and some is overwritten: leave out native_step",
                )
            self._send(send, call)

    def _follow_loop(self) -> None:
        if self._user_rows.wait_for_loop:
            for context in self._loggers:
                context._loop.at_next_log(self._on_loop_log)

    def _on_loop_log(self, step: int) -> None:
        with self._locked():
            if not hooks.is_finished(self._run):
                self._user_rows.loop_logged(step)
                self._follow_loop()

    def _on_definition(self, send: Send, definition: Message) -> None:
        with self._locked():
            self._send(send, definition)
            self._axes.note(definition)

    def _on_summary_edit(self, send: Send, message: Message) -> None:
        with self._locked():
            self._send(send, message)
            for kind in ("update", "remove"):
                for item in getattr(message, kind):
                    alone = type(message)(**{kind: [item]})
                    edit = _SummaryEdit(alone, time.time(), self._loop_step())
                    self._summary_edits[item.key or ".".join(item.nested_key)] = edit

    def _on_summary_read(self, read: Callable[[], object]) -> object:
        self._catch_up(None)
        return read()

    def _on_step_read(self, read: Callable[[], int]) -> int:
        """Return the step as it would be if the loggers' calls were the run's own."""
        loop_step, own_step = self._loop_step(), self._user_rows.step
        is_untouched = loop_step is None and not own_step  # as right after a resume
        if is_untouched or not self._counts_rows or hooks.is_in_shared_mode(self._run):
            return read()
        has_committed = any(each._loop.counts_steps for each in self._loggers[:])
        return max(own_step, (loop_step or 0) + has_committed)

    def _catch_up(self, names: list[str] | None) -> None:
        if current_binding() is None and not hooks.is_finished(self._run):
            for context in self._loggers[:]:
                context._loop.catch_up(names)

    def _finish(self) -> None:
        self._unhook()
        atexit.unregister(self._finish)
        if os.getpid() == self._pid:
            with suppress(Exception), self._locked():  # at exit, wandb's service may be gone
                self._user_rows.finish(self._loop_step())

    def _warn_once(self, key: Hashable, message: str) -> None:
        for context in self._loggers[:1]:
            context.warn_once(key, message)

    def _loop_step(self) -> int | None:
        steps = [step for each in self._loggers if (step := each._loop.step) is not None]
        return max(steps, default=self._closed_at)
