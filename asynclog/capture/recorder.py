"""On the caller's thread, `log` finds the plan, takes a snapshot, and queues a record."""

import math
from collections.abc import Callable
from time import time
from types import NoneType
from typing import Any

from torch import Tensor

from asynclog.capture import extension, validation
from asynclog.capture.backpressure import Backpressure
from asynclog.capture.extras import Extras
from asynclog.capture.flattening import flatten
from asynclog.capture.measures import Measure, Measures
from asynclog.capture.media import Draft, PendingMedia
from asynclog.capture.open_spans import BY_THREAD, OpenSpans
from asynclog.capture.plan_cache import USUAL_LEAVES, PlanCache, Signature, signature_of
from asynclog.capture.plans import OPEN, CallPlan, Leaves
from asynclog.capture.queue import CallQueue
from asynclog.capture.snapshots import PlanMismatch
from asynclog.capture.step_clock import UNQUEUED, StepClock
from asynclog.capture.steps import LogListeners, NameIds, StepCounter
from asynclog.core.entries import NO_SPAN, NO_STEP
from asynclog.core.names import check_name
from asynclog.core.tasks import Task
from asynclog.device import clocks, devices
from asynclog.device.ring import Copies
from asynclog.limits import MAX_STEP
from asynclog.runtime.diagnostics import Diagnostics

_DEFAULT_WEIGHT = 1  # compared by identity, which is safe for a tensor too
_REAL = (int, float)


