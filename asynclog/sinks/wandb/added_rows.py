"""Hiding from a script the rows that its run has only because every step is logged."""

from collections.abc import Callable
from typing import Any

from asynclog.sinks.wandb import hooks
from asynclog.sinks.wandb.rows import is_sending_our_row

_ATTRIBUTE = "_asynclog_added_rows"


class AddedRows:
    """Each moves wandb's step on, and wandb drops a call whose `step=` is behind. So the script's
    steps are moved by as many, for the rest of the run's life."""

    def __init__(self, run: Any) -> None:
        self.count = 0
        hooks.intercept(run, hooks.ROW, hooks.Layer.ADDED_ROWS, self._on_row)
        hooks.intercept(run, hooks.STEP_READ, hooks.Layer.ADDED_ROWS, self._on_step_read)

    @classmethod
    def of(cls, run: Any) -> "AddedRows":
        if _ATTRIBUTE not in vars(run):
            vars(run)[_ATTRIBUTE] = cls(run)
        return vars(run)[_ATTRIBUTE]

    def _on_row(self, send: hooks.Send, call: hooks.Message) -> None:
        if call.HasField("step") and not is_sending_our_row():
            call.step.num += self.count
        send(call)

    def _on_step_read(self, read: Callable[[], int]) -> int:
        return read() - self.count
