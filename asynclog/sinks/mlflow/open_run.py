"""Writes to one MLflow run, so that a value that MLflow refuses costs no other."""

import dataclasses
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from asynclog.core.batch import Batch, Row
from asynclog.core.exact import Number
from asynclog.core.media import Config, Histogram, Image, Media, Text
from asynclog.core.state import Outcome
from asynclog.errors import Gone, Rejected
from asynclog.sinks.base import WarnOnce
from asynclog.sinks.mlflow import keys
from asynclog.sinks.mlflow.failures import (
    is_missing,
    refused_files,
    rejecting_refusals,
    without_retries,
)
from asynclog.sinks.mlflow.runs import ENDED, Lease, Store, end_run

T = TypeVar("T")
_Point = tuple[str, Number, float, int]  # name, value, time, step

_METRICS_PER_REQUEST = 1_000
_MAX_PARAMETER_LENGTH = 6_000


class OpenRun:
    """Writes one sink's values. Without a lease the run is the user's, who ends it."""

    def __init__(self, client: Any, info: Any, lease: Lease | None, warn_once: WarnOnce) -> None:
        self.id: str = info.run_id
        self.lease = lease
        self.store = Store(client)
        self.is_empty = True
        self.has_vanished = False
        self._client = client
        self._warn_once = warn_once
        self._keys = keys.Keys(client, self.id, warn_once)

    def write(self, batch: Batch) -> Iterator[int]:
        self.is_empty = False
        rows: list[Row] = []
        count = 0
        for row in batch.charted_rows():
            if rows and count + len(row.values) > _METRICS_PER_REQUEST:
                yield from self._write_rows(rows)
                rows, count = [], 0
            rows.append(row)
            count += len(row.values)
        yield from self._write_rows(rows)

    def write_media(self, media: Media) -> None:
        self.is_empty = False
        if isinstance(media.content, Config):
            self._write_config(media.content)
        elif isinstance(media.content, Image | Text | Histogram):
            upload = partial(self._log_artifact, media)
            self._send(upload, lambda _: self._keys.artifacts.escape_refused(media.name.__eq__))

    def end(self, outcome: Outcome, unless_ended: bool = False) -> None:
        def request() -> None:
            if not unless_ended or self._client.get_run(self.id).info.status not in ENDED:
                end_run(self._client, self.store, self.id, outcome)

        with suppress(Gone):  # there is no run left to end
            self._request(request)

    def _write_rows(self, rows: list[Row]) -> Iterator[int]:
        """One bad value has its whole request refused. Halving the request finds its row."""
        points = [(name, x, when, step) for step, when, xs in rows for name, x in xs.items()]
        if len(rows) == 1:
            _send_what_is_taken(self._log_metrics, points)
        else:
            try:
                self._log_metrics(points)
            except Rejected:
                yield from self._write_rows(rows[: len(rows) // 2])
                yield from self._write_rows(rows[len(rows) // 2 :])
                return
        yield len(rows)

    def _write_config(self, config: Config) -> None:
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
        _send_what_is_taken(self._log_parameters, list(settings.items()))

    def _log_metrics(self, points: Sequence[_Point]) -> None:
        from mlflow.entities import Metric

        def request() -> None:
            key_of = self._keys.metrics.key_of
            metrics = [
                Metric(key_of(k), float(x), int(at * 1e3), step) for k, x, at, step in points
            ]
            self._client.log_batch(self.id, metrics=metrics, synchronous=True)

        def rename(refusal: str) -> bool:
            nonlocal points
            sent = (self._keys.metrics.key_of(name) for name, *_ in points)
            points = points[keys.count_stored(sent, refusal) :]
            return keys.replace_refused(self._keys.metrics, refusal)

        self._send(request, rename)

    def _log_parameters(self, settings: Sequence[tuple[str, str]]) -> None:
        from mlflow.entities import Param

        def request() -> None:
            known, key_of = self._client.get_run(self.id).data.params, self._keys.parameters.key_of
            wanted = {key_of(name): text[:_MAX_PARAMETER_LENGTH] for name, text in settings}
            if changed := [key for key, text in wanted.items() if known.get(key, text) != text]:
                self._warn_once(
                    "mlflow parameters",
                    f"MLflow cannot change a parameter, so it keeps the first values of {changed}",
                )
            new = [Param(key, text) for key, text in wanted.items() if key not in known]
            self._client.log_batch(self.id, params=new, synchronous=True)

        self._send(request, lambda refusal: keys.replace_refused(self._keys.parameters, refusal))

    def _log_artifact(self, media: Media) -> None:
        content, path = media.content, f"{self._keys.artifacts.key_of(media.name)}/{media.step}"
        if isinstance(content, Image):
            self._client.log_image(self.id, content.pillow(), f"{path}.png")
        elif isinstance(content, Text):
            self._client.log_text(self.id, content.text, f"{path}.txt")
        elif isinstance(content, Histogram):
            text = json.dumps(dataclasses.asdict(content), default=lambda array: array.tolist())
            self._client.log_text(self.id, text, f"{path}.json")

    def _send(self, request: Callable[[], None], rename: Callable[[str], bool]) -> None:
        """`rename` gets a refusal's text, and tells whether the request now has new keys."""
        while True:
            try:
                return self._request(request)
            except Rejected as error:
                if not rename(str(error)):
                    raise

    def _request(self, request: Callable[[], None]) -> None:
        """Raise Rejected only if the store refuses the request twice while it answers others.

        A store that refused everything may have recovered just before we checked. A file store's
        refusal of a key leaves no doubt, and it has kept the values ahead of that key.
        """
        try:
            self._request_once(request)
        except Rejected as error:
            if refused_files(str(error)):
                raise
            self._request_once(request)

    def _request_once(self, request: Callable[[], None]) -> None:
        if self.store.was_removed():
            raise self._vanished()
        with without_retries():
            try:
                with rejecting_refusals():
                    request()
            except Exception as error:
                if isinstance(error, Rejected) or is_missing(error):
                    self._check_run()
                raise

    def _check_run(self) -> None:
        """Raise Gone if the run is deleted or missing.

        If the store refuses this request too, its error passes, and the logger retries.
        """
        try:
            stage = self._client.get_run(self.id).info.lifecycle_stage
        except Exception as error:
            if is_missing(error):
                raise self._vanished() from error
            raise
        if stage == "deleted":
            raise Gone(f"the run {self.id} was deleted: restore it in MLflow")

    def _vanished(self) -> Gone:
        self.has_vanished = True
        return Gone(f"MLflow's store no longer has the run {self.id}")


def _send_what_is_taken(send: Callable[[Sequence[T]], None], parts: Sequence[T]) -> None:
    """If some of the parts are refused, send all the others before raising that."""
    refusal, groups = None, [parts]
    while groups:
        try:
            send(group := groups.pop())
        except Rejected as error:
            if len(group) > 1:
                groups += group[len(group) // 2 :], group[: len(group) // 2]
            else:
                refusal = error
    if refusal is not None:
        raise refusal


def _count_leaves(values: dict[str, Any]) -> int:
    return sum(_count_leaves(v) if isinstance(v, dict) and v else 1 for v in values.values())
