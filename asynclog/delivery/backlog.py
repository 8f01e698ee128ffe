"""What one sink has yet to get: in order, and with every value counted.

Each kind of item has a lane, so that one kind can go on while another fails. Serial numbers keep
the order between the lanes. An item stays in its lane until the sink is done with it.
"""

from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from asynclog.core.batch import Batch, Item
from asynclog.core.flag import Flag
from asynclog.core.locks import reentrant_lock
from asynclog.delivery.parcels import Command, Kind, Parcel, Segment, value_of

Piece = Parcel | Segment


class Counts(NamedTuple):
    written: int = 0
    pending: int = 0
    dropped: int = 0
    saved: int = 0


class Backlog:
    """The worker puts, and the sink's thread takes, under a lock.

    Any thread may read the attributes. That takes no lock, so a signal handler that interrupts a
    reader can wait for those two threads.
    """

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.nbytes = 0  # in memory, but for a segment that has been read back
        self.spilled_bytes = 0  # what those on disk took in memory
        self.counts = Counts()
        self.last_serial = -1
        self.closed = False  # the sink is to get no more items
        self._lock = reentrant_lock()
        self._lanes: defaultdict[Kind, deque[Piece]] = defaultdict(deque, {Command: deque()})

    @property
    def full(self) -> bool:
        return self.nbytes > self.max_bytes

    @property
    def awaited(self) -> bool:
        """Whether a `flush` or a `close` is waiting for the sink."""
        return bool(self._lanes[Command])

    def put(self, items: Iterable[Item]) -> None:
        with self._lock:
            for item in items:
                parcel = Parcel.of(self._next_serial(), item)
                self._lanes[parcel.kind].append(parcel)
                self.nbytes += parcel.nbytes
                self._count(pending=parcel.pending)

    def put_back(self, items: Sequence[Item]) -> None:
        """Items that were counted as written, and turn out not to be."""
        with self._lock:
            for item in reversed(items):
                parcel = Parcel.of(-1, item)
                parcel.is_taken, parcel.nbytes = True, 0
                self._lanes[parcel.kind].appendleft(parcel)
                self._count(written=-parcel.pending, pending=parcel.pending)

    def put_command(self, method: str, arguments: tuple[object, ...]) -> Flag:
        with self._lock:
            command = Command(method, arguments, Flag())
            self._lanes[Command].append(Parcel(self._next_serial(), command, 0))
            return command.done

    def kinds_by_age(self) -> list[Kind]:
        """Those that have something waiting, with the oldest first."""
        with self._lock:
            return sorted(self._kinds(), key=lambda kind: self._lanes[kind][0].serial)

    def kinds_by_value(self) -> list[Kind]:
        """The kinds of item that have something waiting, with the least valued first."""
        with self._lock:
            return sorted((kind for kind in self._kinds() if kind is not Command), key=value_of)

    def pieces(self, kind: Kind) -> list[Piece]:
        with self._lock:
            lane = list(self._lanes[kind])
        return [each for each in lane if each.pending]

    def take(self, kind: Kind, index: int = 0) -> Piece | None:
        """The caller gives a parcel to `finish`, and a segment to `unpack`."""
        with self._lock:
            lane = self._lanes[kind]
            piece = lane[index] if index < len(lane) else None
            if isinstance(piece, Parcel):
                piece.is_taken = True
            return piece

    def unpack(self, kind: Kind, segment: Segment, parcels: Sequence[Parcel]) -> bool:
        """Put what was read from a segment in its place. False if that is no longer wanted.

        With no parcels, its values are lost.
        """
        with self._lock:
            if self.closed or not segment.pending:
                return False
            if not parcels:
                self.settle(segment, dropped=segment.pending)
            self._replace(kind, self._lanes[kind].index(segment), 1, parcels)
            self.spilled_bytes -= segment.nbytes
            return True

    def split(self, parcel: Parcel) -> None:
        """Leave a parcel only its first unwritten row. The others become the next parcel."""
        with self._lock:
            batch = parcel.unwritten
            if not self.closed and isinstance(batch, Batch) and len(batch._row_bounds) > 2:
                cut = int(batch._row_bounds[1])
                rest = Parcel(parcel.serial, batch._slice(cut), len(batch) - cut, parcel.nbytes)
                parcel.content, parcel.pending = batch._slice(0, cut), cut
                parcel.nbytes, parcel.call, rest.is_taken = 0, None, True
                self._replace(Batch, self._lanes[Batch].index(parcel) + 1, 0, [rest])

    def settle(self, piece: Piece, written: int = 0, dropped: int = 0, saved: int = 0) -> None:
        """Count some of its values as no longer pending. Once it is saved, nothing more counts."""
        with self._lock:
            if not self.closed or piece.pending:
                piece.pending -= written + dropped + saved
                self._count(written, -written - dropped - saved, dropped, saved)

    def finish(self, parcel: Parcel) -> None:
        with self._lock:
            if parcel in (lane := self._lanes[parcel.kind]):
                lane.remove(parcel)
                self.nbytes -= parcel.nbytes
        if isinstance(parcel.content, Command):
            parcel.content.done.set()

    def newest_run(self, kind: Kind, nbytes: int) -> list[Parcel]:
        """The last neighbours in memory that may be moved, up to about this size."""
        run: list[Parcel] = []
        with self._lock:
            for piece in reversed(self._lanes[kind]):
                if _is_movable(piece):
                    assert isinstance(piece, Parcel)
                    run.append(piece)
                    nbytes -= piece.nbytes
                if run and (nbytes <= 0 or piece is not run[-1]):
                    break
        return run[::-1]

    def pack(self, run: Sequence[Parcel], segment: Segment) -> bool:
        """Put a segment in the place of its parcels. False if the sink has got to them since."""
        with self._lock:
            if self.closed or any(each.is_taken for each in run):
                return False
            kind = run[0].kind
            self._replace(kind, self._lanes[kind].index(run[0]), len(run), [segment])
            self.nbytes -= segment.nbytes
            self.spilled_bytes += segment.nbytes
            return True

    def drop_to_fit(self, *kinds: Kind) -> int:
        """Drop the oldest from memory, as the last steps matter most, but never a kind's newest.

        Tells how many values that was.
        """
        with self._lock:
            lanes, before, passed = [self._lanes[kind] for kind in kinds], self.counts.dropped, []
            while self.full and (long_lanes := [lane for lane in lanes if len(lane) > 1]):
                lane = min(long_lanes, key=lambda lane: lane[0].serial)
                if isinstance(piece := lane.popleft(), Parcel) and _is_movable(piece):
                    self.nbytes -= piece.nbytes
                    self.settle(piece, dropped=piece.pending)
                else:
                    passed.append((lane, piece))
            for lane, piece in reversed(passed):
                lane.appendleft(piece)
            return self.counts.dropped - before

    def drop_segment(self, kind: Kind) -> Segment | None:
        """The oldest. The caller removes its file."""
        with self._lock:
            segment = next((each for each in self._lanes[kind] if isinstance(each, Segment)), None)
            if segment is not None:
                self._lanes[kind].remove(segment)
                self.spilled_bytes -= segment.nbytes
                self.settle(segment, dropped=segment.pending)
            return segment

    def drop_all(self) -> None:
        with self._lock:
            for kind in self.kinds_by_value():
                for piece in self._lanes.pop(kind):
                    self.settle(piece, dropped=piece.pending)
            self.nbytes = self.spilled_bytes = 0

    def _next_serial(self) -> int:
        self.last_serial += 1
        return self.last_serial

    def _kinds(self) -> list[Kind]:
        return [kind for kind, lane in self._lanes.items() if lane]

    def _replace(self, kind: Kind, index: int, count: int, pieces: Sequence[Piece]) -> None:
        lane = self._lanes[kind]
        lane.rotate(-index)
        for _ in range(count):
            lane.popleft()
        lane.extendleft(reversed(pieces))
        lane.rotate(index)

    def _count(self, written: int = 0, pending: int = 0, dropped: int = 0, saved: int = 0) -> None:
        old = self.counts
        self.counts = Counts(
            old.written + written, old.pending + pending, old.dropped + dropped, old.saved + saved
        )


def _is_movable(piece: Piece) -> bool:
    """Whether moving it would free memory, and is allowed."""
    return isinstance(piece, Parcel) and piece.nbytes > 0 and not piece.is_taken
