"""A sink's thread. It takes the backlog to the sink, and decides what to do about a failure.

An outage is retried for as long as it takes, while other kinds of item go on. After any other
error, the data gets a few tries, and is then refused: it is dropped, counted and reported.
"""

import itertools
import math
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial

from asynclog.core.batch import Batch, Item
from asynclog.core.locks import Flag
from asynclog.errors import Gone
from asynclog.outbox.backlog import Backlog, LostSegment
from asynclog.outbox.queued import Command, Kind, Queued, Restart
from asynclog.runtime.threads import BackgroundThread
from asynclog.sinks.binding import Binding
from asynclog.sinks.calls import Cancelled, SinkCall
from asynclog.sinks.outages import Cause, asked_wait, cause_of

_FIRST_PAUSE_S = 0.05  # it doubles with each try
_LONGEST_PAUSE_S = 5.0
_AWAITED_PAUSE_S = 0.25  # the longest in an outage, while somebody waits in `flush`
_TRIES = {Cause.REJECTED: 1, Cause.BUG: 4, Cause.UNKNOWN: 8, Cause.OUTAGE: math.inf}
_TRIES_BEFORE_OVERTAKING = 3
_SOON_S = 1.0


class Retries:
    """Tracks the failures of one kind of item since the sink last took one.

    Tries for bad data need no pauses, or many bad rows would hold up the rest for hours. An unknown
    error counts as that only while it comes soon after a refusal, with a success in between.
    """

    def __init__(self) -> None:
        self.failures = 0
        self.failing_s = 0.0  # from the first of them to the last
        self.is_bad_data = False  # the last error has been seen to come from the data
        self._known_bugs: set[type] = set()  # errors for which data has been refused
        self._suspect: type | None = None  # an unknown error that counts as bad data for now
        self._refused_for: type | None = None  # the error, until the next try
        self._tries = 0  # that have failed since the last outage
        self._is_outage = True
        self._first_at = self._last_at = self._not_before = self._refused_at = 0.0

    def due_at(self, is_awaited: bool = False) -> float:
        """Not even a `flush` brings the next try before a time that the server has named."""
        longest = _AWAITED_PAUSE_S if is_awaited and self._is_outage else _LONGEST_PAUSE_S
        pause = min(_FIRST_PAUSE_S * 2 ** min(self.failures - 1, 16), longest)
        is_pausing = self.failures and not self.is_bad_data
        return max(self._last_at + (pause if is_pausing else 0), self._not_before)

    def hurry(self) -> None:
        self._last_at = 0.0

    def note_success(self) -> None:
        self._suspect = self._refused_for or self._suspect
        self.failures, self._tries, self._refused_for = 0, 0, None

    def note_failure(self, error: BaseException, cause: Cause) -> bool:
        """Return True if the data has had its last try."""
        now, self._is_outage, self._refused_for = time.monotonic(), cause is Cause.OUTAGE, None
        self._tries = 0 if self._is_outage else self._tries + 1
        is_last = self._tries >= _TRIES[cause]
        if is_last and cause is not Cause.UNKNOWN:
            self._known_bugs.add(type(error))
        if now - self._refused_at > _SOON_S:
            self._suspect = None
        self.is_bad_data = not self._is_outage and type(error) in {*self._known_bugs, self._suspect}
        if is_last:
            self.failures, self._tries, self._refused_for, self._refused_at = 0, 0, type(error), now
            return True
        self._last_at, self._not_before = now, now + asked_wait(error)
        self._first_at = self._first_at if self.failures else now
        self.failing_s = now - self._first_at
        self.failures += 1
        return False


