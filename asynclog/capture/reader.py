"""The worker's end of the queue: it takes what the device has finished, strictly in order."""

from asynclog.capture.queue import CallQueue
from asynclog.capture.records import DEVICE_SIZE, EVENTS, POSITION, SPAN_ID, Record, to_entries
from asynclog.core.entries import Entries
from asynclog.core.tasks import Task
from asynclog.device import driver
from asynclog.device.ring import Ring
from asynclog.runtime.diagnostics import Diagnostics


class QueueReader:
    """Owned by the worker. Any thread may read the counters, and set `skip_unfinished`."""

    def __init__(self, queue: CallQueue, ring: Ring, diagnostics: Diagnostics) -> None:
        self.position = 0  # the ring's cells before this one have been read
        self.media_bytes = 0  # taken so far
        self.lost = 0  # calls that the device never finished
        self.lost_from_spans: set[int] = set()  # their span ids; the worker empties it
        self.skip_unfinished = False  # the device has failed, or `close` has run out of time
        self._items, self._urgent = queue.items, queue.urgent
        self._ring = ring
        self._diagnostics = diagnostics

    def take(self, tasks: list[Task]) -> Entries:
        """The values that have arrived, up to the first call that has not.

        Tasks are appended to `tasks`, where the caller still has them if decoding fails.
        """
        tasks += [self._urgent.popleft() for _ in range(len(self._urgent))]
        driver.spare_graph_captures()
        records: list[Record] = []
        items, position = self._items, self.position
        try:
            for _ in range(len(items)):
                item = items.popleft()
                arrived = self._has_arrived(item)
                if not arrived:
                    if not self._will_never_arrive():
                        items.appendleft(item)
                        break
                    arrived = self._has_arrived(item)  # it may have, just before the failure
                    self.lost += not arrived
                if isinstance(item, tuple):
                    position = item[POSITION]
                    if arrived:
                        records.append(item)
                    else:
                        self.lost_from_spans.add(item[SPAN_ID])
                else:
                    position = max(position, item.position)
                    self.media_bytes += item.nbytes
                    if arrived:
                        tasks.append(item)
                        records += item.records()
            return to_entries(records, self._ring)
        finally:
            self.position = position  # only now, as it lets new calls overwrite those cells

    def _has_arrived(self, item: Record | Task) -> bool:
        if isinstance(item, tuple):
            count = item[DEVICE_SIZE]
            if not count:
                return True
            if not self._ring.has_arrived(item[POSITION], count):
                return False
        try:
            if isinstance(item, Task):
                return item.has_arrived()
            return not item[EVENTS] or all(event.query() for event in item[EVENTS])
        except RuntimeError as error:
            # The device has failed, so no event answers. A record has passed the test of its
            # stamps above, which still holds; a task has nothing but its events.
            self._note_failure(error)
            return isinstance(item, tuple)

    def _will_never_arrive(self) -> bool:
        if not self.skip_unfinished and (error := self._ring.device_failure()):
            self._note_failure(error)
        return self.skip_unfinished

    def _note_failure(self, error: Exception) -> None:
        self.skip_unfinished = True
        reason = str(error).partition("\n")[0]
        self._diagnostics.warn_once(
            "device", f"the device has failed ({reason}); the values that it finished are written"
        )
