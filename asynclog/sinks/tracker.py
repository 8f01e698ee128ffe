"""Logs through the trackers that asynclog has no sink of its own for."""

import inspect
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from asynclog.core.batch import Batch, Item
from asynclog.core.media import Config, Media, Text
from asynclog.core.pickling import pickled_by_arguments
from asynclog.errors import Gone
from asynclog.sinks.base import (
    BuiltInSink,
    Layers,
    Only,
    SinkContext,
    WarnOnce,
    check_axis,
    check_every,
    check_only,
    ignore_warning,
)
from asynclog.sinks.binding import recall, remember
from asynclog.sinks.foreign import Caller, destination_of, wandb_run_of
from asynclog.sinks.guard import guarded
from asynclog.sinks.mlflow.runs import Store
from asynclog.sinks.tensorboard import is_summary_writer, records
from asynclog.sinks.tensorboard.given import GivenWriter, directory_of
from asynclog.sinks.wandb import runs
from asynclog.sinks.wandb.open_run import InnerRun
from asynclog.sinks.wandb.rows import safe_file_names
from asynclog.sinks.wandb.sink import as_wandb_object


class _Opened(NamedTuple):
    caller: Caller
    warn_once: WarnOnce
    unsaved: list[Item]  # logged since the tracker was last saved
    run: InnerRun | None = None


@guarded
@pickled_by_arguments
class Tracker(BuiltInSink):
    """Logs through a Lightning logger, an Accelerate tracker, DVCLive, or anything with wandb's
    `log(values, step=)`. The tracker is yours: it is saved, but never finished. With an `axis`,
    that counter's total takes the place of the step.
    """

    takes_corrections = False  # few trackers can replace a point
    layers: Layers = "thinned"
    axis: str | None
    _steps_only_rise = True  # as with wandb's own step
    _replay_to: Sequence[str] = ()  # known once it is open

    def __init__(
        self, tracker: Any, *, every: int | None = None, only: Only = None, axis: str | None = None
    ) -> None:
        if not is_tracker(tracker):
            raise TypeError(
                "Tracker takes an object with log_metrics(values, step) or log(values, step=), "
                f"not {tracker!r:.80}"
            )
        self.every = check_every(every)
        self.axis = check_axis(axis)
        self._only_globs = check_only(only)
        self.tracker = tracker

    def open(self, context: SinkContext) -> None:
        run = wandb_run_of(self.tracker)  # a Lightning logger starts it now, on the user's thread
        inner = None if run is None else InnerRun(run, context)
        self._replay_to = replay_arguments(self.tracker)
        remember(self, _Opened(Caller(), context.warn_once, [], inner))

    def write(self, batch: Batch) -> Iterator[int]:
        opened, counts = self._opened(), self._log_rows(batch)
        with self._watching():
            yield from (
                counts if opened.run is None else opened.run.unconfirmed.adding(batch, counts)
            )
            opened.unsaved.append(batch)
            self._save()

    def write_media(self, media: Media) -> None:
        with self._watching():
            self._write_media(media)
        if (run := self._opened().run) is not None:
            run.unconfirmed.add(media)

    def flush(self) -> None:
        with self._watching():
            self._save()
        if is_summary_writer(writer := destination_of(self.tracker)):
            writer.flush()
        if (run := self._opened().run) is not None:
            run.unconfirmed.flush()

    def close(self) -> None:
        if (run := self._opened().run) is not None:
            run.close()

    def terminate(self) -> None:
        """Nobody else will finish a wandb run now, and its last row may still be open."""
        if (run := self._opened().run) is not None:
            run.terminate()

    def _replay_arguments(self) -> list[str]:
        return list(self._replay_to)

    def _unconfirmed(self) -> list[Item]:
        opened = self._opened()
        return opened.unsaved.copy() if opened.run is None else opened.run.unconfirmed.items()

    @contextmanager
    def _watching(self) -> Iterator[None]:
        """Wrap calls to the tracker, and raise Gone if they can never work again."""
        if (run := self._opened().run) is not None:
            with run.unconfirmed.watching():
                yield
            return
        # CSVLogger would take rows into its memory, and raise RuntimeError when it saves them.
        _check_directory(getattr(destination_of(self.tracker), "metrics_file_path", None))
        try:
            yield
        except FileNotFoundError as error:
            _check_directory(error.filename)
            raise

    def _log_rows(self, batch: Batch) -> Iterator[int]:
        for step, _, values in batch.charted_rows():
            self._log(values, step)
            yield 1

    def _write_media(self, media: Media) -> None:
        content, destination = media.content, destination_of(self.tracker)
        if isinstance(content, Config):
            self._write_config(content)
        elif (run := wandb_run_of(self.tracker)) is not None:
            runs.alert_if_notice(run, media)
            with safe_file_names():
                self._log({media.name: as_wandb_object(content)}, media.x_value)
        elif is_summary_writer(destination) and (data := records.encode_media(media)):
            GivenWriter(destination).append(data)
        elif isinstance(content, Text) and not hasattr(self.tracker, "log_metrics"):
            self._log({media.name: content.text}, media.x_value)
        elif not media.is_automatic:
            self._warn_of_loss(f"{type(content).__name__} content, such as {media.name!r}")

    def _log(self, values: dict[str, Any], step: int) -> None:
        if step == 0 and _has_own_step(live := destination_of(self.tracker)):
            live.step = -1  # DVCLiveLogger takes 0 for no step, and moves on by one
        self._call(_log_method(self.tracker), values, step=step)

    def _save(self) -> None:
        destination = destination_of(self.tracker)
        if hasattr(self.tracker, "log_hyperparams") and hasattr(self.tracker, "save"):
            self._call(self.tracker.save)  # a Lightning logger's; wandb's `save` is for files
        if _has_own_step(destination):
            self._call(destination.sync)  # DVCLiveLogger's `save` does nothing
        self._opened().unsaved.clear()

    def _write_config(self, config: Config) -> None:
        for name in ("log_hyperparams", "store_init_configuration", "log_params"):
            if hasattr(self.tracker, name):
                return self._call(getattr(self.tracker, name), config.values)
        if hasattr(getattr(self.tracker, "config", None), "update"):
            return self._call(self.tracker.config.update, config.values)
        return self._warn_of_loss("a config")

    def _call(self, method: Callable[..., object], *args: object, **kwargs: object) -> None:
        self._opened().caller.call(partial(method, *args, **kwargs))

    def _warn_of_loss(self, what: str) -> None:
        kind = type(self.tracker).__name__
        self._opened().warn_once(
            ("tracker", kind, what.split()[0]),
            f"Tracker has no way to give {kind} {what}: log that to the tracker yourself, "
            "or leave its name out with only=",
        )

    def _opened(self) -> _Opened:
        return recall(self) or _Opened(Caller(), ignore_warning, [])


