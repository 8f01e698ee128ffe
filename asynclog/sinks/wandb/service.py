"""Talks to wandb's service, the process that writes a run's `.wandb` file and uploads it.

The service's private names are here. So is a reader of the file, which is the only way to learn
that the service has written something, or which `define_metric` calls came before a logger.
"""

import os
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from typing import Any

from asynclog.sinks.wandb import hooks
from asynclog.sinks.wandb.hooks import Message

_ANSWER_TIMEOUTS_S = (0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 16.0)
_WRITE_TIMEOUT_S = 3.0
_POLL_S = 0.005

# The file is a LevelDB log: blocks of 32 KiB, with records cut into pieces that each fit a block.
_BLOCK_BYTES = 2**15
_HEADER_BYTES = 7  # of the file, and of a piece: a checksum, two bytes of length, and a kind
_FIRST_PIECES, _LAST_PIECES = (1, 2), (1, 4)


class ServiceDied(ConnectionError):
    pass


def wait_for_service(run: Any) -> None:
    """Wait until it has received all that this process sent. Raises ServiceDied or TimeoutError."""
    # Older versions notice its death only when they send something, so this asks again and again.
    for seconds in _ANSWER_TIMEOUTS_S:
        try:
            answer = hooks.interface(run).deliver_status()
            wait = getattr(answer, "wait_or", None) or partial(answer.wait, cancel=True)
            if wait(timeout=seconds) is not None:
                return
        except TimeoutError:
            pass
        except (AttributeError, TypeError):  # an unknown version, which says nothing of the service
            raise
        except Exception as error:  # each version has classes of its own for a closed connection
            raise ServiceDied("wandb's service has died") from error
    raise TimeoutError("wandb's service does not answer")


def has_died(run: Any) -> bool:
    try:
        wait_for_service(run)
    except OSError as error:
        return isinstance(error, ServiceDied)
    return False


@contextmanager
def delaying_teardown(run: Any, seconds: float) -> Iterator[None]:
    """Hold up the teardown at exit, which would cancel an upload that this thread waits for."""
    done = threading.Event()

    def tear_down(
        call_next: Callable[..., object], *arguments: object, **options: object
    ) -> object:
        done.wait(seconds)
        return call_next(*arguments, **options)

    with ExitStack() as undo:
        undo.callback(done.set)
        with suppress(AttributeError):
            connection = getattr(vars(run).get("_wl"), "_connection", None)
            undo.callback(hooks.intercept_at(connection, "teardown", tear_down))
        yield


def exit_code_seen() -> int:
    """Return the exit code that wandb's hooks on `sys.exit` and on exceptions have seen.

    wandb does not forget a `sys.exit` that was caught, so the code is unsure until the end.
    """
    for hook in (sys.exit, sys.excepthook):  # another library may have replaced one of them
        owner = getattr(hook, "__self__", None)
        if type(owner).__module__.startswith("wandb."):
            return int(getattr(owner, "exit_code", 0))
    return 0


def gave_up_uploading(run: Any) -> bool:
    """wandb reports a refusal or its last retry only in its log: `finish()` returns as usual."""
    if getattr(run, "_finish_timed_out", False):
        return True
    with suppress(OSError), open(run.settings.log_internal, "rb") as log:
        return any(b"filestream: fatal error" in line for line in log)
    return False


class RunFile:
    """Reads a run's file, also after it is removed. One thread owns it."""

    def __init__(self, run: Any) -> None:
        """Raises OSError if the run has no file."""
        self._run = run
        self._file = open(run.settings.sync_file, "rb", buffering=0)  # noqa: SIM115

    @property
    def size(self) -> int:
        return os.fstat(self._file.fileno()).st_size

    @property
    def is_removed(self) -> bool:
        return not os.fstat(self._file.fileno()).st_nlink

    def records(self) -> Iterator[Message]:
        """Return the records that the file has now."""
        self._file.seek(0)
        blocks = iter(partial(self._file.read, _BLOCK_BYTES), b"")
        return map(hooks.messages().Record.FromString, _unframe(blocks, 0))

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

    def close(self) -> None:
        self._file.close()

    def _next_block(self) -> bytes:
        block, deadline = b"", time.monotonic() + _WRITE_TIMEOUT_S
        while len(block := block + self._file.read(_BLOCK_BYTES - len(block))) < _BLOCK_BYTES:
            if time.monotonic() > deadline:
                raise TimeoutError(f"wandb has not written {self._file.name}")
            time.sleep(_POLL_S)
            wait_for_service(self._run)
        return block


def read_definitions(run: Any) -> list[Message]:
    """Return the `define_metric` calls so far, in order. Raises OSError if the file cannot tell."""
    with closing(RunFile(run)) as file:
        file.catch_up()
        return [record.metric for record in file.records() if record.HasField("metric")]


def _unframe(blocks: Iterator[bytes], offset: int) -> Iterator[bytes]:
    """Yield each whole record. One that began before the first block is left out."""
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
