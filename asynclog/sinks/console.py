"""Prints each name's newest value, now and then."""

import math
import sys
import time
from itertools import groupby
from operator import itemgetter
from typing import TextIO

from asynclog.core.batch import Batch
from asynclog.core.exact import Number
from asynclog.core.media import Config, Media, Text
from asynclog.runtime import terminal
from asynclog.sinks.base import Layers, check_every
from asynclog.sinks.guard import guarded
from asynclog.sinks.selection import Only, check_only


@guarded
class Console:
    """At most one line in `interval` seconds, with each value under its own step.

    `stream` is standard output by default. Lines do not disturb tqdm's bars. Of a watch, it
    prints only what `only` asks for.
    """

    layers: Layers = "none"

    def __init__(
        self,
        interval: float = 1.0,
        *,
        stream: TextIO | None = None,
        every: int | None = None,
        only: Only = None,
    ) -> None:
        if not interval >= 0:
            raise ValueError(f"interval must be 0 or more seconds, not {interval!r}")
        self.every = check_every(every)
        self._only_globs = check_only(only)
        self.layers = "none" if only is None else "all"
        self._interval = interval
        self._stream = stream
        self._printed_at = -math.inf
        self._unprinted: dict[str, tuple[int, Number]] = {}

    def write(self, batch: Batch) -> None:
        for step, _, values in batch._newest().rows():
            self._unprinted.update({name: (step, value) for name, value in values.items()})
        if time.monotonic() - self._printed_at >= self._interval:
            self._print_newest()

    def write_media(self, media: Media) -> None:
        if isinstance(media.content, Text):
            self._print(terminal.printable(f"step {media.step}: {media.name}={media.content.text}"))
        elif isinstance(media.content, Config):
            settings = " ".join(f"{key}={value}" for key, value in media.content.flat().items())
            self._print(terminal.printable(f"config: {settings}"))

    def flush(self) -> None:
        self._print_newest()

    def _print_newest(self) -> None:
        if not self._unprinted:
            return
        points = [(step, terminal.pair(name, x)) for name, (step, x) in self._unprinted.items()]
        by_step = groupby(sorted(points, key=itemgetter(0)), itemgetter(0))
        self._print(" | ".join(f"step {s}: {' '.join(p for _, p in ps)}" for s, ps in by_step))
        self._unprinted.clear()
        self._printed_at = time.monotonic()

    def _print(self, line: str) -> None:
        terminal.write(line, self._stream or sys.stdout)
