"""An epoch: any span of work that has a summary."""

import itertools
import time
from collections import Counter
from collections.abc import Generator, Iterable, Iterator
from contextlib import suppress
from types import TracebackType
from typing import Any, Self, TypeVar

import torch
from torch.compiler import is_dynamo_compiling

from asynclog.capture import torch_compile
from asynclog.capture.torch_compile import uncompiled
from asynclog.core.entries import as_dict
from asynclog.core.exact import Number
from asynclog.core.spans import NO_SPAN, Span
from asynclog.core.tasks import SummaryRequest
from asynclog.engine.pipeline import Pipeline
from asynclog.errors import AsyncLogError
from asynclog.timing.throughput import Throughput

T = TypeVar("T")


class Epochs:
    """The open epochs of one logger, innermost last. Changed under the queue's lock."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline
        self._ids = itertools.count(NO_SPAN + 1)
        self._open: list[int] = []
        self._shared: Counter[str] = Counter()

    def enter(self, name: str, local: bool) -> tuple[Span, int]:
        """A new span, and the number of shared epochs of this name so far."""
        with self.pipeline.recorder.queue.lock:
            span = Span(next(self._ids), name)
            self.pipeline.summaries.open(span)
            self._open.append(span.id)
            self.pipeline.recorder.span_id = span.id
            self._shared[name] += not local
            return span, self._shared[name]

    def leave(self, span: Span) -> None:
        with self.pipeline.recorder.queue.lock:
            self._open.remove(span.id)
            self.pipeline.recorder.span_id = self._open[-1] if self._open else NO_SPAN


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
        self._token = epochs.pipeline.token
        self._step = step
        self._local = local
        self._span: Span | None = None
        self._open_id = NO_SPAN  # the span's id, inside the block
        # The id again, for compiled code: there an int would be a constant, new in every epoch.
        self._id_tensor: torch.Tensor | None = None
        self._serial = 0  # counts the shared epochs of this name, alike on all ranks
        self._reads = 0  # of the summary, inside the block
        self._final: SummaryRequest | None = None
        self._tracked: list[Generator[Any, None, None]] = []

    @uncompiled
    def __enter__(self) -> Self:
        if self._span is not None:
            raise AsyncLogError("an epoch is entered once: call logger.epoch() again for the next")
        self._span, self._serial = self._epochs.enter(self.name, self._local)
        self._open_id = self._span.id
        self._id_tensor = torch.tensor(self._open_id, device="cpu")
        return self

    @uncompiled
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        recorder = self._pipeline.recorder
        for batches in self._tracked:
            with suppress(ValueError):  # it is running, on a thread that prefetches
                batches.close()
        self._open_id = NO_SPAN
        self._epochs.leave(self._entered())
        if recorder.queue.closed:
            return
        recorder.stop_waiting_for_steps(self._entered().id)
        step = recorder.steps.current_or(self.index) if self._step is None else self._step
        self._final = self._request(final=True, step=None if kind else step)
        self._owner = None

    def add(
        self, value: Any, *, name: str | list[str] | None = None, weight: float | torch.Tensor = 1
    ) -> None:
        """As `AsyncLogger.log`, but into this epoch's summary only: it writes no point."""
        if is_dynamo_compiling():
            torch_compile.record(self._token, value, None, name, weight, self._id_tensor)
        else:
            span_id = self._open_id or self._refuse("add")
            self._pipeline.recorder.record(value, None, name, weight, span_id)

    def track(
        self, iterable: Iterable[T], *, total: int | None = None, quiet: bool = False
    ) -> Iterator[T]:
        """Yield the batches, under a progress bar, and log the throughput and the data wait.

        At the end, one line on standard error says where the time went. `quiet` shows neither.
        """
        if not self._open_id:
            self._refuse("track")
        pipeline = self._pipeline
        shown = not quiet and (pipeline.ranks.writes or self._local)
        throughput = Throughput(
            pipeline.recorder, pipeline.names, self._entered(), self.index, shown
        )
        self._tracked.append(throughput.batches(iterable, total))
        return self._tracked[-1]

    @uncompiled
    def summary(self) -> dict[str, Number]:
        """Each metric, reduced over the epoch (so far). Waits for the device, but not for sinks."""
        request = self._final or self._request(final=False, step=None)
        self._pipeline.wait_for_summary(request)
        return as_dict(request.entries, self._pipeline.names)

    def __getitem__(self, name: str) -> Number:
        summary = self.summary()
        for key in (name, name.removeprefix(f"{self.name}/"), f"{self.name}/{name}"):
            if key in summary:
                return summary[key]
        raise KeyError(f"{self.name} {self.index} has no {name!r}; it has {sorted(summary)[:20]}")

    __iter__ = None  # or `in` and `for` would try __getitem__(0)

    def _request(self, final: bool, step: int | None) -> SummaryRequest:
        span = self._entered()
        self._reads += not final
        left_by_exception = final and step is None
        alone = self._local or left_by_exception
        # The ranks match their requests by this key, without talking to each other.
        key = None if alone else (self.name, self._serial, 0 if final else self._reads)
        request = SummaryRequest(span, key, final, step, time.time())
        self._pipeline.recorder.queue.submit(request)
        return request

    def _entered(self) -> Span:
        return self._span or self._refuse("summary")

    def _refuse(self, method: str) -> Any:
        raise AsyncLogError(f"epoch.{method}() belongs inside the `with logger.epoch(...)` block")
