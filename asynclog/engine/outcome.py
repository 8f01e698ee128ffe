"""This module decides how a run ended, from what is going on as its logger closes."""

import sys
import time

from asynclog.core.state import Outcome, outcome_of
from asynclog.runtime import sigterm

_AFTERMATH_S = 120.0  # a process that is still there so long after SIGTERM was not meant to end


class Ending:
    """It is made with the logger. An exception that is older than that did not end the run.

    So a second try that is made inside an `except` block can still finish.
    """

    def __init__(self) -> None:
        self._older = {_fingerprint(error) for error in (None, sys.exception(), _uncaught())}
        self._began_at = time.monotonic()

    @property
    def is_terminating(self) -> bool:
        """SIGTERM has come, and SIGKILL is likely to follow."""
        return sigterm.received_at() > max(self._began_at, time.monotonic() - _AFTERMATH_S)

    def outcome(self, at_exit: bool) -> Outcome:
        if self.is_terminating:
            return "killed"
        errors = sys.exception(), _uncaught() if at_exit else None
        return outcome_of(next((x for x in errors if _fingerprint(x) not in self._older), None))


def _uncaught() -> BaseException | None:
    """Python sets `last_value` as it prints a traceback. At a prompt, that ends no run."""
    return None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)


def _fingerprint(error: BaseException | None) -> object:
    """Identify the exception without keeping it, as its traceback may hold a whole model."""
    traceback = getattr(error, "__traceback__", None)
    return id(error), type(error), traceback and traceback.tb_lineno
