"""Keeps everything, as plain Python numbers, for plots and tests."""

from typing import Any

from asynclog.core.batch import Batch
from asynclog.core.exact import Number
from asynclog.core.media import Config, Media
from asynclog.core.pickling import pickled_by_arguments
from asynclog.sinks.base import BuiltInSink, Only, SinkContext, check_every, check_only
from asynclog.sinks.guard import guarded

History = dict[str, list[tuple[int, Number]]]


@guarded
@pickled_by_arguments
class Memory(BuiltInSink):
    """`history[name]` is a list of `(step, value)`, and `media[name]` one of `(step, content)`.

    The sink's thread changes them. They are complete after the logger's `flush`.
    """

    _keeps_steps = True

    def __init__(self, *, every: int | None = None, only: Only = None) -> None:
        self.every = check_every(every)
        self._only_globs = check_only(only)
        self.history: History = {}
        self.media: dict[str, list[tuple[int, Any]]] = {}
        self.config: dict[str, Any] = {}

    def open(self, context: SinkContext) -> None:
        self.restart(context)

    def restart(self, context: SinkContext) -> None:
        if context.resume_step is not None:
            forget_from(self.history, context.resume_step)
            forget_from(self.media, context.resume_step)

    def write(self, batch: Batch) -> None:
        for step, _, values in batch.rows():
            add_row(self.history, step, values)

    def write_media(self, media: Media) -> None:
        if isinstance(media.content, Config):
            self.config.update(media.content.values)
        else:
            self.media.setdefault(media.name, []).append((media.step, media.content))

    def _extent(self) -> int:
        return sum(map(len, [*self.history.values(), *self.media.values(), self.config]))


def add_row(history: History, step: int, values: dict[str, Number]) -> None:
    """Append each value. One at the step of its name's last point corrects that point."""
    for name, value in values.items():
        points = history.setdefault(name, [])
        if points and points[-1][0] == step:
            points[-1] = step, value
        else:
            points.append((step, value))


def forget_from(history: dict[str, list[tuple[int, Any]]], step: int) -> None:
    for name, points in list(history.items()):
        points[:] = [point for point in points if point[0] < step]
        if not points:
            del history[name]
