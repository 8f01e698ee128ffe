"""The training thread's half of a logger: count the step, take the snapshot, queue it, return."""

import math
import threading
from collections.abc import Callable
from time import sleep, time
from typing import Any

from asynclog.aggregation.summaries import NO_SPAN
from asynclog.capture import validation
from asynclog.capture.media import Draft
from asynclog.capture.pending_media import PendingMedia
from asynclog.capture.plans import CallPlan, Leaves, PlanCache, Shape, Unusual
from asynclog.capture.queue import Intake
from asynclog.capture.steps import AwaitingStep
from asynclog.core.entries import NO_STEP
from asynclog.core.names import check_name
from asynclog.core.tasks import Barrier, Task
from asynclog.errors import AsyncLogError
from asynclog.limits import MAX_MEDIA_BYTES_IN_FLIGHT, MAX_STEP, MAX_VALUES_IN_FLIGHT
from asynclog.runtime.diagnostics import Diagnostics

_CHECK_EVERY_VALUES = 30_000  # also keeps the worker's batches small enough for the cache
_WAIT_S = 0.002
_LOCK_PATIENCE_S = 0.2
_WANDB_OBJECT_BYTES = 2**16  # a guess: they keep their data in files
_UNIT = 1  # the default weight, known by identity
_REAL = (int, float)
_NOTHING: frozenset[int] = frozenset()


