"""The channel takes what child processes log and count to the logger in their parent.

The children share one pipe. It has no name, so only a process that was handed it can write to it.
A call is in the pipe when it returns. The parent reads the pipe before it flushes, closes, returns
a total or a summary, or has its step set. At other times, a background thread reads it.
"""

import itertools
import mmap
import os
import pickle
import select
import struct
import sys
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe, context, reduction
from multiprocessing.connection import Connection, wait
from typing import Any

from torch import Tensor

from asynclog.capture.counters import Counters
from asynclog.capture.flattening import flatten
from asynclog.capture.recorder import Recorder
from asynclog.capture.records import Record
from asynclog.core.entries import NO_STEP
from asynclog.core.exact import Number
from asynclog.core.metrics import amount_of, count_of
from asynclog.core.state import State
from asynclog.core.tasks import Count, Task, TaskHandler
from asynclog.errors import AsyncLogError

# A message is sent in pieces that the system writes atomically. So children need no common lock,
# and a child that is killed cannot corrupt another child's message.
_HEADER = struct.Struct("<IIH?")  # process, message's number, bytes that follow, whether the last
_PIECE_BYTES = getattr(select, "PIPE_BUF", 512) - _HEADER.size
_PIPE_BYTES = 16 * mmap.PAGESIZE
_PAUSE_S = 0.02  # between the thread's reads, each of which takes the GIL from the loop
_JOIN_S = 1.0


class Channel:
    """Any thread may call any method. The state changes under the queue's lock."""

    def __init__(
        self, recorder: Recorder, counters: Counters, note_loss: Callable[[str], None]
    ) -> None:
        self._recorder, self._queue = recorder, recorder.queue
        self._counters = counters
        self._note_loss = note_loss
        self._receiver: _Receiver | None = None  # in the parent, once it has a child
        self._opening = itertools.count()
        self._writer: int | None = None
        self._handles: weakref.WeakKeyDictionary[Any, object] = weakref.WeakKeyDictionary()
        self._message_numbers = itertools.count()
        self._unread = bytearray()
        self._pieces: defaultdict[tuple[int, int], bytes] = defaultdict(bytes)  # by message
        self._counted_at: dict[str, float] = {}  # by counter

    def open(self) -> None:
        """Open the pipe before a child starts. This takes no lock, as a fork must not wait."""
        if self._queue.state is State.OPEN and sys.platform != "win32" and not next(self._opening):
            self._receiver = _Receiver(weakref.ref(self))
            self._writer = self._receiver.writer.fileno()
            self._recorder.collect = self._collect

    def pipe_handle(self) -> object:
        """Return a picklable handle to the pipe while a child is being spawned, or else None."""
        if (child := context.get_spawning_popen()) is not None:
            self.open()
            if self._writer is not None and child not in self._handles:
                self._handles[child] = reduction.DupFd(self._writer)
        return child and self._handles.get(child)

    def close(self, waits: bool) -> None:
        """The parent calls this after the closing barrier. The children's next calls then fail."""
        if self._receiver is not None:
            self._writer = None
            self._receiver.stop(_JOIN_S if waits else 0)

    def orphan(self, handle: Any = None) -> None:
        """A child calls this. From then on, its calls are sent to the parent."""
        if handle is not None:
            self._writer = handle.detach()
        elif self._receiver is not None:
            self._receiver.close_parents_ends()
        self._recorder.collect = lambda: None
        self._recorder.steps.fix(None)  # the parent's step moves on, and this copy would not
        self._recorder.forward, self._counters.forward = self._send_log, self._send_count

    def _send_log(
        self, value: Any, step: int | None, name: Any, weight: Any, when: float | None
    ) -> None:
        call = flatten(value, name)
        if any(isinstance(x, Tensor) and not x.is_cpu for x in (*call.leaves, weight)):
            self._queue.refuse_in_copy()
            return
        if call.media or call.too_long:
            self._queue.refuse_in_copy()
        if numbers := [number for leaf in call.leaves for number in _to_numbers(leaf)]:
            self._send(call.names, numbers, step, weight, when)

    def _send_count(self, name: str, n: Any, step: int | None) -> None:
        [leaf] = flatten(n, amount_of(name).source).leaves
        if isinstance(leaf, Tensor) and not leaf.is_cpu:
            self._queue.refuse_in_copy()
        else:
            self._send([name], _to_numbers(leaf), step, None, None)

    def _send(
        self, names: list[str], numbers: list[Number], step: int | None, weight: Any, when: Any
    ) -> None:
        """For a count, `weight` is None."""
        step = self._recorder.steps.fixed if step is None else step
        data = pickle.dumps((names, numbers, step, weight, time.time() if when is None else when))
        message = os.getpid(), next(self._message_numbers) % 2**32
        with suppress(OSError):  # the parent's logger is closed, or the parent has ended
            if self._writer is not None:
                for start in range(0, len(data), _PIECE_BYTES):
                    piece = data[start : start + _PIECE_BYTES]
                    header = _HEADER.pack(*message, len(piece), start + len(piece) == len(data))
                    os.write(self._writer, header + piece)
                return
        self._queue.refuse_in_copy()

    def receive(self) -> None:
        """The thread calls this. While the logger is full, the pipe fills and the children wait."""
        with suppress(AsyncLogError):  # the logger is closing
            self._recorder.wait_for_room()
            self._collect()

    def _collect(self) -> None:
        unread, pieces = self._unread, self._pieces
        with self._queue.lock:
            closing = self._queue.closing_barrier
            if self._receiver is None or (closing is not None and closing.is_queued):
                return
            with suppress(BlockingIOError):  # in one call, or Ctrl-C could drop what was read
                any(map(unread.extend, map(os.read, [self._receiver.fd], [_PIPE_BYTES])))
            while len(unread) >= _HEADER.size:
                pid, number, size, is_last = _HEADER.unpack_from(unread)
                end = _HEADER.size + size
                # Nothing is called until the `del`, so no signal handler takes this piece too.
                if not unread[end - 1 : end]:
                    return
                pieces[pid, number] += unread[_HEADER.size : end]
                del unread[:end]
                try:
                    if is_last:
                        self._submit(*pickle.loads(pieces.pop((pid, number))))
                except ValueError as error:  # only the parent knows all the names
                    self._note_loss(f"what a child process logged is left out: {error}")

    def _submit(
        self, names: list[str], numbers: list[Number], step: int | None, weight: Any, when: float
    ) -> None:
        """Queue a child's call. This does not move the step, and notifies no log listener."""
        recorder, count = self._recorder, None
        step = recorder.steps.current_or(0) if (is_current := step is None) else step
        span_id = recorder.spans.of_training()
        if weight is None:
            [name], tag, ms = names, next(self._counters.tags), None
            recorder.names.register([count_of(name)])
            if (own_step := self._counters.last_step(name)) is not None:  # the loop has the rate
                step = max(step, own_step) if is_current else step
            elif (before := self._counted_at.get(name)) is not None:
                ms = (when - before) * 1e3
            self._counted_at[name] = max(when, self._counted_at.get(name, when))
            count = Count(name, tag, step, when, 0, span_id, ms)
            names, step, weight, span_id = [amount_of(name).source], NO_STEP, 1, tag
        columns = recorder.columns_for(names, tuple(numbers))
        self._queue.submit(_Call((columns, 0, 0, step, when, weight, span_id, (*numbers,)), count))


