"""Reading the `define_metric` calls that were made before a logger came.

A run cannot be asked for them, but its service writes each to the run's `.wandb` file. That file is
a LevelDB log: blocks of 32 KiB, with records cut into pieces that each lie within a block.
"""

import time
import uuid
from collections.abc import Iterator
from typing import Any, BinaryIO

from asynclog.sinks.wandb import hooks
from asynclog.sinks.wandb.hooks import Message

_BLOCK_BYTES = 2**15
_HEADER_BYTES = 7  # of the file, and of a piece: a checksum, two bytes of length, and a kind
_LAST_PIECES = (1, 4)
_PATIENCE_S = 5.0
_POLL_S = 0.005


def read_definitions(run: Any) -> list[Message]:
    """In the order that they were made. Raises OSError if the file cannot tell."""
    definitions = []
    with open(run.settings.sync_file, "rb") as file:
        # The service writes only full blocks at once, so the end marker needs filler behind it.
        marker = uuid.uuid4().hex
        hooks.send_filler(run, marker)
        hooks.send_filler(run, " " * _BLOCK_BYTES)
        for record in map(hooks.messages().Record.FromString, _follow(file)):
            if record.uuid == marker:
                break
            if record.HasField("metric"):
                definitions.append(record.metric)
    return definitions


def _follow(file: BinaryIO) -> Iterator[bytes]:
    pieces, start = [], _HEADER_BYTES
    while True:
        block = _next_block(file)
        while start + _HEADER_BYTES <= _BLOCK_BYTES:
            data = start + _HEADER_BYTES
            start = data + int.from_bytes(block[data - 3 : data - 1], "little")
            pieces.append(block[data:start])
            if block[data - 1] in _LAST_PIECES:
                yield b"".join(pieces)
                pieces = []
        start = 0


def _next_block(file: BinaryIO) -> bytes:
    block, deadline = b"", time.monotonic() + _PATIENCE_S
    while len(block := block + file.read(_BLOCK_BYTES - len(block))) < _BLOCK_BYTES:
        if time.monotonic() > deadline:
            raise TimeoutError(f"wandb has not written {file.name}")
        time.sleep(_POLL_S)
    return block
