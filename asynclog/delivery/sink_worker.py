"""The thread that empties one backlog into one sink, and decides what a failure means.

An outage is retried for as long as it takes. Data that the sink rejects, or that keeps setting off
a bug in it, is dropped, counted and reported.
"""

import time
from collections.abc import Sequence
from functools import partial

from asynclog.core.batch import Batch, Item
from asynclog.core.flag import Flag
from asynclog.core.media import Config, Media
from asynclog.delivery.backlog import Backlog, Command
from asynclog.errors import Rejected
from asynclog.runtime.diagnostics import Diagnostics
from asynclog.runtime.threads import BackgroundThread
from asynclog.sinks.binding import Binding
from asynclog.sinks.calls import Cancelled, SinkCall, call_once
from asynclog.sinks.selection import globs_of, select

_FIRST_RETRY_S = 0.05
_LONGEST_RETRY_S = 5.0
_AWAITED_RETRY_S = 0.25  # the longest pause while somebody waits in `flush`
# These come from a bug that some data trips over, not from an outage. Retrying that data for
# ever would hold up everything behind it.
_BUGS = (TypeError, LookupError, AttributeError, NameError, ArithmeticError)
_TRIES_FOR_A_BUG = 4


class SinkWorker:
    """Any thread may call `put`, `command` and `stop`. Only its own thread calls the sink."""

    def __init__(
        self,
        label: str,
        binding: Binding,
        backlog: Backlog,
        diagnostics: Diagnostics,
        is_patient: bool,
    ) -> None:
        """`is_patient`: a full backlog holds up the loop, as long as the sink is only slow."""
        self.label = label
        self.sink = binding.target
        self.backlog = backlog
        self.progress = 0  # rises with all that the thread gets done
        self.thread = BackgroundThread(label)
        self._diagnostics = diagnostics
        self._is_patient = is_patient
        self.binding = binding
        self._only = globs_of(self.sink)
        self._was_offered_names = self._took_a_name = False
        self._failures = 0  # since the sink last wrote anything
        self._command_failed = False
        self._written = self._dropped = self._confirmations = 0  # of the current call, at `_settle`

    @property
    def lost_something(self) -> bool:
        return self._command_failed or self.backlog.stats()["dropped"] > 0

    @property
    def may_drop(self) -> bool:
        """Whether a full backlog drops its oldest items. If not, the loop has to wait."""
        return not self._diagnostics.strict and (not self._is_patient or self._failures > 0)

    def put(self, items: Sequence[Item]) -> None:
        for item in items:
            self._put(item)

    def _put(self, item: Item) -> None:
        if isinstance(item, Media) and not hasattr(self.sink, "write_media"):
            return
        taken = select(item, self._only)
        if isinstance(item, Batch) or not isinstance(item.content, Config):
            self._was_offered_names = True
            self._took_a_name |= taken is not None
        if taken is None:
            return
        overflowed = self.backlog.put(taken, self.may_drop)
        self.thread.wake(self._work)
        if overflowed:
            self._diagnostics.warn_once(
                (self.label, "full"),
                f"{self.label} is {self.backlog.max_bytes:,} bytes behind, so its oldest values "
                "are being dropped; stats() counts them"
                + ("" if self._is_patient else ", and strict=True would wait instead"),
            )

    def command(self, method: str) -> Flag:
        """Call a method of the sink, if it has it, after all that was put so far."""
        done = self.backlog.put_command(method)
        self.thread.wake(self._work)
        return done

    def stop(self) -> None:
        """Drop what is still queued, give each command one last try, and end the thread."""
        if self._only and self._was_offered_names and not self._took_a_name:
            self._diagnostics.warn_once(
                (self.label, "only"),
                f"{self.label} got nothing, as no name that was logged matches "
                f"only={list(self._only)}",
            )
        self.backlog.close()
        self.thread.wake(self._work)
        self.thread.stop()

    def note_progress(self, call: SinkCall) -> None:
        self._settle(call)
        if self.backlog.closed and call.pending:
            raise Cancelled

    def gives_up_on(self, error: BaseException) -> bool:
        is_last_try = self._failures + 1 >= _TRIES_FOR_A_BUG
        hopeless = isinstance(error, Rejected) or (isinstance(error, _BUGS) and is_last_try)
        if hopeless:
            self._report(error, "what it fails on is dropped")
            self.progress += 1
        return hopeless

    def _work(self) -> None:
        while (taken := self.backlog.take()) is not None:
            call = self._call_for(taken)
            self._written = self._dropped = self._confirmations = 0
            while not self._attempt(call):
                self._settle(call)
                self._back_off()
            self._settle(call)
            self.progress += 1
            self.backlog.finish(taken)

    def _call_for(self, taken: Item | Command) -> SinkCall:
        if isinstance(taken, Command):
            return SinkCall(partial(self._run_command, taken.method), None, self)
        method = "write" if isinstance(taken, Batch) else "write_media"
        return SinkCall(lambda item: getattr(self.sink, method)(item), taken, self)

    def _run_command(self, method: str) -> None:
        for sink in self.binding.to_command:
            if hasattr(sink, method):
                call_once(getattr(sink, method))

    def _attempt(self, call: SinkCall) -> bool:
        """False if the call is to be tried again."""
        try:
            with self.binding.active():
                call.attempt()
            if not call.dropped:
                self._failures = 0
        except Cancelled:
            call.drop_rest()
        except BaseException as error:  # a sink's sys.exit() must not end the thread either
            self._report(error, "its values are kept and retried")
            if not self.backlog.closed:
                return False
            call.drop_rest()
        return True

    def _settle(self, call: SinkCall) -> None:
        """Bring the counts up to date with the call."""
        written, dropped = call.written - self._written, call.dropped - self._dropped
        self._written += written
        self._dropped += dropped
        if call.confirmations != self._confirmations:
            self._confirmations, self._failures = call.confirmations, 0
            self.progress += 1
        if call.item is None:
            self._command_failed |= dropped > 0
        else:
            self.backlog.settle(written, dropped)

    def _report(self, error: BaseException, outcome: str) -> None:
        self._failures += 1
        self.backlog.note_error(error)
        self._diagnostics.fail_once(
            (self.label, "failed", isinstance(error, Rejected)),
            f"{self.label} failed with {type(error).__name__}: {error}; {outcome}, "
            "and stats() has the counts",
            error,
        )

    def _back_off(self) -> None:
        began = time.monotonic()
        pause = min(_FIRST_RETRY_S * 2 ** min(self._failures - 1, 16), _LONGEST_RETRY_S)
        while not self.backlog.closed:
            until = began + (min(pause, _AWAITED_RETRY_S) if self.backlog.awaited else pause)
            if (left := until - time.monotonic()) <= 0:
                return
            self.thread.nap(left)
