"""A view downsamples the points of watches for its sink: to fewer steps, and to fewer names.

Every window keeps its maximum, so that no spike is lost. `Downsampler` has the windows of `every`
and of "thinned", where NaN is greater than any number. For "peaks", `PeakFilter` follows it.
"""

import math
from collections.abc import Iterable
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike

from asynclog.core.batch import Batch, Item, batch_of
from asynclog.core.entries import ENTRY, NO_STEP, Entries, Indices, join
from asynclog.core.exact import Floats
from asynclog.core.metrics import watch_total
from asynclog.core.names import Names
from asynclog.limits import DOWNSAMPLING_WINDOW_S, MAX_DOWNSAMPLED_NAMES
from asynclog.points.assembler import Tick
from asynclog.sinks.binding import SinkOptions

_RAMP = 4  # a window lasts at most this part of the run so far, so that a short run has a curve too
_UNFILTERED_STEPS = 1_000  # "peaks" keeps every point of this many steps of a watch
_STEP_DIGITS = 3  # after those, a window has the steps that agree in this many leading digits


class Downsampler:
    """Applies one sink's `every`, `only` and `layers` to one watch. The worker owns it."""

    def __init__(self, scope: str, names: Names, now: float) -> None:
        self._names = names
        self._began_at = now
        self._peak_filter = PeakFilter(scope, names)
        # The open window:
        self._peaks = _no_peaks(0)  # by id
        self._step_count = 0
        self._step, self._time = NO_STEP, 0.0  # of its last points
        self._due_at = math.inf
        self._folded: dict[str, int] = {}  # each name so far, with its index in `_folded_names`
        self._folded_names: list[str] = []

    @property
    def is_holding(self) -> bool:
        return self._step_count > 0 or self._peak_filter.is_holding

    def push(self, items: list[Item], options: SinkOptions, tick: Tick) -> list[Item]:
        """Take the watch's items of this tick, and return the items that are due."""
        is_thinned = options.layers == "thinned"
        if options.every > 1 or is_thinned:
            items = self._apply_windows(items, options, tick)
        if options.layers == "peaks":
            items = self._peak_filter.push(items, tick)
        items = options.select(items)
        return [self._fold(x) if is_thinned and isinstance(x, Batch) else x for x in items]

    def _apply_windows(self, items: list[Item], options: SinkOptions, tick: Tick) -> list[Item]:
        windows = [x for item in items if isinstance(item, Batch) for x in self._add(item, options)]
        if self._step_count >= options.every and self._due_at == math.inf:
            self._due_at = tick.now + min(
                DOWNSAMPLING_WINDOW_S, (tick.now - self._began_at) / _RAMP
            )
        if self._step_count and (tick.releases_all or tick.now >= self._due_at):
            windows.append(self._close_window())
        due: list[Item] = [batch_of(join(windows), self._names.table)] if windows else []
        return due + [item for item in items if not isinstance(item, Batch)]

    def _add(self, batch: Batch, options: SinkOptions) -> list[Entries]:
        """Return the points of the windows that `every` closes. Other windows close by time."""
        if missing := len(batch.names) - len(self._peaks):
            self._peaks = np.append(self._peaks, _no_peaks(missing))
        closed = []
        for start, end in pairwise(batch.row_bounds.tolist()):
            ids, step = batch.ids[start:end].astype(np.intp), batch.steps.item(start)
            self._peaks[ids] = np.maximum(self._peaks[ids], batch.values[start:end])
            self._step_count += step != self._step or not self._step_count
            self._step, self._time = step, batch.times.item(start)
            if self._step_count >= options.every and options.layers != "thinned":
                closed.append(self._close_window())
        return closed

    def _close_window(self) -> Entries:
        peaks, self._peaks = self._peaks, _no_peaks(len(self._peaks))
        self._step_count, self._due_at = 0, math.inf
        return self._at_last_step(peaks)

    def _fold(self, batch: Batch) -> Batch:
        """Merge the points of one window whose layers fold into the same module."""
        names = [batch.names[id] for id in batch.ids.tolist()]
        if not all(map(self._folded.__contains__, names)):
            folded = _fold_names([*self._folded, *names])
            self._folded_names = list(dict.fromkeys(folded.values()))
            index = {name: at for at, name in enumerate(self._folded_names)}
            self._folded = {name: index[short] for name, short in folded.items()}
        peaks = _no_peaks(len(self._folded_names))
        with np.errstate(invalid="ignore"):
            np.maximum.at(peaks, [self._folded[name] for name in names], batch.values)
        return batch_of(self._at_last_step(peaks), self._folded_names)

    def _at_last_step(self, peaks: Floats) -> Entries:
        ids = np.flatnonzero(peaks != -np.inf)
        return _to_points(ids, peaks[ids], self._step, self._time)


