"""What a tracked epoch shows: its bar, and the line that says where the time went."""

import shutil
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Self

import tqdm

from asynclog.runtime import terminal

_SHOWN_VALUES = 4
_REDRAW_S = 0.25
_ROOM_FOR_THE_BAR = 52  # columns that the values leave, besides the title
_FORMAT = "{desc} {bar} {n_fmt}/{total_fmt} [{elapsed}<{remaining}, {rate_fmt}{postfix}]"
_IDLE_SHARE_FOR_ADVICE = 0.2
_ADVICE = "  To wait less for data: give the DataLoader more num_workers, or fetch whole batches"
_ADVICE_FOR_A_GPU = ", or keep small data on the GPU"


class Bar:
    """A tqdm bar in a terminal or a notebook, and nothing where the output is a file."""

    def __init__(
        self, title: str, total: int | None, shown: bool, values: Callable[[], Mapping[str, float]]
    ) -> None:
        self._values = values
        self._tqdm = None
        if shown and ("ipykernel" in sys.modules or (sys.stderr and sys.stderr.isatty())):
            from tqdm import auto

            self._tqdm = auto.tqdm(
                desc=terminal.printable(title),
                total=total,
                unit="step",
                leave=False,
                dynamic_ncols=True,
                mininterval=_REDRAW_S,
                bar_format=_FORMAT if total else None,
            )

    def advance(self) -> None:
        bar = self._tqdm
        if bar is not None and bar.update():  # true only when it is time to redraw
            room = shutil.get_terminal_size((120, 0)).columns - len(bar.desc) - _ROOM_FOR_THE_BAR
            pairs = _pairs(self._values())
            while len(pairs) > 1 and len(", ".join(pairs)) > room:
                pairs.pop()
            bar.set_postfix_str(", ".join(pairs))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._tqdm is not None:
            self._tqdm.close()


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


def print_report(title: str, totals: Totals, values: Mapping[str, float]) -> None:
    seconds, idle = totals.ms / 1e3, totals.idle_ms / totals.ms
    wait = f"data wait {totals.wait_ms / totals.steps:.2f} ms a step"
    share = f"GPU idle for data {idle:.0%}" if totals.on_device else f"{idle:.0%} of the time"
    parts = [
        ", ".join(_pairs(values)),
        f"{totals.steps:,} steps in {seconds:,.2f} s ({totals.steps / seconds:,.1f}/s)",
        f"{wait}, {share}",
    ]
    terminal.write(f"{terminal.printable(title)}: {'; '.join(filter(None, parts))}", sys.stderr)
    if idle >= _IDLE_SHARE_FOR_ADVICE:
        terminal.write(f"{_ADVICE}{_ADVICE_FOR_A_GPU if totals.on_device else ''}.", sys.stderr)


def _pairs(values: Mapping[str, float]) -> list[str]:
    return [terminal.pair(*item) for item in islice(values.items(), _SHOWN_VALUES)]
