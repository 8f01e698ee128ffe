"""The user's thread waits here for the background. At a deadline, it saves the rest and warns."""

import sys
import time
from collections.abc import Callable, Sequence
from functools import partial

from asynclog.capture.queue import CallQueue
from asynclog.capture.reader import QueueReader
from asynclog.core.locks import Flag
from asynclog.core.state import CloseReason, Outcome, State, outcome_of
from asynclog.core.tasks import Barrier, Request
from asynclog.distributed.base import Ranks
from asynclog.engine.worker import Worker
from asynclog.errors import AsyncLogError
from asynclog.limits import (
    SIGTERM_LEAST_S,
    SIGTERM_STALL_S,
    SIGTERM_TOTAL_S,
    STALL_S,
)
from asynclog.outbox import Outbox
from asynclog.runtime import sigterm
from asynclog.runtime.diagnostics import Diagnostics
from asynclog.runtime.threads import BackgroundThread

_GRACE_S = 0.5  # past the deadline of `close`, for writing what the device did finish
_HANDOVER_S = 10.0  # past it, for the worker to pass on what it has, so that it can be saved
_SAVED_BYTES_PER_S = 30 * 2**20  # of a backlog, roughly
_LAST_TRY_S = 2.0  # past the default deadline, for the sinks' own `close`
_SHORTEST_POLL_S = 0.0005
_LONGEST_POLL_S = 0.05

SecondsLeft = Callable[[], float]

_AFTERMATH_S = 120.0  # a process that is still there so long after SIGTERM was not meant to end


class Ending:
    """Decides how a run ended. An exception that is older than the logger did not end the run.

    So a retry inside an `except` block can still end as "finished".
    """

    def __init__(self) -> None:
        self._older = {_fingerprint(error) for error in (None, sys.exception(), _uncaught())}
        self._began_at = time.monotonic()

    @property
    def is_terminating(self) -> bool:
        """SIGTERM has come, and SIGKILL is likely to follow."""
        return sigterm.received_at() > max(self._began_at, time.monotonic() - _AFTERMATH_S)

    def outcome(self, at_exit: bool) -> Outcome:
        if self.is_terminating:
            return "killed"
        errors = sys.exception(), _uncaught() if at_exit else None
        return outcome_of(next((x for x in errors if _fingerprint(x) not in self._older), None))


def _uncaught() -> BaseException | None:
    """Python sets `last_value` as it prints a traceback. At a prompt, that ends no run."""
    return None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)


def _fingerprint(error: BaseException | None) -> object:
    """Identify the exception without keeping it, as its traceback may hold a whole model."""
    traceback = getattr(error, "__traceback__", None)
    return id(error), type(error), traceback and traceback.tb_lineno