def is_tracker(target: object) -> bool:
    try:
        inspect.signature(_log_method(target)).bind({}, step=0)
    except (AttributeError, TypeError, ValueError):
        return False
    return True


def replay_arguments(tracker: Any) -> list[str]:
    """Return the target for `asynclog replay`, or nothing if none fits. This never raises."""
    try:
        return _mlflow_arguments(tracker) if _logs_to_mlflow(tracker) else _other_arguments(tracker)
    except Exception:
        return []


def _check_directory(path: object) -> None:
    """Raise Gone if this is a local file whose directory is missing. Trackers make it only once."""
    if isinstance(path, str | os.PathLike) and "://" not in str(path):
        directory = os.path.dirname(path)
        if directory and not os.path.exists(directory):
            raise Gone(f"the tracker's directory {directory} was removed")


def _logs_to_mlflow(tracker: Any) -> bool:
    names = {getattr(each, "__name__", None) for each in (tracker, *type(tracker).__mro__)}
    return not names.isdisjoint({"mlflow", "MLFlowLogger", "MLflowTracker"})


def _mlflow_arguments(tracker: Any) -> list[str]:
    """This reads private attributes, as Lightning's `run_id` and `experiment` would start a run."""
    from mlflow import MlflowClient

    if hasattr(tracker, "_mlflow_client"):
        run_id, client = tracker._run_id, tracker._mlflow_client
    else:  # the module or Accelerate's tracker, which log to MLflow's current store
        run = tracker.active_run() if callable(tracker.active_run) else tracker.active_run
        run_id, client = run.info.run_id, MlflowClient()
    return [f"mlflow:{run_id}", "--tracking-uri", Store(client).public_uri] if run_id else []


def _other_arguments(tracker: Any) -> list[str]:
    if (run := wandb_run_of(tracker)) is not None:
        # Lightning's logger has an axis of its own. The others pass the step on to wandb.
        return runs.replay_arguments(run, native=not hasattr(tracker, "log_metrics"))
    if is_summary_writer(writer := destination_of(tracker)):
        directory = directory_of(writer)
        return [directory if "://" in directory else os.path.abspath(directory)]
    return []


def _log_method(tracker: Any) -> Any:
    if _has_own_step(tracker):
        return partial(_log_each, tracker)
    return tracker.log_metrics if hasattr(tracker, "log_metrics") else tracker.log


def _has_own_step(tracker: object) -> bool:
    """Tell whether the tracker keeps the step itself, as DVCLive's `Live` does."""
    return all(hasattr(type(tracker), name) for name in ("log_metric", "step", "sync"))


def _log_each(tracker: Any, values: dict[str, Any], step: int) -> None:
    tracker.step = step
    for name, value in values.items():
        tracker.log_metric(name, value)
