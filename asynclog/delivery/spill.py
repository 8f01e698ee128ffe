"""Keeping a backlog within its memory: by moving items to disk or, failing that, dropping them."""

import errno
import itertools
from collections.abc import Callable
from functools import partial

from asynclog.core.batch import Batch
from asynclog.delivery.backlog import Backlog
from asynclog.delivery.disk import Disk
from asynclog.delivery.parcels import Kind, Parcel, Segment, value_of
from asynclog.sinks.jsonl_rows import can_encode

_SEGMENT_BYTES = 2**20  # in memory. As text it is up to three times that
_NO_ROOM = errno.ENOSPC, errno.EDQUOT


class Spill:
    """The worker makes room, and the sink's thread takes parcels back."""

    def __init__(
        self, backlog: Backlog, disk: Disk, stem: str, on_loss: Callable[[Exception], None]
    ) -> None:
        self.has_spilled = False
        self.error: Exception | None = None  # why the disk last failed
        self._backlog = backlog
        self._disk = disk
        self._stem = stem
        self._on_loss = on_loss
        self._tries = itertools.count()  # a write that was given up on may still land

    def move_to_disk(self, may_drop: bool) -> bool:
        """The newest items go, as the sink needs them last. Tells whether any were dropped.

        That frees a segment's worth more than it must, in which the next segment then gathers.
        """
        backlog, has_dropped = self._backlog, False
        size = min(_SEGMENT_BYTES, backlog.max_bytes // 2)
        for kind in backlog.kinds_by_value() if self._disk.max_bytes else ():
            while backlog.nbytes > backlog.max_bytes - size:
                run = backlog.newest_run(kind, size)
                if not run or not can_encode(run[0].item):
                    break
                if not self._write(run):
                    if not (may_drop and self._evict_for(kind)):
                        break
                    has_dropped = True
        return has_dropped

    def drop(self, by_age_alone: bool) -> bool:
        """Whether anything had to go, for the backlog to fit."""
        kinds, drop = self._backlog.kinds_by_value(), self._backlog.drop_to_fit
        return (drop(*kinds) if by_age_alone else sum(map(drop, kinds))) > 0

    def take(self, kind: Kind, index: int = 0) -> Parcel | None:
        """As `Backlog.take`, from the disk if need be. Raises an OSError that may pass."""
        while isinstance(piece := self._backlog.take(kind, index), Segment):
            try:
                parcels = piece.read()
            except (FileNotFoundError, NotADirectoryError, ValueError, LookupError) as error:
                parcels = []
                if piece.pending:  # else it has just been dropped or saved
                    self._on_loss(error)
            if not self._backlog.unpack(kind, piece, parcels):
                return None
            self._disk.remove(piece.path)
            if not parcels:
                return None
        return piece

    def _write(self, run: list[Parcel]) -> bool:
        first = run[0]
        name = f"{self._stem}.{first.serial:012d}.{next(self._tries)}.jsonl"
        try:
            path = self._disk.add(name, partial(Segment.encode, run))
        except OSError as error:
            self.error = error
            if isinstance(error, TimeoutError):
                self._disk.remove_later(name)
            return False
        # A summary may bring names of its own, which reading back must not add to the logger's.
        tables = [each.item.names for each in run if isinstance(each.item, Batch)]
        names = tables[0] if len(set(map(id, tables))) == 1 else []
        assert isinstance(names, list)
        pending, nbytes = sum(each.pending for each in run), sum(each.nbytes for each in run)
        segment = Segment(first.serial, path, pending, nbytes, names)
        if self._backlog.pack(run, segment):
            self.has_spilled = True
        else:
            self._disk.remove(path)
        return not self._backlog.closed

    def _evict_for(self, kind: Kind) -> bool:
        """Make room on the disk, at the cost of a kind that matters less."""
        if not self._backlog.full or getattr(self.error, "errno", None) not in _NO_ROOM:
            return False
        for lesser in self._backlog.kinds_by_value():
            if value_of(lesser) < value_of(kind) and (old := self._backlog.drop_segment(lesser)):
                self._disk.remove(old.path)
                return True
        return False
