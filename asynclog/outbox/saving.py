"""Saves what a sink lacks as JSON Lines, and says how to deliver it later."""

import heapq
import itertools
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from operator import attrgetter
from pathlib import Path

from asynclog.core.batch import Item
from asynclog.core.locks import Flag, reentrant_lock
from asynclog.core.media import Media
from asynclog.outbox.backlog import Backlog
from asynclog.outbox.disk import Disk, append_privately
from asynclog.outbox.queued import DeferredCall, Queued, Restart, Segment, encode
from asynclog.runtime.terminal import command_line
from asynclog.sinks.binding import Binding
from asynclog.sinks.calls import count_values
from asynclog.sinks.jsonl_rows import can_encode, line
from asynclog.sinks.paths import without_passwords

_CHUNK_BYTES = 2**20

Append = Callable[[str, bytes], None]


class Saver:
    """Any thread may use it.

    Without `keeps_order`, the most valued kinds go first, in case room or time runs out.
    """

    def __init__(
        self, backlog: Backlog, disk: Disk, file_stem: str, binding: Binding, keeps_order: bool
    ) -> None:
        self._backlog = backlog
        self._disk = disk
        self._file_stem = file_stem
        self._binding = binding
        self._keeps_order = keeps_order
        self._lock = reentrant_lock()  # SIGTERM and the user may both be closing
        self._error: Exception | None = None  # why something could not be saved
        self._paths: list[str] = []
        self._copies: list[str] = []
        self._refused_path: str | None = None
        self._refused = 0

    def keep_refused(self, items: Sequence[Item]) -> None:
        """The sink has dropped these, perhaps through a bug that the user can mend."""
        if self._disk.max_bytes and (items := list(filter(can_encode, items))):
            with suppress(OSError):
                name = f"{self._file_stem}-refused.jsonl"
                self._refused_path = self._disk.add(name, partial(_encode, items))
                self._refused += sum(map(count_values, items))

    def save_copy(self, unconfirmed: Sequence[Item]) -> None:
        """Save these items and what is pending, while the sink goes on."""
        with self._lock:
            self._remove_copies()
            self._save(f"{self._file_stem}-copy.jsonl", self._copies, unconfirmed)

    def save(self) -> None:
        """Empty the backlog, which is closed. If this is interrupted, call it again."""
        with self._lock:
            if self._backlog.counts.pending:
                self._save(f"{self._file_stem}.jsonl", self._paths, ())
            self._remove_copies()

    def advice(self) -> str:
        """Return the text for the end of a warning. It is empty if nothing has been saved."""
        counts, sentences = self._backlog.counts, []
        if self._paths:
            command = self._command(self._paths)
            sentences.append(f"{counts.saved:,} values are saved; to deliver them, run{command}")
        elif self._copies:
            sentences.append(
                "A copy is saved; if the process ends before they are written, run"
                + self._command(self._copies)
            )
        if self._refused_path is not None:
            sentences.append(
                f"{self._refused:,} values that it refused are in {self._refused_path}, "
                "for `asynclog replay`"
            )
        if self._error is not None and counts.dropped > self._refused:
            sentences.append(f"Not all could be saved: {self._error}")
        return "\n".join(sentences)

    def _command(self, paths: list[str]) -> str:
        """On a line of its own, ready to be copied."""
        targets = [list(map(without_passwords, each)) for each in self._targets()] or [["TARGET"]]
        lines = (command_line(["asynclog", "replay", *paths, *each]) for each in targets)
        return "".join(f"\n    {line}" for line in dict.fromkeys(lines))

    def _targets(self) -> Iterator[list[str]]:
        outcome = self._binding.context.outcome
        for arguments in self._binding.replay_targets():
            # If its service has died, a run has no state that a replay could keep.
            is_needed = arguments[0].startswith("wandb:") and outcome in ("failed", "killed")
            yield [*arguments, "--outcome", str(outcome)] if is_needed else arguments

    def _save(self, name: str, paths: list[str], first: Sequence[Item]) -> None:
        """The sink may be failing because this very disk is full, so there is a second place."""
        path, given_up = os.path.join(self._disk.path, name), Flag()

        def append(path: str, data: bytes) -> None:
            self._disk.append(path, data)
            if given_up.is_set():  # the disk had hung, and this data has gone elsewhere
                if path not in paths:
                    os.remove(path)
                raise TimeoutError

        try:
            self._disk.run(partial(self._write, append, path, paths, first))
        except OSError as error:
            self._error = error
            given_up.set()
            with suppress(OSError):
                path = os.path.join(tempfile.gettempdir(), f"asynclog-{self._disk.name}-{name}")
                self._write(append_privately, path, paths, first)

    def _write(self, append: Append, path: str, paths: list[str], first: Sequence[Item]) -> None:
        for saved, data in self._chunks(first):
            if data:
                append(path, data)
                if path not in paths:
                    paths.append(path)
            for each in saved if paths is self._paths else ():  # a copy changes no count
                self._backlog.settle(each, saved=each.pending)
                if isinstance(each, Segment):
                    self._disk.remove(each.path)
                else:
                    self._backlog.finish(each)

    def _chunks(self, first: Sequence[Item]) -> Iterator[tuple[list[Queued | Segment], bytes]]:
        saved, chunk = [], bytearray()
        queues = [self._backlog.contents(kind) for kind in self._backlog.kinds_by_value()[::-1]]
        queues.insert(0, [Queued.of(-1, item) for item in first])
        in_order = heapq.merge(*queues, key=attrgetter("number"))
        for each in in_order if self._keeps_order else itertools.chain(*queues):
            try:
                data = self._to_bytes(each)
            except Exception as error:  # it must not cost what follows
                data, self._error = None, error
            if data is not None:
                saved.append(each)
                chunk += data
            if len(chunk) >= _CHUNK_BYTES:
                yield saved, bytes(chunk)
                saved, chunk = [], bytearray()
        yield saved, bytes(chunk)

    def _to_bytes(self, each: Queued | Segment) -> bytes | None:
        """None if it cannot be saved, or need not be."""
        if isinstance(each, Segment):
            return (
                Path(each.path).read_bytes() if each.pending and not self._disk.is_stuck else None
            )
        if isinstance(restart := each.content, Restart):
            step = restart.context.resume_step
            return None if step is None else line(step, restart.time, {}, resume=True).encode()
        if not each.pending:
            return None
        # The sinks beneath a wrapper may each have got to another row.
        item = each.call.rest if each.call and self._binding.is_wrapper else each.unwritten
        items: list[Item] | None = [item]
        if isinstance(item, Media) and isinstance(item.content, DeferredCall):
            items = item.content.to_items(item.time)
        return _encode(items) if items is not None and all(map(can_encode, items)) else None

    def _remove_copies(self) -> None:
        while self._copies:
            self._disk.remove(self._copies.pop())


def _encode(items: Iterable[Item]) -> bytes:
    return b"".join(map(encode, items))
