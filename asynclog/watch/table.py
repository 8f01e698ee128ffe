"""One watch's statistics once the ranks have combined them: a row a step, a column for each name.

Only here are shards whole. So the total, the spikes and the heat map all follow from these rows.
"""

import itertools
import math
import time
from typing import Any

import numpy as np

from asynclog.core.entries import NO_ENTRIES, WINDOW, Entries, combine, join, run_bounds, sort_by
from asynclog.core.exact import Floats
from asynclog.core.layers import NO_POINT, Block, LayerItem, widened
from asynclog.core.media import Image, Media, Text
from asynclog.core.metrics import watch_name, watch_total
from asynclog.core.names import ID_COUNT, MEASURED, Names, Rename, free_name
from asynclog.limits import HOLD_S
from asynclog.runtime.diagnostics import Diagnostics
from asynclog.watch import heatmap
from asynclog.watch.history import History
from asynclog.watch.origin import Origin
from asynclog.watch.spikes import Spike, SpikeFinder
from asynclog.watch.statistics import RULES, WEIGHTLESS, source_of

_FIRST_PICTURE_S, _PICTURE_EVERY_S = 60.0, 600.0
_LEAST_WEIGHT = WEIGHTLESS * 1e20
_TOTAL = 0  # its column


class Table:
    """The worker owns this. Any thread may copy `spikes`, and call `picture`."""

    def __init__(self, scope: str, names: Names, diagnostics: Diagnostics) -> None:
        self.spikes: list[Spike] = []
        self.serials = itertools.count()  # for the user's threads, to number what they send
        self._scope = scope
        self._names = names
        self._diagnostics = diagnostics
        self._columns = [watch_total(scope)]  # in the order in which they first had a value
        self._column_of = np.zeros(ID_COUNT, np.intp)  # by id
        self._output_names: list[str] = []  # by column
        self._named_from: list[str] | None = None  # the `Names.table` that those were read from
        self._norms = np.empty(0, np.intp)  # the columns that make up the total
        self._norm_layers: list[str] = []
        # The newest step's entries. More may come for it, from another optimizer or rank.
        self._newest = NO_ENTRIES
        self._held_since: float | None = None  # None once it has gone out
        self._finder = SpikeFinder()
        self._history = History()
        self._origin: tuple[Origin, int] | None = None
        self._texts: list[Media] = []
        self._draw_at = math.inf
        self._has_drawn = self._is_undrawn = self._draws_soon = False

    @property
    def waits_for_time(self) -> bool:
        return self._held_since is not None

    def name_for(self, group: str, layer: str) -> str:
        return watch_name(group, self._scope, layer)

    def note_origin(self, origin: Origin, step: int, text: str) -> None:
        self._origin = origin, step
        self._write_text("nonfinite", step, text)

    def draw_soon(self) -> None:
        self._draws_soon = True

    def push(self, entries: Entries, now: float, hurry: bool, closes: bool) -> list[LayerItem]:
        """Take entries in the order of their steps, and give what is due."""
        is_overdue = self._held_since is not None and now - self._held_since >= HOLD_S
        rows = self._final_rows(entries, now, hurry or (is_overdue and not len(entries)))
        items: list[LayerItem] = [self._to_block(rows)] if len(rows) else []
        if items and not self._is_undrawn:
            self._is_undrawn = True
            self._draw_at = now + (_PICTURE_EVERY_S if self._has_drawn else _FIRST_PICTURE_S)
        items += self._texts
        self._texts = []
        is_last = closes or (self._draws_soon and self._held_since is None)
        self._draws_soon &= not is_last
        if self._is_undrawn and (is_last or now >= self._draw_at):
            self._is_undrawn, self._has_drawn = False, True
            items += self._pictures()
        return items

    def picture(self, statistic: str) -> Any:
        bins = self._history.bins.copy()  # first, so that none is wider than the columns
        columns = self._columns.copy()
        ours = [at for at, x in enumerate(columns) if at != _TOTAL and x.statistic == statistic]
        shown = sorted(ours, key=lambda at: self._names.id_of(columns[at]) or 0) if bins else []
        layers = [columns[at].source for at in shown]
        peaks = np.array([widened(each.peaks, len(columns), np.nan) for each in bins], np.float32)
        peaks = peaks.reshape(len(bins), len(columns)).T
        steps = [(each.first_step, each.last_step) for each in bins]
        cells = heatmap.Cells(layers, steps, peaks[shown])
        base = 2 if source_of(statistic) == "weight" else 10  # weights change far less
        return heatmap.draw(self.name_for(statistic, ""), cells, self._mark(layers), base)

    def _final_rows(self, entries: Entries, now: float, is_due: bool) -> Entries:
        """One entry for each name and row that is due. WINDOW has the number of its row."""
        if not len(entries) and not (is_due and self._held_since is not None):
            return NO_ENTRIES
        kept = self._newest
        if self._held_since is None and len(kept) and kept["step"][0] != entries["step"][0]:
            kept = NO_ENTRIES
        entries = join((kept, entries))
        sizes = np.diff(run_bounds(entries["step"]))
        entries[WINDOW] = np.arange(len(sizes)).repeat(sizes)
        entries = combine(sort_by(entries, "name"), self._names, WINDOW)
        is_newest = entries[WINDOW] == len(sizes) - 1
        self._newest, self._held_since = entries[is_newest], None if is_due else now
        return entries if is_due else entries[~is_newest]

    def _to_block(self, entries: Entries) -> Block:
        rows, count = entries[WINDOW], int(entries[WINDOW].max()) + 1
        steps, times = np.empty(count, np.int64), np.empty(count)
        steps[rows], times[rows] = entries["step"], entries["time"]
        entries = entries[entries["weight"] > _LEAST_WEIGHT]
        self._add_columns(entries["name"])
        values = np.full((count, len(self._columns)), NO_POINT)
        values[entries[WINDOW], self._column_of[entries["name"]]] = entries["value"]
        self._add_totals(steps.tolist(), values)
        self._history.add(steps.tolist(), values)
        return Block(self._scope, self._current_names(), steps, times, values)

    def _add_columns(self, ids: Any) -> None:
        new = np.unique(ids[self._column_of[ids] == _TOTAL])
        if len(new):
            self._column_of[new] = np.arange(len(new)) + len(self._columns)
            self._columns += [self._names.metrics[id] for id in new.tolist()]
            self._norms = np.flatnonzero([x.statistic == "grad_norm" for x in self._columns])[1:]
            self._norm_layers = [self._columns[at].source for at in self._norms.tolist()]
            self._named_from = None

    def _add_totals(self, steps: list[int], values: Floats) -> None:
        largest = values[:, self._norms].max(axis=1, initial=NO_POINT)
        norms = np.maximum(values[:, self._norms], 0)
        with np.errstate(over="ignore", invalid="ignore"):
            totals = np.hypot.reduce(norms, axis=1, initial=0)
        values[:, _TOTAL] = totals = np.where(np.isfinite(largest), totals, largest)
        for step, total, row in zip(steps, totals.tolist(), norms, strict=True):
            if spike := self._finder.see(step, total, row, self._norm_layers):
                self.spikes.append(spike)
                self._write_text("spikes", step, str(spike))

    def _current_names(self) -> list[str]:
        """Delivery keeps what it has worked out for a list, so only a change makes a new one."""
        if self._named_from is not (table := self._names.table):
            self._named_from = table
            outputs = [table[id] for id in self._names.register(self._columns)]
            if outputs != self._output_names:
                self._output_names = outputs
        return self._output_names

    def _write_text(self, kind: str, step: int, text: str) -> None:
        self._texts.append(self._media(self.name_for("watch", kind), step, Text(text), len(text)))

    def _media(self, wanted: str, step: int, content: object, nbytes: int) -> Media:
        name = free_name(wanted, MEASURED, self._names.is_taken)
        if name != wanted:
            self._diagnostics.warn_once(*Rename(wanted, name, is_from_watch=True).warning)
        return Media(name, step, time.time(), content, nbytes, is_automatic=True)

    def _pictures(self) -> list[Media]:
        """One each for the gradients, the weights, the updates and the outputs."""
        in_use = {metric.statistic for metric in self._columns[1:]}
        firsts = {source_of(x): x for x in reversed(RULES) if x in in_use}
        step, pictures = self._history.bins[-1].last_step, []
        for statistic in firsts.values():
            pixels = np.asarray(self.picture(statistic))
            name = self.name_for("heatmap", statistic)
            pictures.append(self._media(name, step, Image(pixels), pixels.nbytes))
        return pictures

    def _mark(self, layers: list[str]) -> heatmap.Mark | None:
        """At that layer's row, or else at those of the parameters of that module."""
        if self._origin is None:
            return None
        origin, step = self._origin
        rows = [at for at, layer in enumerate(layers) if layer == origin.layer]
        rows = rows or [at for at, x in enumerate(layers) if x.startswith(f"{origin.layer}.")][:1]
        return heatmap.Mark(rows, step, f"first {origin.value}: {origin.place()}, at step {step}")
