"""Runs a child process that attaches to the run, so that `run.log` does not take the loop's GIL.

It is a fresh interpreter, which imports neither torch nor the user's script. Batches go down its
standard input, and a byte comes back for each. It counts finished rows in shared memory, so that
if it dies, the parent knows where to carry on.
"""

import json
import mmap
import os
import pickle
import select
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from asynclog.core.batch import Batch
from asynclog.core.entries import names_in
from asynclog.sinks.wandb.rows import log_row, rows_of
from asynclog.sinks.wandb.service import wait_for_service

_START = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from asynclog.sinks.wandb.helper import serve; serve(*map(int, sys.argv[2:]))"
)
_POLL_S = 0.25
_HANG_S = 20.0  # a helper that does nothing for this long counts as dead
_STOP_S = 5.0
_PIPE_BYTES = 2**20
# Waiting for wandb this often keeps its socket from filling, past which rows would wait in the
# helper's memory, and die with it.
_VALUES_BETWEEN_WAITS = 1_000
_ROW_OVERHEAD_VALUES = 5


class HelperFailed(Exception):
    pass


class Helper:
    """Controls the child from the parent. One thread at a time may use it."""

    def __init__(self, run: Any) -> None:
        self._ready = False
        self._started_at = time.monotonic()
        try:
            pickled_run = pickle.dumps(run)
            with tempfile.TemporaryFile() as counter:
                counter.truncate(8)
                self._rows_done = _map_counter(counter.fileno())
                paths = json.dumps([str(path) for path in sys.path])
                numbers = map(str, (counter.fileno(), os.getpid()))
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-c", _START, paths, *numbers],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                    pass_fds=[counter.fileno()],
                    start_new_session=True,  # Ctrl-C is for the parent, which still needs us
                )
        except Exception as error:
            raise HelperFailed(f"could not start: {error!r}") from error
        assert self._process.stdin and self._process.stdout
        self._down, self._up = self._process.stdin.fileno(), self._process.stdout.fileno()
        os.set_blocking(self._down, False)
        _widen(self._down)
        self._unsent = memoryview(pickled_run)

    def is_ready(self) -> bool:
        """Tell whether the child has attached to the run, without waiting."""
        if not self._ready:
            self._ready = self._has_answered(0)
            if not self._ready and time.monotonic() - self._started_at > 3 * _HANG_S:
                raise HelperFailed("did not start in time")
        return self._ready

    def log(self, batch: Batch, axes: tuple[str, ...]) -> Iterator[int]:
        """Yield counts of rows as they are logged. All are counted before this raises."""
        # As bytes, which pickle in a fraction of the time that arrays take.
        arrays = *batch.columns(), batch.totals
        columns = [None if x is None else (x.tobytes(), x.dtype.str) for x in arrays]
        names = {id: batch.names[id] for id in names_in(batch.ids)}  # a logger may have many more
        self._unsent = memoryview(pickle.dumps((names, columns, batch.axis, axes)))
        counted, heard_at = self._rows_done[0], time.monotonic()
        answered, failure = False, None
        while not answered and failure is None:
            try:
                answered = self._has_answered(_POLL_S)
                if self._rows_done[0] == counted and time.monotonic() - heard_at > _HANG_S:
                    raise HelperFailed("hung")
            except HelperFailed as error:
                failure = error
                self._kill()  # from here on, the count stands still
            if rows := self._rows_done[0] - counted:
                counted, heard_at = counted + rows, time.monotonic()
                yield rows
        if failure is not None:
            raise failure

    def stop(self) -> None:
        if self._ready and self._process.poll() is None:
            with suppress(OSError, subprocess.TimeoutExpired):
                os.write(self._down, pickle.dumps(None))
                self._process.wait(_STOP_S)
        self._kill()
        for pipe in (self._process.stdin, self._process.stdout):
            if pipe is not None:
                pipe.close()

    def _kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def _has_answered(self, seconds: float) -> bool:
        poller = select.poll()
        poller.register(self._up, select.POLLIN)
        try:
            if self._unsent:
                with suppress(BlockingIOError):
                    self._unsent = self._unsent[os.write(self._down, self._unsent) :]
            if self._unsent:
                poller.register(self._down, select.POLLOUT)
            if self._up not in dict(poller.poll(seconds * 1000)):
                return False
            if os.read(self._up, 1):
                return True
        except OSError:
            pass
        raise HelperFailed("died")


def serve(counter: int, parent: int) -> None:
    """Log the batches that the parent sends. This is the child's main function."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a scheduler signals every process of the job
    threading.Thread(target=_exit_with_parent, args=(parent,), daemon=True).start()
    answers = os.dup(1)
    os.dup2(2, 1)  # nothing that wandb prints may pass for an answer
    rows_done = _map_counter(counter)
    try:
        run = pickle.load(sys.stdin.buffer)
        wait_for_service(run)
        os.write(answers, b".")
        while (work := pickle.load(sys.stdin.buffer)) is not None:
            names, columns, axis, axes = work
            arrays: list[Any] = [column and np.frombuffer(*column) for column in columns]
            batch = replace(Batch(names, *arrays), axis=axis)
            unconfirmed = 0
            for row in rows_of(batch):
                log_row(run, row.step, row.time, row.values, axes)
                rows_done[0] += 1
                unconfirmed += len(row.values) + _ROW_OVERHEAD_VALUES
                if unconfirmed >= _VALUES_BETWEEN_WAITS:
                    wait_for_service(run)
                    unconfirmed = 0
            wait_for_service(run)
            os.write(answers, b".")
    finally:
        os._exit(0)  # wandb's exit handlers belong to the process that owns the run


def _exit_with_parent(parent: int) -> None:
    """The pipe alone would not tell: the parent's forked workers keep it open."""
    while os.getppid() == parent:
        time.sleep(_POLL_S)
    os._exit(0)


def _widen(pipe: int) -> None:
    """Enlarge the pipe where the system allows it, so that a batch takes one write."""
    with suppress(ImportError, AttributeError, OSError):
        import fcntl

        fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)


def _map_counter(descriptor: int) -> memoryview:
    return memoryview(mmap.mmap(descriptor, 8)).cast("q")
