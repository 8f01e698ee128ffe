"""Compares runs by one metric, for `asynclog compare`: as rows, as a table and as a picture."""

import math
from difflib import get_close_matches
from glob import escape as escape_glob
from typing import Any, TextIO

import numpy as np
from numpy.typing import NDArray

from asynclog.errors import needs_extra
from asynclog.runtime import terminal
from asynclog.runtime.diagnostics import warn
from asynclog.sinks.jsonl_rows import as_text
from asynclog.sinks.runs import Points, differing, each_run, headings

_FIGURES = ("last", "last_step", "min", "min_step", "max", "max_step")
_CELL_WIDTH, _LABEL_WIDTH = 40, 100
_PLOTTED_STRETCHES = 1000  # of a curve. The picture has about as many pixels across
_LEGEND_ROWS, _LEGEND_ENTRIES = 34, 100


class Comparison:
    """Reads one run at a time, and keeps only its figures and enough points to draw it."""

    def __init__(self, paths: list[str], metric: str) -> None:
        self.rows: list[dict[str, Any]] = []
        self._metric = metric
        self._curves: list[tuple[dict[str, Any], NDArray[Any], NDArray[Any]]] = []
        metrics: set[str] = set()
        mixed = []
        for run in each_run(paths, (escape_glob(metric),), progress=True):
            metrics |= run.metrics
            row = {"run": run.name, "settings": run.settings, **dict.fromkeys(_FIGURES)}
            self.rows.append(row)
            if points := run.curves.get(metric):
                row |= _figures(points)
                self._curves.append((row, *_drawn(points)))
                mixed += [run.name] * bool((np.diff(points.steps) <= 0).any())
        if not self._curves:
            raise ValueError(_unknown(metric, sorted(metrics)))
        if mixed:
            warn(
                f"the steps of {metric!r} repeat or go back in {terminal.listed(mixed)}, so the "
                "figures there may mix several runs or curves"
            )
        self._keys = differing([row["settings"] for row in self.rows])
        for row in self.rows:
            row["settings"] = {key: row["settings"].get(key) for key in self._keys}
        self._cells = {key: _cells([x["settings"][key] for x in self.rows]) for key in self._keys}

    def table(self, stream: TextIO | None) -> str:
        lines = [["run", *headings(self._keys, ("run", *_FIGURES)), *_FIGURES]]
        for row in self.rows:
            settings = [self._shown(key, value) for key, value in row["settings"].items()]
            figures = [row[key] for key in _FIGURES]
            texts = ["-" if x is None else f"{x:.6g}" if type(x) is float else x for x in figures]
            lines.append([row["run"], *settings, *map(str, texts)])
        columns = []
        for cells in zip(*lines, strict=True):
            texts = [terminal.escape(cell, stream) for cell in cells]
            width = max(map(terminal.columns, texts))
            columns.append([text + " " * (width - terminal.columns(text)) for text in texts])
        return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))

    def plot(self, path: str) -> None:
        matplotlib = import_matplotlib()
        count = len(self._curves)
        colors = matplotlib.colormaps["tab10"].colors
        if count > len(colors):
            colors = matplotlib.colormaps["turbo"](np.linspace(0.05, 0.95, count))
        with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False}):
            figure = matplotlib.figure.Figure(figsize=(8, 5), dpi=150)
            axes = figure.subplots()
            axes.set(xlabel="step", ylabel=_shortened(terminal.printable(self._metric), 60))
            axes.grid(alpha=0.3)
            for (_, steps, values), color in zip(self._curves, colors, strict=False):
                # A line does not show a point that has no finite neighbour.
                finite = np.pad(np.isfinite(values), 1)
                is_alone = finite[1:-1] & ~finite[:-2] & ~finite[2:]
                marks = {"marker": "o", "markevery": is_alone} if is_alone.any() else {}
                axes.plot(steps, values, color=color, linewidth=1, **marks)
            lines = axes.lines[:_LEGEND_ENTRIES]
            legend = axes.legend(
                lines,
                [""] * len(lines),  # set below, or a leading underscore would hide a label
                title=f"the first {len(lines)} of {count:,} runs" if count > len(lines) else None,
                ncols=math.ceil(len(lines) / _LEGEND_ROWS),
                fontsize="small" if count <= _LEGEND_ROWS // 2 else "xx-small",
                frameon=False,
                loc="upper left",
                bbox_to_anchor=(1, 1),
            )
            for text, (row, _, _) in zip(legend.get_texts(), self._curves, strict=False):
                text.set_text(self._label(row))
            figure.savefig(path, bbox_inches="tight")

    def _label(self, row: dict[str, Any]) -> str:
        settings = row["settings"].items()
        parts = [f"{key}={self._shown(key, x)}" for key, x in settings if x is not None]
        text = terminal.fit_line(parts, len(parts), _LABEL_WIDTH, None, ", ")
        name = _shortened(terminal.printable(row["run"]), _CELL_WIDTH)
        name += f" (ends in {row['last']})" * (not math.isfinite(row["last"]))
        return f"{name}: {text}" if text else name

    def _shown(self, key: str, value: object) -> str:
        return "-" if value is None else self._cells[key][as_text(value)]


