"""Gives a saved log's items to one sink, and knows exactly how far that got.

The file is the real backlog, so the sender gets one item at a time. It makes the calls on its own
thread, so that Ctrl-C stops them between two writes, and a sink that hangs can be left.
"""

import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

from asynclog.core.batch import Batch, Item
from asynclog.core.locks import Flag
from asynclog.core.media import Config
from asynclog.errors import Gone
from asynclog.limits import STALL_S
from asynclog.outbox.backlog import Backlog
from asynclog.outbox.disk import Disk
from asynclog.outbox.queued import Kind, kind_of
from asynclog.outbox.sender import Retries, Sender
from asynclog.sinks.binding import Binding
from asynclog.sinks.calls import count_values
from asynclog.sinks.outages import Cause, asked_wait, cause_of
from asynclog.sinks.paths import without_passwords

_POLL_S = 0.1
_HUNG_S = 2 * STALL_S  # in one call of the sink's

# The parts of `skip`. Media count apart, so that a failing artifact store holds no scalar back.
VALUES, MEDIA = 0, 1


class Hung(TimeoutError):
    """The sink's thread is stuck in a call."""


class Progress(NamedTuple):
    """Of one part, whose items go in order. So the sum says where a later replay goes on."""

    skipped: int
    written: int
    refused: int
    has_stopped: bool

    @property
    def position(self) -> int:
        return self.skipped + self.written + self.refused


class Sending:
    """The user's thread owns this."""

    def __init__(self, binding: Binding, skip: tuple[int, int]) -> None:
        self.is_unsure = False  # more may have arrived than is counted
        self._binding = binding
        self._skip = skip
        self._disk = Disk("", 0)
        self._backlog = Backlog(0, self._disk, "")
        self._sender = Sender(
            "replay", binding, self._backlog, on_error=self._note_error, patience_s=STALL_S
        )
        self._last_error: BaseException | None = None  # the sender sets these two
        self._refusal: BaseException | None = None
        self._cannot_tell = False  # what the sink has stored

    @property
    def error(self) -> BaseException | None:
        """Why something has not been delivered."""
        has_given_up = self._sender.command_failed or self._sender.is_gone
        if has_given_up or self._backlog.counts.pending:
            return self._last_error
        return self._refusal

    def progress(self, part: int) -> Progress:
        counts = [x for kind, x in self._backlog.counts_by_kind.items() if _part_of(kind) == part]
        written = 0 if self._cannot_tell else sum(each.written for each in counts)
        has_stopped = self._cannot_tell or any(each.pending for each in counts)
        # Refused values may be among those that were lost after all, so they are sent again too.
        refused = 0 if self.is_unsure and has_stopped else sum(each.dropped for each in counts)
        return Progress(self._skip[part], written, refused, has_stopped)

    def open(self) -> None:
        """On this thread, as a logger does it."""
        retries = Retries()
        while True:
            try:
                return self._binding.open()
            except Exception as error:
                retries.note_failure(error, cause := cause_of(error))
                if cause is not Cause.OUTAGE or retries.failing_s >= STALL_S:
                    raise
                self._note_error(error, False)
            time.sleep(max(retries.due_at() - time.monotonic(), 0))

    def send(self, items: Iterable[Item], while_waiting: Callable[[], object]) -> None:
        to_skip = list(self._skip)
        for item in items:
            part, size = _part_of(kind_of(item)), count_values(item)
            skipped = min(to_skip[part], size)
            to_skip[part] -= skipped
            if skipped < size and not self.progress(part).has_stopped:
                self._backlog.put([item.slice(skipped) if isinstance(item, Batch) else item])
                self.wait(self._sender.when_idle(), while_waiting)
            if self._sender.is_gone or self.progress(VALUES).has_stopped:
                self.cancel()
                return

    def command(self, method: str) -> Flag:
        done = self._backlog.put_command(method)
        self._sender.wake()
        return done

    def wait(self, done: Flag, while_waiting: Callable[[], object]) -> None:
        """A library's last upload takes as long as it takes. Any other call may raise Hung."""
        uploading_at = 0.0
        while not done.wait(_POLL_S):
            while_waiting()
            now, since = time.monotonic(), self._sender.silent_since
            uploading_at = now if self._binding.upload_advice else uploading_at
            if since is not None and now - max(since, uploading_at) > _HUNG_S:
                raise Hung(f"the target did not answer for {_HUNG_S:g} s")
        while_waiting()

    def cancel(self) -> None:
        """What remains of a batch is left, and each further command gets one try."""
        self._backlog.closed = True

    def finish(self, is_closed: bool) -> None:
        """Count only what is sure to be stored. A sink that cannot tell has to get it all again."""
        self._sender.stop()
        self._disk.close()
        unconfirmed = self._binding.unconfirmed()
        if not is_closed or self._sender.command_failed or (self._sender.is_gone and unconfirmed):
            self.is_unsure, self._cannot_tell = True, unconfirmed is None
            self._sender.take_back()

    def _note_error(self, error: BaseException, is_dropped: bool) -> None:
        if not isinstance(self._last_error, Gone):
            self._last_error = error
        if is_dropped:
            self._refusal = self._refusal or error
        elif not isinstance(error, Gone):
            asked_s = asked_wait(error)
            plan = f"in {asked_s:.0f} s, as it asks" if asked_s else f"for up to {STALL_S:g} s"
            self._binding.context.warn_once(
                ("replay outage", asked_s > 0),
                f"the target failed with {type(error).__name__}: {without_passwords(str(error))}; "
                f"trying again {plan}",
            )


def _part_of(kind: Kind) -> int:
    return VALUES if kind in (Batch, Config) else MEDIA
