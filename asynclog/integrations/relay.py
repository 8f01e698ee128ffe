"""Makes the calls that a framework has for the user's tracker, later and on another thread.

A tracker gets the calls that it would have got, one for one and in order, with numbers in place of
one-element tensors. Nothing is reduced or renamed.

A call's tensors travel as one record of a pipeline, at a step that is the call's serial number. The
call itself follows as media, and so reaches the sink after its numbers.
"""

import inspect
import itertools
import os
import threading
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, cast

import torch

from asynclog.capture.media import Draft
from asynclog.core.batch import Batch, Item
from asynclog.core.exact import Number
from asynclog.core.locks import reentrant_lock
from asynclog.core.media import Media
from asynclog.core.state import CloseReason
from asynclog.engine.pipeline import Pipeline
from asynclog.errors import Rejected
from asynclog.integrations.arguments import Arguments, read_now
from asynclog.integrations.patch import Function, Patch
from asynclog.integrations.tracker_calls import CallReader, step_of
from asynclog.points.windows import UNMERGED
from asynclog.runtime import lifecycle
from asynclog.sinks.base import BuiltInSink, SinkContext
from asynclog.sinks.binding import current_binding
from asynclog.sinks.foreign import Caller, destination_of, wandb_run_of
from asynclog.sinks.tensorboard import is_summary_writer
from asynclog.sinks.tracker import replay_arguments
from asynclog.sinks.wandb import hooks

_LAST_WAIT_S = 0.5  # for `close`, once a flush has reached its deadline


class Relay:
    """Takes over a tracker until `close`: its method `later` returns at once, and each other
    use of it first waits for the calls ahead of it. Any thread may use it.

    A call that fails in the background is made again by its caller, who from then on makes all.
    So a tracker that is bound to its thread loses nothing, and a true error is raised in the loop.
    An outage is retried instead. Calls that are unmade at the end are saved for a replay.
    """

    def __init__(self, tracker: object, later: str) -> None:
        self._pid = os.getpid()
        self._lock = reentrant_lock()  # keeps a call's record and media together
        self._thread = _ThreadState()
        self._serials = itertools.count(1)
        self._sent = 0  # the serial number of the call that was queued last
        self._undo: list[hooks.Undo] = []
        named_sink = type(type(tracker).__name__, (_Sink,), {})  # warnings use its class's name
        self._sink: _Sink = named_sink(replay_arguments(tracker))
        # The numbers are of no use on disk while their calls fill the memory.
        self._pipeline = Pipeline(
            [self._sink], every=UNMERGED, spill_bytes=0, is_proxy=True, serves_children=False
        )
        self._take_over(tracker, later)
        lifecycle.register(self)  # after the pipeline, so that the exit closes this first

    def call_later(self, function: Function, /, *args: object, **kwargs: object) -> object:
        """An argument that cannot be copied, such as an image, makes it wait, and call at once."""
        if self._may_call_directly():
            return function(*args, **kwargs)
        sink = self._sink
        # Behind other calls it is queued all the same, or it would be lost if one of them raised.
        is_behind = sink.done != self._sent or sink.returned
        if (is_behind or not sink.has_failed) and self._try_to_queue(function, args, kwargs):
            if sink.has_failed:
                self.wait()
            return None
        args, kwargs = read_now((args, kwargs))
        self.wait()
        return self._take_turn(function, *args, **kwargs)

    def wait(self) -> None:
        if not self._may_call_directly():
            if self._sink.done != self._sent:
                self._pipeline.flush()
            with self._lock:
                self._sink.make_returned_calls()

    def close(
        self, reason: CloseReason = CloseReason.REQUESTED, timeout: float | None = None
    ) -> bool:
        """The calls that came back are made first, as the pipeline saves those that are left."""
        sent = self._sent
        with ExitStack() as undoing:
            while self._undo:
                undoing.callback(self._undo.pop(0))
            try:
                if timeout is None and reason is not CloseReason.SIGNAL:
                    self.wait()
                    timeout = _LAST_WAIT_S if self._sink.done < sent else None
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
        """The script may also use the writer or the run that is inside."""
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
            """On any thread but a sink's: `watch` logs from those of autograd."""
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
        recorder, caller = self._pipeline.recorder, Caller()

        def finish(*arrays: torch.Tensor) -> "_Call":
            fill = partial(arguments.filled, arrays=arrays)
            return _Call(partial(self._take_turn, function), fill, caller, bool(arguments.scalars))

        self._thread.has_queued = True
        with self._lock:
            serial = next(self._serials)  # first: a signal handler may queue a call in between
            if arguments.scalars:
                recorder.record(arguments.scalars, serial, None, 1)
                arguments.scalars = dict.fromkeys(arguments.scalars)  # they may hold a graph
            arrays, arguments.arrays = arguments.arrays, []
            self._sent = serial
            recorder.record_media("", serial, Draft(arrays, finish, arguments.nbytes))

    def _call_now(self, function: Function, /, *args: object, **kwargs: object) -> object:
        """A tracker's own threads do not wait: they may hold a lock that the calls ahead need."""
        if self._thread.has_queued or threading.current_thread() is threading.main_thread():
            self.wait()
        return self._take_turn(function, *args, **kwargs)

    def _take_turn(self, function: Function, /, *args: object, **kwargs: object) -> object:
        outer, self._thread.is_in_turn = self._thread.is_in_turn, True
        try:
            return function(*args, **kwargs)
        finally:
            self._thread.is_in_turn = outer

    def _may_call_directly(self) -> bool:
        """Inside a call whose turn has come, in a forked child, and once the exit has closed us."""
        is_closed = self._pipeline.recorder.queue.closed
        return self._thread.is_in_turn or os.getpid() != self._pid or is_closed