def import_matplotlib() -> Any:
    with needs_extra("matplotlib"):
        import matplotlib.figure
    return matplotlib


def _figures(points: Points) -> dict[str, Any]:
    """The lowest and the highest pass over NaN. Of equal values, the first counts."""
    places = {"last": -1}
    if len(numbers := np.flatnonzero(~np.isnan(points.values))):
        values = points.values[numbers]
        places |= {"min": numbers[values.argmin()], "max": numbers[values.argmax()]}
    figures: dict[str, Any] = {}
    for key, at in places.items():
        figures |= {key: points.values.item(at), f"{key}_step": points.steps.item(at)}
    return figures


def _drawn(points: Points) -> tuple[NDArray[Any], NDArray[Any]]:
    """Choose both ends, and each stretch's lowest and highest point, so that no spike is lost."""
    steps, _, values = points
    width = math.ceil(len(values) / _PLOTTED_STRETCHES)
    stretches = np.pad(values, (0, -len(values) % width), "edge").reshape(-1, width)
    starts, is_finite = np.arange(0, len(values), width), np.isfinite(stretches)
    lowest = starts + np.where(is_finite, stretches, np.inf).argmin(axis=1)
    highest = starts + np.where(is_finite, stretches, -np.inf).argmax(axis=1)
    chosen = np.unique([0, *lowest, *highest, len(values) - 1])
    steps, values = steps[chosen], values[chosen]
    gaps = np.flatnonzero(np.diff(steps) < 0) + 1  # no line joins a second run to the first
    return np.insert(steps, gaps, steps[gaps]), np.insert(values, gaps, np.nan)


def _unknown(metric: str, metrics: list[str]) -> str:
    near = [name for name in metrics if metric.lower() in name.lower()]
    near += [name for name in get_close_matches(metric, metrics, 5) if name not in near]
    known = f"the nearest are {terminal.listed(near)}"
    if not near:
        known = f"the metrics are {terminal.listed(metrics)}" if metrics else "none has a point yet"
    return f"no run has the metric {metric!r}: {known}"


def _cells(values: list[Any]) -> dict[str, str]:
    """Map a setting's texts to shorter ones, unless that would make two of them alike."""
    short = {text: _shortened(text, _CELL_WIDTH) for text in map(as_text, values)}
    return short if len(set(short.values())) == len(short) else {text: text for text in short}


def _shortened(text: str, width: int) -> str:
    """Keep both ends, as paths tend to differ in their last part."""
    return (
        text if len(text) <= width else f"{text[: width // 3]}...{text[3 + width // 3 - width :]}"
    )