class Recorder:
    """Any of the user's threads may call this.

    Ctrl-C can come as any function begins, after any built-in one, and at the end of a loop's body.
    So a call first does all the work that is safe to abandon. Then it counts its step and joins the
    queue, and Ctrl-C cannot come between those two.
    """

    def __init__(
        self,
        queue: CallQueue,
        backpressure: Backpressure,
        plans: PlanCache,
        diagnostics: Diagnostics,
        *,
        first_step: int | None,
        has_ranks: bool,
        takes_wandb_objects: bool,
    ) -> None:
        self.queue = queue
        self.steps = StepCounter(first_step)
        self.log_listeners = LogListeners()
        self.step_clock = StepClock(queue, self.steps, self.log_listeners, diagnostics, has_ranks)
        self.spans = OpenSpans()
        # `channel` sets these: the first in a parent process, and the second in its children.
        self.collect: Callable[[], None] = NoneType  # does nothing, faster than a lambda
        self.forward: Callable[[Any, int | None, Any, Any, float | None], None] | None = None
        self._backpressure = backpressure
        self.names = plans.names
        self._plans = plans
        self._diagnostics = diagnostics
        self._extras = Extras(plans.names, diagnostics, takes_wandb_objects)
        self._measures = Measures(plans, diagnostics)
        # Shortcuts for the hot path.
        self._known_plans = plans.by_signature
        self._ring = plans.ring
        self._deferred = diagnostics.deferred
        self.record, self.current_clock = self._record, clocks.current_clock
        if plans.uses_extension:
            self.current_clock = extension.current_clock
            self.record = extension.module().bind(  # in the order of the enum in c/record.c
                self._record,
                plans.by_signature,
                plans.ring.held,
                plans.ring.release_storages,
                queue,
                queue.lock.acquire,
                queue.lock.release,
                queue.items,
                self.steps,
                self.log_listeners,
                self.spans,
                diagnostics.deferred,
                diagnostics.run_deferred,
            )

    def _record(
        self,
        value: Any,
        step: Any,
        name: Any,
        weight: Any,
        summary_only: int = NO_SPAN,
        when: float | None = None,
        /,
    ) -> None:
        """Log a value. If `summary_only` is a span's id, the value goes only into that span.

        `self.record` is this method, or the extension, which falls back to it.
        """
        if step is not None and (type(step) is not int or not 0 <= step <= MAX_STEP):
            validation.check_value_is_first(value, name)
            step = validation.check_step(step, f"the step of {validation.describe(value, name)}")
        weights: Leaves = ()  # a weight on a device travels with the values
        if weight is not _DEFAULT_WEIGHT and not (type(weight) in _REAL and 0 <= weight < 1e308):
            if type(weight) is not Tensor or devices.is_host(weight):
                weight = validation.plain_weight(weight, validation.describe(value, name))
            if type(weight) is not float:
                weight, weights = math.nan, (weight,)
        key: Signature | None = None
        if name is None or type(name) is str:  # a quick guess at the signature
            if type(value) is dict:
                key = (name, not weights, OPEN) + tuple(value)  # noqa: RUF005 (it is faster)
                leaves = tuple(value.values()) + weights
            elif type(value) in USUAL_LEAVES:
                key, leaves = (name, not weights), (value,) + weights  # noqa: RUF005
        if (known := self._known_plans.get(key)) is None:
            key, leaves = signature_of(value, name, weights)
            known = self._known_plans.get(key)

        queue, ring = self.queue, self._ring
        copies: Copies = []
        try:
            with queue.lock:
                if queue.position > queue.unchecked_until:
                    if self.forward is not None and not summary_only:
                        self.forward(value, step, name, weights[0] if weights else weight, when)
                        return
                    if not self._backpressure.admit():
                        return
                # Positions are taken before the snapshot starts, and never given back: a snapshot
                # that fails half-way may already have stamped some cells.
                media = numbers = None
                if known:
                    plan, take_snapshot, _ = known  # on a GPU, `snapshots._DeviceTensors.take`
                    position = queue.position
                    queue.position = position + plan.size
                    try:  # noqa: SIM105 (it is faster)
                        numbers = take_snapshot(leaves, position, copies)
                    except PlanMismatch:
                        pass
                if numbers is None:
                    unchecked = signature_of(value, name, weights) if known else (key, leaves)
                    plan, position, numbers, drafts = self._check_and_take(
                        value, name, weights, summary_only, unchecked, copies
                    )
                    if drafts:
                        media, media_bytes = self._start_media(drafts, step, plan.name_ids)

                span_id = summary_only or self.spans.innermost
                if span_id == BY_THREAD:
                    span_id = self.spans.of_caller()
                when = time() if when is None else when
                steps = self.steps
                if summary_only:
                    step = NO_STEP
                elif step is None and (step := steps.fixed) is None:
                    step = steps.count(plan.name_ids)
                elif step > steps.highest_given:
                    steps.current = steps.highest_given = step
                    steps.given_names, steps.more_given_names = plan.name_ids, None
                else:
                    steps.revisit(step, plan.name_ids)
                record = (
                    plan.columns,
                    plan.device_size,
                    position,
                    step,
                    when,
                    weight,
                    span_id,
                    numbers,
                )
                if media:
                    queue.media_bytes += media_bytes
                    queue.items.extend((record, *media))
                else:
                    queue.items.append(record)
                if self.log_listeners and not summary_only:
                    for listener in list(self.log_listeners):  # a copy, as one may leave
                        listener.see_log(step, plan.name_ids)
        finally:
            if copies:  # in a CPU-bound loop, the device has read the tensors by now
                cell, stamp, _ = first = copies[0]
                if ring.held or first is not copies[-1] or ring.stamps[2 * cell] != stamp:
                    ring.held += copies  # before any call, so that Ctrl-C leaves none unprotected
                    ring.keep_only_storages(copies)
        if self._deferred:
            self._diagnostics.run_deferred()

    def record_media(self, name: str, step: int | None, draft: Draft) -> None:
        queue = self.queue
        with queue.lock:
            if queue.position > queue.unchecked_until and not self._backpressure.admit():
                return
            nbytes = _size(draft) if draft.tensors else draft.nbytes
            self._backpressure.wait_for_media_room(nbytes)
            step = self.steps.step_for(("media", name), step)
            queue.submit(PendingMedia(name, step, time(), draft, nbytes))
        if self._deferred:
            self._diagnostics.run_deferred()

    def wait_for_room(self) -> None:
        """Apply backpressure to a caller that submits small tasks at every step."""
        with self.queue.lock:
            if self.queue.position <= self.queue.unchecked_until or self._backpressure.admit():
                self._backpressure.wait_for_media_room(0)

    def submit_once(self, task: Task) -> None:
        """Queue a task whose position is still UNQUEUED. A retry after Ctrl-C is harmless."""
        with self.queue.lock:
            if task.position == UNQUEUED:
                self.queue.submit(task)

    def fix_step(self, step: Any) -> None:
        if step is not None and (type(step) is not int or not 0 <= step <= MAX_STEP):
            step = validation.check_step(step, "logger.step")
        with self.queue.lock:
            self.collect()
            if step is None:
                self.steps.fix(None)
            else:
                self.steps.fixed = step
                if self.log_listeners:
                    self.step_clock.release()

    def measure(self, source: str, name: str) -> Measure:
        """Return the measure that the method `source` writes under this name."""
        if known := self._measures.known.get((source, name)):
            return known
        with self.queue.lock:
            return self._measures.add(source, check_name(name))

    def stop_waiting_for_steps(self, only_counts: bool = False) -> None:
        """Queue all that has been measured so far, also in child processes."""
        with self.queue.lock:
            self.collect()
            self.step_clock.release(only_counts)

    def columns_for(self, names: list[str], numbers: Leaves) -> bytes:
        """Return the columns for a child process's call. The caller holds the queue's lock."""
        plan, *_ = self._plans.prepare(names, numbers)
        self._measures.note_user_names(plan.name_ids)
        return plan.columns

    def _check_and_take(
        self,
        value: Any,
        name: Any,
        weights: Leaves,
        summary_only: int,
        unchecked: tuple[Signature | None, Leaves],
        copies: Copies,
    ) -> tuple[CallPlan, int, Leaves, list[tuple[str, Draft]]]:
        """This is the slow path. Return the plan, the position, the host values, and any media."""
        call = flatten(value, name)
        if weights:
            weights = (validation.plain_weight(weights[0], validation.describe(value, name)),)
        drafts = self._extras.drafts(call, bool(summary_only))
        leaves = (*call.leaves, *weights)
        plan, take_snapshot, _ = prepared = self._plans.prepare(call.names, leaves, len(weights))
        position = self.queue.position
        self.queue.position = position + plan.size
        numbers = take_snapshot(leaves, position, copies)
        self._measures.note_user_names(plan.name_ids)
        self.spans.note_caller()
        self._plans.learn(*unchecked, leaves, prepared)  # last, as cached calls skip the above
        return plan, position, numbers, drafts

    def _start_media(
        self, drafts: list[tuple[str, Draft]], given: int | None, names: NameIds
    ) -> tuple[list[PendingMedia], int]:
        """Return tasks for a `log` call's media, with positions but not queued, and their size."""
        sizes = [_size(draft) for _, draft in drafts]
        self._backpressure.wait_for_media_room(sum(sizes))
        if given is None and names:
            given = self.steps.peek(names)
        media = []
        for (name, draft), nbytes in zip(drafts, sizes, strict=True):
            step = self.steps.step_for(("media", name), given)
            task = PendingMedia(name, step, time(), draft, nbytes)
            task.position = self.queue.position
            self.queue.position += task.size
            media.append(task)
        return media, sum(sizes)


def _size(draft: Draft) -> int:
    return draft.nbytes + sum(tensor.nbytes for tensor in draft.tensors)
