"""The observer makes a watch's values into points, and adds the total, spikes and heat maps.

It runs after the ranks' merge, since only then do the shards of a layer add up. Its points bypass
the assembler and the windows of logged values, as a watch's steps must not move those.
"""

import itertools
import math
import time
from collections import deque
from collections.abc import Sequence
from statistics import median
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from asynclog.core.batch import Item, batch_of
from asynclog.core.entries import (
    ENTRY,
    NO_ENTRIES,
    NO_STEP,
    ROW,
    Entries,
    Indices,
    combine,
    combine_by_name,
    join,
    names_in,
    run_bounds,
    select,
)
from asynclog.core.exact import Floats
from asynclog.core.media import Image, Media, Text
from asynclog.core.metrics import Kind, watch_name, watch_total
from asynclog.core.names import ID_COUNT, MEASURED, Names, Rename, free_name
from asynclog.limits import HOLD_S
from asynclog.runtime.diagnostics import Diagnostics
from asynclog.watch import heatmap
from asynclog.watch.matching import Matcher, Quorum, Signals
from asynclog.watch.statistics import NO_VALUE, RULES, WEIGHTLESS, source_of, widened

_PAST_STEPS, _LEAST_PAST_STEPS = 50, 5
_LEAST_FACTOR = 3.0
# A run whose norm is noisy also needs this many of its median deviations, in logarithms.
_LEAST_DEVIATIONS = 7.0
_EXPLAINED = 0.9  # layers are named until they make up this part of the rise in the squared norm
_MOST_LAYERS = 5

_FIRST_PICTURE_S, _PICTURE_EVERY_S = 60.0, 600.0
_LEAST_WEIGHT = WEIGHTLESS * 1e20
_MOST_PARTS = 32  # of the newest step. A loop that stays at one step must not fill the memory


class Spike(NamedTuple):
    step: int
    factor: float  # of `grad_norm/total` over its median in the steps before
    layers: tuple[str, ...]  # the parameters that caused it, with the largest share first

    def __str__(self) -> str:
        return (
            f"step {self.step}: the gradient's norm is {self.factor:,.3g} times its recent median, "
            f"from {', '.join(self.layers)}"
        )


Spike.__module__ = "asynclog"  # for pickles


class SpikeFinder:
    """Finds jumps in the gradient's norm, and the layers that caused them. The worker owns it."""

    def __init__(self) -> None:
        self._totals: deque[float] = deque(maxlen=_PAST_STEPS)
        self._norms: deque[Floats] = deque(maxlen=_PAST_STEPS)
        self._ongoing = 0.0  # the factor of the spike that the last step was part of

    def see(self, step: int, total: float, norms: Floats, layers: Sequence[str]) -> Spike | None:
        """A lasting spike is reported at its first step, and again whenever it triples."""
        if not 0 < total < math.inf:
            return None
        factor, spike = self._factor(total), None
        if factor > self._ongoing * _LEAST_FACTOR:
            spike, self._ongoing = Spike(step, factor, self._causes(total, norms, layers)), factor
        elif not factor:
            self._ongoing = 0.0
        self._totals.append(total)
        self._norms.append(norms.copy())
        return spike

    def _factor(self, total: float) -> float:
        """Return the total over its recent median, or 0 if it is no spike."""
        if len(self._totals) < _LEAST_PAST_STEPS:
            return 0.0
        usual = median(self._totals)
        if (factor := total / usual) < _LEAST_FACTOR:
            return 0.0
        deviation = median(abs(math.log(each) - math.log(usual)) for each in self._totals)
        return factor if math.log(factor) >= _LEAST_DEVIATIONS * deviation else 0.0

    def _causes(self, total: float, norms: Floats, layers: Sequence[str]) -> tuple[str, ...]:
        usual = np.median([widened(each, len(norms), 0) for each in self._norms], 0)
        rises = np.maximum((norms / total) ** 2 - (usual / total) ** 2, 0)
        order = np.argsort(-rises)
        needed = np.searchsorted(rises[order].cumsum(), _EXPLAINED * rises.sum()) + 1
        return tuple(layers[at] for at in order[: min(int(needed), _MOST_LAYERS)].tolist())


class _Step(NamedTuple):
    number: int
    parts: list[Entries]


