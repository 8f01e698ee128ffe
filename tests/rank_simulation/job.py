"""This module runs a schedule. It replaces only the threads, the user's loop and the sink."""

import heapq
import itertools
import math
from collections import Counter, defaultdict, deque
from contextlib import ExitStack, suppress
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import numpy as np

from asynclog.core.entries import ENTRY, NO_ENTRIES, Span
from asynclog.core.exact import split, to_python
from asynclog.core.names import Names
from asynclog.core.state import CloseReason
from asynclog.core.tasks import Barrier, SummaryRequest
from asynclog.distributed import Job, join_job, messages, peer, transport
from asynclog.distributed import rank as rank_module
from asynclog.limits import TICK_S
from rank_simulation.schedule import (
    MEDIA,
    RANK_TIMEOUT_S,
    RULES,
    SUMMARY_TIMEOUT_S,
    Close,
    EndEpoch,
    Flush,
    Log,
)
from rank_simulation.store import Connection

# Each value is logged together with a tracer under `<name>#`: a sum of `TRACER_BASE ** rank`. It
# shares the value's fate, so its digits tell how many calls of each rank are in the point.
TRACER_BASE = 3
SUMMARY = "epoch"

_HURRIED_S = 0.25  # between the ticks of a rank that waits in `flush` or `close`
_END_OF_TIME_S = 300


class Call(NamedTuple):
    at: float
    value: int
    weight: int


class Wait(NamedTuple):
    """This records a `flush` or a `close` that has returned."""

    since: float
    until: float
    result: bool


class Part(NamedTuple):
    """A point has one part for its first write, and one for each correction."""

    at: float
    value: float
    weight: float
    rank: int


class SimulatedJob:
    def __init__(self, schedule):
        self.schedule = schedule
        self.random = schedule.random
        self.now = 0.0  # which stands still while the whole job is frozen
        self.totals = Counter()
        self.store = {}
        self.store_is_up = True
        self.calls = defaultdict(lambda: defaultdict(list))  # by name and step, and by rank
        self.points = {}  # by name and step: its parts
        self.summary_steps = defaultdict(set)  # by epoch: where it has been written
        self.processes = [Process(self, *each) for each in enumerate(schedule.plans)]
        self._last_step = {}  # by name
        self._frozen_s = 0.0
        self._events = []
        self._order = itertools.count()

    def clock(self):
        return 1e5 + self.now + self._frozen_s

    def at(self, time, action):
        heapq.heappush(self._events, (time, next(self._order), action))

    def run(self):
        for at, seconds in self.schedule.job_freezes:
            self.at(at, lambda seconds=seconds: self._freeze(seconds))
        with ExitStack() as patches:
            for limit, value in self.schedule.limits.items():
                (module,) = (each for each in (messages, transport, peer) if hasattr(each, limit))
                patches.enter_context(mock.patch.object(module, limit, value))
            for name, value in [("BackgroundThread", _Thread), ("time", _NO_SLEEP)]:
                patches.enter_context(mock.patch.object(rank_module, name, value))
            for process in self.processes:
                process.add_events()
            while self._events:
                self.now, _, action = heapq.heappop(self._events)
                assert self.now < _END_OF_TIME_S, "a flush or a close hangs"
                action()

    def write(self, entries, names):
        """Correct a name's last point, and replace any other, as points/ does."""
        for name, step, part in self._parts(entries, names):
            if self._last_step.get(name) != step:
                self.points[name, step] = []
            self._last_step[name] = step
            self.points[name, step].append(part)

    def write_summary(self, summary, names):
        epoch = int(summary.time)
        self.summary_steps[epoch].add(summary.step)
        parts = {(name, epoch): [part] for name, _, part in self._parts(summary.entries, names)}
        tracer = f"{SUMMARY}#", epoch
        if tracer in self.points:
            assert parts[tracer][0].value > self.points[tracer][0].value, "a summary is repeated"
            assert summary.step == self._last_step[SUMMARY], "a correction replaces nothing"
        assert summary.step >= self._last_step.get(SUMMARY, 0), "the summaries' curve goes back"
        self._last_step[SUMMARY] = summary.step
        self.points.update(parts)

    def _parts(self, entries, names):
        values = to_python(entries["value"], entries["rest"])
        rows = entries[["name", "step", "weight", "rank"]].tolist()
        for (name, step, weight, rank), value in zip(rows, values, strict=True):
            yield names.table[name], step, Part(self.now, value, weight, rank)

    def _freeze(self, seconds):
        self._frozen_s += seconds
        self.totals["freezes of the whole job"] += 1