class Recorder:
    """Any of the user's threads may call this. The worker calls only `park` and `interrupt`.

    The lock is reentrant, because a signal handler may log in the middle of a call.
    """

    def __init__(
        self, layouts: PlanCache, intake: Intake, diagnostics: Diagnostics, step: int | None
    ):
        self.lock = threading.RLock()
        self.wake_worker: Callable[[], None] = lambda: None  # for a turn, now
        self.unpark_worker: Callable[[], None] = lambda: None  # for a turn at the next tick
        self._parked = True
        self.sinks_are_full: Callable[[], bool] = lambda: False
        self.takes_wandb_objects = True
        self.orphaned = False
        self.span_id = NO_SPAN  # of the innermost open epoch
        self.step = NO_STEP if step is None else step
        self.unplaced = AwaitingStep()
        self._highest_given = self.step
        # The names logged at the current step: some as ids, and more as their calls' layouts,
        # which are only looked into when a call has no step.
        self._ids_at_step = _NOTHING
        self._layouts_at_step: set[CallPlan] | None = None
        self._shapes: dict[str, Shape] = {}
        self._layouts = layouts
        self._likely = layouts.likely
        self._intake = intake
        self._queue = intake.queue
        self._diagnostics = diagnostics
        self._deferred = diagnostics.deferred
        self._position = 0
        self._media_bytes = 0
        self._closing: Barrier | None = None
        # A call past this position goes through `_admit`. Setting it to -1 gets the next call's
        # attention, so that all rare conditions together cost the loop one comparison.
        self._limit = -1

    def record(
        self,
        value: Any,
        step: Any,
        name: Any,
        weight: Any,
        summary_only: int = NO_SPAN,
        when: float | None = None,
    ) -> None:
        """Log a value. With `summary_only`, it feeds that span and makes no point."""
        if step is not None and (type(step) is not int or not 0 <= step <= MAX_STEP):
            step = validation.check_step(step, f"the step of {validation.describe(value, name)}")
        weights: Leaves = ()  # a weight on a device travels with the values
        if weight is not _UNIT and not (type(weight) in _REAL and 0 <= weight < 1e308):
            weight = validation.plain_weight(weight, validation.describe(value, name))
            if type(weight) is not float:
                weight, weights = math.nan, (weight,)
        if type(value) is dict:
            key, leaves = (name, not weights, dict, *value), (*value.values(), *weights)
        else:
            key, leaves = (name, not weights), (value,) + weights  # noqa: RUF005 (it is faster)

        with self.lock:
            if self._position > self._limit and not self._admit():
                return
            objects = numbers = None
            try:
                layout = self._likely[key]
                position = self._position
                self._position = position + layout.size
                numbers, events = layout.snapshot(leaves, position)
            except (KeyError, TypeError, Unusual):
                pass  # and go on outside this block, or the user's error would be chained to ours
            if numbers is None:
                layout, leaves, objects = self._layouts.checked(key, leaves, value, name, weights)
                self._check_objects(objects, summary_only)
                position = self._position
                self._position = position + layout.size
                numbers, events = layout.snapshot(leaves, position)

            if summary_only:
                step = NO_STEP
            elif step is not None and step > self._highest_given:
                self.step = self._highest_given = step
                self._ids_at_step, self._layouts_at_step = layout.ids, None
            else:
                step = self._count_step(step, layout)
            span = summary_only or self.span_id
            when = time() if when is None else when
            self._queue.append((layout.shape, position, step, when, weight, span, numbers, events))
            if self.unplaced and not summary_only:
                self.unplaced.place_all(step)
            if objects:
                self._record_objects(objects, step)
        if self._deferred:
            self._diagnostics.deliver()

    def record_media(self, name: str, step: int, draft: Draft) -> None:
        nbytes = draft.nbytes + sum(tensor.nbytes for tensor in draft.tensors)
        room = max(MAX_MEDIA_BYTES_IN_FLIGHT - nbytes, 0)
        with self.lock:
            if self._position > self._limit and not self._admit():
                return
            self._wait_while(lambda: self._media_bytes - self._intake.media_bytes > room)
            self.submit(PendingMedia(name, step, time(), draft, nbytes))
        self._diagnostics.deliver()

    def submit(self, task: Task) -> None:
        """Queue a task behind all that was logged. It never waits: exceptions pass through here."""
        with self.lock:
            if self._position > self._limit and not self._is_open():
                return
            task.order = self._position
            self._position += task.size
            self._media_bytes += task.nbytes
            self._queue.append(task)

    def shape_of(self, name: str) -> Shape:
        """Of a snapshot that is one float under this name."""
        if name not in self._shapes:
            with self.lock:
                self._shapes[name] = self._layouts.of([check_name(name)], (0.0,)).shape
        return self._shapes[name]

    @property
    def closed(self) -> bool:
        return self._closing is not None

    def put_barrier(self, barrier: Barrier) -> Barrier:
        """Queue the barrier and give it back; once closed, give the one that closed."""
        # A call that is stuck behind a hung device holds the lock, and must not hang this one.
        locked = self.lock.acquire(timeout=_LOCK_PATIENCE_S)
        try:
            if self._closing is not None:
                return self._closing
            if locked:
                self.unplaced.place_ended(self.step)
            if barrier.closes:
                self._closing = barrier
            self._queue.append(barrier)
            return barrier
        finally:
            self.interrupt()
            if locked:
                self.lock.release()

    def interrupt(self) -> None:
        self._limit = -1

    def park(self) -> bool:
        """If nothing is queued or on its way, have the next call wake the worker."""
        if not self.lock.acquire(blocking=False):
            return False
        try:
            self._parked = not self._queue
            self.interrupt()
            return self._parked
        finally:
            self.lock.release()

    def orphan(self) -> None:
        """This is a copy in another process, which has neither the worker nor the sinks."""
        self.lock = threading.RLock()
        self.orphaned = True
        self._deferred.clear()
        self.interrupt()

    def _is_open(self) -> bool:
        """Whether a call can be queued. If so, the worker will see it."""
        if self.orphaned:
            message = (
                "this logger belongs to another process, so what is logged here is not written: "
                "return the values to that process, or make a logger in this one"
            )
            if self._diagnostics.strict:
                raise AsyncLogError(message)
            self._diagnostics.warn_once("orphan", message)
            return False
        self._refuse_if_closed()
        if self._parked:
            self.unpark_worker()
            self._parked = False
        return True

    def _admit(self) -> bool:
        """As `_is_open`, and waits until there is room for more calls."""
        if not self._is_open():
            return False
        position, intake = self._position, self._intake
        if position - intake.position >= _CHECK_EVERY_VALUES:
            self.submit(Task())  # for the worker to get this far: calls that raised left gaps
            self.wake_worker()
        self._wait_while(lambda: position - intake.position > MAX_VALUES_IN_FLIGHT)
        self._wait_while(lambda: self.sinks_are_full() and not self._deferred)
        self._limit = position + _CHECK_EVERY_VALUES
        self._refuse_if_closed()  # after setting the limit, which `put_barrier` may be resetting
        return True

    def _wait_while(self, condition: Callable[[], bool]) -> None:
        while condition():
            self._refuse_if_closed()
            self.wake_worker()
            sleep(_WAIT_S)

    def _refuse_if_closed(self) -> None:
        if self._closing is not None:
            self.interrupt()
            raise AsyncLogError("this logger is closed: log before close(), or make a new logger")

    def _count_step(self, given: int | None, layout: CallPlan) -> int:
        if given is not None:
            self.step = self._highest_given
            if given == self.step:
                self._layouts_at_step = self._layouts_at_step or set()
                self._layouts_at_step.add(layout)
            return given
        ids = self._ids_at_step.union(*(each.ids for each in self._layouts_at_step or ()))
        if self.step == NO_STEP or not ids.isdisjoint(layout.ids):
            self.step, ids = min(self.step + 1, MAX_STEP), _NOTHING
        self._ids_at_step, self._layouts_at_step = ids | layout.ids, None
        return self.step

    def _check_objects(self, objects: dict[str, object], summary_only: int) -> None:
        for name in objects:
            if summary_only or not self.takes_wandb_objects:
                raise TypeError(
                    f"{name!r} is a wandb object, which only log() with a wandb run takes: "
                    "use logger.image(), histogram() or text() for other sinks"
                )

    def _record_objects(self, objects: dict[str, object], step: int) -> None:
        for name, content in objects.items():
            draft = Draft([], lambda content=content: content)
            self.submit(PendingMedia(name, step, time(), draft, _WANDB_OBJECT_BYTES))