class PeakFilter:
    """Keeps only each layer's greatest point in each window of a long watch. The worker owns it.

    A window also keeps the layer's first inf and its first NaN. A point stays at its own step, so
    a restart discards just the right ones. The total passes at every step.
    """

    def __init__(self, scope: str, names: Names) -> None:
        self._names = names
        self._total_id = names.id_of(watch_total(scope))
        self._step_count = 0  # of the whole watch
        self._step = NO_STEP  # of the newest points
        # The open window:
        self._newest: Batch | None = None  # they join the peaks last, as a correction may follow
        # By slot. An id has three: for its greatest finite point, its first inf and its first NaN.
        self._values = _no_peaks(0)
        self._steps = np.zeros(0, np.int64)
        self._times = np.zeros(0)

    @property
    def is_holding(self) -> bool:
        return self._newest is not None

    def push(self, items: list[Item], tick: Tick) -> list[Item]:
        """Take the watch's items of this tick, and return the items that are due."""
        due: list[Item] = []
        for item in items:
            due += self._filter(item) if isinstance(item, Batch) else [item]
        if tick.releases_all:
            due.append(self._close_window())
        return [item for item in due if not isinstance(item, Batch) or len(item)]

    def _filter(self, batch: Batch) -> list[Batch]:
        passes, closed = batch.ids == self._total_id, []
        for start, end in pairwise(batch.row_bounds.tolist()):
            if (step := batch.steps.item(start)) != self._step:
                if self.is_holding and _window_of(step) != _window_of(self._step):
                    closed.append(self._close_window())
                self._add_newest()
                self._step, self._step_count = step, self._step_count + 1
            if self._step_count <= _UNFILTERED_STEPS:
                passes[start:end] = True
            else:
                self._newest = batch.slice(start, end)
        return [batch.take(passes), *closed]

    def _add_newest(self) -> None:
        if (row := self._newest) is None:
            return
        if (missing := 3 * len(row.names) - len(self._values)) > 0:
            self._values = np.append(self._values, _no_peaks(missing))
            self._steps = np.resize(self._steps, len(self._values))
            self._times = np.resize(self._times, len(self._values))
        slots = 3 * row.ids.astype(np.intp) + np.isinf(row.values) + 2 * np.isnan(row.values)
        peaks = self._values[slots]
        is_peak = ~(row.values <= peaks) & ~np.isnan(peaks) & (row.ids != self._total_id)
        slots = slots[at := np.flatnonzero(is_peak)]
        self._values[slots], self._times[slots] = row.values[at], row.times[at]
        self._steps[slots], self._newest = self._step, None

    def _close_window(self) -> Batch:
        self._add_newest()
        slots = np.flatnonzero(self._values != -np.inf)
        slots = slots[self._steps[slots].argsort(kind="stable")]
        points = _to_points(slots // 3, self._values[slots], self._steps[slots], self._times[slots])
        self._values[slots] = -np.inf
        return batch_of(points, self._names.table)


def _window_of(step: int) -> int:
    """Return the first step of this step's window: 12,300 for 12,345."""
    return step - step % 10 ** max(len(str(step)) - _STEP_DIGITS, 0)


def _no_peaks(count: int) -> Floats:
    """No statistic is negative, so -inf means that there is no value."""
    return np.full(count, -np.inf)


def _to_points(ids: Indices, values: Floats, steps: ArrayLike, times: ArrayLike) -> Entries:
    points = np.zeros(len(ids), ENTRY)
    points["name"], points["value"], points["rest"] = ids, values, np.nan
    points["step"], points["time"] = steps, times
    return points


def _fold_names(names: Iterable[str]) -> dict[str, str]:
    """Cut the names to the deepest level of modules at which few enough are left.

    `grad_norm/h.3.mlp.weight` may so become `grad_norm/h.3.largest`.
    """
    folded = {name: name for name in names}
    for depth in range(max(name.count(".") for name in folded), -1, -1):
        if len(set(folded.values())) <= MAX_DOWNSAMPLED_NAMES:
            break
        folded = {name: _cut(name, depth) for name in folded}
    return folded


def _cut(name: str, depth: int) -> str:
    group, _, layer = name.rpartition("/")
    parts = layer.split(".")
    if len(parts) <= depth or layer == "total":
        return name
    return f"{group}/{'.'.join([*parts[:depth], 'largest'])}"
