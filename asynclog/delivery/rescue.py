"""Saving what a sink lacks as JSON Lines, and saying how to deliver it later."""

import heapq
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any

from asynclog.core.batch import Item
from asynclog.core.flag import Flag
from asynclog.core.locks import reentrant_lock
from asynclog.delivery.backlog import Backlog, Piece
from asynclog.delivery.disk import Disk, append_privately
from asynclog.delivery.parcels import Parcel, Segment, encode
from asynclog.runtime.shell import command_line
from asynclog.sinks.binding import Binding
from asynclog.sinks.calls import count_values
from asynclog.sinks.jsonl_rows import can_encode
from asynclog.sinks.urls import without_passwords

_CHUNK_BYTES = 2**20

Append = Callable[[str, bytes], None]


class Rescue:
    """Any thread may use it. The most valued kinds are saved first, in case room or time runs out.

    A sink of ours may have `_replay_arguments()`, which gives the target for `asynclog replay`, and
    `_unconfirmed()`, which gives items that it has taken but not stored. Neither may block. One
    whose items are in a form of its own has `_translator()`. That gives a function which takes
    them in order, and gives the items to save in the place of each, or None if there are none.
    """

    def __init__(self, backlog: Backlog, disk: Disk, stem: str, binding: Binding) -> None:
        self.error: Exception | None = None  # why something could not be saved
        self._backlog = backlog
        self._disk = disk
        self._stem = stem
        self._binding = binding
        self._lock = reentrant_lock()  # SIGTERM and the user may both be closing
        self._paths: list[str] = []
        self._copies: list[str] = []
        self._refused_path: str | None = None
        self._refused = 0
        self._has_taken_back = False

    def keep_refused(self, items: Sequence[Item]) -> None:
        """The sink has dropped these, perhaps through a bug that the user can mend."""
        if self._disk.max_bytes and (items := list(filter(can_encode, items))):
            with suppress(OSError):
                name = f"{self._stem}-refused.jsonl"
                self._refused_path = self._disk.add(name, partial(_encode, items))
                self._refused += sum(map(count_values, items))

    def save_copy(self) -> None:
        """Of what is pending, while the sink goes on."""
        with self._lock:
            self._remove_copies()
            self._save(f"{self._stem}-copy.jsonl", self._copies, is_final=False)

    def save(self) -> None:
        """Empty the backlog, which is closed. If this is interrupted, call it again."""
        with self._lock:
            if not self._has_taken_back:
                self._has_taken_back = True
                self._backlog.put_back(self._unconfirmed())
            if self._backlog.counts.pending:
                self._save(f"{self._stem}.jsonl", self._paths, is_final=True)
            self._remove_copies()

    def advice(self) -> str:
        """For the end of a warning. Empty if nothing has been saved."""
        sentences = []
        if self._paths:
            count = self._backlog.counts.saved
            sentences.append(
                f"{count:,} values are saved; to deliver them, run{self._command(self._paths)}"
            )
        elif self._copies:
            sentences.append(
                "A copy is saved; if the process ends before they are written, run"
                + self._command(self._copies)
            )
        if self._refused_path is not None:
            sentences.append(
                f"{self._refused:,} values that it refused are in {self._refused_path}"
            )
        if self.error is not None and self._backlog.counts.dropped > self._refused:
            sentences.append(f"Not all could be saved: {self.error}")
        return "\n".join(sentences)

    def _command(self, paths: list[str]) -> str:
        """On a line of its own, ready to be copied."""
        targets = [list(map(without_passwords, each)) for each in self._targets()] or [["TARGET"]]
        lines = (command_line(["asynclog", "replay", *paths, *each]) for each in targets)
        return "".join(f"\n    {line}" for line in dict.fromkeys(lines))

    def _targets(self) -> Iterator[list[str]]:
        outcome = self._binding.context.outcome
        for arguments in filter(None, self._ask_sinks("_replay_arguments")):
            # If its service has died, a run has no state that a replay could keep.
            is_needed = arguments[0].startswith("wandb:") and outcome in ("failed", "killed")
            yield [*arguments, "--outcome", str(outcome)] if is_needed else arguments

    def _unconfirmed(self) -> list[Item]:
        return [item for items in self._ask_sinks("_unconfirmed") for item in items]

    def _ask_sinks(self, method: str) -> list[Any]:
        """Those of its class only: a wrapper may forward attributes to a sink that is asked too."""
        sinks = {id(sink): sink for sink in self._binding.sinks}.values()
        return [self._binding.run(getattr(s, method)) for s in sinks if hasattr(type(s), method)]

    def _save(self, name: str, paths: list[str], is_final: bool) -> None:
        """The sink may be failing because this very disk is full, so there is a second place."""
        path, given_up = os.path.join(self._disk.path, name), Flag()

        def append(path: str, data: bytes) -> None:
            self._disk.append(path, data)
            if given_up.is_set():  # the disk had hung, and this data has gone elsewhere
                if path not in paths:
                    os.remove(path)
                raise TimeoutError

        try:
            self._disk.run(partial(self._write, append, path, paths, is_final))
        except OSError as error:
            self.error = error
            given_up.set()
            with suppress(OSError):
                path = os.path.join(tempfile.gettempdir(), f"asynclog-{self._disk.name}-{name}")
                self._write(append_privately, path, paths, is_final)

    def _write(self, append: Append, path: str, paths: list[str], is_final: bool) -> None:
        for pieces, data in self._chunks(is_final):
            if data:
                append(path, data)
                if path not in paths:
                    paths.append(path)
            for piece in pieces if is_final else ():
                self._backlog.settle(piece, saved=piece.pending)
                if isinstance(piece, Segment):
                    self._disk.remove(piece.path)

    def _chunks(self, is_final: bool) -> Iterator[tuple[list[Piece], bytes]]:
        pieces: list[Piece] = []
        chunk = bytearray()
        for piece, data in self._encoded(is_final):
            pieces.append(piece)
            chunk += data
            if len(chunk) >= _CHUNK_BYTES:
                yield pieces, bytes(chunk)
                pieces, chunk = [], bytearray()
        yield pieces, bytes(chunk)

    def _encoded(self, is_final: bool) -> Iterator[tuple[Piece, bytes]]:
        lanes = [self._backlog.pieces(kind) for kind in self._backlog.kinds_by_value()[::-1]]
        if not is_final:
            lanes.insert(0, [Parcel.of(-1, item) for item in self._unconfirmed()])
        target: Any = self._binding.target
        translate = target._translator() if hasattr(target, "_translator") else None
        is_wrapper = any(sink is not target for sink in self._binding.sinks)
        needs_order = translate or any("--native-step" in each for each in self._targets())
        for piece in heapq.merge(*lanes, key=attrgetter("serial") if needs_order else lambda _: 0):
            if isinstance(piece, Parcel):
                # The sinks beneath a wrapper may each have got to another row.
                item = piece.call.rest if is_wrapper and piece.call else piece.unwritten
                try:
                    items = [item] if translate is None else translate(item)
                except Exception as error:  # it must not cost what follows
                    items, self.error = None, error
                if piece.pending and items is not None and all(map(can_encode, items)):
                    yield piece, _encode(items)
            elif not self._disk.is_stuck:
                try:
                    yield piece, Path(piece.path).read_bytes()
                except OSError as error:
                    self.error = error

    def _remove_copies(self) -> None:
        while self._copies:
            self._disk.remove(self._copies.pop())


def _encode(items: Iterable[Item]) -> bytes:
    return b"".join(map(encode, items))
