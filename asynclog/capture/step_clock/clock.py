"""The clock passes each `log` on to the sources of measurements, and keeps their deadline."""

import time
from collections.abc import Hashable
from contextlib import suppress

from asynclog.capture.queue import CallQueue
from asynclog.capture.step_clock.measurements import Measurement, MeasurementSteps, give_to_blocks
from asynclog.capture.step_clock.optimizers import OptimizerSteps
from asynclog.capture.steps import LogListeners, NameIds, StepCounter
from asynclog.core.state import State
from asynclog.device.torch_private import count_autograd_nodes
from asynclog.errors import AsyncLogError
from asynclog.runtime.diagnostics import Diagnostics

_PATIENCE_S = 25.0  # which leaves the later stages 5 s of the 30 that are promised

Source = MeasurementSteps | OptimizerSteps


class StepClock:
    """Any thread may use it. It and its sources change, and call back, under the queue's lock."""

    def __init__(
        self,
        queue: CallQueue,
        steps: StepCounter,
        listeners: LogListeners,
        diagnostics: Diagnostics,
        has_ranks: bool,
    ) -> None:
        self.framework_step: int | None = None  # the one under way, while an integration trains
        self.first_nodes = count_autograd_nodes()
        # Until some name has had a second step, the loop is in its first pass. Then this is None.
        self._first_steps: dict[NameIds, int] | None = {}
        self.has_just_begun = False  # it is in that pass, and has logged after a forward pass
        self.steps, self.diagnostics, self.has_ranks = steps, diagnostics, has_ranks
        self.queue, self._listeners = queue, listeners
        self._by_key: dict[Hashable, MeasurementSteps] = {}
        self._sources: list[Source] = []  # that listen. It is replaced, not changed
        self.blocks: dict[Measurement, None] = {}  # that run under a given step, and have no log
        self._epoch_indices: dict[int, int] = {}  # of the open epochs, by their span's id
        listeners.add(self)

    @property
    def is_waiting(self) -> bool:
        return any(source.waiting for source in self._sources)

    @property
    def is_in_epoch(self) -> bool:
        return bool(self._epoch_indices)

    def given_step(self) -> int | None:
        return self.framework_step if (step := self.steps.fixed) is None else step

    def fallback_step(self, span_id: int) -> int:
        """Return the step of a measurement in that span, for when nothing has been logged."""
        return self._epoch_indices.get(span_id, 0)

    def steps_of(self, key: Hashable) -> MeasurementSteps:
        """Return the source for a counter, whose key is its name, or for a timer or `track`."""
        return self._by_key.get(key) or self._by_key.setdefault(key, MeasurementSteps(self, key))

    def add_block(self, block: Measurement) -> None:
        """It begins under a given step, and takes that as it is at its first `log`."""
        self.blocks[block] = self._listeners[self] = None

    def remove_block(self, block: Measurement) -> None:
        self.blocks.pop(block, None)
        if not (self.blocks or self._sources) and self._first_steps is None:
            self._listeners.pop(self, None)

    def listen(self, source: Source) -> None:
        if source not in self._sources:
            self._sources, self._listeners[self] = [*self._sources, source], None
        self.wake_worker()

    def wake_worker(self) -> None:
        """The worker keeps the deadline of all that waits."""
        if self.queue.position > self.queue.unchecked_until and self.queue.state is State.OPEN:
            self.queue.accepts_calls()

    def stop_listening(self, source: Source) -> None:
        if source in self._sources:
            self._sources = [each for each in self._sources if each is not source]

    def see_log(self, step: int, names: NameIds) -> None:
        if (given := self.steps.fixed) is None:  # as `given_step`, which would cost a call
            given = self.framework_step
        if (first_steps := self._first_steps) is not None:
            self.has_just_begun = count_autograd_nodes() != self.first_nodes
            if given is not None or first_steps.setdefault(names, step) != step:
                self._first_steps, self.has_just_begun = None, False
        step = step if given is None else given
        if self.blocks:
            give_to_blocks(self.blocks, step)
        for source in self._sources:
            source.see_log(step, names)
        if not self._sources and self._first_steps is None:
            self._listeners.pop(self, None)

    def release(self, only_counts: bool = False) -> None:
        """The loop cannot be waited for, so give a step to all that has ended."""
        for source in self._sources:
            is_counter = isinstance(source, MeasurementSteps) and source.is_counter
            if source.waiting and (is_counter or not only_counts):
                source.release()

    def enter_epoch(self, span_id: int, index: int) -> None:
        self._epoch_indices[span_id] = index

    def leave_epoch(self, span_id: int) -> None:
        """Its summary needs its counts and timings, which take its last step."""
        for source in self._sources:
            if isinstance(source, MeasurementSteps) and any(
                x.span_id == span_id for x in source.waiting
            ):
                source.release_at_last_step()
        self._epoch_indices.pop(span_id, None)

    def release_overdue(self) -> None:
        """For the worker, which must not wait for the lock."""
        if self._sources and self.queue.lock.acquire(blocking=False):
            try:
                for source in self._sources:
                    if source.waiting and time.monotonic() - source.waiting[0].since > _PATIENCE_S:
                        with suppress(AsyncLogError):  # the logger has closed
                            source.release_overdue()
            finally:
                self.queue.lock.release()

    def restart(self) -> None:
        self.release()
        for source in self._by_key.values():
            self.stop_listening(source)
            source.reset()
