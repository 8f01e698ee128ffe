"""What a sink's thread does: it takes the backlog to the sink, and decides what a failure means.

An outage is retried for as long as it takes, while other kinds of item go on. Data that the sink
rejects, or that keeps setting off a bug in it, is dropped, counted and reported.
"""

import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial

from asynclog.core.batch import Batch, Item
from asynclog.delivery.backlog import Backlog
from asynclog.delivery.parcels import Command, Kind, Parcel, size_of
from asynclog.delivery.rescue import Rescue
from asynclog.delivery.retries import Retries
from asynclog.delivery.spill import Spill
from asynclog.errors import Gone
from asynclog.sinks.binding import Binding
from asynclog.sinks.calls import Cancelled, SinkCall, call_once, run_to_end

_SUSPECT_BYTES = 2**20  # at least. What a probe has tried stays in memory
# Of the pause between tries. If an outage ends during a probe, one item arrives ahead of its turn.
_PROBING_SHARE = 0.02


class Courier:
    """For the sink's thread. Any thread may read the attributes, and call `progress`."""

    def __init__(
        self,
        binding: Binding,
        backlog: Backlog,
        spill: Spill,
        rescue: Rescue,
        report: Callable[[BaseException, str], None],
        keeps_order: bool,
    ) -> None:
        """`keeps_order`: nothing overtakes an item that fails."""
        self.silent_since: float | None = None  # None unless a call into the sink is under way
        self.is_failing = False
        self.is_gone = False
        self.command_failed = False
        self._binding = binding
        self._backlog = backlog
        self._spill = spill
        self._rescue = rescue
        self._report = report
        self._keeps_order = keeps_order
        self._retries: defaultdict[Kind, Retries] = defaultdict(Retries)
        self._progress: dict[Kind, tuple[int, object]] = {}  # the latest: a serial, and a new token
        self._refused: list[Item] = []
        self._parcel: Parcel | None = None  # the one that is being tried
        self._seen = 0, 0, 0  # its call's counts, when they were last looked at

    def progress(self, last_serial: int) -> object:
        """Changes whenever something gets done about the parcels up to this one."""
        return [token for serial, token in self._progress.copy().values() if serial <= last_serial]

    def work(self, nap: Callable[[float], None]) -> None:
        """Until nothing is left."""
        while kinds := self._kinds_to_serve():
            now, is_awaited = time.monotonic(), self._backlog.awaited
            waits = [self._retries[kind].due_at(is_awaited) - now for kind in kinds]
            if min(waits) > 0 and not self._takes_no_items:
                nap(min(waits))
            else:
                self._serve(next((k for k, s in zip(kinds, waits, strict=True) if s <= 0), Command))

    def note_progress(self, call: SinkCall) -> None:
        self._settle(call)
        if self._backlog.closed and call.pending and call.item is not None:
            raise Cancelled

    def note_refused(self, item: Item) -> None:
        self._refused.append(item)

    def gives_up_on(self, error: BaseException) -> bool:
        assert self._parcel is not None
        if isinstance(error, Cancelled | Gone):
            return False
        retries = self._retries[self._parcel.kind]
        if hopeless := retries.note_failure(error):
            self._report(error, "what it fails on is dropped")
            self._advance(self._parcel)
        return hopeless

    @property
    def _takes_no_items(self) -> bool:
        """Commands then get one try each, and do not wait for the items before them."""
        return self.is_gone or self._backlog.closed

    def _kinds_to_serve(self) -> list[Kind]:
        """The oldest, and any behind it for as long as those ahead keep failing."""
        if self._takes_no_items:
            return [Command] if self._backlog.awaited else []
        kinds: list[Kind] = []
        for kind in self._backlog.kinds_by_age():
            if kind is not Command or not kinds:
                kinds.append(kind)
                if self._keeps_order or not self._retries[kind].may_be_overtaken:
                    break
        return kinds

    def _serve(self, kind: Kind) -> None:
        retries = self._retries[kind]
        try:
            parcel = self._spill.take(kind)
            if parcel is not None and not self._attempt(parcel) and retries.wants_probe:
                self._probe(parcel, retries)
        except OSError as error:  # from our own disk
            retries.note_failure(error)
            self._report(error, "its values are kept and retried")
        self.is_failing = any(each.failures for each in self._retries.values())

    def _probe(self, first: Parcel, retries: Retries) -> None:
        """Try later items. If the sink takes one, the fault lies with those that it fails on."""
        assert first.call is not None
        kind, by_rows = first.kind, first.call.can_be_split
        is_built_in = kind is Batch and first.call.failed_beneath  # it rejects bad rows by itself
        if self._keeps_order or kind is Command or is_built_in:
            return
        until = time.monotonic() + _PROBING_SHARE * retries.pause(self._backlog.awaited)
        if by_rows:
            self._backlog.split(first)
        room = max(self._backlog.max_bytes // 128, _SUSPECT_BYTES)
        while retries.suspect_bytes < room and not self._takes_no_items:
            index = retries.suspects + 1
            if (later := self._spill.take(kind, index)) is None:
                return
            if by_rows:
                self._backlog.split(later)
            if self._attempt(later):
                assert later.call is not None
                retries.blamed = 0 if later.call.dropped else index
                return
            retries.suspects = index
            retries.suspect_bytes += size_of(later.item)
            if time.monotonic() > until or not retries.wants_probe:
                return

    def _attempt(self, parcel: Parcel) -> bool:
        """Whether the sink is done with it. If not, it stays in the backlog."""
        call = parcel.call = parcel.call or self._call_for(parcel.content)
        self._parcel, self._seen = parcel, (call.written, call.dropped, call.confirmations)
        is_over, lost = self._call(call)
        if not is_over and parcel.kind is Command and self._takes_no_items:
            is_over = True
            call.drop_rest()
        self._settle(call)
        if lost:
            self._backlog.put_back(lost)
        if self._refused:
            self._rescue.keep_refused(self._refused)
        self._parcel, self._refused = None, []
        if is_over:
            if not call.dropped:
                self._note_success(parcel.kind)
            self._advance(parcel)
            self._backlog.finish(parcel)
        return is_over

    def _call(self, call: SinkCall) -> tuple[bool, list[Item]]:
        """Whether the call is over, and any earlier items that the sink says it has lost."""
        self.silent_since = time.monotonic()
        try:
            self._binding.run(call.attempt)
            return True, []
        except Cancelled:
            pass
        except Gone as error:
            self.is_gone = True
            self._report(error, "what it lacks is kept for `asynclog replay`")
            return False, list(error.unconfirmed)
        except BaseException as error:  # a sink's sys.exit() must not end the thread either
            self._report(error, "its values are kept and retried")
        finally:
            self.silent_since = None
        return False, []

    def _call_for(self, content: Item | Command) -> SinkCall:
        if isinstance(content, Command):
            return SinkCall(partial(self._run_command, content), None, self)
        method = "write" if isinstance(content, Batch) else "write_media"
        return SinkCall(lambda item: getattr(self._binding.target, method)(item), content, self)

    def _run_command(self, command: Command) -> None:
        if command.method == "restart":  # a wrapper need not pass it on
            for sink in self._binding.sinks:
                if callable(restart := getattr(sink, "restart", None)):
                    run_to_end(restart(*command.arguments))
            return
        for sink in self._binding.to_command:
            if hasattr(sink, command.method):
                call_once(getattr(sink, command.method))

    def _settle(self, call: SinkCall) -> None:
        """Bring the counts up to date with the call."""
        assert self._parcel is not None
        written, dropped, confirmations = self._seen
        self._seen = call.written, call.dropped, call.confirmations
        if call.confirmations != confirmations:
            self._note_success(self._parcel.kind)
            self._advance(self._parcel)
            self.silent_since = self.silent_since and time.monotonic()
        if call.item is None:
            self.command_failed |= call.dropped > 0
        else:
            self._backlog.settle(self._parcel, call.written - written, call.dropped - dropped)

    def _advance(self, parcel: Parcel) -> None:
        self._progress[parcel.kind] = parcel.serial, object()

    def _note_success(self, kind: Kind) -> None:
        if self._retries[kind].failures:  # an outage may be over, and older items must go first
            for each in self._retries.values():
                each.hurry()
        self._retries[kind].note_success()
