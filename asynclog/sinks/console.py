"""Prints each name's newest value, now and then."""

import math
import statistics
import sys
import time
from collections.abc import Mapping
from types import MappingProxyType
from typing import TextIO

import numpy as np

from asynclog.core.batch import Batch
from asynclog.core.exact import Number
from asynclog.core.media import Config, Media, Text
from asynclog.core.words import is_evaluation
from asynclog.runtime import terminal
from asynclog.runtime.layout import Layout, Value, columns, priority
from asynclog.sinks.base import Layers, check_every
from asynclog.sinks.guard import guarded
from asynclog.sinks.selection import Only, check_only, globs_of


@guarded
class Console:
    """Prints at most once in `interval` seconds, with each value under its own step.

    The losses come first, then as many other names as fit the line. Rarely logged names that
    do not fit get a second line. With `only`, all of those names are printed, in that order.

    `stream` is standard output by default. Lines do not disturb tqdm's bars. Of a watch, it
    prints only what `only` asks for.
    """

    layers: Layers = "none"
    _keeps_steps = True  # whatever the logger's axis
    _counts: Mapping[str, int] = MappingProxyType({})  # of each name's points so far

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
        self._count(batch)
        for step, _, values in batch._newest().rows():
            self._unprinted.update({name: (step, value) for name, value in values.items()})
        if time.monotonic() - self._printed_at >= self._interval:
            self._print_newest()

    def write_media(self, media: Media) -> None:
        if isinstance(media.content, Text):
            self._print(terminal.printable(f"step {media.step}: {media.name}={media.content.text}"))
        elif isinstance(media.content, Config):
            settings = (f"{key}={value}" for key, value in media.content.flat().items())
            self._print("\n".join(self._layout().fill("config:", settings)))

    def flush(self) -> None:
        self._print_newest()

    def _count(self, batch: Batch) -> None:
        ids, added = np.unique(batch.ids, return_counts=True)
        counts = dict(self._counts)
        for id, count in zip(ids.tolist(), added.tolist(), strict=True):
            counts[batch.names[id]] = counts.get(batch.names[id], 0) + count
        self._counts = counts

    def _print_newest(self) -> None:
        if not self._unprinted:
            return
        self._print("\n".join(self._lines()))
        self._unprinted.clear()
        self._printed_at = time.monotonic()

    def _lines(self) -> list[str]:
        layout, values = self._layout(), self._values()
        if globs_of(self) is not None:
            return layout.wrap(values)
        if columns(whole := layout.join(values, len(values))) <= layout.width:
            return [whole]
        parts = filter(None, self._usual_and_rare(values))
        return [layout.fit(part, len(part), layout.width) for part in parts]

    def _values(self) -> list[Value]:
        """By priority. Among equals, those of one step stand together."""
        points, globs = self._unprinted, globs_of(self)
        first_step, _ = points[min(points, key=lambda name: priority(name, globs))]

        def place(name: str) -> tuple[object, ...]:
            step, _ = points[name]
            return priority(name, globs), step != first_step, -step

        names = sorted(points, key=place)
        return [Value(name, points[name][1], f"step {points[name][0]}: ") for name in names]

    def _usual_and_rare(self, values: list[Value]) -> tuple[list[Value], list[Value]]:
        """A validation's result comes once, and would never get past the names of every step."""
        steps = {name: step for name, (step, _) in self._unprinted.items()}
        usual_step = statistics.mode(steps.values())
        most = max(self._counts.get(name, 1) for name in steps)
        usual, rare = values[:1], list[Value]()
        for value in values[1:]:
            is_apart = abs(steps[value.name] - usual_step) > 1  # a timer can be one step late
            is_seldom = self._counts.get(value.name, most) <= most / 2
            (rare if is_apart or is_seldom else usual).append(value)
        # val/accuracy goes before its own summary, epoch/val/accuracy, and both before the rest.
        rare.sort(key=lambda x: (not is_evaluation(x.name), x.name.startswith("epoch/")))
        return usual, rare

    def _layout(self) -> Layout:
        return Layout(self._stream or sys.stdout)

    def _print(self, line: str) -> None:
        terminal.write(line, self._stream or sys.stdout)
