"""This module makes `log`, `count` and `watch` work inside a CUDA graph.

A captured call copies its values into device memory of its own, which each replay fills again.
`Captured.log` then logs those copies in the usual way.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from asynclog.capture import validation
from asynclog.capture.flattening import flatten
from asynclog.core.entries import NO_SPAN
from asynclog.device import devices
from asynclog.engine.pipeline import Pipeline
from asynclog.errors import AsyncLogError
from asynclog.limits import MAX_VALUES_PER_CALL
from asynclog.watch.context import Replay

Record = Callable[..., None]


class _Call(NamedTuple):
    values: dict[str, Tensor]
    weight: Tensor | int


class Captured:
    """Made by `AsyncLogger.capture`. Enter it around the capture, and call `log` after replays."""

    def __init__(self, owner: object, pipeline: Pipeline, setter: Callable[[Record], None]) -> None:
        self._owner = owner  # the logger, which would close if nothing held it
        self._pipeline = pipeline
        self._record = pipeline.recorder.record
        self._set_record = setter
        self._calls: list[_Call] = []
        self._counts: list[tuple[str, Tensor | int]] = []
        self._watched: list[Replay] = []
        self._replays = 0

    def __enter__(self) -> Self:
        graph = self._pipeline.watches.graph
        if graph.parts is not None:
            raise AsyncLogError("this logger is capturing already: leave that block first")
        for watcher in self._pipeline.watches.open_watchers():
            watcher.load_kernel()
        graph.parts = self._watched
        self._set_record(self._capture)
        self._pipeline.counters.capture = self._capture_count
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._set_record(self._record)
        self._pipeline.counters.capture = None
        try:
            for watcher in self._pipeline.watches.open_watchers():
                watcher.end_capture(has_failed=kind is not None)
        finally:
            self._pipeline.watches.graph.parts = None

    def log(self, step: Any = None) -> None:
        """Log what the captured calls saw in the last replay, at this step or at `logger.step`.

        Call it on the stream of the replay. It returns at once, and the next replay may follow.
        """
        if devices.in_capture():
            raise AsyncLogError("captured.log() belongs after each replay(), outside the capture")
        if not (self._calls or self._counts or self._watched):
            raise AsyncLogError(
                "nothing was captured: put torch.cuda.graph() inside `with logger.capture()`, and "
                "log(), count() or a watched step inside that"
            )
        step = None if step is None else validation.check_step(step)
        for values, weight in self._calls:
            self._record(values, step, None, weight)
            if step is None:  # a name that repeats within one replay must not move the step on
                step = self._pipeline.recorder.steps.current_or(0)
        for name, n in self._counts:
            self._pipeline.counters.count(name, n, step)
        for send in self._watched:
            send(self._replays, step)
        self._replays += 1
        self._pipeline.diagnostics.run_deferred()

    def _capture(
        self, value: Any, step: Any, name: Any, weight: Any, span_id: int = NO_SPAN
    ) -> None:
        """This replaces `Recorder.record`. Other threads, and a warm-up, log as usual."""
        if span_id or not devices.in_capture():
            return self._record(value, step, name, weight, span_id)
        what, call = validation.describe(value, name), flatten(value, name)
        _refuse_step(step, what)
        if others := [*call.media, *call.too_long]:
            raise ValueError(f"{others[0]!r} is no number, and a graph can log only numbers")
        if isinstance(weight := validation.plain_weight(weight, what), Tensor):
            weight = weight.detach().clone()
        elif weight == 1:  # the default, which compiled code passes as a CPU tensor
            weight = 1
        else:
            raise _on_host(f"the weight of {what}", "make it a tensor on the device")
        self._add(_Call(_copy(call.names, call.leaves), weight))
        return None

    def _capture_count(self, name: str, n: Any, step: int | None) -> None:
        _refuse_step(step, repr(name))
        n = validation.plain(n, repr(name))
        if isinstance(n, Tensor) and not devices.is_host(n):
            self._counts.append((name, n.detach().clone()))
        elif n == 1:  # the default, as for a weight
            self._counts.append((name, 1))
        else:
            raise _on_host(repr(name), "count it after each replay, or keep it on the device")

    def _add(self, call: _Call) -> None:
        """Neighbouring calls become one if they can, which saves a launch after each replay."""
        last = self._calls[-1] if self._calls else None
        if (
            last is not None
            and last.weight is call.weight
            and last.values.keys().isdisjoint(call.values)
            and len(last.values) + len(call.values) <= MAX_VALUES_PER_CALL
        ):
            last.values.update(call.values)
        elif call.values:
            self._calls.append(call)


def _copy(names: list[str], leaves: list[Any]) -> dict[str, Tensor]:
    """Copy the leaves' elements, by name. This adds a node to the graph for each dtype."""
    groups: dict[tuple[torch.device, torch.dtype], tuple[list[str], list[Tensor]]] = {}
    at = 0
    for leaf in leaves:
        if not isinstance(leaf, Tensor) or devices.is_host(leaf):
            raise _on_host(repr(names[at]), "log it after each replay, or keep it on the device")
        own_names, parts = groups.setdefault((leaf.device, leaf.dtype), ([], []))
        own_names += names[at : at + leaf.numel()]
        parts.append(leaf.detach().reshape(-1))
        at += leaf.numel()
    copies: dict[str, Tensor] = {}
    for own_names, parts in groups.values():
        copies.update(zip(own_names, torch.cat(parts).unbind(), strict=True))
    return {name: copies[name] for name in names}


def _refuse_step(step: object, what: str) -> None:
    if step is not None:
        raise _on_host(f"the step of {what}", "leave it out here, and give it to captured.log()")


def _on_host(what: str, fix: str) -> ValueError:
    return ValueError(f"{what} is on the host, so every replay would have it as it is now: {fix}")
