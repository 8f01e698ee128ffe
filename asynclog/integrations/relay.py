"""A relay makes a framework's calls to the user's tracker later, and on another thread.

A tracker gets the calls that it would have got, one for one and in order, with numbers in place of
one-element tensors. Nothing is reduced or renamed.

Those tensors go through the ring under a tag. The worker puts their numbers into the call, which
then waits in the outbox as one item. Each relay has its own pipeline, because a tracker may be
called from a sink's thread, as a watch's logger does. A shared one would wait for itself.
"""

import inspect
import itertools
import os
import threading
from collections import deque
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from math import isnan
from typing import Any, cast

import torch

from asynclog.capture.media import Draft
from asynclog.core.batch import Batch, Item
from asynclog.core.exact import Number
from asynclog.core.locks import reentrant_lock
from asynclog.core.media import Media, is_notice
from asynclog.core.state import CloseReason
from asynclog.engine.pipeline import Options, Pipeline
from asynclog.errors import Rejected
from asynclog.integrations.arguments import Arguments, read_now
from asynclog.integrations.patch import Function, Patch
from asynclog.outbox.queued import DeferredCall
from asynclog.points.windows import UNMERGED
from asynclog.runtime import lifecycle
from asynclog.sinks.base import BuiltInSink, SinkContext
from asynclog.sinks.binding import current_binding
from asynclog.sinks.foreign import Caller, destination_of, wandb_run_of
from asynclog.sinks.tensorboard import is_summary_writer
from asynclog.sinks.tracker import replay_arguments
from asynclog.sinks.wandb import hooks, runs

_LAST_WAIT_S = 0.5  # for `close`, once a flush has reached its deadline


class Relay:
    """Takes over a tracker until `close`: its method `later` returns at once, and each other
    use of it first waits for the calls ahead of it. Any thread may use it.

    If a background call fails, the caller's thread makes it again, and all later calls too.
    So a tracker that is bound to its thread loses nothing, and a true error is raised in the loop.
    An outage is retried instead. Calls that are unmade at the end are saved for a replay.
    """

    def __init__(self, tracker: object, later: str) -> None:
        self._pid = os.getpid()
        self._lock = reentrant_lock()  # keeps calls in the order of their sequence numbers
        self._thread = _ThreadState()
        self._sequence = itertools.count(1)
        self._last_queued = 0  # that call's sequence number
        self._step = -1  # the worker's: that of the last call, for saving a call that gives none
        self._undo: list[hooks.Undo] = []
        named_sink = type(type(tracker).__name__, (_Sink,), {})  # warnings use its class's name
        self._sink: _Sink = named_sink(replay_arguments(tracker), wandb_run_of(tracker))
        self._pipeline = Pipeline(
            [self._sink], Options(every=UNMERGED, is_proxy=True, serves_children=False)
        )
        self._take_over(tracker, later)
        lifecycle.register(self)  # after the pipeline, so that the exit closes this first

    def call_later(self, function: Function, /, *args: object, **kwargs: object) -> object:
        """Queue the call. If it cannot be copied, as with an image, wait and make it at once."""
        if self._may_call_directly():
            return function(*args, **kwargs)
        sink = self._sink
        # Behind other calls it is queued all the same, or it would be lost if one of them raised.
        is_behind = sink.last_done != self._last_queued or sink.failed
        if (is_behind or not sink.has_failed) and self._try_to_queue(function, args, kwargs):
            if sink.has_failed:
                self.wait()
            return None
        args, kwargs = read_now((args, kwargs))
        self.wait()
        return self._call_inside(function, *args, **kwargs)

    def wait(self) -> None:
        if not self._may_call_directly():
            if self._sink.last_done != self._last_queued:
                self._pipeline.flush()
            with self._lock:
                self._sink.make_failed_calls()

    def close(
        self, reason: CloseReason = CloseReason.REQUESTED, timeout: float | None = None
    ) -> bool:
        """Make the failed calls first, as the pipeline saves those that are left."""
        last = self._last_queued
        with ExitStack() as undoing:
            while self._undo:
                undoing.callback(self._undo.pop(0))
            try:
                if timeout is None and reason is not CloseReason.SIGNAL:
                    self.wait()
                    timeout = _LAST_WAIT_S if self._sink.last_done < last else None
            except Exception as error:
                if reason is CloseReason.REQUESTED:
                    raise
                self._pipeline.diagnostics.warn(f"{type(self._sink).__name__} raised {error!r}")
            finally:
                is_complete = self._pipeline.close(reason, timeout)
        return is_complete

    # `lifecycle` tells the pipeline of these by itself.
    def drain_or_save(self) -> None: ...

    def expect_child(self) -> None: ...

    def orphan(self) -> None: ...

    def __del__(self) -> None:
        if hasattr(self, "_pipeline"):
            self._pipeline.close_in_background()

    def _take_over(self, tracker: object, later: str) -> None:
        """Patch the tracker, and the writer or run inside it, which the script may use too."""
        for name in _public_methods(tracker):
            self._patch(tracker, name, self.call_later if name == later else self._call_now)
        destination, run = destination_of(tracker), wandb_run_of(tracker)
        if run is not None:
            if hooks.can_intercept(run):
                self._keep_order_in(run)
        elif is_summary_writer(destination):  # its other calls may come in any order
            for name in ("flush", "close"):
                self._patch(destination, name, self._call_now)
        elif destination is not tracker:
            for name in _public_methods(destination):
                self._patch(destination, name, self._call_now)

    def _patch(self, owner: object, name: str, around: Function) -> None:
        self._undo.append(Patch(owner, name, around).undo)

    def _keep_order_in(self, run: Any) -> None:
        def use(go_on: Function, *arguments: object) -> object:
            """Wait on any thread but a sink's, as wandb's `watch` logs from those of autograd."""
            if current_binding() is None:
                self.wait()
            return go_on(*arguments)

        for method in hooks.METHODS:
            self._undo.append(hooks.intercept(run, method, hooks.Layer.RELAY, use))
        if unhook := hooks.before_finish(run, self.wait):
            self._undo.append(unhook)

    def _try_to_queue(self, function: Function, args: Any, kwargs: Any) -> bool:
        with suppress(TypeError, ValueError):
            self._queue(function, Arguments(args, kwargs))
            return True
        return False

    def _queue(self, function: Function, arguments: Arguments) -> None:
        pipeline, caller = self._pipeline, Caller()
        scalars, arguments.scalars = arguments.scalars, {}  # they may hold a graph
        arrays, arguments.arrays = arguments.arrays, []
        tag = next(pipeline.counters.tags) if scalars else None

        def finish(*arrays: torch.Tensor) -> _TrackerCall | None:
            """The worker runs this. If the device lost the numbers, the reader has counted that."""
            if tag is not None and tag not in pipeline.reader.tagged:
                return None
            arguments.fill({} if tag is None else self._take_numbers(tag), list(arrays))
            last_step = self._step
            with suppress(TypeError, ValueError):
                self._step = arguments.step_after(last_step)
            pipeline.note_step(self._step)
            method = partial(self._call_inside, function)
            return _TrackerCall(method, arguments, caller, sequence, last_step)

        self._thread.has_queued = True
        with self._lock:
            if tag is not None:
                pipeline.recorder.record(scalars, None, None, 1, tag)
            self._last_queued = sequence = next(self._sequence)
            pipeline.recorder.record_media("", 0, Draft(arrays, finish, arguments.nbytes))

    def _take_numbers(self, tag: int) -> dict[str, Number]:
        names, numbers = self._pipeline.names.table, self._pipeline.reader.tagged.pop(tag)
        return {names[id]: x if isnan(rest) else int(x) + int(rest) for _, id, x, rest in numbers}

    def _call_now(self, function: Function, /, *args: object, **kwargs: object) -> object:
        """A tracker's own threads do not wait: they may hold a lock that the calls ahead need."""
        if self._thread.has_queued or threading.current_thread() is threading.main_thread():
            self.wait()
        return self._call_inside(function, *args, **kwargs)

    def _call_inside(self, function: Function, /, *args: object, **kwargs: object) -> object:
        outer, self._thread.is_inside = self._thread.is_inside, True
        try:
            return function(*args, **kwargs)
        finally:
            self._thread.is_inside = outer

    def _may_call_directly(self) -> bool:
        """It may from inside the tracker, in a forked child, and once the exit has closed us."""
        is_closed = self._pipeline.recorder.queue.closed
        return self._thread.is_inside or os.getpid() != self._pid or is_closed


