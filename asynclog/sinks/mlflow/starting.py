"""Starting an MLflow run where MLflow's own calls would, in any store."""

import os
from typing import Any

from asynclog.sinks.base import WarnOnce
from asynclog.sinks.urls import without_passwords


def start_run(client: Any, tracking_uri: str | None, experiment: str | None) -> str:
    """As `mlflow.start_run()`, which knows only the default store. It is not made active."""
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
    """Gives MLflow's running monitor, or None if the user has not turned system metrics on."""
    from mlflow.environment_variables import MLFLOW_ENABLE_SYSTEM_METRICS_LOGGING

    if not MLFLOW_ENABLE_SYSTEM_METRICS_LOGGING.get():
        return None
    try:
        from mlflow.system_metrics.system_metrics_monitor import SystemMetricsMonitor

        # Older releases know only the default store.
        where = {} if _is_default_store(client) else {"tracking_uri": client.tracking_uri}
        monitor = SystemMetricsMonitor(run_id, resume_logging=True, **where)
    except Exception as error:  # such as for want of psutil
        reason = without_passwords(repr(error))
        warn_once("mlflow system metrics", f"MLflow cannot log system metrics: {reason}")
        return None
    monitor.start()
    return monitor


def start_successor(client: Any, experiment: str | None, experiment_id: str) -> str:
    """In place of a run that has vanished. The experiment's name comes first, if it is known."""
    from mlflow.tracking.context.registry import resolve_tags

    where = _experiment_named(client, experiment) if experiment else experiment_id
    return str(client.create_run(where, tags=resolve_tags()).info.run_id)


def run_in_environment(client: Any, experiment: str | None) -> str | None:
    """The run that MLFLOW_RUN_ID names, unless it is in another store or experiment than ours."""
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
