"""What a tracked epoch shows: its bar, and the line that says where the time went."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Self

from asynclog import terminal

_SHOWN_VALUES = 4
_REDRAW_S = 0.25
_IDLE_SHARE_FOR_ADVICE = 0.2
_ADVICE = (
    "To cure it, give the DataLoader more num_workers, fetch whole batches instead of rows, "
    "or keep small data on the device."
)


class Bar:
    """A tqdm bar in a terminal or a notebook, and nothing where the output is a file."""

    def __init__(
        self, title: str, total: int | None, shown: bool, values: Callable[[], Mapping[str, float]]
    ) -> None:
        self._values = values
        self._tqdm = None
        if shown and ("ipykernel" in sys.modules or (sys.stderr and sys.stderr.isatty())):
            from tqdm.auto import tqdm

            self._tqdm = tqdm(
                desc=terminal.printable(title),
                total=total,
                unit="step",
                leave=False,
                dynamic_ncols=True,
                mininterval=_REDRAW_S,
            )

    def advance(self) -> None:
        if self._tqdm is not None and self._tqdm.update():  # true when it has just been redrawn
            self._tqdm.set_postfix_str(_format(self._values()), refresh=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._tqdm is not None:
            self._tqdm.close()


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
    wait = f"data wait {totals.wait_ms / totals.steps:.3g} ms a step"
    share = f"GPU idle for data {idle:.0%}" if totals.on_device else f"{idle:.0%} of the time"
    parts = [
        f"{totals.steps:,} steps in {seconds:,.2f} s ({totals.steps / seconds:,.1f}/s)",
        f"{wait}, {share}",
        _format(values),
    ]
    line = f"{terminal.printable(title)}: {'; '.join(filter(None, parts))}"
    terminal.write(f"{line}. {_ADVICE}" if idle >= _IDLE_SHARE_FOR_ADVICE else line, sys.stderr)


def _format(values: Mapping[str, float]) -> str:
    return ", ".join(terminal.pair(*item) for item in islice(values.items(), _SHOWN_VALUES))
