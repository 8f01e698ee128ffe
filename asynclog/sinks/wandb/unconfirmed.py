"""Keeps what was sent to wandb's service until the run's file is sure to have it.

`run.log` returns once a row is on a socket, and the service holds rows in memory for many seconds.
So the sink keeps them too. After each 1 MiB it has the service write its file, and lets them go.
If the service dies, the logger saves all that is kept. The file may already have some of that.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from asynclog.core.batch import Batch, Item
from asynclog.core.media import Config, Media
from asynclog.errors import Gone
from asynclog.sinks.wandb import hooks, runs, service

_BYTES_BETWEEN_CONFIRMATIONS = 2**20  # each confirmation adds 32 KiB of filler to the file
_MAX_CARRIED_BYTES = 2**22  # of the items that a confirmation does not cover
_ITEM_OVERHEAD_BYTES = 2**10


@dataclass
class _Sent:
    item: Item
    rows: int | None = None  # how many are sent so far, while the item is being written


class Unconfirmed:
    """It serves one logger and one run. The sink's thread owns it.

    Any thread may call `items` and `expect_end`.
    """

    def __init__(self, run: Any, *, leaves_rows_open: bool) -> None:
        """With `leaves_rows_open`, the service holds a step's row until the next step comes."""
        self._run = run
        self._has_service = not hooks.is_finished(run) and hooks.can_intercept(run)
        self._leaves_rows_open = leaves_rows_open
        self._is_ending = self._has_ended = False
        self._is_waiting = False  # for a call into wandb, or after one that has failed
        self._gone_because: str | None = None
        self._sent: list[_Sent] = []
        self._new_bytes = 0  # since the last confirmation
        self._file = self._open_file()
        self._stalled_at: int | None = None  # the size at which the file last stopped growing

    def items(self) -> list[Item]:
        """Return the items that count as written, but may never reach the run's file.

        A service that has answered its last call will still write them.
        """
        return self._kept() if self._gone_because or self._is_waiting else []

    def add(self, media: Media) -> None:
        """Keep media that wandb has taken. This never raises, as they count as written."""
        if self._has_service:
            self._sent.append(_Sent(media))
            self._count(media)

    def adding(self, batch: Batch, counts: Iterator[int]) -> Iterator[int]:
        """Pass on a write's counts of rows, and keep each row before it counts as written."""
        if not self._has_service:
            yield from counts
            return
        self._sent.append(sent := _Sent(batch, rows := 0))
        try:
            for count in counts:
                sent.rows = rows = rows + count
                yield count
        finally:
            if rows:
                self._count(_first_rows(batch, rows))
            else:
                self._sent.pop()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Wrap calls to wandb, and raise Gone if they can never work again."""
        if self._gone_because is not None:
            raise Gone(self._gone_because)
        self._is_waiting = True
        if self._has_lost_offline_file():  # the service lives, and can still finish the run
            raise Gone("the offline run's directory was removed")
        try:
            yield
            self._is_waiting = False
        except Gone as error:
            raise self._give_up(str(error)) from error
        except Exception as error:
            if not self._has_service or hooks.is_finished(self._run):
                raise
            if not (isinstance(error, service.ServiceDied) or service.has_died(self._run)):
                raise
            raise self._give_up("wandb's service has died") from error

    def flush(self) -> None:
        """Raise Gone unless the service is alive, and has received all that was sent."""
        is_last = self._is_ending
        with self.watching():
            if self._is_running():
                service.wait_for_service(self._run)
            if is_last:
                self._confirm(is_last=True)
                self._has_ended, self._sent = True, []  # the run's end commits an open row

    def expect_end(self) -> None:
        """Note that the user is ending the run: the next `flush` is the last to ask the service."""
        self._is_ending = True

    def close(self) -> None:
        """Raise Gone unless the run's file has everything, except for a row that is still open."""
        try:
            self.flush()
            with self.watching():
                self._confirm(is_last=True)
        except Gone:
            self._close_file()
            raise
        self._close_file()

    def _kept(self) -> list[Item]:
        parts = ((sent.item, sent.rows) for sent in self._sent[:])
        return [_first_rows(item, rows) for item, rows in parts if rows != 0]

    def _is_running(self) -> bool:
        return self._has_service and not (self._has_ended or hooks.is_finished(self._run))

    def _has_lost_offline_file(self) -> bool:
        """The service goes on writing to a removed file. Only an online run survives that."""
        is_removed = self._file is not None and self._file.is_removed
        return is_removed and self._run.offline and self._is_running()

    def _count(self, item: Item) -> None:
        self._new_bytes += _size_of(item)
        if self._new_bytes >= _BYTES_BETWEEN_CONFIRMATIONS:
            with suppress(ConnectionError, Gone):  # the next call will report it
                self._confirm()

    def _confirm(self, is_last: bool = False) -> None:
        """Let go of what the file has. If it cannot tell, keep the newest items up to the bound.

        An offline run has only its file, so this raises Gone before it would let go of more.
        """
        if not self._new_bytes and (not is_last or self._stalled_at is None):
            return
        items = self._kept()
        if is_confirmed := not self._is_running() or self._wait_for_file():
            items = _newest_row(items) if self._leaves_rows_open else []
        carried = _newest_that_fit(items, _MAX_CARRIED_BYTES)
        is_stalled = not is_confirmed and self._file is not None and self._run.offline
        if is_stalled and (is_last or len(carried) < len(items)):
            raise self._give_up("the offline run's file has stopped growing, as on a full disk")
        self._sent, self._new_bytes = list(map(_Sent, carried)), 0

    def _wait_for_file(self) -> bool:
        """Return whether the file is known to have all that was sent. Raises ServiceDied."""
        file = self._file
        try:
            service.wait_for_service(self._run)
            if file is None or file.size == self._stalled_at:
                return False
            file.catch_up()
        except TimeoutError:
            self._stalled_at = None if file is None else file.size
            return False
        return True

    def _give_up(self, reason: str) -> Gone:
        file = self._file = self._file or self._open_file()
        if file and file.size and not self._run.offline:
            reason = f"{reason}; {runs.sync_advice(self._run)}"
        self._gone_because = reason
        self._close_file()
        return Gone(reason)

    def _open_file(self) -> service.RunFile | None:
        with suppress(OSError):  # an online run may be told to keep no file
            return service.RunFile(self._run) if self._has_service else None
        return None

    def _close_file(self) -> None:
        if self._file is not None:
            self._file.close()
            self._file = None


def _first_rows(item: Item, rows: int | None) -> Item:
    if isinstance(item, Media) or rows is None:
        return item
    return item.slice(0, item.row_bounds.item(rows))


def _size_of(item: Item) -> int:
    return item.nbytes + _ITEM_OVERHEAD_BYTES


def _newest_row(items: list[Item]) -> list[Item]:
    """Return the parts of the last items that are at the newest step."""
    parts: list[Item] = []
    newest = None
    for item in reversed(items):
        if isinstance(item, Media) and isinstance(item.content, Config):
            continue
        step = item.steps.item(-1) if isinstance(item, Batch) else item.step
        if parts and step != newest:
            break
        newest = step
        parts.append(item.take(item.steps == step) if isinstance(item, Batch) else item)
    return parts[::-1]


def _newest_that_fit(items: list[Item], room: int) -> list[Item]:
    first = len(items)
    while first and (room := room - _size_of(items[first - 1])) >= 0:
        first -= 1
    return items[first:]
