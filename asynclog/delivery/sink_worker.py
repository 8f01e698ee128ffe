"""All that a logger has for one sink: its backlog and its thread, and the warnings about them."""

import re
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TypedDict

from asynclog.core.batch import Batch, Item
from asynclog.core.flag import Flag
from asynclog.core.media import Config
from asynclog.core.tasks import Start
from asynclog.delivery.backlog import Backlog
from asynclog.delivery.courier import Courier
from asynclog.delivery.disk import Disk
from asynclog.delivery.rescue import Rescue
from asynclog.delivery.spill import Spill
from asynclog.errors import Gone, Rejected
from asynclog.runtime.diagnostics import Diagnostics
from asynclog.runtime.threads import BackgroundThread
from asynclog.sinks.binding import Binding
from asynclog.sinks.selection import Globs, globs_of, select
from asynclog.sinks.urls import without_passwords

HANG_S = 20.0  # a call into a sink that does nothing for this long gets a warning


class SinkStats(TypedDict):
    written: int
    pending: int
    dropped: int
    saved: int  # in a file, for `asynclog replay`
    incomplete: int  # points that lack some rank's share; they count as written too
    last_error: BaseException | None


class SinkWorker:
    """The worker calls `select`, `put`, `command`, `restart` and `watch`; any thread the rest."""

    def __init__(
        self,
        label: str,
        binding: Binding,
        backlog: Backlog,
        disk: Disk,
        diagnostics: Diagnostics,
        is_stand_in: bool,
    ) -> None:
        """`is_stand_in`: for a writer that the loop would have called itself. Its items keep their
        order, and a full backlog holds up the loop, as long as the sink is only slow."""
        self.label = label
        self.binding = binding
        self.sink = binding.target
        self.backlog = backlog
        self.thread = BackgroundThread(label)
        stem = re.sub(r"[^\w-]", "_", label)[-50:]
        self.rescue = Rescue(backlog, disk, stem, binding)
        self._spill = Spill(backlog, disk, stem, self._warn_of_lost_file)
        self.courier = Courier(
            binding, backlog, self._spill, self.rescue, self._report, is_stand_in
        )
        self._disk = disk
        self._diagnostics = diagnostics
        self._is_stand_in = is_stand_in
        self._only = globs_of(self.sink)
        self._was_offered_names = self._took_a_name = False
        self._last_error: BaseException | None = None
        self._has_hung = False

    @property
    def lost_something(self) -> bool:
        counts, courier = self.backlog.counts, self.courier
        is_left = self.backlog.closed and counts.pending
        has_failed = courier.command_failed or courier.is_gone
        return bool(counts.dropped or counts.saved or is_left or has_failed)

    @property
    def globs_in_use(self) -> Globs:
        """Those of its `only`, once one of them has matched."""
        return self._only if self._only and self._took_a_name else ()

    @property
    def may_drop(self) -> bool:
        """Whether a backlog that has no room drops its oldest items. If not, the loop waits."""
        return not self._waits_for_sink and (not self._diagnostics.strict or self.courier.is_gone)

    @property
    def is_down(self) -> bool:
        return self.courier.is_failing or self.courier.is_gone or self._is_hung()

    @property
    def _waits_for_sink(self) -> bool:
        return self._is_stand_in and not self.is_down

    def stats(self, incomplete: int) -> SinkStats:
        written, pending, dropped, saved = self.backlog.counts
        return SinkStats(
            written=written,
            pending=pending,
            dropped=dropped,
            saved=saved,
            incomplete=incomplete,
            last_error=self._last_error,
        )

    def select(self, items: Sequence[Item], is_selected: bool = False) -> list[Item]:
        """What the sink takes. `is_selected`: its `only` has been applied to them already."""
        only = None if is_selected else self._only
        return [part for item in items if (part := self._select(item, only)) is not None]

    def put(self, items: Sequence[Item]) -> None:
        if items:
            self.backlog.put(items)
            self._wake()
        if self.backlog.full and not self.backlog.closed and not self._waits_for_sink:
            self._make_room()

    def command(self, method: str, *arguments: object) -> Flag:
        """Call a method of the sink, if it has it, after all that was put so far."""
        done = self.backlog.put_command(method, arguments)
        self._wake()
        return done

    def restart(self, start: Start) -> None:
        binding = self.binding  # a sink beneath a wrapper may yet be opened with its context
        binding.context = replace(binding.context, resume_step=start.step, _totals=start.totals)
        self.command("restart", binding.context)

    def watch(self) -> bool:
        """Warn if the sink hangs. True if that may yet happen."""
        if self._is_hung() and not self._has_hung:
            self._has_hung = True
            self._diagnostics.warn(
                f"{self.label} has not answered for {HANG_S:g} s; its values are kept, "
                "and stats() has the counts"
            )
        is_busy = self.backlog.counts.pending > 0 or self.backlog.awaited
        return is_busy and not self._has_hung and not self.courier.is_gone

    def stop(self) -> None:
        """Give the sink no more items, and each command one last try. Then the thread ends."""
        if self._only and self._was_offered_names and not self._took_a_name:
            self._diagnostics.warn_once(
                (self.label, "only"),
                f"{self.label} got nothing, as no name that was logged matches "
                f"only={list(self._only)}",
            )
        self.backlog.closed = True
        self._wake()
        self.thread.stop()

    def _wake(self) -> None:
        self.thread.wake(partial(self.courier.work, self.thread.nap))

    def _is_hung(self) -> bool:
        since = self.courier.silent_since
        return since is not None and time.monotonic() - since > HANG_S

    def _select(self, item: Item, only: Globs | None) -> Item | None:
        if not isinstance(item, Batch) and not hasattr(self.sink, "write_media"):
            return None
        taken = select(item, only)
        if isinstance(item, Batch) or not isinstance(item.content, Config):
            self._was_offered_names = True
            self._took_a_name |= taken is not None
        return taken

    def _make_room(self) -> None:
        behind = f"{self.label} is {self.backlog.max_bytes:,} bytes behind"
        may_drop = self.may_drop
        by_age_alone = getattr(type(self.sink), "_drops_by_age", False)
        has_dropped = self._spill.move_to_disk(may_drop)
        has_dropped |= may_drop and self._spill.drop(by_age_alone)
        if has_dropped:
            error = self._spill.error
            self._diagnostics.warn_once(
                (self.label, "full"),
                behind
                + (f", and no more can go to disk ({error})" if error else "")
                + ", so its oldest values are being dropped"
                + ("" if by_age_alone else ", media first")
                + "; stats() counts them"
                + ("" if self._is_stand_in else ", and strict=True would wait instead"),
            )
        elif self._spill.has_spilled and self._last_error is None and not self._has_hung:
            self._diagnostics.warn_once(
                (self.label, "spill"), f"{behind}, so its backlog goes on in {self._disk.path}"
            )

    def _warn_of_lost_file(self, error: Exception) -> None:
        self._diagnostics.fail_once(
            (self.label, "lost file"),
            f"a part of {self.label}'s backlog is no longer on disk as it was ({error}), and is "
            "dropped; stats() counts it",
            error,
        )

    def _report(self, error: BaseException, outcome: str) -> None:
        self._last_error, text = error, "no text"
        with suppress(Exception):  # the error is the sink's, and its thread must go on
            text = without_passwords(str(error))
        self._diagnostics.fail_once(
            (self.label, "failed", isinstance(error, Rejected), isinstance(error, Gone)),
            f"{self.label} failed with {type(error).__name__}: {text}; {outcome}, "
            "and stats() has the counts".replace("\n; ", "\n"),  # after a command on its own line
            error,
        )
