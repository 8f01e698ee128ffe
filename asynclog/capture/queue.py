"""The queue from the user's threads to the worker, taken strictly in the order of the calls."""

from collections import deque

from asynclog.capture.records import Snapshot, to_entries
from asynclog.core.entries import Entries
from asynclog.core.tasks import Task
from asynclog.device import driver
from asynclog.device.ring import Ring
from asynclog.runtime.diagnostics import Diagnostics


class Intake:
    """The user's threads append to `queue` and read the counters. The rest is the worker's."""

    def __init__(self, ring: Ring, diagnostics: Diagnostics) -> None:
        self.queue: deque[Snapshot | Task] = deque()
        self.position = 0  # the ring's cells before this one have been read
        self.media_bytes = 0  # taken so far
        self.lost = 0  # calls that the device never finished
        self.lost_from_spans: set[int] = set()  # the worker empties it
        self.skip_unfinished = False
        self._ring = ring
        self._diagnostics = diagnostics

    def take(self, tasks: list[Task]) -> Entries:
        """All that has arrived, up to the first call that has not. Tasks go into `tasks`."""
        driver.spare_graph_captures()
        snapshots: list[Snapshot] = []
        queue, position = self.queue, self.position
        try:
            for _ in range(len(queue)):
                item = queue.popleft()
                arrived = self._has_arrived(item)
                if not arrived:
                    if not self._will_never_arrive():
                        queue.appendleft(item)
                        break
                    arrived = self._has_arrived(item)  # it may have, just before the failure
                    self.lost += not arrived
                if isinstance(item, tuple):
                    position = item[1]
                    if arrived:
                        snapshots.append(item)
                    else:
                        self.lost_from_spans.add(item[5])
                else:
                    position = max(position, item.order)
                    self.media_bytes += item.nbytes
                    if arrived:
                        tasks.append(item)
                        snapshots += item.snapshots()
            return to_entries(snapshots, self._ring)
        finally:
            self.position = position

    def _has_arrived(self, item: Snapshot | Task) -> bool:
        if isinstance(item, tuple):
            count = item[0][1]
            if not count:
                return True
            if not self._ring.has_arrived(item[1], count):
                return False
        try:
            if isinstance(item, Task):
                return item.has_arrived()
            return not item[7] or all(event.query() for event in item[7])
        except RuntimeError as error:  # the device has failed, and only stamps can be believed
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
