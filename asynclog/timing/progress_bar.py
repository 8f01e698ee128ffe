"""Shows a tracked epoch: its progress bar, and the report that says where the time went."""

import sys
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self, TextIO

import numpy as np
import tqdm

from asynclog.core.entries import Entries, Indices, Span, as_dict
from asynclog.core.names import Names
from asynclog.runtime import terminal
from asynclog.runtime.terminal import INDENT, priority
from asynclog.sinks.base import Globs, matches

_REDRAW_S = 0.25
# A bar moves on to the next, shorter format when its first value, or any in `only`, does not fit.
_FORMATS = (
    "{desc} {bar} {n_fmt}/{total_fmt} [{elapsed}<{remaining}, {rate_fmt}{postfix}]",
    "{desc} {bar} {n_fmt}/{total_fmt} [{remaining} left{postfix}]",
    "{desc} {n_fmt}/{total_fmt}{postfix}",
)
_FORMATS_WITHOUT_TOTAL = (
    "{desc}: {n_fmt}{unit} [{elapsed}, {rate_fmt}{postfix}]",
    "{desc}: {n_fmt}{postfix}",
)
_MIN_BAR = " " * 6
_MIN_VALUE_COLUMNS = len(", a=1")
_IDLE_SHARE_FOR_ADVICE = 0.2
_ADVICE = "To wait less for data: give the DataLoader more num_workers, or fetch whole batches"
_ADVICE_FOR_A_GPU = ", or keep small data on the GPU"


class RunningValues:
    """Formats an epoch's values so far. Any thread may use it."""

    def __init__(self, span: Span, names: Names, only: Globs | None) -> None:
        self.only = only
        self._span = span
        self._names = names
        self._sorted: tuple[int, Indices] = 0, np.zeros(0, np.intp)  # count of entries; their order

    def line(self, room: int) -> str:
        """Returns the values that fit. It goes through all names only when there are new ones."""
        entries = self._span.entries
        known, order = self._sorted
        if known != len(entries):  # a span has one entry for each name, by id, and never loses one
            order = self._order(entries)
            self._sorted = len(entries), order
        candidates = order[: max(room, 0) // _MIN_VALUE_COLUMNS + 1]
        numbers = as_dict(entries[candidates], self._names)
        items = map(terminal.format_value, numbers, numbers.values())
        return terminal.fit_line(items, len(order), room, sys.stderr, ", ")

    def _order(self, entries: Entries) -> Indices:
        names = [self._names.table[id] for id in entries["name"].tolist()]
        shown = [row for row, name in enumerate(names) if self._shows(name)]
        return np.array(sorted(shown, key=lambda row: priority(names[row], self.only)), np.intp)

    def _shows(self, name: str) -> bool:
        return not name.startswith("time/") if self.only is None else matches(name, self.only)


class Bar:
    """Draws a tqdm bar in a terminal or a notebook, but not in a file, on the loop's thread."""

    def __init__(self, label: str, total: int | None, shown: bool, values: RunningValues) -> None:
        self._values = values
        self._formats = list(_FORMATS if total else _FORMATS_WITHOUT_TOTAL)
        self._tqdm: Any = None
        is_terminal = shown and terminal.is_terminal(sys.stderr)
        if is_terminal or (shown and "ipykernel" in sys.modules):
            from tqdm import auto

            self._tqdm = auto.tqdm(
                desc=terminal.escape(label, sys.stderr),
                total=total,
                unit="step",
                leave=False,
                dynamic_ncols=True,
                mininterval=_REDRAW_S,
                bar_format=self._formats[0],
            )
            if is_terminal:
                self._tqdm.dynamic_ncols = _shape  # tqdm's own function ignores COLUMNS

    def advance(self) -> None:
        if self._tqdm is not None and self._tqdm.update():  # true only when it is time to redraw
            self._redraw()

    def _redraw(self) -> None:
        room = self._room_for_values()
        line = self._values.line(room)
        fits = terminal.columns(line) <= max(room, 0)
        hides_chosen_names = self._values.only is not None and line.endswith(" more")
        if len(self._formats) > 1 and (not fits or hides_chosen_names):
            del self._formats[0]  # for good, or the bar would flicker as the digits change
            self._tqdm.bar_format = self._formats[0]
            self._redraw()
        else:
            self._tqdm.set_postfix_str(line if fits else "")  # tqdm might cut inside a number

    def _room_for_values(self) -> int:
        bar_format = self._formats[0].replace("{bar}", _MIN_BAR)
        without_values = {"bar_format": bar_format, "postfix": None, "ncols": None}
        frame = self._tqdm.format_meter(**self._tqdm.format_dict | without_values)
        return terminal.width(sys.stderr) - 1 - terminal.columns(frame + ", ")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._tqdm is not None:
            self._tqdm.close()


def _shape(stream: TextIO) -> tuple[int, None]:
    return terminal.width(stream) - 1, None  # some terminals wrap once the last column is written


def release_locks() -> None:
    """Frees the locks that tqdm keeps if Ctrl-C comes while it draws, or the worker would hang."""
    for lock in getattr(tqdm.tqdm.get_lock(), "locks", ()):
        with suppress(RuntimeError, AssertionError):  # this thread does not hold it, or no longer
            while True:
                lock.release()


@dataclass
class Totals:
    steps: int = 0
    ms: float = 0.0
    wait_ms: float = 0.0
    idle_ms: float = 0.0
    on_device: bool = False

    def add(self, ms: float, wait_ms: float, idle_ms: float, on_device: bool) -> None:
        self.steps += 1
        self.ms += ms
        self.wait_ms += wait_ms
        self.idle_ms += idle_ms
        self.on_device |= on_device


def print_report(label: str, totals: Totals, running: RunningValues) -> None:
    stream = sys.stderr
    seconds, idle = totals.ms / 1e3, totals.idle_ms / totals.ms
    steps = f"{totals.steps:,} steps in {seconds:,.2f} s ({totals.steps / seconds:,.1f}/s)"
    wait = f"data wait {totals.wait_ms / totals.steps:.2f} ms a step"
    share = f"GPU idle for data {idle:.0%}" if totals.on_device else f"{idle:.0%} of the time"
    timings = f"{steps}; {wait}, {share}"

    heading, width = terminal.escape(f"{label}: ", stream), terminal.width(stream)
    room = width - terminal.columns(heading) if running.only is None else sys.maxsize
    values = running.line(room)
    lines = [f"{heading}{values}; {timings}" if values else heading + timings]
    if values and terminal.is_terminal(stream) and terminal.columns(lines[0]) > width:
        lines = [heading + values, INDENT + timings]
    if idle >= _IDLE_SHARE_FOR_ADVICE:
        lines.append(f"{INDENT}{_ADVICE}{_ADVICE_FOR_A_GPU if totals.on_device else ''}.")
    terminal.write("\n".join(terminal.wrap(line, stream) for line in lines), stream)
