"""Each point must be the true reduction, or be reported with the ranks that it lacks.

No rank that is on time is left out or blamed. All is judged from the outside: by the calls that
were made, the points that were written, the warnings, and what `flush` and `close` returned.
"""

import math
import re
from collections import defaultdict

from asynclog.core.entries import as_dict
from rank_simulation.job import SUMMARY, TRACER_BASE
from rank_simulation.schedule import MEDIA, RANK_TIMEOUT_S, RULES

# The timeout covers a rank's lag, and the way of its value, perhaps around a silent leader.
ON_TIME_S = 2.0
TRANSIT_S = RANK_TIMEOUT_S - ON_TIME_S


def check(job):
    first, totals = job.processes[0], job.totals
    lacking = {point: _check_point(job, *point) for point in job.calls}
    assert {(name.rstrip("#"), step) for name, step in job.points} <= set(lacking)
    _check_summaries(job)
    _count_problems(job)
    if first.died:
        for peer in job.processes:
            if peer.closed and peer.closing_since > first.ended_at:
                assert not peer.closed.result and peer.warnings, f"rank {peer.rank} missed a death"
        return totals

    lacking = {point: ranks for point, ranks in lacking.items() if ranks}
    left_out = set().union(*lacking.values())
    named = named_ranks([message for _, message in first.warnings])
    history = _History(job)
    for (name, step), ranks in lacking.items():
        if name == MEDIA:
            continue
        for rank in ranks:
            assert history.is_excused(rank, name, step), f"rank {rank} was on time: {name}@{step}"
        if name != SUMMARY or (name, step) in job.points:
            assert ranks <= named, f"{name}@{step} lacks {ranks}, but {named} are named"
            assert not first.closed.result, f"close() is True, and {name}@{step} lacks {ranks}"
    for rank in named - left_out:
        assert history.may_be_blamed(rank), f"rank {rank} is blamed: {first.warnings}"
    _check_count(job, lacking, history, named)
    _check_results(job, lacking, named)
    totals["points that lack a rank"] += len(lacking)
    totals["ranks named in a warning"] += len(named)
    totals["ranks that were late, and lived"] += sum(
        job.processes[rank].closed is not None for rank in left_out
    )
    totals[f"closes of the first rank that were {first.closed.result}"] += 1
    return totals


