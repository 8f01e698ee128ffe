"""Makes the calls that a framework has for the user's trackers, later and on another thread.

A tracker gets the calls that it would have got, one for one and in order, with numbers in place of
one-element tensors. Nothing is reduced or renamed.

A call's tensors travel as one record of a pipeline, at a step that is the call's serial number. The
call itself follows as media, and so reaches the sink right after its numbers.
"""

import inspect
import os
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial, update_wrapper
from typing import Any, NamedTuple

import numpy as np
import torch

from asynclog.capture.media import Draft
from asynclog.capture.validation import plain_tensor
from asynclog.core.batch import Batch
from asynclog.core.exact import Number
from asynclog.core.media import Media
from asynclog.core.state import CloseReason
from asynclog.delivery.dispatcher import UNMERGED
from asynclog.engine.pipeline import Pipeline
from asynclog.errors import Rejected
from asynclog.limits import MAX_NESTING
from asynclog.sinks.binding import current_binding
from asynclog.sinks.foreign import Caller, wandb_run_of
from asynclog.sinks.wandb import hooks

Function = Callable[..., object]

_UNCHANGING = (type(None), int, float, str, np.generic)
_BYTES_PER_LEAF = 100  # roughly


class Relay:
    """Takes over the trackers until `close`: their method `later` returns at once, and each other
    public method first waits for the calls ahead of it. Any thread may use it."""

    def __init__(self, trackers: Iterable[object], later: str) -> None:
        self._pid = os.getpid()
        self._lock = threading.RLock()  # keeps a call's record and media together
        self._in_turn = threading.local()  # has `now` while the thread is inside a tracker
        self._sent = 0
        self._undo: list[hooks.Undo] = []
        for tracker in trackers:
            for name, _ in inspect.getmembers_static(type(tracker), inspect.isfunction):
                if not name.startswith("_"):
                    around = self.call_later if name == later else self._call_now
                    self._undo.append(Patch(tracker, name, around).undo)
            if (run := wandb_run_of(tracker)) is not None and hooks.can_intercept(run):
                self._keep_order_in(run)
        self._sink = Trackers()
        self._pipeline = Pipeline([self._sink], every=UNMERGED)

    def call_later(self, function: Function, /, *args: object, **kwargs: object) -> object:
        """An argument that cannot be copied, such as an image, makes it wait, and call at once."""
        if self._may_call_directly():
            return function(*args, **kwargs)
        with suppress(TypeError, ValueError):
            self._queue(function, _Arguments(args, kwargs))
            return None
        args, kwargs = _map_leaves((args, kwargs), _read)
        return self._call_now(function, *args, **kwargs)

    def wait(self) -> None:
        if self._sink.done != self._sent and not self._may_call_directly():
            self._pipeline.flush()

    def close(self) -> None:
        try:
            self._pipeline.close(CloseReason.REQUESTED)
        finally:
            while self._undo:
                self._undo.pop()()

    def __del__(self) -> None:
        if hasattr(self, "_pipeline"):
            self._pipeline.close(CloseReason.COLLECTED)

    def _queue(self, function: Function, arguments: "_Arguments") -> None:
        recorder, caller = self._pipeline.recorder, Caller()

        def finish(*arrays: torch.Tensor) -> "_Call":
            def run(numbers: dict[str, Number]) -> None:
                args, kwargs = arguments.filled(numbers, arrays)
                caller.call(partial(self._take_turn, function, *args, **kwargs))

            return _Call(run, bool(arguments.scalars))

        with self._lock:
            if arguments.scalars:
                recorder.record(arguments.scalars, self._sent + 1, None, 1)
                arguments.scalars = dict.fromkeys(arguments.scalars)  # they may hold a graph
            arrays, arguments.arrays = arguments.arrays, []
            self._sent += 1
            recorder.record_media("", self._sent, Draft(arrays, finish, arguments.nbytes))

    def _call_now(self, function: Function, /, *args: object, **kwargs: object) -> object:
        self.wait()
        return self._take_turn(function, *args, **kwargs)

    def _take_turn(self, function: Function, /, *args: object, **kwargs: object) -> object:
        outer, self._in_turn.now = getattr(self._in_turn, "now", False), True
        try:
            return function(*args, **kwargs)
        finally:
            self._in_turn.now = outer

    def _may_call_directly(self) -> bool:
        """Inside a call whose turn has come, in a forked child, and once the exit has closed us."""
        inside = getattr(self._in_turn, "now", False)
        return inside or os.getpid() != self._pid or self._pipeline.recorder.queue.closed

    def _keep_order_in(self, run: Any) -> None:
        """The script may also use the run directly, and in wandb a call's place is its step."""

        def write(send: hooks.Send, message: hooks.Message) -> None:
            if self._sink.done == self._sent or self._may_call_directly() or current_binding():
                send(message)
            else:
                self._queue(partial(send, message), _Arguments((), {}))

        undo = [
            *(hooks.intercept(run, m, write) for m in (hooks.ROW, hooks.DEFINITION, hooks.SUMMARY)),
            *(
                hooks.intercept(run, m, self._call_now)
                for m in (hooks.SUMMARY_READ, hooks.STEP_READ)
            ),
            hooks.before_finish(run, self.wait),
        ]
        self._undo += filter(None, undo)


