"""What has been sent to wandb's service, and would be lost if that died now.

`run.log` returns once a row is on a socket, and the service keeps rows in memory for many seconds.
So we hold on to them too. Now and then we have the service write its file, and let them go. If it
dies, the file tells which of them arrived, and the logger saves the others.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from asynclog.core.batch import Item
from asynclog.errors import Gone
from asynclog.sinks.wandb import commands, hooks, service
from asynclog.sinks.wandb.run_log import RunLog
from asynclog.sinks.wandb.sent import Sent, missing_from

_BYTES_BETWEEN_CONFIRMATIONS = 2**20  # each adds 32 KiB of filler to the file
_OPEN_ROW_BYTES = 2**22


class Unconfirmed:
    """Of one logger and one run. Used by the sink's thread, but for `expect_end`."""

    def __init__(self, run: Any, *, leaves_rows_open: bool) -> None:
        """`leaves_rows_open`: the service holds the newest step's row until another step comes."""
        self._run = run
        self._has_service = not hooks.is_finished(run) and hooks.can_intercept(run)
        self._leaves_rows_open = leaves_rows_open
        self._is_ending = self._has_ended = False
        self._reason: str | None = None  # why it is gone
        self._sent: list[Sent] = []
        self._new_bytes = 0  # since the last confirmation
        self._log = self._open_log()
        self._offset = 0 if self._log is None else self._log.size  # at the last confirmation
        self._stalled_at: int | None = None  # the size at which the file last stood still

    def add(self, item: Item, called_at: Sequence[float] | None = None) -> None:
        """After `run.log` has taken the item. Never raises, since the item counts as written."""
        if self._has_service:
            self._sent.append(sent := Sent(item, self._offset, called_at))
            self._new_bytes += sent.nbytes
            if self._new_bytes >= _BYTES_BETWEEN_CONFIRMATIONS:
                with suppress(ConnectionError):  # the service is dead, as the next call will tell
                    self._confirm()
            if self._log is not None:
                self._log.restore()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Around calls of wandb's. If they fail for good, this raises Gone with what is lost."""
        if self._reason is not None:
            raise Gone(self._reason)
        try:
            yield
        except Gone as error:
            raise self._gone(str(error)) from error
        except Exception as error:
            if not self._has_service or hooks.is_finished(self._run):
                raise
            if not (isinstance(error, service.ServiceDied) or service.has_died(self._run)):
                raise
            service.wait_for_end(self._run)
            raise self._gone("wandb's service has died") from error

    def flush(self) -> None:
        """Raises Gone unless the service is alive, and has all that was sent."""
        is_last = self._is_ending
        with self.watching():
            if self._is_running():
                service.wait_for_service(self._run)
            if is_last:
                self._confirm()
                self._has_ended, self._sent = True, []  # the run's end commits an open row

    def expect_end(self) -> None:
        """The user is ending the run, so the next `flush` is the last to ask the service."""
        self._is_ending = True

    def close(self) -> None:
        """Raises Gone unless all is in the run's file, but for a row that is still open."""
        self.flush()
        with self.watching():
            self._confirm()
        self._close_log()

    def _is_running(self) -> bool:
        return self._has_service and not (self._has_ended or hooks.is_finished(self._run))

    def _confirm(self) -> None:
        """If the service lives but its file cannot tell, we trust it: memory must stay bounded."""
        if self._new_bytes and self._is_running():
            with suppress(TimeoutError):
                service.wait_for_service(self._run)
                self._wait_for_file()
        self._new_bytes = 0
        self._sent = self._open_row() if self._leaves_rows_open else []

    def _wait_for_file(self) -> None:
        if (log := self._log) is not None and log.size != self._stalled_at:
            try:
                log.catch_up()
            except TimeoutError:
                self._stalled_at = log.size
            self._offset = log.size

    def _open_row(self) -> list[Sent]:
        sent = [each for each in self._sent if each.config is None]
        parts: list[Sent] = []
        room = _OPEN_ROW_BYTES
        newest = sent[-1].steps[-1] if sent else None
        for each in reversed(sent):
            part = each.only([step == newest for step in each.steps])
            if part is None or (room := room - part.nbytes) < 0:
                break
            parts.append(part)
        return parts[::-1]

    def _gone(self, reason: str) -> Gone:
        log = self._log = self._log or self._open_log()
        if log and log.size and not self._run.offline:
            reason = f"{reason}; {commands.sync_advice(self._run)}"
        self._reason, sent, self._sent = reason, self._sent, []
        missing = missing_from(log.records(sent[0].offset) if log and sent else (), sent)
        self._close_log()
        return Gone(reason, missing)

    def _open_log(self) -> RunLog | None:
        with suppress(OSError):  # an online run may be told to keep none
            return RunLog(self._run) if self._has_service else None
        return None

    def _close_log(self) -> None:
        if self._log is not None:
            self._log.close()
            self._log = None
