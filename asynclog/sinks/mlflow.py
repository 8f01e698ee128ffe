"""Logs to an MLflow run through its client, since the active run belongs to the user's thread."""

import dataclasses
import json
from collections.abc import Iterator
from typing import Any

from asynclog.core.batch import Batch
from asynclog.core.media import Config, Histogram, Image, Media, Text
from asynclog.errors import AsyncLogError, Rejected, needs_extra
from asynclog.sinks.base import SinkContext, WarnOnce, check_every, ignore_warning
from asynclog.sinks.calls import current_caller
from asynclog.sinks.escaping import escaper
from asynclog.sinks.guard import guarded, open_loggers

_METRICS_PER_REQUEST = 1_000
_MAX_PARAMETER_LENGTH = 6_000
# One bad key loses a whole request. Keys are also paths: no empty, `.` or `..` parts.
_key_of = escaper(r"[^\w.\- /]|^/|/\Z|(?<=/)/|^\.|(?<=/)\.", max_length=250)


@guarded
class MLflow:
    """Logs to the run `run_id`, else to the active one, else to a new one that it ends.

    Histograms, images and text become artifacts, at `<name>/<step>`. A config becomes parameters.
    """

    def __init__(
        self,
        run_id: str | None = None,
        *,
        tracking_uri: str | None = None,
        experiment: str | None = None,
        every: int | None = None,
    ) -> None:
        self.every = check_every(every)
        self.run_id = self._given_id = run_id
        self._tracking_uri = tracking_uri
        self._experiment = experiment
        self._client: Any = None
        self._owned = False  # it started the run, and so ends it
        self._warn_once: WarnOnce = ignore_warning

    def open(self, context: SinkContext) -> None:
        with needs_extra("mlflow"):
            import mlflow
        self._warn_once = context.warn_once
        run_id = self._given_id or self._active_run_id()
        if loggers := open_loggers(self):
            if run_id == (None if self._owned else self.run_id):
                return  # this logger shares the run with those
            self._leave_run(loggers)
        self._client = mlflow.MlflowClient(self._tracking_uri)
        self._owned = run_id is None
        run = self._client.get_run(run_id) if run_id else self._create_run()
        self.run_id = run.info.run_id

    def write(self, batch: Batch) -> Iterator[int]:
        from mlflow.entities import Metric

        metrics: list[Metric] = []
        rows = 0
        for step, when, values in batch.rows():
            if rows and len(metrics) + len(values) > _METRICS_PER_REQUEST:
                self._log_batch(metrics=metrics)
                yield rows
                metrics, rows = [], 0
            metrics += [
                Metric(_key_of(k), float(v), int(when * 1e3), step) for k, v in values.items()
            ]
            rows += 1
        self._log_batch(metrics=metrics)

    def write_media(self, media: Media) -> None:
        content, path = media.content, f"{_key_of(media.name)}/{media.step}"
        if isinstance(content, Config):
            self._log_config(content)
        elif isinstance(content, Image):
            self._client.log_image(self.run_id, content.pillow(), f"{path}.png")
        elif isinstance(content, Text):
            self._client.log_text(self.run_id, content.text, f"{path}.txt")
        elif isinstance(content, Histogram):
            text = json.dumps(dataclasses.asdict(content), default=lambda array: array.tolist())
            self._client.log_text(self.run_id, text, f"{path}.json")

    def close(self) -> None:
        if self._owned:
            self._client.set_terminated(self.run_id)

    def _active_run_id(self) -> str | None:
        import mlflow

        if self._tracking_uri or self._experiment:
            return None
        if current_caller() is not None:
            self._warn_once(
                "mlflow thread",
                "the sink that wraps MLflow() does not pass on open(), so your thread's active run "
                "is out of sight, and a new run is used: pass on open(), or give MLflow(run_id)",
            )
        active = mlflow.active_run()
        return str(active.info.run_id) if active else None

    def _leave_run(self, loggers: list[SinkContext]) -> None:
        """The sink moves to another run, while loggers that were never closed are on this one."""
        if self._client.get_run(self.run_id).info.status == "RUNNING":
            raise AsyncLogError(
                f"this MLflow sink is open in another logger, on the run {self.run_id}, and cannot "
                "log to two runs: close that logger first, or give each its own MLflow()"
            )
        for logger in list(loggers):
            logger.drain()

    def _create_run(self) -> Any:
        import mlflow

        if self._experiment is None and self._tracking_uri is None:
            run = mlflow.start_run()  # honours mlflow.set_experiment() and the environment
            mlflow.end_run("RUNNING")
            return run
        name = self._experiment or "Default"
        known = self._client.get_experiment_by_name(name)
        experiment_id = known.experiment_id if known else self._client.create_experiment(name)
        return self._client.create_run(experiment_id)

    def _log_config(self, config: Config) -> None:
        from mlflow.entities import Param

        wanted = {
            _key_of(k or "_"): str(v)[:_MAX_PARAMETER_LENGTH] for k, v in config.flat().items()
        }
        known = self._client.get_run(self.run_id).data.params
        if changed := [key for key, value in wanted.items() if known.get(key, value) != value]:
            self._warn_once(
                "mlflow parameters",
                f"MLflow cannot change a parameter, so it keeps the first values of {changed}",
            )
        self._log_batch(params=[Param(k, v) for k, v in wanted.items() if k not in known])

    def _log_batch(self, **entities: Any) -> None:
        from mlflow.exceptions import MlflowException

        try:
            self._client.log_batch(self.run_id, synchronous=True, **entities)
        except MlflowException as error:
            if error.error_code == "INVALID_PARAMETER_VALUE":
                raise Rejected(str(error)) from error
            raise
