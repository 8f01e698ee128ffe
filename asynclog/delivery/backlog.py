"""What one sink has yet to get: in order, bounded, and with every value counted."""

import threading
from collections import deque
from typing import NamedTuple, TypedDict

from asynclog.core.batch import Batch, Item
from asynclog.core.flag import Flag
from asynclog.sinks.calls import count_values

_ITEM_OVERHEAD_BYTES = 1024


class SinkStats(TypedDict):
    written: int
    pending: int
    dropped: int
    saved: int
    incomplete: int
    last_error: BaseException | None


class Command(NamedTuple):
    """A method of the sink to call, such as `flush`. Unlike items, commands are never dropped."""

    method: str
    items_before: int  # how many had been put when it came
    done: Flag


class Backlog:
    """The worker puts, the sink's thread takes, and any thread may read. A lock guards it all."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.nbytes = 0  # with the item that is being written
        self.closed = False
        self._lock = threading.RLock()
        self._items: deque[Item] = deque()
        self._commands: deque[Command] = deque()
        self._items_put = 0
        self._stats = SinkStats(
            written=0, pending=0, dropped=0, saved=0, incomplete=0, last_error=None
        )

    @property
    def full(self) -> bool:
        return self.nbytes > self.max_bytes

    @property
    def awaited(self) -> bool:
        """Whether a `flush` or a `close` is waiting for the sink."""
        return bool(self._commands)

    def stats(self) -> SinkStats:
        with self._lock:
            return self._stats.copy()

    def put(self, item: Item, may_drop: bool) -> bool:
        """True if older items were dropped to make room."""
        with self._lock:
            self._items_put += 1
            self.nbytes += _size(item)
            self._stats["pending"] += count_values(item)
            if self.closed:
                self._drop(item)
                return False
            self._items.append(item)
            overflowed = False
            while self.full and may_drop and len(self._items) > 1:
                self._drop(self._items.popleft())  # the last steps matter most
                overflowed = True
            return overflowed

    def put_command(self, method: str) -> Flag:
        with self._lock:
            self._commands.append(command := Command(method, self._items_put, Flag()))
            return command.done

    def take(self) -> Item | Command | None:
        """What is next, if anything. The caller gives it to `finish` before taking more."""
        with self._lock:
            items_gone = self._items_put - len(self._items)
            if self._commands and self._commands[0].items_before <= items_gone:
                return self._commands[0]
            return self._items.popleft() if self._items else None

    def settle(self, written: int = 0, dropped: int = 0) -> None:
        """Count values of the item that was taken as no longer pending."""
        with self._lock:
            self._stats["pending"] -= written + dropped
            self._stats["written"] += written
            self._stats["dropped"] += dropped

    def note_error(self, error: BaseException) -> None:
        with self._lock:
            self._stats["last_error"] = error

    def finish(self, taken: Item | Command) -> None:
        with self._lock:
            if isinstance(taken, Command):
                self._commands.popleft().done.set()
            else:
                self.nbytes -= _size(taken)

    def close(self) -> None:
        """Drop the items that are waiting, and any that come later."""
        with self._lock:
            self.closed = True
            while self._items:
                self._drop(self._items.popleft())

    def _drop(self, item: Item) -> None:
        self.settle(dropped=count_values(item))
        self.finish(item)


def _size(item: Item) -> int:
    return _ITEM_OVERHEAD_BYTES + (item._nbytes if isinstance(item, Batch) else item.nbytes)
