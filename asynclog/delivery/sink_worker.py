"""The thread that empties one backlog into one sink, and decides what a failure means.

An outage is retried for as long as it takes. Data that the sink rejects, or that keeps setting off
a bug in it, is dropped, counted and reported.
"""

import threading
import time
from functools import partial

from asynclog.core.batch import Batch
from asynclog.core.media import Media
from asynclog.delivery.backlog import Backlog, Command, Item
from asynclog.errors import Rejected
from asynclog.runtime.diagnostics import Diagnostics
from asynclog.runtime.threads import BackgroundThread
from asynclog.sinks.base import Sink, SinkContext
from asynclog.sinks.calls import Cancelled, SinkCall, call_once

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
        sink: Sink,
        context: SinkContext,
        backlog: Backlog,
        diagnostics: Diagnostics,
    ) -> None:
        self.label = label
        self.sink = sink
        self.context = context
        self.backlog = backlog
        self.progress = 0  # rises with all that the thread gets done
        self.thread = BackgroundThread(label)
        self._diagnostics = diagnostics
        self._sinks: list[object] = [sink]  # that get the commands: see `adopt`
        self._failures = 0  # since the sink last wrote anything
        self._command_failed = False
        self._written = self._dropped = 0  # of the current item, as the backlog was last told

    @property
    def lost_something(self) -> bool:
        return self._command_failed or self.backlog.stats()["dropped"] > 0

    def put(self, item: Item) -> None:
        if isinstance(item, Media) and not hasattr(self.sink, "write_media"):
            return
        overflowed = self.backlog.put(item)
        self.thread.wake(self._work)
        if overflowed:
            self._diagnostics.warn_once(
                (self.label, "full"),
                f"{self.label} is {self.backlog.max_bytes:,} bytes behind, so its oldest values "
                "are being dropped; stats() counts them, and strict=True would wait instead",
            )

    def command(self, method: str) -> threading.Event:
        """Call a method of the sink, if it has it, after all that was put so far."""
        done = self.backlog.put_command(method)
        self.thread.wake(self._work)
        return done

    def stop(self) -> None:
        """Drop what is still queued, give each command one last try, and end the thread."""
        self.backlog.close()
        self.thread.wake(self._work)
        self.thread.stop()

    def adopt(self, sink: object) -> None:
        """Flush and close this sink too: ours wraps it, but passes on only the writes."""
        if not any(sink is known for known in self._sinks):
            self._sinks.append(sink)

    def note_progress(self, call: SinkCall) -> None:
        self._settle(call)
        self.progress += 1
        if self.backlog.closed and call.pending:
            raise Cancelled

    def _work(self) -> None:
        while (taken := self.backlog.take()) is not None:
            call = self._call_for(taken)
            self._written = self._dropped = 0
            while not call.done:
                self._attempt(call)
            self.backlog.finish(taken)

    def _call_for(self, taken: Item | Command) -> SinkCall:
        if isinstance(taken, Command):
            return SinkCall(partial(self._run_command, taken.method), None, self)
        method = "write" if isinstance(taken, Batch) else "write_media"
        return SinkCall(lambda item: getattr(self.sink, method)(item), taken, self)

    def _run_command(self, method: str) -> None:
        for sink in self._sinks:
            if hasattr(sink, method):
                call_once(getattr(sink, method))

    def _attempt(self, call: SinkCall) -> None:
        try:
            call.attempt()
        except Cancelled:
            call.drop_rest()
        except BaseException as error:  # a sink's sys.exit() must not end the thread either
            self._settle(call)
            hopeless = self._report(error)
            if self.backlog.closed:
                call.drop_rest()
            elif hopeless:
                call.drop_what_failed()
            else:
                self._back_off()
                return
        self._settle(call)
        self.progress += 1

    def _settle(self, call: SinkCall) -> None:
        written, dropped = call.written - self._written, call.dropped - self._dropped
        self._written += written
        self._dropped += dropped
        if written > 0:
            self._failures = 0
        if call.item is None:
            self._command_failed |= dropped > 0
        else:
            self.backlog.settle(written, dropped)

    def _report(self, error: BaseException) -> bool:
        """Tell the user. True if trying the same data again is hopeless."""
        self._failures += 1
        hopeless = isinstance(error, Rejected) or (
            isinstance(error, _BUGS) and self._failures >= _TRIES_FOR_A_BUG
        )
        self.backlog.note_error(error)
        outcome = "what it fails on is dropped" if hopeless else "its values are kept and retried"
        self._diagnostics.fail_once(
            (self.label, "failed", isinstance(error, Rejected)),
            f"{self.label} failed with {type(error).__name__}: {error}; {outcome}, "
            "and stats() has the counts",
            error,
        )
        return hopeless

    def _back_off(self) -> None:
        began = time.monotonic()
        pause = min(_FIRST_RETRY_S * 2 ** min(self._failures - 1, 16), _LONGEST_RETRY_S)
        while not self.backlog.closed:
            until = began + (min(pause, _AWAITED_RETRY_S) if self.backlog.awaited else pause)
            if (left := until - time.monotonic()) <= 0:
                return
            self.thread.nap(left)