class Patch:
    """Stands in for one object's method, and calls `around(method, *arguments)`."""

    def __init__(self, owner: object, name: str, around: Function) -> None:
        method = getattr(owner, name)
        update_wrapper(self, method, updated=())
        self._owner, self._name, self._earlier = owner, name, vars(owner).get(name)
        self._call = partial(around, method)
        vars(owner)[name] = self

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        return self._call(*args, **kwargs)

    def __reduce__(self) -> tuple[Function, tuple[object, str]]:
        return getattr, (self._owner, self._name)  # a copy of the owner has its own method

    def undo(self) -> None:
        attributes = vars(self._owner)
        if attributes.get(self._name) is self:
            del attributes[self._name]
            if self._earlier is not None:
                attributes[self._name] = self._earlier


class _Call(NamedTuple):
    run: Callable[[dict[str, Number]], None]
    has_numbers: bool


class Trackers:
    """The sink. Warnings about the user's trackers go by its name."""

    def __init__(self) -> None:
        self.done = 0  # the serial number of the last call that is over
        self._numbers: tuple[int, dict[str, Number]] = 0, {}

    def write(self, batch: Batch) -> None:
        for serial, _, numbers in batch.rows():
            self._numbers = serial, numbers

    def write_media(self, media: Media) -> None:
        call, (serial, numbers) = media.content, self._numbers
        assert isinstance(call, _Call)
        try:
            if call.has_numbers and serial != media.step:
                raise Rejected("a call's values were lost")
            call.run(numbers)
        except Rejected:  # any other error brings another try
            self.done = media.step
            raise
        self.done = media.step


class _Slot(NamedTuple):
    """Where a tensor stood among a call's arguments."""

    position: int
    kind: type | None  # of the number; None for a tensor of several elements


class _Arguments:
    """A copy of a call's arguments. Raises TypeError or ValueError if there can be none."""

    def __init__(self, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        self.scalars: dict[str, Any] = {}
        self.arrays: list[torch.Tensor] = []
        self.nbytes = 0
        self._copy = _map_leaves((args, kwargs), self._copy_leaf)

    def filled(self, numbers: dict[str, Number], arrays: tuple[torch.Tensor, ...]) -> Any:
        def fill(leaf: object) -> object:
            if not isinstance(leaf, _Slot):
                return leaf
            at = leaf.position
            return arrays[at] if leaf.kind is None else leaf.kind(numbers[str(at)])

        return _map_leaves(self._copy, fill)

    def _copy_leaf(self, leaf: object) -> object:
        self.nbytes += _BYTES_PER_LEAF
        if isinstance(leaf, _UNCHANGING):
            return leaf
        if isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject:
            self.nbytes += leaf.nbytes
            return leaf.copy()
        if not isinstance(leaf, torch.Tensor):
            raise TypeError(type(leaf))
        if leaf.numel() != 1:
            self.arrays.append(plain_tensor(leaf, "an argument"))
            return _Slot(len(self.arrays) - 1, None)
        self.scalars[str(index := len(self.scalars))] = leaf
        is_bool = leaf.dtype is torch.bool
        return _Slot(index, float if leaf.is_floating_point() else bool if is_bool else int)


def _map_leaves(value: Any, function: Callable[[Any], object], depth: int = 0) -> Any:
    if depth <= MAX_NESTING:
        if isinstance(value, dict):
            return {key: _map_leaves(inner, function, depth + 1) for key, inner in value.items()}
        if type(value) in (list, tuple):
            return type(value)(_map_leaves(inner, function, depth + 1) for inner in value)
    return function(value)


def _read(leaf: object) -> object:
    return leaf.item() if isinstance(leaf, torch.Tensor) and leaf.numel() == 1 else leaf
