"""The wandb sink picks the run to log to, and turns media into wandb's objects."""

import html
from collections.abc import Iterator
from typing import Any, cast

from asynclog.core.batch import Batch, Item
from asynclog.core.media import Config, Histogram, Image, Media, Text, is_wandb_object
from asynclog.core.pickling import pickled_by_arguments
from asynclog.sinks.base import (
    BuiltInSink,
    Layers,
    Only,
    SinkContext,
    check_axis,
    check_every,
    check_layers,
    check_only,
)
from asynclog.sinks.binding import recall, remember
from asynclog.sinks.guard import guarded
from asynclog.sinks.wandb import hooks, runs
from asynclog.sinks.wandb.open_run import OpenRun


@guarded
@pickled_by_arguments
class Wandb(BuiltInSink):
    """Logs to `run`, which stays open. Without one: to `wandb.run`, or if there is none or `init`
    is given, to a run of its own from `wandb.init(**init)`, which it finishes.

    Charts run against `global_step`, or the counter that `axis` names. `native_step=True` uses
    wandb's own step for the former, which suits only a sole writer whose steps never go back.
    """

    takes_corrections = False  # wandb cannot replace a row
    layers: Layers
    axis: str | None
    _not_copied = ("run",)  # a copy has only the run that was given

    def __init__(
        self,
        run: Any = None,
        *,
        native_step: bool = False,
        every: int | None = None,
        only: Only = None,
        layers: Layers = "thinned",
        axis: str | None = None,
        **init: Any,
    ) -> None:
        if run is not None and not hasattr(run, "define_metric"):
            raise TypeError(
                f"Wandb takes a run, not {run!r:.80}; or pass project=... for a new one"
            )
        if run is not None and init:
            raise TypeError(f"{', '.join(init)} would start a new run, but a run is given too")
        if native_step and layers in ("all", "peaks"):
            raise ValueError(f"a watch's rows come late, so {layers=} needs native_step=False")
        self.layers = check_layers(layers)
        self.every = check_every(every)
        self.axis = check_axis(axis)
        self._only_globs = check_only(only)
        self.run = self._given = run
        self._native = native_step
        self._init = init
        self._open_run: OpenRun | None = None  # the newest

    def open(self, context: SinkContext) -> None:
        if hooks.is_finished(self._given):
            raise ValueError("this wandb run is finished: pass one that is still running")
        self.run = runs.acquire(self._given, self._init)
        self._open_run = OpenRun(self.run, self._native, context)
        earlier = recall(self)  # a wrapper may pass `open` on twice
        remember(self, self._open_run)
        if earlier is not None:
            earlier.close()

    def write(self, batch: Batch) -> Iterator[int]:
        return self._opened().write(batch)

    def write_media(self, media: Media) -> None:
        if isinstance(media.content, Config):
            self._opened().write_config(media, media.content.values)
        elif (content := as_wandb_object(media.content)) is not None:
            self._opened().write_object(media, content)

    def flush(self) -> None:
        if (opened := recall(self) or self._open_run) is not None:
            opened.flush()

    def close(self) -> None:
        self._opened().close()

    def terminate(self) -> None:
        self._opened().terminate()

    @property
    def _steps_only_rise(self) -> bool:
        return self._native

    def _replay_arguments(self) -> list[str]:
        opened = recall(self) or self._open_run
        return [] if opened is None else list(opened.replay_arguments)

    def _unconfirmed(self) -> list[Item]:
        opened = recall(self) or self._open_run
        return [] if opened is None else opened.unconfirmed.items()

    def _opened(self) -> OpenRun:
        return cast(OpenRun, recall(self) or self._open_run)


def as_wandb_object(content: object) -> object | None:
    import wandb

    if isinstance(content, Histogram):
        return wandb.Histogram(np_histogram=(content.counts, content.edges))
    if isinstance(content, Image):
        return wandb.Image(content.pillow())
    if isinstance(content, Text):
        return wandb.Html(f"<pre>{html.escape(content.text)}</pre>")
    return content if is_wandb_object(content) else None