class Barriers:
    """Any thread may call any method. It keeps no state, so Ctrl-C can leave none half-changed."""

    def __init__(
        self,
        queue: CallQueue,
        reader: QueueReader,
        worker: Worker,
        ranks: Ranks,
        outboxes: Sequence[Outbox],
        ending: Ending,
        diagnostics: Diagnostics,
        submit_last_tasks: Callable[[], None],
    ) -> None:
        self._queue = queue
        self._reader = reader
        self._worker = worker
        self._ranks = ranks
        self._outboxes = outboxes
        self._ending = ending
        self._diagnostics = diagnostics
        self._submit_last_tasks = submit_last_tasks

    def drain(self, timeout: float | None) -> bool:
        """Wait for the sinks, and return whether they have all that was logged."""
        barrier = self.put(own := Barrier())
        if not self.reach_sinks(barrier, timeout):
            ahead_of_sinks = self._missing_ahead_of_sinks(barrier)
            late = {each: each.describe_pending() for each in self._late_sinks(barrier)}
            self._force(own)
            self._report(_describe_deadline("flush()", ahead_of_sinks, late))
            return False
        return self.lost_nothing()

    def drain_into_healthy_sinks(self) -> None:
        """A checkpoint must not wait for a sink that is down. That sink keeps its backlog."""
        if self._queue.state in (State.CLOSED, State.ORPHANED):
            return
        if not self.reach_sinks(self.put(own := Barrier()), None, skips_outages=True):
            self._force(own)

    def drain_or_save(self) -> None:
        barrier = self.put(own := Barrier())
        self._force(own)
        self.reach_sinks(barrier, None)
        late = self._late_sinks(barrier)
        for each in self._outboxes:
            if each in late or each.backlog.counts.pending:
                each.save_copy()

    def shut_down(self, barrier: Barrier, timeout: float | None) -> bool:
        """Return whether it was in time. If it is interrupted, the next `close` runs it again."""
        self.reach_sinks(barrier, timeout)
        ahead_of_sinks = self._missing_ahead_of_sinks(barrier)
        if not barrier.passed.is_set():
            barrier.overdue = self._reader.skip_unfinished = True
            self._force(barrier)
            has_passed = self.wait(barrier.passed, countdown(_HANDOVER_S))
            self.reach_sinks(barrier, None if has_passed and timeout is None else _GRACE_S)
            if has_passed and not self._reader.lost and self._ranks.rank is None:
                ahead_of_sinks = self._missing_ahead_of_sinks(barrier)
        late = {each: each.describe_pending() for each in self._late_sinks(barrier)}
        in_time = not ahead_of_sinks and not late
        for each in self._outboxes:
            each.sender.stop()
        grace = countdown(_LAST_TRY_S if timeout is None else _GRACE_S)
        for thread in self._threads():
            thread.join(max(grace(), 0))
        for each in self._outboxes:
            each.save()
        for disk in {each.disk for each in self._outboxes}:
            disk.close()
            disk.thread.join(_GRACE_S)

        if not in_time:
            what = "close()" if barrier.close_reason is CloseReason.REQUESTED else "closing"
            self._report(_describe_deadline(what, ahead_of_sinks, late))
        for each in self._outboxes:
            if each not in late:
                each.warn_if_lacking()
        return in_time

    def put(self, barrier: Barrier) -> Barrier:
        if any(thread.is_current() for thread in self._threads()):
            raise AsyncLogError("a sink cannot flush or close its logger: it would wait for itself")
        return self._queue.put_barrier(barrier, self._submit_last_tasks, force=False)

    def reach_sinks(
        self, barrier: Barrier, timeout: float | None, skips_outages: bool = False
    ) -> bool:
        progress = self._progress_towards(barrier)
        if timeout is not None:
            deadline = countdown(timeout)
        elif self._ending.is_terminating:
            backlogs = [each.backlog for each in self._outboxes]
            saving_s = sum(x.nbytes + x.spilled_bytes for x in backlogs) / _SAVED_BYTES_PER_S
            left_s = sigterm.received_at() + SIGTERM_TOTAL_S - saving_s - time.monotonic()
            in_all = countdown(max(left_s, SIGTERM_LEAST_S))
            deadline = partial(_earliest, countdown(SIGTERM_STALL_S, progress), in_all)
        else:
            deadline = countdown(STALL_S + self._ranks.extra_patience_s, progress)
        while not barrier.is_queued and deadline() > 0:
            barrier = self.put(barrier)
        if not self.wait(barrier.passed, deadline):
            return False
        for sink, done in zip(self._outboxes, barrier.sinks_done, strict=True):
            if skips_outages:
                self.wait(done, partial(_unless_down, sink, deadline))
            elif not self.wait(done, deadline):
                return False
        return not barrier.is_forced

    def wait(self, done: Flag, deadline: SecondsLeft | None = None) -> bool:
        """Return whether `done` was set in time, which by default is before the logger has closed.

        Meanwhile it wakes the background threads: often at first, and then less so.
        """
        began, seconds_left = time.monotonic(), deadline or self._until_closed
        while not done.is_set():
            self._worker.wake()
            self._ranks.hurry()
            left = seconds_left()
            if left <= 0:
                return done.is_set()
            poll = min(max((time.monotonic() - began) / 20, _SHORTEST_POLL_S), _LONGEST_POLL_S)
            done.wait(min(poll, left))
        return True

    def wait_for(self, request: Request) -> None:
        """Wait as long as the device takes, like `.item()`. The ranks keep their own deadline."""
        if self._queue.state is State.ORPHANED and not request.done.is_set():
            raise AsyncLogError(
                f"this logger belongs to another process, which has the {request.what}"
            )
        if not self.wait(request.done):
            raise AsyncLogError(f"the logger was closed before this {request.what} was complete")
        if request.error is not None:
            raise AsyncLogError(request.error)

    def lost_nothing(self) -> bool:
        in_a_sink = any(each.lost_something for each in self._outboxes)
        among_ranks = self._ranks.lost or self._ranks.incomplete
        return not (in_a_sink or among_ranks or self._reader.lost or self._worker.failed)

    def _until_closed(self) -> float:
        return 0.0 if self._queue.state is State.CLOSED else 1.0

    def _force(self, barrier: Barrier) -> None:
        """Queue a barrier that a stuck call has kept out, as the held points must still be sent."""
        if not barrier.is_queued:
            self._queue.put_barrier(barrier, self._submit_last_tasks, force=True)
            self._worker.wake()

    def _progress_towards(self, barrier: Barrier) -> Callable[[], object]:
        """Neither a healthy sink nor what is logged later may keep a hopeless wait alive."""
        last_position = self._queue.position
        last_numbers: dict[Outbox, int] = {}  # as of when the barrier had just passed

        def of_sink(sink: Outbox) -> object:
            if sink.binding.upload_advice:
                return time.monotonic()
            return sink.sender.progress(last_numbers.setdefault(sink, sink.backlog.last_number))

        def progress() -> object:
            if not barrier.is_queued:  # the call that has the lock may be waiting for either
                sinks = [x.sender.progress(x.backlog.last_number) for x in self._outboxes]
                return self._reader.position, sinks
            if not barrier.passed.is_set():
                return min(self._reader.position, last_position), self._ranks.progress
            return list(map(of_sink, self._late_sinks(barrier)))

        return progress

    def _missing_ahead_of_sinks(self, barrier: Barrier) -> str | None:
        on_device = f"{(calls := self._queue.count_calls()):,} calls wait for the device"
        if barrier.is_forced or not barrier.is_queued:
            return f"{on_device}; " * bool(calls) + (
                "a call on another thread has not returned, so the last values of timers, counters "
                "and watches may be missing"
            )
        if barrier.passed.is_set():
            return None
        return on_device if calls or self._ranks.rank is None else "values wait for other ranks"

    def _late_sinks(self, barrier: Barrier) -> list[Outbox]:
        if not barrier.passed.is_set():
            return [each for each in self._outboxes if each.backlog.counts.pending]
        awaited = zip(self._outboxes, barrier.sinks_done, strict=True)
        return [each for each, done in awaited if not done.is_set()]

    def _report(self, message: str) -> None:
        if self._diagnostics.strict:
            self._diagnostics.raise_later(AsyncLogError(message))
        else:
            self._diagnostics.warn(message)

    def _threads(self) -> list[BackgroundThread]:
        return [self._worker.thread, *(each.sender.thread for each in self._outboxes)]


def countdown(seconds: float, progress: Callable[[], object] = lambda: None) -> SecondsLeft:
    """Return a deadline that starts again whenever the result of `progress` changes."""
    seen, deadline = progress(), time.monotonic() + seconds

    def seconds_left() -> float:
        nonlocal seen, deadline
        if (now := progress()) != seen:
            seen, deadline = now, time.monotonic() + seconds
        return deadline - time.monotonic()

    return seconds_left


def _earliest(*deadlines: SecondsLeft) -> float:
    return min(seconds_left() for seconds_left in deadlines)


def _unless_down(sink: Outbox, deadline: SecondsLeft) -> float:
    return 0.0 if sink.is_down else deadline()


def _describe_deadline(what: str, ahead: str | None, late: dict[Outbox, str]) -> str:
    facts = [ahead, *(outbox.with_advice(fact) for outbox, fact in late.items())]
    listed = "; ".join(filter(None, facts)).replace("\n; ", "\n")  # a command ends its line
    return f"{what} reached its deadline: {listed.rstrip() or 'a sink was slow'}"