class Sender:
    """Any thread may read the attributes, and call `wake`, `stop`, `progress` and `take_back`."""

    def __init__(
        self,
        label: str,
        binding: Binding,
        backlog: Backlog,
        *,
        on_error: Callable[[BaseException, bool], None],
        on_refused: Callable[[list[Item]], None] = lambda items: None,
        keeps_order: bool = False,
        patience_s: float = math.inf,
    ) -> None:
        """
        Args:
            on_error: Gets each error that is worth telling, and whether its data was dropped.
            on_refused: Gets the data that the sink has refused.
            keeps_order: Nothing overtakes an item that fails.
            patience_s: An item that has failed for this long is passed over, and stays pending.
                With this limit, an error of unknown cause counts as an outage.
        """
        self.thread = BackgroundThread(label)
        self.silent_since: float | None = None  # None unless a call into the sink is under way
        self.is_failing = False
        self.is_gone = False
        self.command_failed = False
        self._binding = binding
        self._backlog = backlog
        self._on_error = on_error
        self._on_refused = on_refused
        self._keeps_order = keeps_order
        self._patience_s = patience_s
        self._retries: defaultdict[Kind, Retries] = defaultdict(Retries)
        self._progress: dict[Kind, tuple[int, object]] = {}  # the latest: a number, and a new token
        self._refused: list[Item] = []
        self._take_backs = itertools.count()  # atomic, as two threads may ask
        self._queued: Queued | None = None  # the one that is being tried
        self._seen = 0, 0, 0  # its call's counts, when they were last looked at

    def wake(self) -> None:
        self.thread.wake(self._work)

    def when_idle(self) -> Flag:
        """Wake a sender that is idle. The flag is set once it has nothing more to try."""

        def work() -> None:
            self._work()
            idle.set()

        idle = Flag()
        self.thread.wake(work)
        return idle

    def stop(self) -> None:
        """Give the sink no more items, and each command one last try. Then the thread ends."""
        self._backlog.closed = True
        self.wake()
        self.thread.stop()

    def progress(self, last_number: int) -> object:
        """Changes whenever something gets done about the items up to this one."""
        return [token for number, token in self._progress.copy().values() if number <= last_number]

    def take_back(self) -> None:
        """Count as pending again what the sink has taken but not stored. It works only once."""
        if next(self._take_backs) == 0:
            self._backlog.put_back(self._binding.unconfirmed() or [])

    # A SinkCall reports to these three.

    def note_progress(self, call: SinkCall) -> None:
        self._settle(call)
        if self._backlog.closed and call.pending and call.item is not None:
            raise Cancelled

    def note_refused(self, item: Item) -> None:
        self._refused.append(item)

    def gives_up_on(self, call: SinkCall, error: BaseException) -> bool:
        assert self._queued is not None
        if isinstance(error, Cancelled | Gone):
            return False
        kind, cause = self._queued.kind, cause_of(error)
        # A built-in sink rejects bad rows itself, and a command has no data that could be at fault.
        is_blameless = call.item is None or (kind is Batch and call.failed_in_built_in_sink)
        if cause is Cause.UNKNOWN and (is_blameless or self._patience_s < math.inf):
            cause = Cause.OUTAGE
        if is_refused := self._retries[kind].note_failure(error, cause):
            self._on_error(error, True)
            if self._retries[kind].is_bad_data:  # else it may be an outage, which is no progress
                self._advance(self._queued)
        return is_refused

    @property
    def _takes_no_items(self) -> bool:
        """Commands then get one try each, and do not wait for the items before them."""
        return self.is_gone or self._backlog.closed

    def _work(self) -> None:
        while kinds := self._kinds_to_serve():
            now, is_awaited = time.monotonic(), self._backlog.awaited
            waits = {kind: self._retries[kind].due_at(is_awaited) - now for kind in kinds}
            if min(waits.values()) > 0 and not self._takes_no_items:
                self.thread.nap(min(waits.values()))
            else:
                self._serve(next((kind for kind in kinds if waits[kind] <= 0), Command))

    def _kinds_to_serve(self) -> list[Kind]:
        """The oldest, and any behind it for as long as those ahead keep failing."""
        if self._takes_no_items:
            return [Command] if self._backlog.awaited else []
        kinds: list[Kind] = []
        for kind in self._backlog.kinds_by_age():
            if kind is not Command or not kinds:
                kinds.append(kind)
                if self._keeps_order or self._retries[kind].failures < _TRIES_BEFORE_OVERTAKING:
                    break
        return kinds

    def _serve(self, kind: Kind) -> None:
        try:
            if (queued := self._backlog.take(kind)) is not None:
                self._attempt(queued)
        except LostSegment as error:
            self._on_error(error, True)
        except OSError as error:  # from our own disk
            self._retries[kind].note_failure(error, Cause.OUTAGE)
            self._on_error(error, False)
        self.is_failing = any(each.failures for each in self._retries.values())

    def _attempt(self, queued: Queued) -> None:
        """It stays in the backlog unless the sink is done with it."""
        call = queued.call = queued.call or self._call_for(queued.content)
        self._queued, self._seen = queued, (call.written, call.dropped, call.confirmations)
        is_done, retries = self._call(call), self._retries[queued.kind]
        self._settle(call)
        if self.is_gone:
            self.take_back()
        if self._refused:
            self._on_refused(self._refused)
        self._queued, self._refused = None, []
        if is_done:
            if not call.dropped:
                self._note_success(queued)
        elif queued.kind is Command and self._takes_no_items:
            self.command_failed = True
        elif retries.failures and retries.failing_s >= self._patience_s:
            self.command_failed |= queued.kind is Command
            del self._retries[queued.kind]
        else:
            return
        self._backlog.finish(queued)

    def _call(self, call: SinkCall) -> bool:
        """Whether all of it is now written or refused."""
        self.silent_since = time.monotonic()
        try:
            self._binding.run(call.attempt)
            return True
        except Cancelled:
            pass
        except BaseException as error:  # a sink's sys.exit() must not end the thread either
            self.is_gone |= isinstance(error, Gone)
            self._on_error(error, False)
        finally:
            self.silent_since = None
        return False

    def _call_for(self, content: Item | Command | Restart) -> SinkCall:
        if isinstance(content, Command):
            return SinkCall(partial(self._binding.command, content.method), None, self)
        if isinstance(content, Restart):
            return SinkCall(partial(self._binding.restart, content.context), None, self)
        return SinkCall(self._binding.write, content, self)

    def _settle(self, call: SinkCall) -> None:
        """Bring the counts up to date with the call."""
        assert self._queued is not None
        written, dropped, confirmations = self._seen
        self._seen = call.written, call.dropped, call.confirmations
        if call.confirmations != confirmations:
            self._note_success(self._queued)
            self.silent_since = self.silent_since and time.monotonic()
        if call.item is None:
            self.command_failed |= call.dropped > 0
        else:
            self._backlog.settle(self._queued, call.written - written, call.dropped - dropped)

    def _note_success(self, queued: Queued) -> None:
        if self._retries[queued.kind].failures:  # an outage may be over: older items must go first
            for each in self._retries.values():
                each.hurry()
        self._retries[queued.kind].note_success()
        self._advance(queued)

    def _advance(self, queued: Queued) -> None:
        self._progress[queued.kind] = queued.number, object()
