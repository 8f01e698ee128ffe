"""Backpressure makes a call wait if it is too far ahead of the device, worker or a strict sink."""

import time
from collections.abc import Callable

from asynclog.capture.queue import CallQueue
from asynclog.capture.reader import QueueReader
from asynclog.core.tasks import Task
from asynclog.device.ring import LAP
from asynclog.limits import MAX_MEDIA_BYTES_IN_FLIGHT, MAX_VALUES_IN_FLIGHT, MAX_VALUES_PER_CALL

_CHECK_EVERY_VALUES = 30_000  # also keeps the worker's batches small enough for the cache
_POLL_S = 0.002

# A cell of the ring is reused LAP positions later, and the worker must have read it by then. A
# write can be ahead of the worker by at most the sum of:
#   - what `admit` lets stay in flight;
#   - what later calls add before they are checked again;
#   - the last of those calls, with its weight. It counts twice: if its leaves do not fit the cached
#     plan, it takes new positions for the right one.
assert MAX_VALUES_IN_FLIGHT + _CHECK_EVERY_VALUES + 2 * (MAX_VALUES_PER_CALL + 1) <= LAP


class Backpressure:
    """The user's threads call this, under the queue's lock."""

    def __init__(
        self,
        queue: CallQueue,
        reader: QueueReader,
        must_wait_for_sinks: Callable[[], bool],
        wake_worker: Callable[[], None],
    ) -> None:
        self._queue = queue
        self._reader = reader
        self._must_wait_for_sinks = must_wait_for_sinks
        self._wake_worker = wake_worker

    def admit(self) -> bool:
        """Wait until there is room for more unchecked calls. Return False to drop this call."""
        queue, reader = self._queue, self._reader
        if not queue.accepts_calls():
            return False
        position = queue.position
        if position - reader.position >= _CHECK_EVERY_VALUES:
            # A call that fails takes positions but queues nothing. Queue a task that does nothing,
            # so that the worker moves past those positions. Otherwise this could wait for ever.
            queue.submit(Task())
            self._wake_worker()
        self._wait_while(lambda: position - reader.position > MAX_VALUES_IN_FLIGHT)
        self._wait_while(self._must_wait_for_sinks)
        queue.unchecked_until = position + _CHECK_EVERY_VALUES
        # `close` can run without the lock, and the line above may have undone its request for a
        # check. So check again.
        queue.refuse_if_closed()
        return True

    def wait_for_media_room(self, nbytes: int) -> None:
        """An item that is larger than the whole limit waits until no other media is queued."""
        queue, reader, room = self._queue, self._reader, MAX_MEDIA_BYTES_IN_FLIGHT - nbytes
        if queue.media_bytes - reader.media_bytes > room:
            self._wait_while(lambda: queue.media_bytes - reader.media_bytes > max(room, 0))

    def _wait_while(self, condition: Callable[[], bool]) -> None:
        while condition():
            self._queue.refuse_if_closed()
            self._wake_worker()
            time.sleep(_POLL_S)
