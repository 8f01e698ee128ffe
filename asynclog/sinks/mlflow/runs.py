"""Starts and ends MLflow runs as MLflow's own calls would, in any store.

The private names of MLflow's stores and of its `fluent` module are here.
"""

import os
import time
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from asynclog.core.state import Outcome
from asynclog.runtime import terminal
from asynclog.sinks.base import WarnOnce
from asynclog.sinks.paths import without_passwords

ENDED = ("FINISHED", "FAILED", "KILLED")
_BEST_FIRST: tuple[Outcome, ...] = ("finished", "killed", "failed")


class Store:
    """Describes the store behind a client, as it is when this is made."""

    def __init__(self, client: Any) -> None:
        self.backend = backend = client._tracking_client.store
        self.public_uri = without_passwords(str(client.tracking_uri))  # good in any directory
        self._path: str | None = None  # of a local store
        url = getattr(getattr(backend, "engine", None), "url", None)
        if url is not None and url.drivername == "sqlite" and os.path.isfile(url.database or ""):
            self._path = os.path.abspath(url.database)
            self.public_uri = f"sqlite:///{self._path}"
        elif hasattr(backend, "root_directory"):
            self._path = os.path.abspath(backend.root_directory)
            self.public_uri = Path(self._path).as_uri()
        self._identity = self._identify()

    def was_removed(self) -> bool:
        """Tell whether a local store's file or directory is gone, or is now another one."""
        return self._identify() != self._identity

    def _identify(self) -> int | None:
        return os.stat(self._path).st_ino if self._path and os.path.exists(self._path) else None


class Lease:
    """Tracks who uses a run that this process has started or resumed. The last to leave ends it.

    Any thread may use it: each change is one operation on a set.
    """

    def __init__(self, run_id: str, monitor: Any = None) -> None:
        self.holders: set[object] = set()
        self._monitor = monitor  # of system metrics
        self._outcomes: set[Outcome] = set()
        _leases[run_id] = self

    def outcome_with(self, outcome: Outcome | None) -> Outcome:
        """Return the worst of this outcome and those of the holders that have left."""
        return max([outcome or "finished", *self._outcomes.copy()], key=_BEST_FIRST.index)

    def leave(self, holder: object, outcome: Outcome | None) -> bool:
        """Return whether the run must now be ended."""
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


def start_run(client: Any, tracking_uri: str | None, experiment: str | None) -> str:
    """Start a run, but do not make it active. `mlflow.start_run()` knows only the default store."""
    from mlflow.tracking import fluent
    from mlflow.tracking.context.registry import resolve_tags

    if tracking_uri is None and experiment is None:
        started = str(fluent.start_run(log_system_metrics=False).info.run_id)
        # This is what `end_run` does in the process. In the store it would set an end time.
        fluent._active_run_stack.get().pop()
        fluent._last_active_run_id.set(started)
        return started
    if run_id := run_in_environment(client, experiment):
        client.update_run(run_id, status="RUNNING")
        del os.environ["MLFLOW_RUN_ID"]  # as MLflow does, so that the next run is a new one
        return run_id
    where = _experiment_named(client, experiment) if experiment else _default_experiment(client)
    return str(client.create_run(where, tags=resolve_tags()).info.run_id)


def start_system_metrics(client: Any, run_id: str, warn_once: WarnOnce) -> Any:
    """Return MLflow's running monitor, or None if the user has not turned system metrics on."""
    from mlflow.environment_variables import MLFLOW_ENABLE_SYSTEM_METRICS_LOGGING

    if not MLFLOW_ENABLE_SYSTEM_METRICS_LOGGING.get():
        return None
    try:
        from mlflow.system_metrics.system_metrics_monitor import SystemMetricsMonitor

        # Older releases know only the default store.
        where = {} if _is_default_store(client) else {"tracking_uri": client.tracking_uri}
        monitor = SystemMetricsMonitor(run_id, resume_logging=True, **where)
    except Exception as error:  # such as if psutil is missing
        reason = without_passwords(repr(error))
        warn_once("mlflow system metrics", f"MLflow cannot log system metrics: {reason}")
        return None
    monitor.start()
    return monitor


def run_in_environment(client: Any, experiment: str | None) -> str | None:
    """Return the run that MLFLOW_RUN_ID names, unless it is in another store or experiment."""
    from mlflow.exceptions import MlflowException

    if not (run_id := os.environ.get("MLFLOW_RUN_ID")):
        return None
    try:
        run = client.get_run(run_id)
    except MlflowException as error:
        if error.error_code == "RESOURCE_DOES_NOT_EXIST" and not _is_default_store(client):
            return None
        raise
    if experiment is not None and experiment != client.get_experiment(run.info.experiment_id).name:
        return None
    return run_id


def _default_experiment(client: Any) -> str | None:
    import mlflow
    from mlflow.tracking import fluent
    from mlflow.tracking.default_experiment.registry import get_experiment_id

    if _is_default_store(client):
        return fluent._get_experiment_id()
    # `set_experiment` chose in the default store, where its id may mean another experiment. It
    # also puts that id into the environment.
    chosen = fluent._active_experiment_id
    if name := os.environ.get("MLFLOW_EXPERIMENT_NAME"):
        return _experiment_named(client, name)
    if chosen:
        return _experiment_named(client, mlflow.get_experiment(chosen).name)
    return os.environ.get("MLFLOW_EXPERIMENT_ID") or get_experiment_id()


def _is_default_store(client: Any) -> bool:
    import mlflow

    return bool(client.tracking_uri == mlflow.get_tracking_uri())


def _experiment_named(client: Any, name: str) -> str:
    from mlflow.exceptions import MlflowException

    if client.get_experiment_by_name(name) is None:
        try:
            return str(client.create_experiment(name))
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":  # another trial has just made it
                raise
    return str(client.get_experiment_by_name(name).experiment_id)
