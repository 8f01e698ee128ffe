"""A layer feed gives one sink what the watches measure: all of it, a downsampled set, or none."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from asynclog.core.axis import steps_of
from asynclog.core.batch import Batch, Item
from asynclog.core.exact import Floats
from asynclog.core.layers import NO_POINT, Block, widened
from asynclog.limits import MOST_THINNED_NAMES, THINNED_WINDOW_S
from asynclog.points.assembler import Tick
from asynclog.points.streams import StepOrder, Stream
from asynclog.sinks.base import Globs, matches
from asynclog.sinks.binding import SinkOptions

_RAMP = 4  # a window lasts at most this part of the run so far, so that a short run has a curve too


class LayerFeed:
    """Makes a watch's blocks into batches for one view. The worker owns it."""

    def __init__(self) -> None:
        self._windows: dict[str, _Window] = {}  # by scope
        self._step_order = StepOrder()
        self._highest_step = 0  # of all items that the sink has been given

    @property
    def is_holding(self) -> bool:
        has_deadline = any(window.due_at < math.inf for window in self._windows.values())
        return has_deadline or self._step_order.is_holding

    def push(
        self, tick: Tick, options: SinkOptions, stream: Stream, others: Sequence[Item]
    ) -> list[Item]:
        """Return the items that are due. The sink gets them after `others`."""
        due = [] if options.layers == "none" else list(self._through_windows(tick, options))
        if not options.steps_only_rise:
            return due
        for item in others:
            self._reach(item)
        in_order = self._step_order.push([(0, item) for item in due], stream, tick)
        return [self._at_highest_step(item) for _, item in in_order]

    def _through_windows(self, tick: Tick, options: SinkOptions) -> Iterator[Item]:
        for item in tick.layers:
            if not isinstance(item, Block):
                yield from options.select([item])
                continue
            if item.scope not in self._windows:
                downsamples = options.layers == "thinned"
                self._windows[item.scope] = _Window(
                    options.every, downsamples, options.only, tick.now
                )
            yield from self._windows[item.scope].add(item, tick.now)
        for window in self._windows.values():
            if tick.releases_all or tick.now >= window.due_at:
                yield from window.close()

    def _reach(self, item: Item) -> None:
        self._highest_step = max(self._highest_step, int(steps_of(item).max()))

    def _at_highest_step(self, item: Item) -> Item:
        """A window ends behind the loop's newest points, and wandb's own step would refuse it."""
        self._reach(item)
        if isinstance(item, Batch):
            return replace(item, steps=np.full_like(item.steps, self._highest_step))
        return replace(item, step=self._highest_step)


class _Window:
    """Takes each name's maximum over `every` steps or, if it downsamples, over some seconds."""

    def __init__(self, every: int, downsamples: bool, only: Globs | None, now: float) -> None:
        self.due_at = math.inf
        self._every, self._downsamples, self._only = every, downsamples, only
        self._began_at = now
        self._columns = _Columns([], only, downsamples)
        self._peaks: Floats = np.empty(0)
        self._count = 0  # of its steps
        self._step, self._time = -1, 0.0  # of the last

    def add(self, block: Block, now: float) -> Iterator[Batch]:
        if block.names is not self._columns.source:
            self._columns = _Columns(block.names, self._only, self._downsamples)
            self._peaks = widened(self._peaks, len(block.names), NO_POINT)
        if self._every == 1 and not self._downsamples:
            yield from self._columns.batches(block.steps, block.times, block.values)
            return
        for step, time, row in zip(block.steps, block.times, block.values, strict=True):
            np.maximum(self._peaks, row, out=self._peaks)
            self._count += step != self._step or not self._count
            self._step, self._time = step, time
            if self._count >= self._every and not self._downsamples:
                yield from self.close()
        if self._count >= self._every and self.due_at == math.inf:
            self.due_at = now + min(THINNED_WINDOW_S, (now - self._began_at) / _RAMP)

    def close(self) -> Iterator[Batch]:
        if self._count:
            peaks, self._peaks = self._peaks, np.full_like(self._peaks, NO_POINT)
            self._count, self.due_at = 0, math.inf
            yield from self._columns.batches([self._step], [self._time], peaks[None])


class _Columns:
    """Picks the columns that a sink takes, and gives them their output names."""

    def __init__(self, source: list[str], only: Globs | None, downsamples: bool) -> None:
        self.source = source
        taken = [at for at, name in enumerate(source) if only is None or matches(name, only)]
        names = [source[at] for at in taken]
        groups: dict[str, list[int]] = {}
        for at, name in zip(taken, _fold(names) if downsamples else names, strict=True):
            groups.setdefault(name, []).append(at)
        self._names = list(groups)
        self._members = np.array([at for members in groups.values() for at in members], np.intp)
        self._starts = np.cumsum([0, *map(len, groups.values())])[:-1]

    def batches(self, steps: object, times: object, values: Floats) -> Iterator[Batch]:
        """Yield one batch, unless there is no point."""
        values = values.take(self._members, axis=1)
        if len(self._starts) < len(self._members):
            values = np.maximum.reduceat(values, self._starts, axis=1)
        rows, ids = (values != NO_POINT).nonzero()
        if len(ids):
            when = np.asarray(steps, np.int64)[rows], np.asarray(times, np.float64)[rows]
            rests = np.full(len(ids), np.nan)
            yield Batch(self._names, ids.astype(np.uint16), *when, values[rows, ids], rests)


def _fold(names: list[str]) -> list[str]:
    """Cut the names to the deepest level of modules at which few enough are left.

    `grad_norm/h.3.mlp.weight` may so become `grad_norm/h.3.largest`.
    """
    folded = names
    for depth in range(max((name.count(".") for name in names), default=0), -1, -1):
        if len(set(folded)) <= MOST_THINNED_NAMES:
            break
        folded = [_cut(name, depth) for name in names]
    return folded


def _cut(name: str, depth: int) -> str:
    group, _, layer = name.rpartition("/")
    parts = layer.split(".")
    if len(parts) <= depth or layer == "total":
        return name
    return f"{group}/{'.'.join([*parts[:depth], 'largest'])}"
