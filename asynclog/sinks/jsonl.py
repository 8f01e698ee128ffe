"""Writes JSON Lines. docs/sinks.md describes the format."""

import os
import time
from dataclasses import replace

from asynclog.core.batch import Batch
from asynclog.core.media import Config, Histogram, Media, Text
from asynclog.core.pickling import pickled_by_arguments
from asynclog.sinks import files, paths
from asynclog.sinks.base import (
    SECOND_RUN_FIX,
    BuiltInSink,
    Layers,
    Only,
    SinkContext,
    WarnOnce,
    check_every,
    check_layers,
    check_only,
    ignore_warning,
)
from asynclog.sinks.guard import guarded
from asynclog.sinks.jsonl_rows import line, to_lines
from asynclog.sinks.paths import without_passwords


@guarded
@pickled_by_arguments
class Jsonl(BuiltInSink):
    """Appends one row of valid JSON for each step. It never overwrites, nor shortens, a file."""

    layers: Layers | None = None
    _keeps_steps = True

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        every: int | None = None,
        only: Only = None,
        layers: Layers | None = None,
    ) -> None:
        if "://" in os.fspath(path):
            shown = without_passwords(os.fspath(path))
            raise ValueError(f"cannot append to {shown!r}: JSON Lines need a local file")
        self.every = check_every(every)
        if layers is not None:  # else a subclass's own attribute holds
            self.layers = check_layers(layers)
        self._only_globs = check_only(only)
        self.path = os.path.abspath(os.path.expanduser(path))
        self._size = 0  # of the file, as this sink left it
        self._warn_once: WarnOnce = ignore_warning

    def open(self, context: SinkContext) -> None:
        self._warn_once = context.warn_once
        paths.check_jsonl_name(self.path, context)
        self._size = 0
        self.restart(context)
        self._append([])

    def restart(self, context: SinkContext) -> None:
        if context.resume_step is not None:
            self._size = files.size(self.path)
            self._append([line(context.resume_step, time.time(), {}, resume=True)])

    def write(self, batch: Batch) -> None:
        self._append([line(*row) for row in batch.rows()])

    def write_media(self, media: Media) -> None:
        if isinstance(media.content, Config | Text | Histogram):
            self._append([to_lines(replace(media, axis=None, total=None))])

    def _replay_arguments(self) -> list[str]:
        return [self.path if self.path.lower().endswith(".jsonl") else f"jsonl:{self.path}"]

    def _extent(self) -> int:
        return files.size(self.path)

    def _append(self, lines: list[str]) -> None:
        size = files.size(self.path)
        if size > self._size:
            self._warn_once(
                ("second run", self.path),
                f"{self.path} already holds a run, and this one is added to it: {SECOND_RUN_FIX}",
            )
        if not size:  # it is new, or was removed, perhaps with its directory
            os.makedirs(os.path.dirname(self.path) or os.curdir, exist_ok=True)
        data = ("\n" * (size > 0 and files.ends_mid_line(self.path)) + "".join(lines)).encode()
        files.append(self.path, data)
        self._size = size + len(data)
