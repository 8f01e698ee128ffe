"""What one sink has yet to get: in order, with every value counted, and within its memory.

Each kind of item has a queue, so that one kind can go on while another fails. Sequence numbers
keep the order between the queues. An item stays in its queue until the sink is done with it.
When memory is full, the newest items move to segments on disk, as the sink needs them last.
"""

import errno
import itertools
import math
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

from asynclog.core.batch import Batch, Item
from asynclog.core.locks import Flag, reentrant_lock
from asynclog.outbox.disk import Disk
from asynclog.outbox.queued import (
    Command,
    Kind,
    Queued,
    Restart,
    Segment,
    size_of,
    value_of,
)
from asynclog.sinks.jsonl_rows import can_encode

_SEGMENT_BYTES = 2**20  # in memory. As text it is up to three times that
_NO_ROOM = errno.ENOSPC, errno.EDQUOT


class Counts(NamedTuple):
    written: int = 0
    pending: int = 0
    dropped: int = 0
    saved: int = 0


class LostSegment(Exception):
    """A segment's file is no longer as it was written. Its values now count as dropped."""


class Backlog:
    """The worker puts and makes room, and the sender takes, under a lock that no I/O holds.

    Any thread may read the attributes and the counts. That takes no lock, so a signal handler that
    interrupts a reader can wait for those two threads.
    """

    def __init__(self, max_bytes: int, disk: Disk, file_stem: str) -> None:
        self.max_bytes = max_bytes
        self.nbytes = 0  # in memory, but for a segment that has been read back
        self.spilled_bytes = 0  # what the items on disk took in memory
        self.disk_error: OSError | None = None  # why a segment last failed to be written
        self.last_number = -1
        self.closed = False  # the sink is to get no more items
        self._disk = disk
        self._file_stem = file_stem
        self._file_numbers = itertools.count()  # a write that was given up on may still land
        self._lock = reentrant_lock()
        self._queues: defaultdict[Kind, deque[Queued | Segment]] = defaultdict(deque)
        self._commands = self._queues[Command]
        self._restarts: list[Queued] = []  # they are in the queue of batches too
        self._counts: dict[Kind, Counts] = {}

    @property
    def counts(self) -> Counts:
        return Counts(*map(sum, zip(*self.counts_by_kind.values(), strict=True)))

    @property
    def counts_by_kind(self) -> dict[Kind, Counts]:
        return self._counts.copy()

    @property
    def full(self) -> bool:
        return self.nbytes > self.max_bytes

    @property
    def awaited(self) -> bool:
        """Whether a `flush` or a `close` is waiting for the sink."""
        return bool(self._commands)

    def put(self, items: Iterable[Item]) -> None:
        with self._lock:
            for item in items:
                queued = Queued.of(self._next_number(), item, size_of(item))
                self._queues[queued.kind].append(queued)
                self.nbytes += queued.nbytes
                self._count(queued.kind, pending=queued.pending)

    def put_back(self, items: Sequence[Item]) -> None:
        """Take back items that were counted as written, and turn out not to be."""
        with self._lock:
            for queued in (Queued.of(-1, item) for item in reversed(items)):
                self._queues[queued.kind].appendleft(queued)
                self._count(queued.kind, written=-queued.pending, pending=queued.pending)

    def put_command(self, method: str) -> Flag:
        with self._lock:
            self._commands.append(Queued(self._next_number(), Command, command := Command(method)))
        return command.done

    def put_restart(self, restart: Restart) -> None:
        """It keeps its place among the batches, and nothing that comes later overtakes it."""
        with self._lock:
            self._restarts.append(Queued(self._next_number(), Batch, restart))
            self._queues[Batch].append(self._restarts[-1])

    def kinds_by_age(self) -> list[Kind]:
        """The kinds that have something to send, with the oldest first."""
        with self._lock:
            last = self._restarts[0].number if self._restarts else math.inf
            firsts = {kind: queue[0].number for kind, queue in self._queues.items() if queue}
        return sorted((kind for kind in firsts if firsts[kind] <= last), key=firsts.__getitem__)

    def kinds_by_value(self) -> list[Kind]:
        """The kinds of item that have something waiting, with the least valued first."""
        with self._lock:
            kinds = [kind for kind, queue in self._queues.items() if queue and kind is not Command]
        return sorted(kinds, key=value_of)

    def contents(self, kind: Kind) -> list[Queued | Segment]:
        with self._lock:
            return list(self._queues[kind])

    def take(self, kind: Kind) -> Queued | None:
        """The oldest of this kind, which the caller passes to `finish` in the end.

        It may have to be read from disk, which raises LostSegment, or an OSError that may pass.
        """
        while True:
            with self._lock:
                first = queue[0] if (queue := self._queues[kind]) else None
                if not isinstance(first, Segment):
                    if first is not None:
                        first.is_taken = True
                    return first
            if not self._read_back(first):
                return None

    def settle(
        self, each: Queued | Segment, written: int = 0, dropped: int = 0, saved: int = 0
    ) -> None:
        """Count some of its values as no longer pending. Once it is saved, nothing more counts."""
        with self._lock:
            if not self.closed or each.pending:
                each.pending -= written + dropped + saved
                self._count(each.kind, written, -written - dropped - saved, dropped, saved)

    def finish(self, queued: Queued) -> None:
        with self._lock:
            if queued in (queue := self._queues[queued.kind]):
                queue.remove(queued)
                self.nbytes -= queued.nbytes
            if queued in self._restarts:
                self._restarts.remove(queued)
        if isinstance(queued.content, Command):
            queued.content.done.set()

    def spill(self, may_drop: bool) -> int:
        """Move items to disk, and tell how many values were dropped there to make room.

        That frees a segment's worth more than it must, in which the next segment then gathers.
        """
        size, dropped = min(_SEGMENT_BYTES, self.max_bytes // 2), 0
        for kind in self.kinds_by_value() if self._disk.max_bytes else ():
            while self.nbytes > self.max_bytes - size and not self.closed:
                items = self._newest(kind, size)
                if not items or not can_encode(items[0].item):
                    break
                if not self._write_segment(items):
                    if not (may_drop and (count := self._drop_segment_for(kind))):
                        break
                    dropped += count
        return dropped

    def drop_to_fit(self, kind: Kind) -> int:
        """Drop the oldest from memory, as the last steps matter most, but never a kind's newest.

        Tells how many values that was.
        """
        with self._lock:
            queue, dropped, passed = self._queues[kind], 0, []
            while self.full and len(queue) > 1:
                if _is_movable(oldest := queue.popleft()):
                    self.nbytes -= oldest.nbytes
                    dropped += oldest.pending
                    self.settle(oldest, dropped=oldest.pending)
                else:
                    passed.append(oldest)
            queue.extendleft(reversed(passed))
            return dropped

    def drop_all(self) -> None:
        with self._lock:
            for kind in self.kinds_by_value():
                for each in self._queues.pop(kind):
                    self.settle(each, dropped=each.pending)
            self.nbytes = self.spilled_bytes = 0

    def _newest(self, kind: Kind, nbytes: int) -> list[Queued]:
        """The last neighbours in memory that may be moved, up to about this size."""
        items: list[Queued] = []
        with self._lock:
            for each in reversed(self._queues[kind]):
                if isinstance(each, Queued) and _is_movable(each):
                    items.append(each)
                    nbytes -= each.nbytes
                if items and (nbytes <= 0 or each is not items[-1]):
                    break
        return items[::-1]

    def _write_segment(self, items: list[Queued]) -> bool:
        first = items[0]
        name = f"{self._file_stem}.{first.number:012d}.{next(self._file_numbers)}.jsonl"
        try:
            path = self._disk.add(name, partial(Segment.encode, items))
        except OSError as error:
            self.disk_error = error
            if isinstance(error, TimeoutError):
                self._disk.remove_later(name)
            return False
        # A summary may bring names of its own, which reading back must not add to the logger's.
        tables = [each.item.names for each in items if isinstance(each.item, Batch)]
        names = tables[0] if len(set(map(id, tables))) == 1 else []
        assert isinstance(names, list)
        pending, nbytes = sum(each.pending for each in items), sum(each.nbytes for each in items)
        segment = Segment(first.number, first.kind, path, pending, nbytes, names)
        with self._lock:
            if not self.closed and not any(each.is_taken for each in items):
                self._replace(first, len(items), [segment])
                self.nbytes -= nbytes
                self.spilled_bytes += nbytes
                return True
        self._disk.remove(path)  # the sender has got to these items meanwhile
        return True

    def _read_back(self, segment: Segment) -> bool:
        """Put its items in its place. False if it has been dropped or saved meanwhile."""
        items, loss = [], None
        try:
            items = segment.read()
        except (FileNotFoundError, NotADirectoryError, ValueError, LookupError) as error:
            loss = error
        with self._lock:
            if self.closed or not segment.pending:
                return False
            self._replace(segment, 1, items)
            self.spilled_bytes -= segment.nbytes
            self.settle(segment, dropped=0 if loss is None else segment.pending)
        self._disk.remove(segment.path)
        if loss is not None:
            raise LostSegment(loss) from loss
        return True

    def _drop_segment_for(self, kind: Kind) -> int:
        """Make room on disk at the cost of a kind that matters less. Tells how many values went."""
        if not self.full or getattr(self.disk_error, "errno", None) not in _NO_ROOM:
            return 0
        with self._lock:
            lesser = (each for each in self.kinds_by_value() if value_of(each) < value_of(kind))
            segments = (x for each in lesser for x in self._queues[each] if isinstance(x, Segment))
            if (oldest := next(segments, None)) is None:
                return 0
            self._replace(oldest, 1, [])
            self.spilled_bytes -= oldest.nbytes
            self.settle(oldest, dropped=(count := oldest.pending))
        self._disk.remove(oldest.path)
        return count

    def _replace(
        self, first: Queued | Segment, count: int, others: Sequence[Queued | Segment]
    ) -> None:
        queue = self._queues[first.kind]
        queue.rotate(-(index := queue.index(first)))
        for _ in range(count):
            queue.popleft()
        queue.extendleft(reversed(others))
        queue.rotate(index)

    def _next_number(self) -> int:
        self.last_number += 1
        return self.last_number

    def _count(
        self, kind: Kind, written: int = 0, pending: int = 0, dropped: int = 0, saved: int = 0
    ) -> None:
        old = self._counts.get(kind) or Counts()
        self._counts[kind] = Counts(
            old.written + written, old.pending + pending, old.dropped + dropped, old.saved + saved
        )


def _is_movable(each: Queued | Segment) -> bool:
    """Whether moving it would free memory, and is allowed."""
    return isinstance(each, Queued) and each.nbytes > 0 and not each.is_taken
