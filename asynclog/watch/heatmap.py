"""Drawing one statistic as a picture of layers by steps.

Layers differ by orders of magnitude, so a cell's colour is its value over that layer's own median.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_MOST_ROWS = 160  # beyond that, neighbouring layers share one
_PLOT_WIDTH, _LEAST_PLOT_HEIGHT = 800, 320
_LEAST_ROW_HEIGHT, _MOST_ROW_HEIGHT = 13, 26
_MARGIN, _TOP, _BOTTOM = 12, 52, 72
_LONGEST_LABEL = 60
_TICKS = 8

# Colours, at these powers of the base. They stand for a value over its layer's median.
_STOPS = {
    -2: (33, 76, 150),
    -1: (116, 169, 214),
    0: (246, 246, 244),
    1: (242, 132, 80),
    2: (178, 16, 34),
}
_NONFINITE, _MISSING, _ORIGIN, _INK = (20, 20, 20), (205, 205, 205), (214, 0, 170), (40, 40, 40)


class Cells(NamedTuple):
    """A row for each layer, and a column for each bin of steps."""

    layers: Sequence[str]
    steps: Sequence[tuple[int, int]]  # each bin's first and last
    logarithms: NDArray[np.float32]  # NaN where there is no point, and inf for NaN or inf


class Mark(NamedTuple):
    """Where the first NaN or inf began."""

    rows: Sequence[int]
    step: int
    caption: str


def draw(title: str, cells: Cells, mark: Mark | None, base: float) -> Any:
    """A PIL image. Neighbouring colours of its legend differ by the factor `base`."""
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
    marked = {row // group for row in mark.rows} if mark else set()
    for row, (label, width) in enumerate(zip(labels, widths, strict=True)):
        place = left - _MARGIN // 2 - width, _TOP + row * row_height + (row_height - 12) // 2
        pen.text(place, label, _ORIGIN if row in marked else _INK)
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
    """A group of layers shows the one that is furthest from its median."""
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
