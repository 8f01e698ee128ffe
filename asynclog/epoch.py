"""Defines an epoch: any span of work that has a summary."""

import itertools
import time
from collections import Counter
from collections.abc import Generator, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, Never, Self, TypeVar

import torch
from torch import compiler  # Dynamo skips a method that has no tensor and names no torch module

from asynclog.capture import torch_compile
from asynclog.capture.open_spans import outside_epoch
from asynclog.capture.torch_compile import uncompiled
from asynclog.copies import Device, check_device, to_device
from asynclog.core.entries import NO_SPAN, Span, as_dict
from asynclog.core.exact import Number
from asynclog.core.tasks import SummaryRequest
from asynclog.engine.pipeline import Pipeline
from asynclog.errors import AsyncLogError
from asynclog.sinks.base import Only, check_only
from asynclog.timing.progress_bar import RunningValues
from asynclog.timing.timers import Throughput

T = TypeVar("T")


class Epochs:
    """Holds what the epochs of one logger share. Threads change it under the queue's lock."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline
        self.ids = itertools.count(NO_SPAN + 1)
        self.shared: Counter[str] = Counter()  # how many of each name were entered, and not local


class Epoch:
    """Made by `AsyncLogger.epoch`. Leaving its `with` block writes the summary, without waiting."""

    def __init__(
        self, owner: object, epochs: Epochs, index: int, name: str, step: int | None, local: bool
    ) -> None:
        self.index = index
        self.name = name
        self._owner = owner  # the logger, which would close if nothing held it
        self._epochs = epochs
        self._pipeline = epochs.pipeline
        self._record = epochs.pipeline.recorder.record
        self._token = epochs.pipeline.token
        self._step = step
        self._local = local
        self._span = Span(next(epochs.ids), name)
        # Its id, for compiled code: there an int would be a constant, new in every epoch.
        self._id_tensor = torch.tensor(self._span.id, device="cpu")
        self._was_entered = self._is_open = False
        self._number = 0  # among the shared epochs of this name; all ranks count the same
        self._reads = 0  # of the summary, inside the block
        self._final: SummaryRequest | None = None
        self._tracked: list[Generator[Any, None, None]] = []

    @uncompiled
    def __enter__(self) -> Self:
        if self._was_entered:
            raise AsyncLogError("an epoch is entered once: call logger.epoch() again for the next")
        recorder, shared = self._pipeline.recorder, self._epochs.shared
        with recorder.queue.lock:
            recorder.collect()
            self._number = shared[self.name] = shared[self.name] + (not self._local)
            self._was_entered = self._is_open = True
            self._pipeline.summaries.open(self._span)
            recorder.step_clock.enter_epoch(self._span.id, self.index)
            recorder.spans.enter(self._span)
        return self

    @uncompiled
    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if not self._was_entered:
            raise outside_epoch("__exit__")
        try:
            for batches in self._tracked:
                with suppress(ValueError):  # it is running, on a thread that prefetches
                    batches.close()
        finally:
            self._leave(writes=kind is None)

    def add(
        self,
        value: Any,
        *misplaced: Never,
        name: str | list[str] | None = None,
        weight: float | torch.Tensor = 1,
    ) -> None:
        """Works as `AsyncLogger.log`, but feeds only this epoch's summary and writes no point."""
        if misplaced:
            rest = f"name={value!r:.80}" if isinstance(value, str) else "name=..., weight=..."
            raise TypeError(f"add() takes only the value first: write epoch.add(value, {rest})")
        if compiler.is_dynamo_compiling():
            torch_compile.record(self._token, value, None, name, weight, self._id_tensor)
        elif self._is_open:
            self._record(value, None, name, weight, self._span.id)
        else:
            raise outside_epoch("add")

    def track(
        self,
        iterable: Iterable[T],
        *,
        total: int | None = None,
        quiet: bool = False,
        only: Only = None,
        device: Device | None = None,
    ) -> Iterator[T]:
        """Yield the batches, under a progress bar, and log the throughput and the data wait.

        At the end, one line on standard error says where the time went. `quiet` shows neither.
        Both show the losses first, or else the names or globs in `only`, in that order.
        With a `device`, each batch goes there as by `to_device`. None is fetched early.
        """
        if not self._is_open:
            raise outside_epoch("track")
        pipeline = self._pipeline
        shown = not quiet and (pipeline.ranks.writes or self._local)
        values = RunningValues(self._span, pipeline.names, check_only(only))
        pipeline.unused_options.shown |= dict.fromkeys(values.only or ())
        throughput = Throughput(pipeline.recorder, self._span, self.index, values, shown)
        move = None if device is None else partial(to_device, device=check_device(device))
        self._tracked.append(throughput.batches(iterable, total, move))
        return self._tracked[-1]

    @property
    @uncompiled
    def running(self) -> dict[str, Number]:
        """Works as `summary`, but covers only this rank's values that have arrived. Never waits."""
        return as_dict(self._span.entries, self._pipeline.names)

    @uncompiled
    def summary(self) -> dict[str, Number]:
        """Return each metric, reduced over the epoch so far. Waits for the device, not sinks."""
        if not self._was_entered:
            raise outside_epoch("summary")
        self._pipeline.recorder.collect()
        request = self._final or self._request_summary(final=False, step=None)
        self._pipeline.barriers.wait_for(request)
        return as_dict(request.entries, self._pipeline.names)

    def __getitem__(self, name: str) -> Number:
        summary = self.summary()
        for key in (name, name.removeprefix(f"{self.name}/"), f"{self.name}/{name}"):
            if key in summary:
                return summary[key]
        raise KeyError(f"{self.name} {self.index} has no {name!r}; it has {sorted(summary)[:20]}")

    __iter__ = None  # or `in` and `for` would try __getitem__(0)

    def _leave(self, writes: bool) -> None:
        recorder = self._pipeline.recorder
        with recorder.queue.lock:
            recorder.collect()
            self._is_open = False
            recorder.spans.leave(self._span)
            if self._final is None and not recorder.queue.closed:
                recorder.step_clock.leave_epoch(self._span.id)
                curve = "summary", self.name
                step = recorder.steps.step_for(curve, self._step, self.index) if writes else None
                self._final = self._request_summary(final=True, step=step)
        self._owner = None

    def _request_summary(self, final: bool, step: int | None) -> SummaryRequest:
        left_by_exception = final and step is None
        alone = self._local or left_by_exception
        # The ranks match their requests by this key, without talking to each other.
        key = None if alone else (self.name, self._number, 0 if final else self._reads + 1)
        order = self._epochs.shared[self.name]
        request = SummaryRequest(self._span, key, final, step, time.time(), order)
        self._reads += not final
        self._pipeline.recorder.queue.submit(request)
        return request