class _ThreadState(threading.local):
    is_inside = False  # it is running a method of the tracker
    has_queued = False


def _public_methods(owner: object) -> list[str]:
    """An object that cannot be patched has none."""
    methods = inspect.getmembers_static(type(owner), inspect.isfunction)
    return [name for name, _ in methods if not name.startswith("_") and hasattr(owner, "__dict__")]


@dataclass
class _TrackerCall(DeferredCall):
    function: Function
    arguments: Arguments
    caller: Caller
    sequence: int
    last_step: int  # of the call before it

    def run(self) -> None:
        args, kwargs = self.arguments.get()
        self.function(*args, **kwargs)

    def to_items(self, time: float) -> list[Item] | None:
        return self.arguments.to_items(self.last_step, time)


class _Sink(BuiltInSink):
    """Any thread may read its fields, and one at a time may make the failed calls."""

    def __init__(self, replay_to: list[str], run: Any) -> None:
        self.last_done = 0  # the sequence number of the last call that was made or has failed
        self.has_failed = False
        self.failed: deque[Media] = deque()  # the call that failed here, and those behind it
        self._raised: list[Media] = []  # those that failed for their caller too
        self._replay_to = replay_to
        self._run = run  # wandb's, if the tracker has one

    def open(self, context: SinkContext) -> None:
        self._warn_once = context.warn_once

    def write(self, batch: Batch) -> None:
        """No batch comes, as each call holds its own numbers."""

    def write_media(self, media: Media) -> None:
        if is_notice(media):  # the tracker gets no call that the loop did not make
            if self._run is not None:
                runs.alert_if_notice(self._run, media)
            return
        call = cast(_TrackerCall, media.content)
        if not self.has_failed:
            try:
                call.caller.call(call.run)
            except Rejected as error:
                self.has_failed = True
                self._warn_once(
                    "synchronous",
                    f"{type(self).__name__} raised {error.__cause__ or error!r} in the background, "
                    "so from that call on the loop calls it itself, and waits for the device",
                )
        if self.has_failed:
            self.failed.append(media)
        self.last_done = call.sequence

    def make_failed_calls(self) -> None:
        while self.failed:
            call = cast(_TrackerCall, (media := self.failed.popleft()).content)
            try:
                call.caller.run(call.run)
            except BaseException:
                self._raised.append(media)
                raise

    def _unconfirmed(self) -> list[Item]:
        return [*self._raised, *self.failed.copy()]

    def _replay_arguments(self) -> list[str]:
        return self._replay_to