def _to_numbers(leaf: Any) -> list[Number]:
    return leaf.reshape(-1).tolist() if hasattr(leaf, "reshape") else [leaf]


class _Call(Task):
    """Holds a child's call. Its record and its count get their position once it is queued."""

    runs_first = True

    def __init__(self, record: Record, count: Count | None) -> None:
        self._record, self._count = record, count
        self.size = len(record[-1]) + 1  # a count has a rate too

    def records(self) -> list[Record]:
        return [(*self._record[:2], self.position, *self._record[3:])]

    def run(self, worker: TaskHandler) -> None:
        if self._count is not None:
            worker.note_count(self._count._replace(position=self.position))


class _Receiver:
    """Owns the pipe and the thread that reads it. The thread does not keep the logger alive."""

    def __init__(self, channel: "weakref.ref[Channel]") -> None:
        self._reader, self.writer = Pipe(duplex=False)
        self._stopped, self._stopper = Pipe(duplex=False)
        self.fd = self._reader.fileno()
        os.set_blocking(self.fd, False)
        self._thread = threading.Thread(
            target=self._serve, args=(channel,), name="asynclog-children", daemon=True
        )
        self._thread.start()

    def stop(self, seconds: float) -> None:
        self._stopper.close()
        self._thread.join(seconds)

    def close_parents_ends(self) -> None:
        for end in (self._reader, self._stopped, self._stopper):
            end.close()

    def _serve(self, reference: "weakref.ref[Channel]") -> None:
        ends: list[Connection] = [self._stopped, self._reader]
        with self._reader, self.writer, self._stopped:
            while self._stopped not in wait(ends):
                if (channel := reference()) is not None:
                    channel.receive()
                del channel
                wait(ends[:1], _PAUSE_S)
