"""A wandb run inside a tracker, which makes the `run.log` calls for us."""

from contextlib import ExitStack
from typing import Any

from asynclog.sinks.base import SinkContext
from asynclog.sinks.wandb import hooks, runs
from asynclog.sinks.wandb.unconfirmed import Unconfirmed


class InnerRun:
    """Of one logger. Used by the sink's thread, but for `_before_finish`."""

    def __init__(self, run: Any, context: SinkContext) -> None:
        self._run = run
        self._context = context
        self.unconfirmed = Unconfirmed(run, leaves_rows_open=True)
        self._unhook = ExitStack()
        self._unhook.callback(hooks.before_teardown(run, self._before_finish))
        if unhook := hooks.before_finish(run, self._before_finish):
            self._unhook.callback(unhook)

    def close(self) -> None:
        self._unhook.close()
        self.unconfirmed.close()
        with self.unconfirmed.watching():
            runs.check_upload(self._run)

    def terminate(self) -> None:
        with self.unconfirmed.watching():
            runs.finish(self._run, "killed")

    def _before_finish(self) -> None:
        self.unconfirmed.expect_end()
        self._context.drain()
