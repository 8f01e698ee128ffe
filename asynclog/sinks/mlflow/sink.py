"""Logs to an MLflow run through its client, since the active run belongs to the user's thread."""

from collections.abc import Iterator
from typing import Any, cast

from asynclog.core.batch import Batch, Item
from asynclog.core.media import Media
from asynclog.core.pickling import pickled_by_arguments
from asynclog.core.state import Outcome
from asynclog.errors import Rejected, needs_extra
from asynclog.sinks.base import (
    BuiltInSink,
    Layers,
    Only,
    ReplayContext,
    SinkContext,
    check_axis,
    check_every,
    check_layers,
    check_only,
)
from asynclog.sinks.binding import current_binding, recall, remember
from asynclog.sinks.guard import guarded
from asynclog.sinks.mlflow.failures import (
    is_missing,
    rejecting_refusals,
    warning_if_slow,
    without_retries,
)
from asynclog.sinks.mlflow.open_run import OpenRun
from asynclog.sinks.mlflow.runs import (
    ENDED,
    Lease,
    held_lease,
    run_in_environment,
    start_run,
    start_system_metrics,
)
from asynclog.sinks.paths import without_passwords


@guarded
@pickled_by_arguments
class MLflow(BuiltInSink):
    """Logs to the run `run_id`, else to the active one, else to a new one.

    A run that it starts, or that had ended, is ended with the logger's outcome. Histograms, images
    and text become artifacts, at `<name>/<step>`. A config becomes parameters. With an `axis`,
    that counter's total takes the place of the metrics' step.
    """

    takes_corrections = False  # MLflow keeps every value that it is sent for a step
    layers: Layers
    axis: str | None

    def __init__(
        self,
        run_id: str | None = None,
        *,
        tracking_uri: str | None = None,
        experiment: str | None = None,
        every: int | None = None,
        only: Only = None,
        layers: Layers = "thinned",
        axis: str | None = None,
    ) -> None:
        self.axis = check_axis(axis)
        self.layers = check_layers(layers)
        self.every = check_every(every)
        self._only_globs = check_only(only)
        self.run_id = self._given_id = run_id
        self._tracking_uri = tracking_uri
        self._experiment = experiment
        self._newest: _Use | None = None
        self._sharing: tuple[_Use, ...] = ()  # those of the newest run that this sink started

    def open(self, context: SinkContext) -> None:
        with needs_extra("mlflow"):
            import mlflow
        if (use := recall(self)) is not None and use.is_open:  # a wrapper passes `open` on twice
            return
        if not isinstance(context, ReplayContext):
            # Nobody would try again, so this keeps the client's own retries.
            uri = str(self._tracking_uri or mlflow.get_tracking_uri())
            with warning_if_slow(uri, context.warn_once):
                self._open(mlflow.MlflowClient(self._tracking_uri), context)
            return
        try:
            with without_retries(), rejecting_refusals():
                self._open(mlflow.MlflowClient(self._tracking_uri), context)
        except mlflow.MlflowException as error:
            if is_missing(error):
                raise Rejected(str(error)) from error
            raise

    def write(self, batch: Batch) -> Iterator[int]:
        yield from self._use().run.write(batch)

    def write_media(self, media: Media) -> None:
        self._use().run.write_media(media)

    def close(self) -> None:
        self._use().close()

    def terminate(self) -> None:
        """The process is about to die, so the user's own code will not end the run either."""
        use = self._use()
        use.run.end("failed" if use.outcome() == "failed" else "killed", unless_ended=True)

    def _replay_arguments(self) -> list[str]:
        if (use := self._use()) is None:
            uri = self._tracking_uri and without_passwords(str(self._tracking_uri))
            return [f"mlflow:{self.run_id or ''}", *(["--tracking-uri", uri] if uri else [])]
        run_id = "" if use.run.has_vanished else use.run.id  # without one, a replay starts a run
        arguments = [f"mlflow:{run_id}", "--tracking-uri", use.run.store.public_uri]
        if not run_id and self._experiment:
            arguments += "--experiment", self._experiment
        if outcome := use.outcome_for_replay():
            arguments += "--outcome", outcome
        return arguments

    def _unconfirmed(self) -> list[Item]:
        return []  # each request is waited for

    def _open(self, client: Any, context: SinkContext) -> None:
        if run_id := self._given_id or self._active_run_id(context):
            use = _Use(self._join(client, run_id, context), context)
        else:
            use = _Use(self._shared_run() or self._start(client, context), context)
            self._sharing = (*(each for each in self._sharing if each.run is use.run), use)
        self._newest, self.run_id = use, use.run.id
        remember(self, use)

    def _use(self) -> "_Use":
        return cast(_Use, recall(self) or self._newest)

    def _join(self, client: Any, run_id: str, context: SinkContext) -> OpenRun:
        info, lease = client.get_run(run_id).info, held_lease(run_id)
        is_resumed = self._given_id and not isinstance(context, ReplayContext)
        if is_resumed and info.status in ENDED and info.lifecycle_stage == "active":
            client.update_run(run_id, status="RUNNING")
            lease = lease or _new_lease(client, run_id, context)
        return OpenRun(client, info, lease, context.warn_once)

    def _start(self, client: Any, context: SinkContext) -> OpenRun:
        is_replay = isinstance(context, ReplayContext)
        if is_replay and (run_id := run_in_environment(client, self._experiment)):
            return self._join(client, run_id, context)  # it keeps its status
        run_id = start_run(client, self._tracking_uri, self._experiment)
        lease = held_lease(run_id) or _new_lease(client, run_id, context)
        return OpenRun(client, client.get_run(run_id).info, lease, context.warn_once)

    def _shared_run(self) -> OpenRun | None:
        """Loggers that open a sink before any of them has logged mean to share one run.

        A logger that comes later is the next trial of a sweep, and needs a run of its own.
        """
        uses = [use for use in self._sharing if use.is_open]
        for use in uses:
            if use.run.is_empty:
                use.context.drain()
        return next((use.run for use in uses if use.is_open and use.run.is_empty), None)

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


def _new_lease(client: Any, run_id: str, context: SinkContext) -> Lease:
    if isinstance(context, ReplayContext):  # this machine's load says nothing about the saved run
        return Lease(run_id)
    return Lease(run_id, start_system_metrics(client, run_id, context.warn_once))


class _Use:
    """Tracks one logger's use of a run, which several loggers may share."""

    def __init__(self, run: OpenRun, context: SinkContext) -> None:
        self.run = run
        self.context = context
        self.is_open = True
        if run.lease is not None:
            run.lease.holders.add(self)

    def outcome(self) -> Outcome:
        ours = self.context.outcome or "finished"
        return ours if self.run.lease is None else self.run.lease.outcome_with(ours)

    def outcome_for_replay(self) -> Outcome | None:
        """If the run is ours to end, and MLflow has not heard of its end, a replay must end it."""
        if isinstance(self.context, ReplayContext):
            is_ours = self.run.lease is not None
            return self.context.saved_outcome or ("finished" if is_ours else None)
        is_unended = self.run.has_vanished or (self.is_open and self.run.lease is not None)
        return self.outcome() if is_unended and self.context.outcome else None

    def close(self) -> None:
        """The logger calls this again after an outage."""
        if not self.is_open:
            return
        if self.run.lease is not None:
            if self.run.lease.leave(self, self.context.outcome):
                self.run.end(self.outcome())
                self.run.lease.stop_system_metrics()
        elif isinstance(self.context, ReplayContext) and self.context.saved_outcome:
            self.run.end(self.context.saved_outcome)
        self.is_open = False