def _check_point(job, name, step):
    """Check that the point reduces the calls that are in it. Return the ranks that it lacks."""
    calls, parts = job.calls[name, step], job.points.get((name, step), [])
    tracer = sum(part.value for part in job.points.get((f"{name}#", step), []))
    counts = {rank: tracer // TRACER_BASE**rank % TRACER_BASE for rank in calls}
    assert tracer == sum(min(counts[r], len(calls[r])) * TRACER_BASE**r for r in calls), (
        f"{name}@{step} has a value twice"
    )
    if all(counts[rank] in (0, len(calls[rank])) for rank in calls):
        expected = [
            (c.value, c.weight, rank) for rank in calls for c in calls[rank] if counts[rank]
        ]
        written = [part[1:] for part in parts]
        assert math.isclose(_reduce(name, written), _reduce(name, expected), abs_tol=1e-9), (
            f"{name}@{step} is {written}, and not {expected}"
        )
    job.totals["points"] += 1
    job.totals["points that were corrected"] += len(parts) > 1
    return {rank for rank in calls if counts[rank] < len(calls[rank])}


def _reduce(name, rows):
    """Reduce rows of (value, weight, rank), which are in the order of each rank's calls."""
    if not rows:
        return math.inf
    values, weights, _ = zip(*rows, strict=True)
    match RULES.get(name, "mean"):
        case "mean":
            return sum(v * w for v, w in zip(values, weights, strict=True)) / sum(weights)
        case "last":
            return min(reversed(rows), key=lambda row: row[2])[0]
        case rule:
            return {"sum": sum, "min": min, "max": max}[rule](values)


def _check_summaries(job):
    """A summary is written at one step, and is read with all ranks or not at all."""
    assert all(len(steps) == 1 for steps in job.summary_steps.values()), "a summary has two steps"
    everyone = sum(TRACER_BASE**process.rank for process in job.processes)
    for process in job.processes:
        for request in process.requests:
            if request.key and request.done.is_set() and request.error is None:
                calls = job.calls[SUMMARY, request.span.id]
                rows = [(call.value, call.weight, rank) for rank, (call,) in calls.items()]
                read = as_dict(request.entries, process.names)
                assert read[f"{SUMMARY}#"] == everyone, "a summary was read with a rank missing"
                assert math.isclose(read[SUMMARY], _reduce(SUMMARY, rows), abs_tol=1e-9)
                job.totals["summaries read"] += 1


def _check_count(job, lacking, history, named):
    """Each point counts twice, with its tracer."""
    first = job.processes[0]
    count = first.ranks.incomplete
    fully_arrived = {
        rank for rank, each in enumerate(job.processes) if history.has_fully_arrived(each)
    }
    certain = [
        (name, step)
        for (name, step), ranks in lacking.items()
        # Of what never reached it, the first rank knows only by the watermarks.
        if ((name, step) in job.points and not history.is_late_name(name))
        or (name != SUMMARY and ranks & fully_arrived)
    ]
    assert count >= 2 * len(certain), f"{count} points are counted, but {certain} lack a rank"
    if len(fully_arrived) == len(job.processes) and not history.has_failures:
        assert count <= 2 * len(lacking), f"{count} points are counted, but {lacking} lack a rank"
    assert first.closed.result or first.warnings, "close() is False without a word"
    assert not (count and not named and MEDIA not in dict(lacking.keys())), "no rank is named"


def _check_results(job, lacking, named):
    first = job.processes[0]
    for flush in first.flushes:
        for (name, step), calls in job.calls.items():
            if flush.result and name != SUMMARY and 0 in calls and calls[0][0].at < flush.since:
                parts = job.points.get((name, step))
                assert parts and parts[0].at <= flush.until, f"a flush left {name}@{step} behind"
    left_out = set().union(*(ranks for (name, _), ranks in lacking.items() if name != SUMMARY))
    for peer in job.processes[1:]:
        if peer.closed is None:
            continue
        assert not (peer.closed.result and peer.rank in left_out), f"rank {peer.rank} said True"
        if not peer.closed.result:
            assert peer.warnings, f"rank {peer.rank} said False without a word"
            outlived_first = peer.ended_at > first.ended_at
            first_was_away = first.plan.frozen or first.plan.starts_at or outlived_first
            assert peer.rank in named | left_out or first_was_away or peer.plan.frozen, (
                f"rank {peer.rank} said False: {peer.warnings}"
            )
    assert len(job.store) <= len(job.processes), "the store grows"


def named_ranks(warnings):
    named = []
    for message in warnings:
        if found := re.match(r"ranks? (\d+(?:(?:, | to )\d+)*) (?!lost)", message):
            for part in found[1].split(", "):
                low, _, high = part.partition(" to ")
                named += range(int(low), int(high or low) + 1)
    assert len(named) == len(set(named)), f"a rank is named twice: {warnings}"
    return set(named)


def _count_problems(job):
    totals, world = job.totals, len(job.processes)
    totals[f"jobs of {'2 to 8' if world <= 8 else '9 to 20' if world <= 20 else '21 to 64'}"] += 1
    for process in job.processes:
        role = "the first rank" if not process.rank else "leaders" if process.leads else "followers"
        totals[f"deaths of {role}"] += process.died
        totals[f"freezes of {role}"] += bool(process.plan.frozen)
        totals["closes after a failure"] += process.failed
        totals["flushes"] += len(process.flushes)
        totals["send queues that overflowed"] += "send queue" in dict(process.warnings)
    totals["points at late steps"] += sum(name == "evaluation" for name, _ in job.calls)
    totals["points under a refused name"] += sum(name == MEDIA for name, _ in job.calls)


class _History:
    """The history says which rank logged what and when, and so which ranks were on time."""

    def __init__(self, job):
        self._job = job
        self._first = job.processes[0]
        self._logs = sorted(
            (call.at, step, name, rank)
            for (name, step), by_rank in job.calls.items()
            for rank, calls in by_rank.items()
            for call in calls
            if name != SUMMARY
        )
        self._left_epoch = {
            (process.rank, request.span.id)
            for process in job.processes
            for request in process.requests
            if request.key is None
        }
        self.has_failures = self._left_epoch or any(each.failed for each in job.processes)
        self._late = set()  # of (name, step, rank)
        highest = defaultdict(int)
        for process in job.processes:
            for _, action in process.plan.script:
                if hasattr(action, "name"):
                    if action.step < highest[process.rank]:
                        self._late.add((action.name, action.step, process.rank))
                    highest[process.rank] = max(highest[process.rank], action.step)

    def is_late_name(self, name):
        return any(each[0] == name for each in self._late)

    def has_fully_arrived(self, process):
        """Return whether all that the process logged has reached the first rank."""
        if process is self._first:
            return True
        problems = {"send queue", "first rank", "store"} & set(dict(process.warnings))
        return process.closed is not None and not problems

    def may_be_blamed(self, rank):
        """No point lacks this rank. Return whether the first rank could not know that."""
        process = self._job.processes[rank]
        since, until = process.plan.frozen or (0, 0)
        was_away = max(until - since, process.plan.starts_at) + 1 > ON_TIME_S + TRANSIT_S / 2
        closed_late = self._arrives_by(process, process.closing_since) > self._first.ended_at
        left_epoch = any(rank == each for each, _ in self._left_epoch)
        ended_badly = process.died or process.failed or self._gave_up(process)
        return ended_badly or was_away or closed_late or left_epoch

    def is_excused(self, rank, name, step):
        """Return whether this point may lack the rank."""
        process, calls = self._job.processes[rank], self._job.calls[name, step]
        logged_at = calls[rank][-1].at
        arrives_by = self._arrives_by(process, logged_at)
        died = process.died and process.ended_at < max(arrives_by, self._sent_by(logged_at))
        if died or "send queue" in dict(process.warnings):
            return True
        if self._gave_up(process):
            return True
        outlived_first = arrives_by > self._first.ended_at
        if self._first.failed and outlived_first and self._was_silent(process, arrives_by):
            return True
        # The deadline runs from the first call that got this far.
        if name == SUMMARY:
            began = min(
                each[0].at
                for (its_name, its_step), by_rank in self._job.calls.items()
                if its_name == SUMMARY and its_step >= step
                for each in by_rank.values()
            )
            if (rank, step) in self._left_epoch or self._was_silent(process, logged_at):
                return True
        else:
            rivals = [each for each in self._logs if each[1] >= step]
            if (name, step, rank) in self._late:
                if self._was_overtaken(rank, name, step):
                    return True
                rivals = [each for each in rivals if each[2] == name]
            began = rivals[0][0]
            if self._was_flushed_past(rank, name, began, arrives_by):
                return True
        return arrives_by > min(began, self._first.closing_since) + RANK_TIMEOUT_S

    def _gave_up(self, process):
        """Return whether the process closed while the first rank was away, and warned of it."""
        first = self._first.plan
        back_at = max(first.starts_at, first.frozen[1] if first.frozen else 0)
        return "first rank" in dict(process.warnings) and process.ended_at < back_at + ON_TIME_S

    def _arrives_by(self, process, at):
        since, until = process.plan.frozen or (0, 0)
        return (max(at, until) if since < self._sent_by(at) else at) + TRANSIT_S

    def _sent_by(self, at):
        """A value stays in its process for as long as the first rank is away."""
        first = self._first.plan
        since, until = first.frozen or (0, 0)
        at = max(at, first.starts_at)
        return (max(at, until) if since < at + TRANSIT_S else at) + TRANSIT_S

    def _was_silent(self, process, before):
        """Neither a summary nor a close after a failure waits for a rank that seems dead."""
        since, until = process.plan.frozen or (0, 0)
        return max((until - since) * (since < before), process.plan.starts_at) > TRANSIT_S / 2

    def _was_overtaken(self, rank, name, step):
        """Until a name's first late value arrives, the first rank goes by the watermarks."""
        first_late = min(at for at, s, n, r in self._logs if n == name and (n, s, r) in self._late)
        known_by = self._arrives_by(self._job.processes[rank], first_late)
        return any(
            n == name and s >= step and at < known_by and (n, s, r) not in self._late
            for at, s, n, r in self._logs
        )

    def _was_flushed_past(self, rank, name, began, arrives_by):
        """The first rank's flush does not wait again for a rank that has missed a deadline."""
        process = self._job.processes[rank]
        for flush in self._first.flushes:
            if flush.until >= began and flush.since <= arrives_by:
                old = [each for each in self._logs if each[0] <= flush.until - RANK_TIMEOUT_S]
                heard = [
                    step
                    for at, step, _, r in self._logs
                    if r == rank and self._arrives_by(process, at) <= flush.until
                ]
                is_late_name = self.is_late_name(name)
                if any(
                    s > max(heard, default=-1) or (is_late_name and n == name) for _, s, n, _ in old
                ):
                    return True
        return False