class Observer:
    """Each watch has one. The worker owns it. Any thread may copy `spikes`, and call `picture`."""

    def __init__(self, scope: str, names: Names, diagnostics: Diagnostics, quorum: Quorum) -> None:
        self.signals = Signals.of(scope, names)
        self.sequence_numbers = itertools.count()  # the user's threads number measurements with it
        self.spikes: list[Spike] = []
        self.mark: heatmap.Mark | None = None
        self._scope = scope
        self._names = names
        self._diagnostics = diagnostics
        self._matcher = Matcher(self.signals, quorum)
        self._total = np.zeros(1, ENTRY)  # each step gets this entry, and then its value
        self._total["name"] = self._total_id = names.register([watch_total(scope)])[0]
        self._total["rest"], self._total["weight"] = np.nan, 1
        # The newest step is held, since another optimizer may add to it.
        self._newest = _Step(NO_STEP, [])
        self._held_until = math.inf  # inf once it is released
        # The spikes and the heat map need a step's values as a row, with a column for each metric.
        # They are in the order in which they first had a value. The first, the total's, is unused.
        self._columns = [watch_total(scope)._replace(statistic="")]
        self._column_of = np.full(ID_COUNT, -1, np.intp)  # by id
        self._column_of[self._total_id] = 0
        self._norm_columns = np.empty(0, np.intp)  # those that make up the total
        self._norm_layers: list[str] = []
        self._finder = SpikeFinder()
        self._history = heatmap.History()
        self._texts: list[Media] = []
        self._draw_at = math.inf  # inf while the pictures are up to date
        self._draw_delay_s = _FIRST_PICTURE_S
        self._draws_soon = False

    @property
    def is_holding(self) -> bool:
        return self._held_until < math.inf

    def name_for(self, group: str, layer: str) -> str:
        return watch_name(group, self._scope, layer)

    def write_text(self, kind: str, step: int, text: str) -> None:
        self._texts.append(self._media(self.name_for("watch", kind), step, Text(text), len(text)))

    def draw_soon(self) -> None:
        self._draws_soon = True

    def push(self, entries: Entries, now: float, flush: bool, close: bool) -> list[Item]:
        """Take this watch's entries of all ranks, and return the items that are due."""
        steps: list[_Step] = []
        for step, parts in self._matcher.push(entries, now, flush, close):
            if step != self._newest.number:  # otherwise, if it is released, this is a correction
                steps += [self._newest] * self.is_holding
                self._newest = _Step(step, [self._total])
            self._newest.parts.extend(parts)
            self._held_until = now + HOLD_S
        if self.is_holding and (flush or now >= self._held_until):
            steps.append(self._newest)
            self._held_until = math.inf
        points = self._to_points(steps) if steps else NO_ENTRIES
        if len(self._newest.parts) > _MOST_PARTS:
            self._newest.parts[:] = [combine_by_name(self._newest.parts, self._names)]

        items: list[Item] = [batch_of(points, self._names.table)] if len(points) else []
        items += self._texts
        self._texts = []
        if len(points):
            self._draw_at = min(self._draw_at, now + self._draw_delay_s)
        is_last = close or (self._draws_soon and not self.is_holding)
        self._draws_soon &= not is_last
        if now >= self._draw_at or (is_last and self._draw_at < math.inf):
            self._draw_at, self._draw_delay_s = math.inf, _PICTURE_EVERY_S
            items += self._pictures()
        return items

    def picture(self, statistic: str) -> Any:
        bins = self._history.bins.copy()  # first, so that no bin is wider than the columns
        columns = self._columns.copy()
        shown = [at for at, metric in enumerate(columns) if bins and metric.statistic == statistic]
        shown.sort(key=lambda at: self._names.id_of(columns[at]) or 0)
        cells = heatmap.cells_of(bins, {at: columns[at].source for at in shown})
        base = 2 if source_of(statistic) == "weight" else 10  # weights change far less
        return heatmap.draw(self.name_for(statistic, ""), cells, self.mark, base)

    def _to_points(self, steps: Sequence[_Step]) -> Entries:
        """Return these steps' points with their totals, and note them for spikes and heat maps."""
        entries = join([part for step in steps for part in step.parts])
        row = np.arange(len(steps)).repeat([sum(map(len, step.parts)) for step in steps])
        entries[ROW] = row
        keys = row * ID_COUNT + entries["name"]
        if not (keys[1:] > keys[:-1]).all():
            entries = combine(entries.take(keys.argsort(kind="stable")), self._names, ROW)
        points = select(entries, entries["weight"] > _LEAST_WEIGHT)
        row, numbers = points[ROW], np.array([step.number for step in steps])
        points["step"] = numbers.take(row)

        columns = self._columns_of(points["name"])
        table = np.full((len(steps), len(self._columns)), NO_VALUE)
        table[row, columns] = points["value"]
        (totals,) = (points["name"] == self._total_id).nonzero()
        bounds = run_bounds(row)
        has_points = np.diff(bounds) > 1  # other than the total
        self._history.add(numbers[has_points].tolist(), table[has_points])
        points["time"][totals] = np.maximum.reduceat(points["time"], bounds[:-1])
        points["value"][totals] = self._totals_of(numbers.tolist(), table[:, self._norm_columns])
        return select(points, points["value"] != NO_VALUE)

    def _columns_of(self, ids: NDArray[np.uint16]) -> Indices:
        if (columns := self._column_of.take(ids)).min() >= 0:
            return columns
        new = names_in(ids[columns < 0])
        self._column_of[new] = np.arange(len(new)) + len(self._columns)
        self._columns += [self._names.metrics[id] for id in new]
        self._norm_columns = np.flatnonzero([x.statistic == "grad_norm" for x in self._columns])
        self._norm_layers = [self._columns[at].source for at in self._norm_columns.tolist()]
        return self._column_of.take(ids)

    def _totals_of(self, steps: Sequence[int], norms: Floats) -> Floats:
        """Return the norm of each step's gradients, and report those that are spikes."""
        largest = norms.max(1, initial=NO_VALUE)
        norms = np.maximum(norms, 0)
        with np.errstate(all="ignore"):  # it is scaled, so that no square overflows
            totals = np.linalg.norm(norms / largest[:, None], axis=1) * largest
        totals = np.where((largest > 0) & (largest < math.inf), totals, largest)
        for step, total, row in zip(steps, totals.tolist(), norms, strict=True):
            if spike := self._finder.see(step, total, row, self._norm_layers):
                self.spikes.append(spike)
                self.write_text("spikes", step, str(spike))
        return totals

    def _pictures(self) -> list[Media]:
        """Draw one heat map each for the gradients, the weights, the updates and the outputs."""
        in_use = {metric.statistic for metric in self._columns}
        firsts = {source_of(x): x for x in reversed(RULES) if x in in_use}
        step, pictures = self._history.bins[-1].last_step, []
        for statistic in firsts.values():
            pixels = np.asarray(self.picture(statistic))
            name = self.name_for("heatmap", statistic)
            pictures.append(self._media(name, step, Image(pixels), pixels.nbytes))
        return pictures

    def _media(self, wanted: str, step: int, content: object, nbytes: int) -> Media:
        name = free_name(wanted, MEASURED, self._names.is_taken)
        if name != wanted:
            self._diagnostics.warn_once(*Rename(wanted, name, is_from_watch=True).warning)
        return Media(name, step, time.time(), content, nbytes, is_automatic=True)


