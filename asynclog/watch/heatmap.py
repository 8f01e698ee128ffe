"""A heat map shows one statistic by layer and step. `History` keeps the values for it.

Layers differ by orders of magnitude, so a cell's colour is its value over that layer's own median.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from asynclog.core.exact import Floats
from asynclog.watch.statistics import widened

_MOST_BINS = 400
_MOST_ROWS = 160  # beyond that, neighbouring layers share a row
_PLOT_WIDTH, _LEAST_PLOT_HEIGHT = 800, 320
_LEAST_ROW_HEIGHT, _MOST_ROW_HEIGHT = 13, 26
_MARGIN, _TOP, _BOTTOM = 12, 52, 72
_LONGEST_LABEL = 60
_TICKS = 8

# These are the colours for a value over its layer's median, at these powers of the base.
_STOPS = {
    -2: (33, 76, 150),
    -1: (116, 169, 214),
    0: (246, 246, 244),
    1: (242, 132, 80),
    2: (178, 16, 34),
}
_NONFINITE, _MISSING, _ORIGIN, _INK = (20, 20, 20), (205, 205, 205), (214, 0, 170), (40, 40, 40)


class Bin(NamedTuple):
    first_step: int
    last_step: int
    steps: int
    peaks: NDArray[np.float32]  # see `History.add`

    def merged(self, later: "Bin") -> "Bin":
        peaks = np.fmax(widened(self.peaks, len(later.peaks), np.nan), later.peaks)
        return Bin(self.first_step, later.last_step, self.steps + later.steps, peaks)


class History:
    """This keeps the whole run in bounded memory: when the bins are full, neighbours merge.

    Only the worker adds steps. Any thread may copy `bins`.
    """

    def __init__(self) -> None:
        self.bins: list[Bin] = []
        self._steps_per_bin = 1

    def add(self, steps: Sequence[int], rows: Floats) -> None:
        """A bin keeps each column's greatest decimal logarithm.

        That is inf for a value of NaN or inf, and NaN where there is no value.
        """
        with np.errstate(divide="ignore", invalid="ignore"):
            logarithms = np.log10(rows).astype(np.float32)
        logarithms[np.isnan(rows)] = np.inf
        for step, row in zip(steps, logarithms, strict=True):
            self._add(step, row.copy())

    def _add(self, step: int, logarithms: NDArray[np.float32]) -> None:
        bins = self.bins
        is_correction = bool(bins) and bins[-1].last_step == step
        new = Bin(step, step, not is_correction, logarithms)
        if is_correction or (bins and bins[-1].steps < self._steps_per_bin):
            bins[-1] = bins[-1].merged(new)
        elif len(bins) < _MOST_BINS:
            bins.append(new)
        else:
            self.bins = [*map(Bin.merged, bins[::2], bins[1::2]), new]
            self._steps_per_bin *= 2


class Cells(NamedTuple):
    """The cells have a row for each layer, and a column for each bin of steps."""

    layers: Sequence[str]
    steps: Sequence[tuple[int, int]]  # each bin's first and last
    logarithms: NDArray[np.float32]  # NaN where there is no point, and inf for NaN or inf


class Mark(NamedTuple):
    """The mark shows where the first NaN or inf began."""

    layer: str
    step: int
    caption: str

    def rows_among(self, layers: Sequence[str]) -> list[int]:
        """Return the layer's own row, or else the row of that module's first parameter."""
        rows = [at for at, layer in enumerate(layers) if layer == self.layer]
        return rows or [at for at, x in enumerate(layers) if x.startswith(f"{self.layer}.")][:1]


def cells_of(bins: Sequence[Bin], layers: Mapping[int, str]) -> Cells:
    """`layers` maps the columns to show to their labels."""
    columns, width = list(layers), max(layers, default=-1) + 1
    peaks = np.array([widened(each.peaks, width, np.nan)[columns] for each in bins], np.float32)
    return Cells(list(layers.values()), [(x.first_step, x.last_step) for x in bins], peaks.T)


def draw(title: str, cells: Cells, mark: Mark | None, base: float) -> Any:
    """Return a PIL image. Neighbouring colours of its legend differ by the factor `base`."""
    from PIL import Image, ImageDraw

    group = max(math.ceil(len(cells.layers) / _MOST_ROWS), 1)
    labels = [_label(cells.layers[at : at + group]) for at in range(0, len(cells.layers), group)]
    row_height = _LEAST_PLOT_HEIGHT // max(len(labels), 1)
    row_height = min(max(row_height, _LEAST_ROW_HEIGHT), _MOST_ROW_HEIGHT)
    measure = ImageDraw.Draw(Image.new("RGB", (1, 1))).textlength
    widths = [int(measure(label)) for label in labels]
    left, height = max(widths, default=0) + 2 * _MARGIN, row_height * len(labels)

    picture = Image.new("RGB", (left + _PLOT_WIDTH + 3 * _MARGIN, _TOP + height + _BOTTOM), "white")
    pen = ImageDraw.Draw(picture)
    if not labels:
        pen.text((_MARGIN, _MARGIN), _legible(f"{title}: no values yet"), _INK)
        return picture
    pen.text((left, _MARGIN), _legible(f"{title}, over each layer's own median"), _INK)
    colours = Image.fromarray(_colours(cells, group, base))
    picture.paste(colours.resize((_PLOT_WIDTH, height), Image.Resampling.NEAREST), (left, _TOP))
    marked = {row // group for row in mark.rows_among(cells.layers)} if mark else set()
    for row, (label, width) in enumerate(zip(labels, widths, strict=True)):
        position = left - _MARGIN // 2 - width, _TOP + row * row_height + (row_height - 12) // 2
        pen.text(position, label, _ORIGIN if row in marked else _INK)
    _draw_steps(pen, cells.steps, left, _TOP + height)
    _draw_legend(pen, left, _TOP + height + 36, base)

    if mark is not None:
        pen.text((left, _MARGIN + 18), _legible(mark.caption), _ORIGIN)
        bins = [at for at, (first, last) in enumerate(cells.steps) if first <= mark.step <= last]
        for row in marked if bins else ():
            x = left + (bins[0] + 0.5) * _PLOT_WIDTH / len(cells.steps)
            y = _TOP + (row + 0.5) * row_height
            pen.ellipse((x - 13, y - 13, x + 13, y + 13), outline=_ORIGIN, width=3)
    return picture


def _colours(cells: Cells, group: int, base: float) -> NDArray[np.uint8]:
    """A group of layers shows the layer that is furthest from its median."""
    usual = np.ma.median(np.ma.masked_invalid(cells.logarithms), axis=1, keepdims=True).filled(0)
    relative = (cells.logarithms - usual) / math.log10(base)
    is_always_zero = ~np.isfinite(relative).any(axis=1, keepdims=True)
    relative[is_always_zero & (relative < 0)] = 0
    starts = np.arange(0, len(relative), group)
    high, low = np.fmax.reduceat(relative, starts), np.fmin.reduceat(relative, starts)
    shown = np.where(high >= -low, high, low)
    channels = [np.interp(shown, list(_STOPS), each) for each in zip(*_STOPS.values(), strict=True)]
    colours = np.stack(channels, axis=-1)
    colours[np.isnan(shown)] = _MISSING
    colours[high == np.inf] = _NONFINITE
    return colours.astype(np.uint8)


def _draw_steps(pen: Any, steps: Sequence[tuple[int, int]], left: int, top: int) -> None:
    pen.text((left - pen.textlength("step") - 2 * _MARGIN, top + 7), "step", _INK)
    wanted = len(steps) / _TICKS
    stride = next(each for each in (1, 2, 5, 10, 20, 25, 50, wanted) if each >= wanted)
    for at in range(0, len(steps), math.ceil(stride)):
        x, text = left + (at + 0.5) * _PLOT_WIDTH / len(steps), f"{steps[at][0]:,}"
        pen.line((x, top, x, top + 4), _INK)
        pen.text((x - pen.textlength(text) / 2, top + 7), text, _INK)


def _draw_legend(pen: Any, left: int, top: int, base: float) -> None:
    keys = {f"{base**power:g} x": colour for power, colour in _STOPS.items()}
    for text, colour in {**keys, "has NaN or inf": _NONFINITE, "no value": _MISSING}.items():
        pen.rectangle((left, top, left + 22, top + 13), colour, _MISSING)
        pen.text((left + 28, top + 1), text, _INK)
        left += 50 + pen.textlength(text)


def _label(layers: Sequence[str]) -> str:
    name = _legible(layers[0])
    name = name if len(name) <= _LONGEST_LABEL else f"...{name[-_LONGEST_LABEL:]}"
    return name if len(layers) == 1 else f"{name} and {len(layers) - 1} more"


def _legible(text: str) -> str:
    """Pillow's own font has little but ASCII."""
    return text.encode("unicode_escape").decode()
