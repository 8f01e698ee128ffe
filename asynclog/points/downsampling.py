"""A view downsamples the points of watches for its sink: to fewer steps, and to fewer names.

Both keep the maximum, so that no spike is lost. NaN is greater than any number.
"""

import math
from collections.abc import Iterable
from itertools import pairwise

import numpy as np

from asynclog.core.batch import Batch, Item, batch_of
from asynclog.core.entries import ENTRY, NO_STEP, Entries, join
from asynclog.core.exact import Floats
from asynclog.core.names import Names
from asynclog.limits import DOWNSAMPLING_WINDOW_S, MAX_DOWNSAMPLED_NAMES
from asynclog.points.assembler import Tick
from asynclog.sinks.binding import SinkOptions

_RAMP = 4  # a window lasts at most this part of the run so far, so that a short run has a curve too


class Downsampler:
    """Applies one sink's `every`, `only` and `layers` to one watch. The worker owns it."""

    def __init__(self, options: SinkOptions, names: Names, now: float) -> None:
        self._options = options
        self._is_downsampled = options.layers == "thinned"
        self._names = names
        self._began_at = now
        # The open window:
        self._peaks = _no_peaks(0)  # by id
        self._step_count = 0
        self._step, self._time = NO_STEP, 0.0  # of its last points
        self._due_at = math.inf
        self._folded: dict[str, int] = {}  # each name so far, with its index in `_folded_names`
        self._folded_names: list[str] = []

    @property
    def is_holding(self) -> bool:
        return self._due_at < math.inf

    def push(self, items: list[Item], tick: Tick) -> list[Item]:
        """Take the watch's items of this tick, and return the items that are due."""
        if self._options.every <= 1 and not self._is_downsampled:
            return self._options.select(items)
        windows = [x for item in items if isinstance(item, Batch) for x in self._add(item)]
        if self._step_count >= self._options.every and not self.is_holding:
            self._due_at = tick.now + min(
                DOWNSAMPLING_WINDOW_S, (tick.now - self._began_at) / _RAMP
            )
        if self._step_count and (tick.releases_all or tick.now >= self._due_at):
            windows.append(self._close_window())
        due: list[Item] = [batch_of(join(windows), self._names.table)] if windows else []
        due = self._options.select(due + [item for item in items if not isinstance(item, Batch)])
        return [self._fold(x) if self._is_downsampled and isinstance(x, Batch) else x for x in due]

    def _add(self, batch: Batch) -> list[Entries]:
        """Return the points of the windows that `every` closes. Other windows close by time."""
        if missing := len(batch.names) - len(self._peaks):
            self._peaks = np.append(self._peaks, _no_peaks(missing))
        closed = []
        for start, end in pairwise(batch.row_bounds.tolist()):
            ids, step = batch.ids[start:end].astype(np.intp), batch.steps.item(start)
            self._peaks[ids] = np.maximum(self._peaks[ids], batch.values[start:end])
            self._step_count += step != self._step or not self._step_count
            self._step, self._time = step, batch.times.item(start)
            if self._step_count >= self._options.every and not self._is_downsampled:
                closed.append(self._close_window())
        return closed

    def _close_window(self) -> Entries:
        peaks, self._peaks = self._peaks, _no_peaks(len(self._peaks))
        self._step_count, self._due_at = 0, math.inf
        return _to_points(peaks, self._step, self._time)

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
        return batch_of(_to_points(peaks, self._step, self._time), self._folded_names)


def _no_peaks(count: int) -> Floats:
    """No statistic is negative, so -inf means that there is no value."""
    return np.full(count, -np.inf)


def _to_points(peaks: Floats, step: int, time: float) -> Entries:
    ids = np.flatnonzero(peaks != -np.inf)
    points = np.zeros(len(ids), ENTRY)
    points["name"], points["value"], points["rest"] = ids, peaks[ids], np.nan
    points["step"], points["time"] = step, time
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
