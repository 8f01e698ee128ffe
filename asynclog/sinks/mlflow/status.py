"""Who ends a run, and with which status, when several sinks or loggers write to it."""

import time
from typing import Any
from weakref import WeakValueDictionary

from asynclog.core.state import Outcome
from asynclog.runtime import terminal
from asynclog.sinks.mlflow.stores import Store

ENDED = ("FINISHED", "FAILED", "KILLED")
_BEST_FIRST: tuple[Outcome, ...] = ("finished", "killed", "failed")


class Lease:
    """A run that this process has started or resumed. The last holder to leave ends it.

    Any thread may use it: each change is one operation on a set.
    """

    def __init__(self, run_id: str, monitor: Any = None) -> None:
        self.holders: set[object] = set()
        self._monitor = monitor  # of system metrics
        self._outcomes: set[Outcome] = set()
        _leases[run_id] = self

    def outcome_with(self, outcome: Outcome | None) -> Outcome:
        """The worst of this one and those of the holders that have left."""
        return max([outcome or "finished", *self._outcomes.copy()], key=_BEST_FIRST.index)

    def leave(self, holder: object, outcome: Outcome | None) -> bool:
        """Whether the run is now to be ended."""
        self._outcomes.add(outcome or "finished")
        self.holders.discard(holder)
        return not self.holders

    def stop_system_metrics(self) -> None:
        """`finish` prints. Without it, the monitor stops once it sees that the run has ended."""
        if self._monitor is not None and not terminal.must_avoid_locks():
            self._monitor.finish()


_leases: WeakValueDictionary[str, Lease] = WeakValueDictionary()


def held_lease(run_id: str) -> Lease | None:
    lease = _leases.get(run_id)
    return lease if lease is not None and lease.holders else None


def end_run(client: Any, store: Store, run_id: str, outcome: Outcome) -> None:
    from mlflow.entities import RunStatus

    if terminal.must_avoid_locks():  # `set_terminated` prints the run's address first
        status = RunStatus.from_string(outcome.upper())
        store.backend.update_run_info(run_id, status, int(time.time() * 1e3), None)
    else:
        client.set_terminated(run_id, outcome.upper())
