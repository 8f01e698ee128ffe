"""Logs to an MLflow run through its client, since the active run belongs to the user's thread."""

import dataclasses
import json
from collections.abc import Iterator
from typing import Any, cast

from asynclog.core.batch import Batch
from asynclog.core.media import Config, Histogram, Image, Media, Text
from asynclog.errors import Rejected, needs_extra
from asynclog.sinks.base import SinkContext, check_every
from asynclog.sinks.binding import Binding, current_binding, recall, remember
from asynclog.sinks.escaping import escaper
from asynclog.sinks.guard import guarded
from asynclog.sinks.selection import Only, check_only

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
        only: Only = None,
    ) -> None:
        self.every = check_every(every)
        self._only_globs = check_only(only)
        self.run_id = self._given_id = run_id
        self._tracking_uri = tracking_uri
        self._experiment = experiment
        self._newest: _Run | None = None

    def open(self, context: SinkContext) -> None:
        with needs_extra("mlflow"):
            import mlflow
        client = mlflow.MlflowClient(self._tracking_uri)
        run = getattr(self, "_newest", None)  # a pickle of release 0.1 lacks it
        if run_id := self._given_id or self._active_run_id(context):
            run = _Run(client, client.get_run(run_id).info.run_id, None, context)
        elif run is not None and run.owner is self and run.can_be_shared(context):
            run.share(context)
        else:
            run = _Run(client, self._create_run(client).info.run_id, self, context)
        self._newest, self.run_id = run, run.id
        remember(self, run)

    def write(self, batch: Batch) -> Iterator[int]:
        return self._run().write(batch)

    def write_media(self, media: Media) -> None:
        self._run().write_media(media)

    def close(self) -> None:
        self._run().close()

    def _run(self) -> "_Run":
        return cast(_Run, recall(self) or self._newest)

    def _active_run_id(self, context: SinkContext) -> str | None:
        import mlflow

        if self._tracking_uri or self._experiment:
            return None
        active, binding = mlflow.active_run(), current_binding()
        if active is None and binding is not None and binding.is_open:
            context.warn_once(
                "mlflow thread",
                "MLflow() is being opened on the sink's thread, which cannot see your active run, "
                "so it starts a new one: have its wrapper pass on open(), or give MLflow(run_id)",
            )
        return str(active.info.run_id) if active else None

    def _create_run(self, client: Any) -> Any:
        import mlflow

        if self._experiment is None and self._tracking_uri is None:
            run = mlflow.start_run()  # honours mlflow.set_experiment() and the environment
            mlflow.end_run("RUNNING")
            return run
        name = self._experiment or "Default"
        known = client.get_experiment_by_name(name)
        experiment_id = known.experiment_id if known else client.create_experiment(name)
        return client.create_run(experiment_id)


class _Run:
    """An MLflow run, as the loggers that have opened it write to it."""

    def __init__(self, client: Any, run_id: str, owner: MLflow | None, context: SinkContext):
        self.id = run_id
        self.owner = owner  # the sink that started the run, and so ends it
        self._client = client
        self._warn_once = context.warn_once
        # A function for each logger that has opened the run. It also tells the loggers apart.
        self._drains = {context.drain}
        self._open_for: set[Binding | None] = {current_binding()}
        self._is_empty = True

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()  # a pickled sink leaves its run behind

    def can_be_shared(self, context: SinkContext) -> bool:
        """Loggers that open a sink before any of them has logged mean to share one run.

        A logger that comes later is the next trial of a sweep, and needs a run of its own.
        """
        if context.drain in self._drains:
            return True
        if self._open_for and self._is_empty:
            for drain in list(self._drains):
                drain()
        return bool(self._open_for) and self._is_empty

    def share(self, context: SinkContext) -> None:
        self._drains.add(context.drain)
        self._open_for.add(current_binding())

    def close(self) -> None:
        self._open_for -= {current_binding(), None}
        if self.owner is not None and (current_binding() is None or not self._open_for):
            self._client.set_terminated(self.id)

    def write(self, batch: Batch) -> Iterator[int]:
        from mlflow.entities import Metric

        self._is_empty = False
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
        self._is_empty = False
        content, path = media.content, f"{_key_of(media.name)}/{media.step}"
        if isinstance(content, Config):
            self._log_config(content)
        elif isinstance(content, Image):
            self._client.log_image(self.id, content.pillow(), f"{path}.png")
        elif isinstance(content, Text):
            self._client.log_text(self.id, content.text, f"{path}.txt")
        elif isinstance(content, Histogram):
            text = json.dumps(dataclasses.asdict(content), default=lambda array: array.tolist())
            self._client.log_text(self.id, text, f"{path}.json")

    def _log_config(self, config: Config) -> None:
        from mlflow.entities import Param

        wanted = {
            _key_of(k or "_"): str(v)[:_MAX_PARAMETER_LENGTH] for k, v in config.flat().items()
        }
        known = self._client.get_run(self.id).data.params
        if changed := [key for key, value in wanted.items() if known.get(key, value) != value]:
            self._warn_once(
                "mlflow parameters",
                f"MLflow cannot change a parameter, so it keeps the first values of {changed}",
            )
        self._log_batch(params=[Param(k, v) for k, v in wanted.items() if k not in known])

    def _log_batch(self, **entities: Any) -> None:
        from mlflow.exceptions import MlflowException

        try:
            self._client.log_batch(self.id, synchronous=True, **entities)
        except MlflowException as error:
            if error.error_code == "INVALID_PARAMETER_VALUE":
                raise Rejected(str(error)) from error
            raise
