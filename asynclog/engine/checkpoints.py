"""These functions read a logger's totals and state, and restart it from a state.

A state is plain data with five keys:

- `resume_step`: one past the highest step so far. A restart discards the points from there on;
- `step` and `step_is_set`: `logger.step`, or None before the first, and whether the user set it;
- `last_names`: the names that `log` has had at that step, which count on from it;
- `totals`: a `[counter, total]` pair for each counter. They are not in a dict, since
  torch.distributed.checkpoint loads only the keys that a new logger's state has too.
"""

from collections.abc import Mapping
from typing import Any

from asynclog.aggregation.derived import check_totals
from asynclog.capture.validation import check_step
from asynclog.core.entries import NO_STEP
from asynclog.core.exact import Number, to_python
from asynclog.core.names import check_name
from asynclog.core.state import State
from asynclog.core.tasks import RestartRequest, Start, TotalsRequest
from asynclog.engine.pipeline import Pipeline
from asynclog.errors import AsyncLogError, NonFiniteError
from asynclog.limits import MAX_STEP

_KEYS = "resume_step", "step", "step_is_set", "last_names", "totals"


def save(pipeline: Pipeline) -> dict[str, Any]:
    pipeline.recorder.stop_waiting_for_steps()
    totals, highest = find_totals(pipeline)  # first, so that no slow sink keeps ranks apart
    pipeline.barriers.drain_into_healthy_sinks()
    pipeline.diagnostics.run_deferred()
    # The loop may have caught the first error.
    if (fault := pipeline.monitor.first_error) is not None:
        raise NonFiniteError(f"{fault}, so this is no state to resume from")
    steps, under_way = pipeline.recorder.steps, pipeline.recorder.step_clock.framework_step
    with pipeline.recorder.queue.lock:
        step, is_set = steps.current_or(NO_STEP), steps.fixed is not None
        names = sorted(pipeline.names.table[id] for id in steps.names_at(step))
    highest = max(highest, pipeline.highest_step, step, NO_STEP if under_way is None else under_way)
    resume_step = min(highest + 1, MAX_STEP)
    # An evaluation may be one step ahead of `log`. If more is, the loop has gone on without `log`.
    if not is_set and step < max(highest - 1, 0):
        step, names = resume_step, []
    return {
        "resume_step": resume_step,
        "step": step if resume_step else None,
        "step_is_set": is_set,
        "last_names": names,
        "totals": [[name, total] for name, total in sorted(totals.items())],
    }


def load(pipeline: Pipeline, state: Any, *, discards: bool = True) -> None:
    """With `discards`, the sinks discard their points from the state's `resume_step` on."""
    if not isinstance(state, Mapping) or not all(key in state for key in _KEYS):
        found = f"the keys {list(state)}" if isinstance(state, Mapping) else repr(state)
        raise ValueError(
            "load_state_dict takes what logger.state_dict() returned, as in "
            f"checkpoint['logger'], and not {found:.120}"
        )
    resume_step = check_step(state["resume_step"], "the state's resume_step")
    step = None if state["step"] is None else check_step(state["step"], "the state's step")
    totals = check_totals(dict(state["totals"]))
    names = frozenset(pipeline.names.ids(list(map(check_name, state["last_names"]))))

    if resume_step:  # as with the option, a run from step 0 resumes nothing
        pipeline.diagnostics.held = {}
    start = Start(resume_step if discards and resume_step else None, totals)
    _restart(pipeline, start, resume_step - 1)
    with pipeline.recorder.queue.lock:
        pipeline.recorder.steps.restart(step, names)
        pipeline.recorder.steps.fix(step if state["step_is_set"] else None)


def count_on_at_lower_steps(pipeline: Pipeline) -> None:
    """A framework's steps start again, and the totals go on from where they are."""
    totals, highest = find_totals(pipeline)
    _restart(pipeline, Start(None, totals), highest)


def find_totals(pipeline: Pipeline, counter: str | None = None) -> tuple[dict[str, Number], int]:
    """Return that counter's total, or by default those of all, and the highest step so far."""
    request, queue = TotalsRequest(counter), pipeline.recorder.queue
    try:
        pipeline.recorder.stop_waiting_for_steps(only_counts=True)
        queue.submit(request)
    except AsyncLogError:
        if (closing := queue.closing_barrier) is None or pipeline.state is State.ORPHANED:
            raise
        if pipeline.ranks.writes and pipeline.barriers.wait(closing.passed):
            return pipeline.totals.latest.copy(), pipeline.highest_step
        raise AsyncLogError("the logger was closed before this total was complete") from None
    pipeline.barriers.wait_for(request)
    totals, sums = dict(pipeline.start.totals), request.entries
    amounts = to_python(sums["value"], sums["rest"])
    for id, amount in zip(sums["name"].tolist(), amounts, strict=True):
        name = pipeline.names.metrics[id].source
        totals[name] = totals.get(name, 0) + amount
    return totals, request.highest_step


def _restart(pipeline: Pipeline, start: Start, highest_step: int) -> None:
    """Go on as a logger that was made with this start."""
    pipeline.barriers.drain_into_healthy_sinks()
    if pipeline.highest_step != NO_STEP:  # no rank may count on before all have got here
        find_totals(pipeline)
    pipeline.recorder.queue.submit(request := RestartRequest(start, highest_step))
    pipeline.barriers.wait_for(request)
    pipeline.start = start
    pipeline.counters.restart()
    with pipeline.recorder.queue.lock:
        pipeline.recorder.step_clock.restart()
