"""Each sink has an outbox, which holds its items until they are written, refused or saved.

The worker puts items into the `backlog`, which spills to `disk` when its memory is full. The
`sender` takes them to the sink, and retries. At the end, `saving` writes what is left to a file.
A replay gives that file's items to a backlog and a sender of its own.
"""

import re
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TypedDict

from asynclog.core.batch import Item
from asynclog.core.locks import Flag
from asynclog.core.tasks import Start
from asynclog.errors import Gone, Rejected
from asynclog.outbox.backlog import Backlog, LostSegment
from asynclog.outbox.disk import Disk
from asynclog.outbox.queued import Restart
from asynclog.outbox.saving import Saver
from asynclog.outbox.sender import Sender
from asynclog.runtime.diagnostics import Diagnostics
from asynclog.sinks.binding import Binding
from asynclog.sinks.paths import without_passwords

HANG_S = 20.0  # a call into a sink that does nothing for this long gets a warning


class SinkStats(TypedDict):
    written: int
    pending: int
    dropped: int
    saved: int  # in a file, for `asynclog replay`
    incomplete: int  # points that lack some rank's share; they count as written too
    last_error: BaseException | None


class Outbox:
    """The worker calls `put`, `command`, `restart` and `warn_if_hung`, and any thread the rest."""

    def __init__(
        self,
        label: str,
        binding: Binding,
        max_bytes: int,
        disk: Disk,
        diagnostics: Diagnostics,
        is_proxy: bool,
    ) -> None:
        """`is_proxy`: the sink is a writer that the loop would have called itself. Its items keep
        their order, and a full backlog holds up the loop, as long as the sink is only slow."""
        self.label = label
        self.binding = binding
        file_stem = re.sub(r"[^\w-]", "_", label)[-50:]
        self.backlog = Backlog(max_bytes, disk, file_stem)
        self._saver = Saver(self.backlog, disk, file_stem, binding, keeps_order=is_proxy)
        self.sender = Sender(
            label,
            binding,
            self.backlog,
            on_error=self._report,
            on_refused=self._saver.keep_refused,
            keeps_order=is_proxy,
        )
        self.disk = disk
        self._diagnostics = diagnostics
        self._is_proxy = is_proxy
        self._last_error: BaseException | None = None
        self._has_hung = False

    @property
    def lost_something(self) -> bool:
        counts, sender = self.backlog.counts, self.sender
        is_left = self.backlog.closed and counts.pending
        has_failed = sender.command_failed or sender.is_gone
        return bool(counts.dropped or counts.saved or is_left or has_failed)

    @property
    def may_drop(self) -> bool:
        """Whether a backlog that has no room drops its oldest items. If not, the loop waits."""
        return not self._waits_for_sink and (not self._diagnostics.strict or self.sender.is_gone)

    @property
    def is_down(self) -> bool:
        return self.sender.is_failing or self.sender.is_gone or self._is_hung()

    @property
    def _waits_for_sink(self) -> bool:
        return self._is_proxy and not self.is_down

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

    def put(self, items: Sequence[Item]) -> None:
        if items:
            self.backlog.put(items)
            self.sender.wake()
        if self.backlog.full and not self.backlog.closed and not self._waits_for_sink:
            self._make_room()

    def command(self, method: str) -> Flag:
        """Call a method of the sink, if it has it, after all that was put so far."""
        done = self.backlog.put_command(method)
        self.sender.wake()
        return done

    def restart(self, start: Start) -> None:
        binding = self.binding  # a sink beneath a wrapper may yet be opened with its context
        binding.context = replace(binding.context, resume_step=start.step, _totals=start.totals)
        self.backlog.put_restart(Restart(binding.context, time.time()))
        self.sender.wake()

    def warn_if_hung(self) -> bool:
        """Warn if the sink hangs. True if that may yet happen."""
        if self._is_hung() and not self._has_hung:
            self._has_hung = True
            self._diagnostics.warn(
                f"{self.label} has not answered for {HANG_S:g} s; its values are kept, "
                "and stats() has the counts"
            )
        is_busy = self.backlog.counts.pending > 0 or self.backlog.awaited
        return is_busy and not self._has_hung and not self.sender.is_gone

    def save(self) -> None:
        """Once the sender has stopped: save all that the sink lacks, or count it as dropped."""
        self.sender.take_back()
        self._saver.save()
        self.backlog.drop_all()

    def save_copy(self) -> None:
        """For when the process may end at any moment, or may go on."""
        # If the sink is gone, these are in the backlog again.
        self._saver.save_copy(() if self.sender.is_gone else self.binding.unconfirmed() or ())
        self._diagnostics.warn(self.with_advice(self.describe_pending()).rstrip())

    def describe_pending(self) -> str:
        if advice := self.binding.upload_advice:
            return f"{self.label} is still uploading: {advice}"
        error = f" (last error: {self._last_error!r})" if self._last_error else ""
        count = self.backlog.counts.pending
        return f"{self.label} has {count:,} values unwritten{without_passwords(error)}"

    def with_advice(self, fact: str) -> str:
        advice = self._saver.advice()
        return f"{fact}. {advice}\n" if advice else fact

    def warn_if_lacking(self) -> None:
        """Call this after `save`."""
        _, _, dropped, saved = self.backlog.counts
        if dropped or saved:
            which = f"{dropped:,} of which" if saved else "which"
            fact = f"{self.label} lacks {dropped + saved:,} values"
            fact += f", {which} were dropped" if dropped else ""
            self._diagnostics.warn_once((self.label, "lacks"), self.with_advice(fact).rstrip())

    def _is_hung(self) -> bool:
        since = self.sender.silent_since
        return since is not None and time.monotonic() - since > HANG_S

    def _make_room(self) -> None:
        backlog, may_drop = self.backlog, self.may_drop
        behind = f"{self.label} is {backlog.max_bytes:,} bytes behind"
        dropped = backlog.spill(may_drop)
        if may_drop:
            dropped += sum(map(backlog.drop_to_fit, backlog.kinds_by_value()))
        if dropped:
            error = backlog.disk_error
            self._diagnostics.warn_once(
                (self.label, "full"),
                behind
                + (f", and no more can go to disk ({error})" if error else "")
                + ", so its oldest values are being dropped"
                + ("" if self._is_proxy else ", media first")
                + "; stats() counts them"
                + ("" if self._is_proxy else ", and strict=True would wait instead"),
            )
        elif backlog.spilled_bytes and self._last_error is None and not self._has_hung:
            self._diagnostics.warn_once(
                (self.label, "spill"), f"{behind}, so its backlog goes on in {self.disk.path}"
            )

    def _report(self, error: BaseException, is_dropped: bool) -> None:
        if isinstance(error, LostSegment):
            self._diagnostics.fail_once(
                (self.label, "lost file"),
                f"a part of {self.label}'s backlog is no longer on disk as it was ({error}), and "
                "is dropped; stats() counts it",
                error,
            )
            return
        self._last_error, text = error, "no text"
        with suppress(Exception):  # the error is the sink's, and its thread must go on
            text = without_passwords(str(error))
        if isinstance(error, Gone):
            outcome = "what it lacks is kept for `asynclog replay`"
        else:
            outcome = (
                "what it fails on is dropped" if is_dropped else "its values are kept and retried"
            )
        self._diagnostics.fail_once(
            (self.label, "failed", isinstance(error, Rejected), isinstance(error, Gone)),
            f"{self.label} failed with {type(error).__name__}: {text}; {outcome}, "
            "and stats() has the counts".replace("\n; ", "\n"),  # after a command on its own line
            error,
        )


def make_outboxes(
    bindings: Sequence[Binding],
    backlog_bytes: int,
    spill_dir: str,
    spill_bytes: int,
    diagnostics: Diagnostics,
    is_proxy: bool,
) -> list[Outbox]:
    """The outboxes share one disk. A label is the sink's class, with a number if that repeats."""
    if not bindings:  # the disk's thread would have nothing to do
        return []
    disk, seen, outboxes = Disk(spill_dir, spill_bytes), Counter[str](), []
    for binding in bindings:
        seen[kind := type(binding.target).__name__] += 1
        label = kind if seen[kind] == 1 else f"{kind}-{seen[kind]}"
        outboxes.append(Outbox(label, binding, backlog_bytes, disk, diagnostics, is_proxy))
    return outboxes
