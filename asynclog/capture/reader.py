"""The reader is the worker's end of the queue. It takes what the device has finished, in order.

A task that needs numbers from the device, such as a count or a deferred call, records them under a
tag before it is queued. The reader keeps those apart from the logged values, for that task.
"""

import math
import struct
import time
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from asynclog.capture.extension import PackedRecords, read_packed
from asynclog.capture.queue import CallQueue
from asynclog.capture.records import (
    DEVICE_SIZE,
    POSITION,
    ROW,
    SPAN_ID,
    STEP,
    Record,
    to_entries,
    to_rows,
)
from asynclog.core.entries import NO_ENTRIES, NO_SPAN, SPAN, Entries, join, sort_by
from asynclog.core.tasks import Tagged, Task
from asynclog.device import driver
from asynclog.device.ring import Ring
from asynclog.runtime.diagnostics import Diagnostics

_PATIENCE_S = 2.0  # with a device whose queries fail


class Unfinished(NamedTuple):
    """Identifies a queued call that the device has not finished."""

    position: int
    step: int | None


class _Taken:
    """Holds what has arrived in one tick."""

    def __init__(self, tasks: list[Task], position: int) -> None:
        self.tasks = tasks
        self.records: list[Record] = []
        self.rows = bytearray()
        self.position = position


class QueueReader:
    """The worker owns it. Any thread may read the counters, and set `skip_unfinished`."""

    def __init__(self, queue: CallQueue, ring: Ring, diagnostics: Diagnostics) -> None:
        self.position = 0  # the ring's cells before this one have been read
        self.media_bytes = 0  # taken so far
        self.lost = 0  # calls that the device never finished
        self.lost_from_spans: set[int] = set()  # their span ids; the worker empties it
        self.tagged: Tagged = {}  # until each tag's task removes its numbers
        self.unfinished: Unfinished | None = None  # the call that the last `take` stopped at
        self.skip_unfinished = False  # `close` has run out of time
        self._failing_since = math.inf
        self._items, self._urgent = queue.items, queue.urgent
        self._ring = ring
        self._diagnostics = diagnostics

    def take(self, tasks: list[Task]) -> Entries:
        """Return the values that have arrived, up to the first call that has not.

        Tasks are appended to `tasks`, where the caller still has them if decoding fails.
        """
        tasks += [self._urgent.popleft() for _ in range(len(self._urgent))]
        taken = _Taken(tasks, self.position)
        try:
            with driver.capture_safe_queries() as may_query:
                if (may_query and self._take_finished(taken)) or self.skip_unfinished:
                    self._take_items(taken, skips=True)
            return self._set_tagged_aside(self._to_entries(taken))
        finally:
            self.position = taken.position  # only now, as it lets new calls overwrite those cells

    def _take_finished(self, taken: _Taken) -> bool:
        """Return True if the rest will never arrive."""
        try:
            if not self._take_items(taken, skips=False):
                self._ring.probe()
        except RuntimeError as error:
            return self._has_failed_for_good(error)
        self._failing_since = math.inf
        return False

    def _take_items(self, taken: _Taken, skips: bool) -> bool:
        """Return False at an item that has not arrived. With `skips`, drop such items instead."""
        items, count = self._items, len(self._items)
        self._ring.collect(is_last_chance=skips)
        for _ in range(count):
            item = items.popleft()
            if isinstance(item, tuple):
                is_done = self._take_record(item, taken, skips)
            elif isinstance(item, PackedRecords):
                is_done = self._take_packed(item, taken, skips)
            else:
                is_done = self._take_task(item, taken, skips)
            if not is_done:
                items.appendleft(item)
                self.unfinished = _identify(item)
                return False
        self.unfinished = None
        return True

    def _take_record(self, record: Record, taken: _Taken, skips: bool) -> bool:
        count = record[DEVICE_SIZE]
        if not count or self._ring.has_arrived(record[POSITION], count):
            taken.records.append(record)
        elif skips:
            self._lose(record[SPAN_ID])
        else:
            return False
        taken.position = record[POSITION]
        return True

    def _take_packed(self, packed: PackedRecords, taken: _Taken, skips: bool) -> bool:
        """Calls that have not arrived stay in `packed`."""
        while True:
            start, end, span_id = read_packed(packed, self._ring, taken.rows)
            if start == len(packed):
                return True
            del packed[: end if skips else start]
            if not skips:
                return False
            self._lose(span_id)

    def _take_task(self, task: Task, taken: _Taken, skips: bool) -> bool:
        try:
            has_arrived = task.has_arrived()
        except RuntimeError:
            if not skips:
                self._items.appendleft(task)
                raise
            has_arrived = task.does_without_device
        if has_arrived:
            taken.tasks.append(task)
            taken.records += task.records()
        elif skips:
            self.lost += 1
        else:
            return False
        taken.position = max(taken.position, task.position)
        self.media_bytes += task.nbytes
        return True

    def _lose(self, span_id: int) -> None:
        self.lost += 1
        self.lost_from_spans.add(span_id)

    def _to_entries(self, taken: _Taken) -> Entries:
        parts = []
        if taken.rows:
            parts.append(rows := np.frombuffer(taken.rows, ROW))
            taken.position = max(taken.position, int(rows["order"][-1]))
        if taken.records:
            parts.append(to_rows(taken.records))
        entries = [to_entries(rows, self._ring) for rows in parts]
        if len(entries) > 1:
            return sort_by(join(entries), "order")
        return entries[0] if entries else NO_ENTRIES

    def _set_tagged_aside(self, entries: Entries) -> Entries:
        if not len(entries) or entries[SPAN].min() >= NO_SPAN:
            return entries
        is_tagged = entries[SPAN] < NO_SPAN
        numbers = entries.compress(is_tagged)[[SPAN, "name", "value", "rest"]].tolist()
        # Tuples, which the garbage collector stops tracking.
        self.tagged.update((tag, tuple(group)) for tag, group in groupby(numbers, itemgetter(0)))
        return entries.compress(~is_tagged)

    def _has_failed_for_good(self, error: RuntimeError) -> bool:
        """A query may also fail for a while, and is then tried again at the next tick."""
        reason, now = str(error).partition("\n")[0], time.monotonic()
        if "captur" in reason.lower():  # another thread is capturing a graph
            return False
        self._failing_since = min(self._failing_since, now)
        if "device-side assert" not in reason and now - self._failing_since < _PATIENCE_S:
            return False
        self._diagnostics.warn_once(
            "device", f"the device has failed ({reason}); the values that it finished are written"
        )
        return True


def _identify(item: Record | PackedRecords | Task) -> Unfinished:
    if isinstance(item, tuple):
        return Unfinished(item[POSITION], item[STEP])
    if isinstance(item, PackedRecords):  # its first `Call`, as in c/extension.h
        return Unfinished(*struct.unpack_from("2q", item))
    return Unfinished(item.position, getattr(item, "step", None))
