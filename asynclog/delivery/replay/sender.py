"""Giving a saved log to one sink, and knowing exactly how far that got.

Nothing is queued, as the file is the backlog. The calls are made on a thread of their own, so that
Ctrl-C stops them between two writes, and a sink that hangs can be left.
"""

import math
import time
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

from asynclog.core.batch import Batch, Item
from asynclog.core.flag import Flag
from asynclog.core.media import Config, Image
from asynclog.delivery.opening import call_target
from asynclog.delivery.retries import Cause, Retries, diagnose
from asynclog.errors import Gone
from asynclog.limits import STALL_S
from asynclog.sinks import Jsonl
from asynclog.sinks.binding import Binding
from asynclog.sinks.calls import Cancelled, SinkCall, call_once, count_values
from asynclog.sinks.outages import asked_wait
from asynclog.sinks.selection import globs_of, select
from asynclog.sinks.urls import without_passwords


@dataclass
class Lane:
    """Items that go in order, so that one number says how many are done."""

    skipped: int  # by an earlier replay
    seen: int = 0
    written: int = 0
    refused: int = 0
    has_stopped: bool = False

    @property
    def position(self) -> int:
        return self.skipped + self.written + self.refused

    def take_back(self, count: int) -> None:
        """Its last values were lost after all. Those refused may be among them, so they go too."""
        if count:
            self.written, self.refused = max(self.written - count, 0), 0


class Sender:
    """Another thread may read the attributes, and call `stop`."""

    def __init__(self, binding: Binding, skip: tuple[int, int]) -> None:
        # Media has its own lane, so that an unusable artifact store keeps no scalar back.
        self.values, self.media = Lane(skip[0]), Lane(skip[1])
        self.left_out = 0  # by the sink's `only`, or of a kind that it does not take
        self.error: BaseException | None = None  # why something was not delivered
        self.is_unsure = False  # more may have arrived than is counted
        self.active_at = math.inf  # when the present call into the sink began, or last got on
        self._binding = binding
        self._stopping = Flag()
        self._retries = Retries()
        self._lane: Lane | None = None  # of the call that is being made
        self._counted = 0, 0, 0
        self._progress_at = 0.0
        self._lost: list[Item] = []

    @property
    def is_complete(self) -> bool:
        return self.error is None and not self._stopping.is_set()

    def stop(self) -> None:
        """What remains of a batch is left, and each further call gets one try."""
        self._stopping.set()

    def open(self) -> None:
        """On the user's thread, as a logger does it."""
        self._progress_at = time.monotonic()
        while True:
            try:
                call_target(self._binding, "open", self._binding.context)
                break
            except Exception as error:
                self._retries.note_failure(error)
                if diagnose(error) is not Cause.OUTAGE or not self._wait_to_retry(error):
                    raise
        self._binding.is_open = True

    def send(self, items: Iterable[Item]) -> None:
        for item in items:
            if self._stopping.is_set():
                return
            taken = select(item, globs_of(self._binding.target)) if self._takes(item) else None
            self.left_out += count_values(item) - (0 if taken is None else count_values(taken))
            if taken is not None:
                self._send(taken)

    def command(self, method: str) -> None:
        """`flush` or `close`. If it fails, what the sink was holding is no longer counted."""
        call = SinkCall(partial(self._run_command, method), None, self)
        if not self._finish(call, None) or call.dropped:
            self.doubt()

    def doubt(self) -> None:
        """Count only what is sure to be stored. A sink that cannot tell has to get it all again."""
        if self.is_unsure:
            return
        self.is_unsure = True
        sinks = self._binding.sinks
        knowing = [sink._unconfirmed for sink in sinks if hasattr(sink, "_unconfirmed")]
        lost = self._lost or [item for unconfirmed in knowing for item in unconfirmed()]
        for lane in self.values, self.media:
            count = sum(count_values(item) for item in lost if self._lane_of(item) is lane)
            lane.take_back(count if lost or knowing else lane.written)

    def note_progress(self, call: SinkCall) -> None:
        self._count(call)
        if self._stopping.is_set() and call.pending and call.item is not None:
            raise Cancelled

    def note_refused(self, item: Item) -> None:
        """It is still in the file."""

    def gives_up_on(self, error: BaseException) -> bool:
        if isinstance(error, Cancelled | Gone):
            return False
        if is_hopeless := self._retries.note_failure(error):
            self.error = self.error or error
        return is_hopeless

    def _takes(self, item: Item) -> bool:
        target = self._binding.target
        return isinstance(item, Batch) or (
            hasattr(target, "write_media")
            and not (isinstance(target, Jsonl) and isinstance(item.content, Image))
        )

    def _lane_of(self, item: Item) -> Lane:
        is_media = not isinstance(item, Batch) and not isinstance(item.content, Config)
        return self.media if is_media else self.values

    def _send(self, item: Item) -> None:
        lane = self._lane_of(item)
        done = max(lane.skipped - lane.seen, 0)
        lane.seen += count_values(item)
        if lane.has_stopped or done >= count_values(item):
            return
        if isinstance(item, Batch):
            call = SinkCall(self._binding.target.write, item._slice(done), self)
        else:
            call = SinkCall(getattr(self._binding.target, "write_media"), item, self)  # noqa: B009
        if not self._finish(call, lane):
            lane.has_stopped = True
            if lane is self.values or isinstance(self.error, Gone):
                self.stop()

    def _run_command(self, method: str) -> None:
        for sink in self._binding.to_command:
            if hasattr(sink, method):
                call_once(getattr(sink, method))

    def _finish(self, call: SinkCall, lane: Lane | None) -> bool:
        """Try until all is written or refused. False if it comes to giving up."""
        self._lane, self._counted, self._progress_at = lane, (0, 0, 0), time.monotonic()
        while True:
            self.active_at = time.monotonic()
            try:
                self._binding.run(call.attempt)
            except Cancelled:
                return False
            except BaseException as error:
                self._count(call)
                if isinstance(error, Gone) or not self._wait_to_retry(error):
                    self._give_up(error)
                    return False
            else:
                self._count(call)
                self._retries.note_success()
                return True
            finally:
                self.active_at = math.inf

    def _give_up(self, error: BaseException) -> None:
        if not isinstance(self.error, Gone):
            self.error = error
        if isinstance(error, Gone) and error.unconfirmed:
            self._lost = list(error.unconfirmed)
            self.doubt()

    def _wait_to_retry(self, error: BaseException) -> bool:
        if self._stopping.is_set() or time.monotonic() - self._progress_at >= STALL_S:
            return False
        asked_s = asked_wait(error)
        plan = f"in {asked_s:.0f} s, as it asks" if asked_s else f"for up to {STALL_S:g} s"
        self._binding.context.warn_once(
            ("replay outage", asked_s > 0),
            f"the target failed with {type(error).__name__}: {without_passwords(str(error))}; "
            f"trying again {plan}",
        )
        self.active_at = math.inf  # a long wait is no hang
        pause_s = min(self._retries.pause(is_awaited=False), STALL_S / 10)
        return not self._stopping.wait(max(pause_s, asked_s))

    def _count(self, call: SinkCall) -> None:
        written, dropped, confirmations = self._counted
        self._counted = call.written, call.dropped, call.confirmations
        if call.confirmations != confirmations:
            self._retries.note_success()
        if (call.dropped, call.confirmations) != (dropped, confirmations):
            self.active_at = self._progress_at = time.monotonic()
        if self._lane is not None:
            self._lane.written += call.written - written
            self._lane.refused += call.dropped - dropped