class Process:
    """A process runs one rank's script, its worker's ticks and its store thread's rounds."""

    def __init__(self, job, rank, plan):
        self.rank, self.plan = rank, plan
        self.ranks = None
        self.names = Names({**RULES, "*#": "sum"})
        self.warnings = []
        self.requests = []
        self.flushes = []
        self.closing_since = math.inf
        self.closed = None
        self.leads = self.failed = self.died = False
        self.ended_at = math.inf
        self._job = job
        self._script = deque(plan.script)
        self._free_at = plan.starts_at  # the script does nothing before this
        self._barrier = None
        self._barrier_since = 0.0
        self._due = {self._tick: math.inf, self._round: math.inf}
        self._busy = set()
        self._sending_until = 0.0

    def add_events(self):
        self.leads = self.rank in messages.leaders(len(self._job.processes))
        self._job.at(self.plan.starts_at, self._start)
        if self.plan.dies_at is not None:
            self._job.at(self.plan.dies_at, self._die)

    def fail_once(self, key, message, cause=None):
        assert cause is None or isinstance(cause, ConnectionError), repr(cause)
        if key not in dict(self.warnings):
            self.warnings.append((key, message))

    def reading(self):
        if not self._job.store_is_up:
            raise ConnectionError("the store has gone")
        if self._job.random.random() < 0.03:  # the worker runs in the middle of the round
            self._run(self._tick)

    def send(self, *pieces):
        job, rng, at = self._job, self._job.random, self._job.now
        since, until = self.plan.frozen or (math.inf, math.inf)
        for piece in pieces:
            if rng.random() < 0.15:
                at += rng.uniform(0, 0.4)
            if job.now < since <= at + 0.3 < until and rng.random() < 0.7:
                at = until
                job.totals["freezes in the middle of a round"] += 1
            if at + 0.2 > (self.plan.dies_at or math.inf) and self._barrier is None:
                job.totals["deaths in the middle of a round"] += 1
                at = self.plan.dies_at + 1
                break
            piece() if at == job.now else job.at(at, piece)
        self._sending_until = at

    def _start(self):
        job = self._job
        if self.died:
            return
        if self.rank == 0:
            for name in (MEDIA, f"{MEDIA}#"):
                self.names.claim_for_media(name, "image")
        timeouts = RANK_TIMEOUT_S, SUMMARY_TIMEOUT_S
        store, world = Connection(job.store, self), range(len(job.processes))
        its_job = Job(store, "job", self.rank, world, *timeouts, job.clock)
        self.ranks = join_job(its_job, self.names, self, lambda: self._soon(self._tick, 0.01))
        self.ranks._thread.wake = lambda _: self._soon(self._round, 0.05)
        self.ranks.start()

    def _die(self):
        if self.closed is None:
            if self.ranks is not None and self._thawed(self._job.now) == self._job.now:
                self._run_script()  # these calls were made, and die with it
            self.died = True
            self._end()

    def _end(self):
        self.ended_at = self._job.now
        if self.rank == 0 and self._job.schedule.first_rank_hosts_store:
            self._job.store_is_up = False

    def _soon(self, method, seconds):
        self._run_at(method, self._job.now + seconds * self._job.random.uniform(1, 1.15))

    def _run_at(self, method, at):
        def run():
            if self._due[method] == at:  # or it has been brought forward since
                self._due[method] = math.inf
                ready_at = self._sending_until if method == self._round else 0
                ready_at = self._thawed(max(at, ready_at))
                self._run(method) if ready_at == at else self._run_at(method, ready_at)

        if at < self._due[method]:
            self._due[method] = at
            self._job.at(at, run)

    def _run(self, method):
        if self.ended_at == math.inf and method not in self._busy:
            self._busy.add(method)
            method()
            self._busy.remove(method)

    def _thawed(self, at):
        since, until = self.plan.frozen or (0, 0)
        return until if since <= at < until else at

    def _round(self):
        try:
            self.ranks._run_rounds()
        except _Nap as nap:
            self._soon(self._round, min(nap.args[0], _HURRIED_S if self._barrier else math.inf))

    def _tick(self):
        job = self._job
        points, summaries, settled = self.ranks.exchange(self._run_script(), self._barrier)
        if len(points):
            job.write(points, self.names)
        for _, summary in summaries:
            job.write_summary(summary, self.names)
        if self._barrier is not None and settled:
            barrier, self._barrier, self._free_at = self._barrier, None, job.now
            wait = Wait(
                self._barrier_since, job.now, not (self.ranks.lost or self.ranks.incomplete)
            )
            if barrier.closes:
                self.closed = wait
                if self._round not in self._busy:
                    with suppress(_Nap):
                        self.ranks._run_rounds()  # `close` waits for the last one
                self._end()
                return
            self.flushes.append(wait)
        self._soon(self._tick, _HURRIED_S if self._barrier else TICK_S)

    def _run_script(self):
        """Make the calls that are due. Return their entries."""
        job, rows = self._job, []
        while self._script and self._barrier is None:
            at = self._thawed(max(self._script[0][0], self._free_at))
            if at > job.now:
                break
            match self._script.popleft()[1]:
                case Log(name, step, value, weight):
                    rows += self._call(name, step, Call(at, value, weight))
                case EndEpoch(epoch, step, value, weight):
                    self._end_epoch(epoch, step, Call(at, value, weight))
                case Flush():
                    self._barrier, self._barrier_since = Barrier(), at
                case Close(failed):
                    reason = CloseReason.EXCEPTION if failed else CloseReason.REQUESTED
                    self._barrier, self.failed = Barrier(reason), failed
                    self._barrier_since = self.closing_since = at
        return np.array(rows, ENTRY) if rows else NO_ENTRIES

    def _end_epoch(self, epoch, step, call):
        span = Span(epoch, SUMMARY, np.array(self._call(SUMMARY, epoch, call), ENTRY))
        key = None if step is None else (SUMMARY, epoch, 0)
        # Ranks can end an epoch at different steps. Its time tells the sink which epoch it is.
        request = SummaryRequest(span, key, True, step and step + self.rank % 2, epoch, epoch)
        self.requests.append(request)
        self.ranks.summarize(request)

    def _call(self, name, step, call):
        self._job.calls[name, step][self.rank].append(call)
        ids = self.names.ids([name, f"{name}#"])
        numbers = (call.value, math.nan), split(TRACER_BASE**self.rank)
        return [
            (id_, 0, 0, step, call.at, *number, call.weight, 0, 0)
            for id_, number in zip(ids, numbers, strict=True)
        ]


class _Nap(BaseException):
    """This ends the loop of rounds, which is entered again when the sleep is over."""


class _Thread:
    def __init__(self, name):
        pass

    def nap(self, seconds):
        raise _Nap(seconds)

    def stop(self):
        pass

    def join(self, seconds):
        pass


_NO_SLEEP = SimpleNamespace(sleep=lambda seconds: None)