class _ThreadState(threading.local):
    is_in_turn = False  # it is inside a tracker
    has_queued = False


def _public_methods(owner: object) -> list[str]:
    """Empty for an object that cannot be patched."""
    methods = inspect.getmembers_static(type(owner), inspect.isfunction)
    return [name for name, _ in methods if not name.startswith("_") and hasattr(owner, "__dict__")]


class _Call(NamedTuple):
    function: Function
    fill: Callable[[dict[str, Number]], Any]  # gives its args and kwargs, with these numbers
    caller: Caller
    has_numbers: bool


class _Sink(BuiltInSink):
    """Any thread may read its fields, and one at a time may make the returned calls."""

    _drops_by_age = True  # not media first: numbers are of no use without their calls

    def __init__(self, replay_to: list[str]) -> None:
        self.done = 0  # the serial number of the last call that is over, or returned
        self.has_failed = False
        self.returned: deque[Media] = deque()  # calls with their numbers filled in
        self._raised: list[Media] = []  # those that failed for their caller too
        self._numbers: dict[int, dict[str, Number]] = {}  # by serial, until their call is over
        self._last_step = -1  # of the calls that were made, for saving one that gives none
        self._replay_to = replay_to

    def open(self, context: SinkContext) -> None:
        self._warn_once = context.warn_once

    def write(self, batch: Batch) -> None:
        for serial, _, numbers in batch.rows():
            self._numbers[serial] = numbers

    def write_media(self, media: Media) -> None:
        call, numbers = media.content, self._numbers.get(media.step, {})
        assert isinstance(call, _Call)
        if call.has_numbers and not numbers:
            self.done = media.step
            raise Rejected("a call's values were lost")
        args, kwargs = call.fill(numbers)
        if not self.has_failed:
            try:
                call.caller.call(partial(call.function, *args, **kwargs))
            except Rejected as error:
                self.has_failed = True
                self._warn_once(
                    "returned",
                    f"{type(self).__name__} raised {error.__cause__ or error!r} in the background, "
                    "so from that call on the loop calls it itself, and waits for the device",
                )
        if self.has_failed:
            filled = call._replace(fill=lambda _: (args, kwargs), has_numbers=False)
            self.returned.append(replace(media, content=filled))
        else:
            with suppress(TypeError, ValueError):
                self._last_step = step_of(args, kwargs, self._last_step)
        self._numbers.pop(media.step, None)
        self.done = media.step

    def make_returned_calls(self) -> None:
        while self.returned:
            call = cast(_Call, (media := self.returned.popleft()).content)
            args, kwargs = call.fill({})
            try:
                call.caller.run(partial(call.function, *args, **kwargs))
            except BaseException:
                self._raised.append(media)
                raise

    def _unconfirmed(self) -> list[Item]:
        return [*self._raised, *self.returned.copy()]

    def _replay_arguments(self) -> list[str]:
        return self._replay_to

    def _translator(self) -> Callable[[Item], list[Item] | None]:
        """For saving the calls that were never made."""
        reader, waiting = CallReader(self._last_step), self._numbers.copy()

        def translate(item: Item) -> list[Item] | None:
            if isinstance(item, Batch):
                waiting.update((serial, numbers) for serial, _, numbers in item.rows())
                return []
            call = cast(_Call, item.content)
            if call.has_numbers and item.step not in waiting:
                return None
            args, kwargs = call.fill(waiting.pop(item.step, {}))
            return reader.read(args, kwargs, item.time)

        return translate