class Observers:
    """This passes each watch's entries to its observer. The worker owns it."""

    def __init__(self, names: Names, diagnostics: Diagnostics, quorum: Quorum) -> None:
        self._names = names
        self._diagnostics = diagnostics
        self._quorum = quorum
        self._by_scope: dict[str, Observer] = {}
        self._numbers: dict[str, int] = {}  # by scope, from 1
        self._number_of = np.zeros(ID_COUNT, np.uint16)  # by id: the number of its scope
        self._known = 0  # how many ids that covers

    @property
    def is_holding(self) -> bool:
        return any(each.is_holding for each in list(self._by_scope.values()))

    def get(self, scope: str) -> Observer:
        """Any thread may call this. The worker does for a watch that only other ranks have."""
        return self._by_scope.get(scope) or self._by_scope.setdefault(
            scope, Observer(scope, self._names, self._diagnostics, self._quorum)
        )

    def push(
        self, entries: Entries, now: float, flush: bool, close: bool
    ) -> list[tuple[str, Item]]:
        """Return the items that are due, each with the scope of its watch."""
        if Kind.WATCH_TOTAL not in self._names.kinds:
            return []
        for metric in self._names.metrics[self._known :]:
            if metric.is_from_watch:
                number = self._numbers.setdefault(metric.scope, len(self._numbers) + 1)
                self._number_of[self._known] = number
            self._known += 1
        numbers = self._number_of[entries["name"]]
        return [
            (scope, item)
            for scope, number in self._numbers.items()
            for item in self.get(scope).push(select(entries, numbers == number), now, flush, close)
        ]
