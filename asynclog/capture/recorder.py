"""What `log` does on the caller's thread: find the plan, take the snapshot, queue a record."""

import math
from time import time
from typing import Any

from asynclog.capture import validation
from asynclog.capture.backpressure import Backpressure
from asynclog.capture.extras import Extras
from asynclog.capture.flattening import flatten
from asynclog.capture.measures import Measure, Measures
from asynclog.capture.media import Draft
from asynclog.capture.pending_media import PendingMedia
from asynclog.capture.plan_cache import PlanCache
from asynclog.capture.plans import Leaves
from asynclog.capture.queue import CallQueue
from asynclog.capture.snapshots import PlanMismatch
from asynclog.capture.steps import StepCounter, StepWaiters
from asynclog.core.entries import NO_STEP
from asynclog.core.names import check_name
from asynclog.core.spans import NO_SPAN
from asynclog.limits import MAX_STEP
from asynclog.runtime.diagnostics import Diagnostics

_DEFAULT_WEIGHT = 1  # compared by identity, which is safe for a tensor too
_REAL = (int, float)


class Recorder:
    """Any of the user's threads may call this."""

    def __init__(
        self,
        queue: CallQueue,
        backpressure: Backpressure,
        plans: PlanCache,
        diagnostics: Diagnostics,
        *,
        first_step: int | None,
        takes_wandb_objects: bool,
    ) -> None:
        self.queue = queue
        self.steps = StepCounter(first_step)
        self.step_waiters = StepWaiters()
        self.span_id = NO_SPAN  # of the innermost open epoch
        self._backpressure = backpressure
        self._plans = plans
        self._diagnostics = diagnostics
        self._extras = Extras(plans.names, diagnostics, takes_wandb_objects)
        self._measures = Measures(plans, diagnostics)
        # Shortcuts for the hot path.
        self._known_plans = plans.by_call_key
        self._deferred = diagnostics.deferred

    def record(
        self,
        value: Any,
        step: Any,
        name: Any,
        weight: Any,
        summary_only: int = NO_SPAN,
        when: float | None = None,
    ) -> None:
        """Log a value. With `summary_only`, a span's id, it feeds that span and makes no point."""
        if step is not None and (type(step) is not int or not 0 <= step <= MAX_STEP):
            step = validation.check_step(step, f"the step of {validation.describe(value, name)}")
        weights: Leaves = ()  # a weight on a device travels with the values
        if weight is not _DEFAULT_WEIGHT and not (type(weight) in _REAL and 0 <= weight < 1e308):
            weight = validation.plain_weight(weight, validation.describe(value, name))
            if type(weight) is not float:
                weight, weights = math.nan, (weight,)
        if type(value) is dict:
            key, leaves = (name, not weights, dict, *value), (*value.values(), *weights)
        else:
            key, leaves = (name, not weights), (value,) + weights  # noqa: RUF005 (it is faster)

        queue = self.queue
        with queue.lock:
            if queue.position > queue.unchecked_until and not self._backpressure.admit():
                return
            # Positions are taken before the snapshot starts, and never given back: a snapshot that
            # fails half-way may already have stamped some cells.
            drafts = numbers = None
            try:
                plan, take_snapshot = self._known_plans[key]
                position = queue.position
                queue.position = position + plan.size
                numbers, events = take_snapshot(leaves, position)
            except (KeyError, TypeError, PlanMismatch):  # TypeError: a list of names is no key
                pass  # and go on outside this block, or the user's error would be chained to ours
            if numbers is None:
                call = flatten(value, name)
                drafts = self._extras.drafts(call, bool(summary_only))
                (plan, take_snapshot), leaves = self._plans.learn(key, leaves, call, weights)
                position = queue.position
                queue.position = position + plan.size
                numbers, events = take_snapshot(leaves, position)
                self._measures.make_way_for(plan.name_ids)

            steps = self.steps
            if summary_only:
                step = NO_STEP
            elif step is None:
                step = steps.infer(plan)
            elif step > steps.highest_given:
                steps.current = steps.highest_given = step
                steps.names_at_step, steps.plans_at_step = plan.name_ids, None
            else:
                steps.revisit(step, plan)
            span_id = summary_only or self.span_id
            when = time() if when is None else when
            queue.items.append(
                (
                    plan.columns,
                    plan.device_size,
                    position,
                    step,
                    when,
                    weight,
                    span_id,
                    numbers,
                    events,
                )
            )
            if self.step_waiters and not summary_only:
                self.step_waiters.assign_all(step)
            if drafts:
                for media_name, draft in drafts:
                    self._submit_media(media_name, step, draft)
        if self._deferred:
            self._diagnostics.run_deferred()

    def record_media(self, name: str, step: int, draft: Draft) -> None:
        queue = self.queue
        with queue.lock:
            if queue.position > queue.unchecked_until and not self._backpressure.admit():
                return
            self._submit_media(name, step, draft)
        self._diagnostics.run_deferred()

    def measure(self, source: str, name: str) -> Measure:
        """Where the values go that the method `source` measures under this name."""
        if known := self._measures.known.get((source, name)):
            return known
        with self.queue.lock:
            return self._measures.add(source, check_name(name))

    def stop_waiting_for_steps(self, span_id: int | None = None) -> None:
        """Give the current step to the measurements that have ended: all, or those of a span."""
        with self.queue.lock:
            self.step_waiters.assign_ended(self.steps.current_or(0), span_id)

    def _submit_media(self, name: str, step: int, draft: Draft) -> None:
        nbytes = draft.nbytes + sum(tensor.nbytes for tensor in draft.tensors)
        self._backpressure.wait_for_media_room(nbytes)
        self.queue.submit(PendingMedia(name, step, time(), draft, nbytes))
