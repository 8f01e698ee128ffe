"""What a tracked epoch shows: its bar, and the line that says where the time went."""

import sys
import textwrap
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self, TextIO

import numpy as np
import tqdm

from asynclog.core.entries import Entries, Indices, as_dict
from asynclog.core.names import Names
from asynclog.core.spans import Span
from asynclog.runtime import terminal
from asynclog.runtime.layout import INDENT, Layout, Value, columns, priority
from asynclog.sinks.selection import Globs, matches

_REDRAW_S = 0.25
# From the fullest to the barest: in a narrow terminal, the rest makes way for the values.
_FORMATS = (
    "{desc} {bar} {n_fmt}/{total_fmt} [{elapsed}<{remaining}, {rate_fmt}{postfix}]",
    "{desc} {bar} {n_fmt}/{total_fmt} [{remaining} left{postfix}]",
    "{desc} {n_fmt}/{total_fmt}{postfix}",
    "{n_fmt}/{total_fmt}{postfix}",
)
_FORMATS_WITHOUT_TOTAL = None, "{desc}: {n_fmt}{postfix}", "{n_fmt}{postfix}"
_BAR_SHARE = 0.08  # of the width, that the values leave to the bar itself
# The format makes way for so many of the names in `only`, or else for one, up to so many columns.
_NEEDED_NAMES = 3
_MOST_NEEDED_ROOM = 60
_IDLE_SHARE_FOR_ADVICE = 0.2
_ADVICE = "To wait less for data: give the DataLoader more num_workers, or fetch whole batches"
_ADVICE_FOR_A_GPU = ", or keep small data on the GPU"


class RunningValues:
    """An epoch's values so far, in the order to show them. Any thread may read them."""

    def __init__(self, span: Span, names: Names, only: Globs | None) -> None:
        self.only = only
        self._span = span
        self._names = names
        self._sorted: tuple[int, Indices] = 0, np.zeros(0, np.intp)  # so many entries; their order

    def first(self, count: int | None, heading: str = "") -> tuple[list[Value], int]:
        """And how many there are in all. Only new names make this go through all of them."""
        entries = self._span.entries
        known, order = self._sorted
        if known != len(entries):  # a span has one entry for each name, by id, and never loses one
            order = self._order(entries)
            self._sorted = len(entries), order
        numbers = as_dict(entries[order[:count]], self._names)
        return [Value(name, number, heading) for name, number in numbers.items()], len(order)

    def _order(self, entries: Entries) -> Indices:
        names = [self._names.table[id] for id in entries["name"].tolist()]
        shown = [row for row, name in enumerate(names) if self._shows(name)]
        return np.array(sorted(shown, key=lambda row: priority(names[row], self.only)), np.intp)

    def _shows(self, name: str) -> bool:
        return not name.startswith("time/") if self.only is None else matches(name, self.only)


class Bar:
    """A tqdm bar in a terminal or a notebook, and nothing where the output is a file."""

    def __init__(self, title: str, total: int | None, shown: bool, values: RunningValues) -> None:
        self._values = values
        self._formats = _FORMATS if total else _FORMATS_WITHOUT_TOTAL
        self._width = 0
        self._tqdm: Any = None
        is_terminal = shown and _is_terminal()
        if is_terminal or (shown and "ipykernel" in sys.modules):
            from tqdm import auto

            self._tqdm = auto.tqdm(
                desc=Layout(sys.stderr).escape(title),
                total=total,
                unit="step",
                leave=False,
                dynamic_ncols=True,
                mininterval=_REDRAW_S,
                bar_format=self._formats[0],
            )
            if is_terminal:
                self._tqdm.dynamic_ncols = _shape  # tqdm's own pays no heed to COLUMNS

    def advance(self) -> None:
        if self._tqdm is not None and self._tqdm.update():  # true only when it is time to redraw
            self._redraw()

    def _redraw(self) -> None:
        bar, layout = self._tqdm, Layout(sys.stderr, ", ")
        values, total = self._values.first(layout.most_values)
        needed = values[: 1 if self._values.only is None else _NEEDED_NAMES]
        needed_room = min(columns(layout.join(needed, total)), _MOST_NEEDED_ROOM)
        # At one width it never goes back to a fuller format, or it would flicker with the digits.
        fullest = self._formats.index(bar.bar_format) if layout.width == self._width else 0
        self._width = layout.width
        for bar_format in self._formats[fullest:]:
            if (room := self._room_in(bar_format)) >= needed_room:
                break
        bar.bar_format = bar_format
        bar.set_postfix_str(layout.fit(values, total, room))

    def _room_in(self, bar_format: str | None) -> int:
        bar = " " * round(self._width * _BAR_SHARE)
        empty = {"bar_format": bar_format and bar_format.replace("{bar}", bar), "postfix": None}
        frame = self._tqdm.format_meter(**self._tqdm.format_dict | empty | {"ncols": None})
        return self._width - 1 - columns(frame + ", ")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._tqdm is not None:
            self._tqdm.close()


def _shape(stream: TextIO) -> tuple[int, None]:
    return terminal.width(stream) - 1, None  # some terminals wrap once the last column is written


def release_locks() -> None:
    """tqdm keeps its locks if Ctrl-C comes while it draws, and the worker needs them to print."""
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


def print_report(title: str, totals: Totals, running: RunningValues) -> None:
    seconds, idle = totals.ms / 1e3, totals.idle_ms / totals.ms
    wait = f"data wait {totals.wait_ms / totals.steps:.2f} ms a step"
    share = f"GPU idle for data {idle:.0%}" if totals.on_device else f"{idle:.0%} of the time"
    steps = f"{totals.steps:,} steps in {seconds:,.2f} s ({totals.steps / seconds:,.1f}/s)"
    timings = [f"{steps};", f"{wait},", share]
    layout = Layout(sys.stderr, ", ")
    values, total = running.first(None, f"{title}: ")
    if not values:
        lines, timings = [f"{layout.escape(title)}: {timings[0]}"], timings[1:]
    elif running.only is None:
        lines = [layout.fit(values, total, layout.width)]
    else:
        lines = layout.wrap(values)
    width = layout.width if _is_terminal() else sys.maxsize  # in a file, one line suits grep
    if columns(joined := f"{lines[-1]}{';' if values else ''} {' '.join(timings)}") <= width:
        lines[-1] = joined
    else:
        lines += layout.fill(INDENT + timings[0], timings[1:])
    if idle >= _IDLE_SHARE_FOR_ADVICE:
        advice = f"{_ADVICE}{_ADVICE_FOR_A_GPU if totals.on_device else ''}."
        lines += textwrap.wrap(advice, width, initial_indent=INDENT, subsequent_indent=INDENT)
    terminal.write("\n".join(lines), sys.stderr)


def _is_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()
