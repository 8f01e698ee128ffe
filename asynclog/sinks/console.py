"""Prints each name's newest value, now and then."""

import math
import sys
import time
from collections.abc import Iterator
from typing import TextIO

from asynclog.core.batch import Batch
from asynclog.core.exact import Number
from asynclog.core.media import Config, Media, Text
from asynclog.core.pickling import pickled_by_arguments
from asynclog.runtime import terminal
from asynclog.sinks.base import BuiltInSink, Layers, Only, check_every, check_only
from asynclog.sinks.guard import guarded


@guarded
@pickled_by_arguments
class Console(BuiltInSink):
    """Prints at most once in `interval` seconds, with each value under its own step.

    The losses come first, then as many other names as fit the line. If some do not fit, the
    names that the previous output lacked, such as a validation's, get a second line. With `only`,
    it prints all names that match, in the order of the globs.

    `stream` is standard output by default. Lines do not disturb tqdm's bars. Of a watch, it
    prints only what `only` asks for.
    """

    layers: Layers = "none"
    _keeps_steps = True
    _previous_names: frozenset[str] = frozenset()  # those that the previous output covered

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
        for step, _, values in batch.newest().rows():
            self._unprinted.update({name: (step, value) for name, value in values.items()})
        if time.monotonic() - self._printed_at >= self._interval:
            self._print_newest()

    def write_media(self, media: Media) -> None:
        stream = self._stream or sys.stdout
        if isinstance(media.content, Text):
            line = f"step {media.step}: {media.name}={media.content.text}"
            terminal.write(terminal.printable(line), stream)
        elif isinstance(media.content, Config):
            settings = (f"{key}={value}" for key, value in media.content.flat().items())
            line = terminal.escape(" ".join(["config:", *settings]), stream)
            terminal.write(terminal.wrap(line, stream), stream)

    def flush(self) -> None:
        self._print_newest()

    def _print_newest(self) -> None:
        if not self._unprinted:
            return
        stream = self._stream or sys.stdout
        terminal.write(self._text(stream), stream)
        self._previous_names = frozenset(self._unprinted)
        self._unprinted.clear()
        self._printed_at = time.monotonic()

    def _text(self, stream: TextIO) -> str:
        globs, points = self._only_globs, self._unprinted
        names = sorted(points, key=lambda name: (terminal.priority(name, globs), -points[name][0]))

        def line(names: list[str], room: int) -> str:
            return terminal.fit_line(self._items(names), len(names), room, stream)

        if globs is not None:
            return terminal.wrap(line(names, sys.maxsize), stream)
        width = terminal.width(stream)
        if not (text := line(names, width)).endswith(" more"):
            return text
        # A validation's results come rarely, and the names of every step would always hide them.
        usual = [name for name in names if name in self._previous_names]
        new = [name for name in names if name not in self._previous_names]
        return "\n".join(line(part, width) for part in (usual, new) if part)

    def _items(self, names: list[str]) -> Iterator[str]:
        """Yields each value as text, with its step in front wherever the step changes."""
        previous_step = None
        for name in names:
            step, number = self._unprinted[name]
            item = terminal.format_value(name, number)
            if step != previous_step:
                item = f"{'' if previous_step is None else '| '}step {step}: {item}"
            previous_step = step
            yield item
