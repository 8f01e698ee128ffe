"""Reading a run's `.wandb` file, to which its service writes all that it is sent.

That is the only way to learn the `define_metric` calls that were made before a logger came, and
which rows have outlived the service. The file is a LevelDB log: blocks of 32 KiB, with records cut
into pieces that each lie within a block.
"""

import os
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import partial
from typing import Any

from asynclog.sinks.wandb import hooks, service
from asynclog.sinks.wandb.hooks import Message

_BLOCK_BYTES = 2**15
_HEADER_BYTES = 7  # of the file, and of a piece: a checksum, two bytes of length, and a kind
_FIRST_PIECES, _LAST_PIECES = (1, 2), (1, 4)
_PATIENCE_S = 3.0
_POLL_S = 0.005


class RunLog:
    """For one thread. It keeps the file open, and so can read it even after it is removed."""

    def __init__(self, run: Any) -> None:
        """Raises OSError if the run has no such file."""
        self._run = run
        self._path = os.path.abspath(run.settings.sync_file)
        self._file = open(self._path, "rb", buffering=0)  # noqa: SIM115
        self._was_removed = False

    @property
    def size(self) -> int:
        return os.fstat(self._file.fileno()).st_size

    def records(self, start: int) -> Iterator[Message]:
        """Those that the file has now, from about that offset."""
        self._file.seek(start := start - start % _BLOCK_BYTES)
        blocks = iter(partial(self._file.read, _BLOCK_BYTES), b"")
        return map(hooks.messages().Record.FromString, _unframe(blocks, start))

    def catch_up(self) -> None:
        """Have the service write all that it was sent. Raises TimeoutError or ServiceDied."""
        start = self.size
        # The service writes only full blocks at once, so the end marker needs filler behind it.
        marker = uuid.uuid4().hex
        hooks.send_filler(self._run, marker)
        hooks.send_filler(self._run, " " * _BLOCK_BYTES)
        self._file.seek(start := start - start % _BLOCK_BYTES)
        for data in _unframe(iter(self._next_block, None), start):
            if marker.encode() in data:
                return

    def restore(self) -> None:
        """The service goes on writing to a file that was removed. Keep a copy where it was."""
        if self._file.closed or os.fstat(self._file.fileno()).st_nlink:
            return
        if not self._was_removed:
            self._was_removed = True
            service.after_teardown(self._run, self._restore_end)
        with suppress(OSError):
            os.makedirs(os.path.dirname(self._path), exist_ok=True)
        self._extend_copy()

    def close(self) -> None:
        if self._was_removed:  # the file stays open, as the run's end is yet to be copied
            self._extend_copy()
        else:
            self._file.close()

    def _restore_end(self) -> None:
        with self._file:
            self._extend_copy()

    def _extend_copy(self) -> None:
        """Not in append mode, as another logger may be copying the same bytes."""
        flags = os.O_WRONLY | os.O_CREAT
        with suppress(OSError, ValueError), open(os.open(self._path, flags, 0o666), "wb") as copy:
            self._file.seek(copy.seek(0, os.SEEK_END))
            shutil.copyfileobj(self._file, copy)

    def _next_block(self) -> bytes:
        block, deadline = b"", time.monotonic() + _PATIENCE_S
        while len(block := block + self._file.read(_BLOCK_BYTES - len(block))) < _BLOCK_BYTES:
            if time.monotonic() > deadline:
                raise TimeoutError(f"wandb has not written {self._path}")
            time.sleep(_POLL_S)
            service.wait_for_service(self._run)
        return block


def read_definitions(run: Any) -> list[Message]:
    """In the order that they were made. Raises OSError if the file cannot tell."""
    with closing(RunLog(run)) as log:
        log.catch_up()
        return [record.metric for record in log.records(0) if record.HasField("metric")]


def _unframe(blocks: Iterator[bytes], offset: int) -> Iterator[bytes]:
    """Leaves out a record that began before the first block, or is cut off in the last."""
    pieces: list[bytes] = []
    start = 0 if offset else _HEADER_BYTES
    for block in blocks:
        while (data := start + _HEADER_BYTES) <= len(block):
            start = data + int.from_bytes(block[data - 3 : data - 1], "little")
            if start > len(block):
                return
            kind = block[data - 1]
            if pieces or kind in _FIRST_PIECES:
                pieces.append(block[data:start])
            if pieces and kind in _LAST_PIECES:
                yield b"".join(pieces)
                pieces = []
        if len(block) < _BLOCK_BYTES:
            return
        start = 0
