"""Logs to an MLflow run through its client, since the active run belongs to the user's thread."""

import dataclasses
import json
import os
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import PureWindowsPath
from typing import Any, cast

from asynclog.core.batch import Batch, Row
from asynclog.core.media import Config, Histogram, Image, Media, Text
from asynclog.errors import Rejected, needs_extra
from asynclog.sinks.base import SinkContext, check_every
from asynclog.sinks.binding import Binding, current_binding, recall, remember
from asynclog.sinks.escaping import Spellings, escaper
from asynclog.sinks.guard import guarded
from asynclog.sinks.mlflow_runs import start_run
from asynclog.sinks.selection import Only, check_only

_METRICS_PER_REQUEST = 1_000
_MAX_PARAMETER_LENGTH = 6_000
_MAX_KEY_LENGTH = 250
_MAX_FILE_NAME_BYTES = 255
_MAX_PATH_BYTES = 750  # object stores allow 1,024, with the run's own prefix
# What every release of MLflow takes, on every platform. Runs hold these spellings, so they must not
# change. Keys are also paths: no empty, `.` or `..` parts.
_key_of = escaper(r"[^\w.\- /]|^/|/\Z|(?<=/)/|^\.|(?<=/)\.", max_length=_MAX_KEY_LENGTH)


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
            run_id = start_run(client, self._tracking_uri, self._experiment)
            run = _Run(client, run_id, self, context)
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
        # Only a name that needs escaping makes these ask the server.
        held = cache(lambda: client.get_run(run_id).data)
        self._metrics = self._spellings("metric", _is_valid_key, lambda key: key in held().metrics)
        self._parameters = self._spellings(
            "parameter", _is_valid_key, lambda key: key in held().params
        )
        self._artifacts = self._spellings(
            "artifact", _is_valid_path, lambda key: bool(client.list_artifacts(run_id, key))
        )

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
        self._is_empty = False
        rows: list[Row] = []
        count = 0
        for row in batch.rows():
            if rows and count + len(row.values) > _METRICS_PER_REQUEST:
                self._log_metrics(rows)
                yield len(rows)
                rows, count = [], 0
            rows.append(row)
            count += len(row.values)
        self._log_metrics(rows)

    def write_media(self, media: Media) -> None:
        self._is_empty = False
        if isinstance(media.content, Config):
            self._log_config(media.content)
        elif isinstance(media.content, Image | Text | Histogram):
            upload = partial(self._log_artifact, media)
            _send(upload, lambda _: self._artifacts.withdraw(media.name.__eq__))

    def _log_artifact(self, media: Media) -> None:
        content, path = media.content, f"{self._artifacts.key_of(media.name)}/{media.step}"
        if isinstance(content, Image):
            self._client.log_image(self.id, content.pillow(), f"{path}.png")
        elif isinstance(content, Text):
            self._client.log_text(self.id, content.text, f"{path}.txt")
        elif isinstance(content, Histogram):
            text = json.dumps(dataclasses.asdict(content), default=lambda array: array.tolist())
            self._client.log_text(self.id, text, f"{path}.json")

    def _log_config(self, config: Config) -> None:
        from mlflow.entities import Param

        settings = {name: str(value) for name, value in config.flat().items()}
        if len(settings) < _count_leaves(config.values):
            self._warn_once(
                "mlflow nested parameters",
                "the config has a key with a '/' that is also the path of a nested key. MLflow's "
                "parameters are flat, so it gets only the later of the two: rename one",
            )
        if long := [name for name, text in settings.items() if len(text) > _MAX_PARAMETER_LENGTH]:
            self._warn_once(
                "mlflow long parameters",
                f"MLflow keeps only the first {_MAX_PARAMETER_LENGTH:,} characters of a "
                f"parameter's value, so {long[0]!r:.80} is cut: use logger.text() for long ones",
            )
        known = self._client.get_run(self.id).data.params

        def parameters() -> list[Any]:
            key_of = self._parameters.key_of
            wanted = {key_of(k): text[:_MAX_PARAMETER_LENGTH] for k, text in settings.items()}
            if changed := [key for key, text in wanted.items() if known.get(key, text) != text]:
                self._warn_once(
                    "mlflow parameters",
                    f"MLflow cannot change a parameter, so it keeps the first values of {changed}",
                )
            return [Param(key, text) for key, text in wanted.items() if key not in known]

        self._log_batch(self._parameters, lambda: {"params": parameters()})

    def _log_metrics(self, rows: list[Row]) -> None:
        from mlflow.entities import Metric

        def metrics() -> list[Any]:
            return [
                Metric(self._metrics.key_of(name), float(value), int(when * 1e3), step)
                for step, when, values in rows
                for name, value in values.items()
            ]

        self._log_batch(self._metrics, lambda: {"metrics": metrics()})

    def _log_batch(self, spellings: Spellings, entities: Callable[[], dict[str, Any]]) -> None:
        _send(
            lambda: self._client.log_batch(self.id, synchronous=True, **entities()),
            lambda message: spellings.withdraw(partial(_is_quoted_in, message)),
        )

    def _spellings(
        self, kind: str, accepts: Callable[[str], bool], has: Callable[[str], bool]
    ) -> Spellings:
        warn_once = self._warn_once

        def renamed(name: str, key: str) -> None:
            warn_once(
                ("mlflow names", kind),
                f"in MLflow, the {kind} {name!r:.80} is {key!r}, and others like it are respelled "
                "too: MLflow forbids the name, or this run already has that spelling",
            )

        return Spellings(accepts=accepts, escape=_escape, has=has, renamed=renamed)


def _send(request: Callable[[], object], respell: Callable[[str], bool]) -> None:
    """A server may be stricter about names than its client, if it is older or on Windows.

    So `respell` gets its refusal, and tells whether the request is worth making again.
    """
    from mlflow.exceptions import MlflowException

    while True:
        try:
            request()
            return
        except MlflowException as error:
            if error.error_code != "INVALID_PARAMETER_VALUE":
                raise
            if not respell(str(error)):
                raise Rejected(str(error)) from error


def _is_valid_key(name: str) -> bool:
    """We ask MLflow, as its rule differs between releases and between platforms."""
    from mlflow.exceptions import MlflowException
    from mlflow.utils.validation import _validate_metric_name

    try:
        _validate_metric_name(name)
    except MlflowException:
        return False
    return len(name) <= _MAX_KEY_LENGTH


def _is_valid_path(name: str) -> bool:
    """For an artifact, which may become a file or part of a URL."""
    forbidden = set("\\#%?" + '<>:"|*' * (os.name == "nt"))
    parts = name.split("/")
    return (
        name.isprintable()
        and forbidden.isdisjoint(name)
        and not name.startswith("..")
        and not PureWindowsPath(name).is_absolute()
        and all(part not in ("", ".", "..") for part in parts)
        and all(len(part.encode()) <= _MAX_FILE_NAME_BYTES for part in parts)
        and len(name.encode()) <= _MAX_PATH_BYTES
    )


def _escape(name: str) -> str:
    return _key_of(name or "_")


def _is_quoted_in(message: str, name: str) -> bool:
    return json.dumps(name) in message or f"'{name}'" in message


def _count_leaves(values: dict[str, Any]) -> int:
    return sum(_count_leaves(v) if isinstance(v, dict) and v else 1 for v in values.values())
