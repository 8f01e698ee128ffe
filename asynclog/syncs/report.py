"""Presents what the finder found, as data and as a table."""

import linecache
import os
import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from asynclog.core.pickling import pickled_with
from asynclog.runtime import terminal
from asynclog.syncs.blame import Kind, Site

_WIDTH = 79
_MAX_LOCATION = 48


@dataclass
class Tally:
    count: int = 0
    seconds: float | None = None

    def add(self, seconds: float | None) -> None:
        self.count += 1
        if seconds is not None:
            self.seconds = (self.seconds or 0.0) + seconds


@dataclass(frozen=True)
class Wait:
    """Describes one line's waits of one kind."""

    __module__ = "asynclog"  # for pickles

    file: str
    line: int
    source: str
    count: int
    seconds: float | None  # None if they were predicted, or could not be timed
    cure: str
    inside: str | None  # "module:line", if they were in a library that the line called
    is_setup: bool


@pickled_with(seconds="_seconds")
class SyncReport:
    """A report is empty until the block ends. As a string, it is the table."""

    __module__ = "asynclog"  # for pickles

    def __init__(self) -> None:
        self.waits: list[Wait] = []  # worst first
        self.on_gpu = False  # if not, the waits are predictions
        self._seconds = 0.0

    def fill(self, tallies: Mapping[Site, Tally], on_gpu: bool, seconds: float) -> None:
        waits = (_wait(site, tally) for site, tally in tallies.items())
        self.waits = sorted(waits, key=lambda w: (w.is_setup, -(w.seconds or 0), -w.count))
        self.on_gpu = on_gpu
        self._seconds = seconds

    def over(self, count: int) -> list[Wait]:
        """Returns the lines that waited more than `count` times, except to move or save a model."""
        return [wait for wait in self.waits if wait.count > count and not wait.is_setup]

    def __str__(self) -> str:
        heading = textwrap.fill(f"asynclog: {self._heading()}", _WIDTH)
        return "\n".join([heading, "", *self._table()]) if self.waits else heading

    def _heading(self) -> str:
        count = len({(wait.file, wait.line) for wait in self.waits})
        lines = {0: "no line", 1: "1 line"}.get(count, f"{count} lines")
        if not self.on_gpu:
            caveat = " Ignore those whose tensors would stay on the CPU." * bool(count)
            return f"no CUDA GPU was used. By prediction, {lines} would wait on one.{caveat}"
        if not self.waits:
            return f"no line waited for the GPU in {_duration(self._seconds)}."
        waited = sum(wait.seconds or 0 for wait in self.waits)
        return (
            f"{lines} waited for the GPU, for {_duration(waited)} of {_duration(self._seconds)}. "
            "The time is spent waiting for earlier GPU work, not on the line itself: "
            "fix one line, and its time moves to the next that waits."
        )

    def _table(self) -> Iterator[str]:
        header = self._figures("time", "count")
        indent = " " * len(header)
        yield f"{header}line"
        explained: set[str] = set()
        for wait in self.waits:
            figures = self._figures(_duration(wait.seconds), f"{wait.count:,}")
            location = _location(wait)
            source = terminal.printable(wait.source)
            if len(row := f"{figures}{location}  {source}".rstrip()) <= _WIDTH:
                yield row
            else:
                yield f"{figures}{location}"
                yield _clip(f"{indent}{source}")
            first_sentence = wait.cure.partition(".")[0]
            fix = f"{first_sentence}: see above." if wait.cure in explained else wait.cure
            explained.add(wait.cure)
            note = f"In {wait.inside}. {fix}" if wait.inside else fix
            yield textwrap.fill(
                note, _WIDTH, initial_indent=f"{indent}-> ", subsequent_indent=f"{indent}   "
            )

    def _figures(self, time: str, count: str) -> str:
        return f"{time:>9} {count:>7}  " if self.on_gpu else f"{count:>7}  "


Report = SyncReport  # its name in the pickles of 0.1 and 0.2


def _wait(site: Site, tally: Tally) -> Wait:
    return Wait(
        file=site.file,
        line=site.line,
        source=linecache.getline(site.file, site.line).strip(),
        count=tally.count,
        seconds=tally.seconds,
        cure=site.kind.value,
        inside=site.inside,
        is_setup=site.kind is Kind.SETUP,
    )


def _location(wait: Wait) -> str:
    file = wait.file.removeprefix(os.getcwd() + os.sep)
    location = terminal.printable(f"{file}:{wait.line}")
    return location if len(location) <= _MAX_LOCATION else f"...{location[3 - _MAX_LOCATION :]}"


def _clip(text: str) -> str:
    return text if len(text) <= _WIDTH else f"{text[: _WIDTH - 3]}..."


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return "untimed"
    return f"{seconds * 1e3:.1f} ms" if seconds < 1 else f"{seconds:.2f} s"
