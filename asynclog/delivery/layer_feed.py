"""Gives one sink its share of what the watches measure: all of it, a thinned set, or none."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import get_args

import numpy as np

from asynclog.core.batch import Batch, Item
from asynclog.core.exact import Floats
from asynclog.core.layers import NO_POINT, Block, LayerItem, widened
from asynclog.delivery.outbox import Outbox
from asynclog.delivery.turn import Turn
from asynclog.limits import MOST_THINNED_NAMES, THINNED_WINDOW_S
from asynclog.sinks.base import Layers
from asynclog.sinks.selection import Globs, globs_of, matches

_RAMP = 4  # a window lasts at most this part of the run so far, so that a short run has a curve too


class LayerFeed:
    """Owned by the worker."""

    def __init__(self, outbox: Outbox, every: int) -> None:
        self._sink_worker = outbox
        self._every = every
        self._windows: dict[str, _Window] = {}  # by scope
        self._highest_step = 0  # that the sink has been given

    @property
    def waits_for_time(self) -> bool:
        return any(window.due_at < math.inf for window in self._windows.values())

    def note(self, items: Sequence[Item]) -> None:
        """What else the sink is given."""
        if items and self._steps_only_rise():
            steps = [int(x.steps.max()) if isinstance(x, Batch) else x.step for x in items]
            self._highest_step = max(self._highest_step, *steps)

    def push(self, items: Sequence[LayerItem], turn: Turn) -> list[Item]:
        """Gives those that the sink is to get now."""
        due: list[Item] = []
        if (items or self._windows) and (share := self._share()) != "none":
            for item in self._through_windows(items, turn, is_thinned=share == "thinned"):
                given = self._no_step_back(item)
                due += self._sink_worker.select([given], is_selected=isinstance(given, Batch))
        return due

    def _through_windows(
        self, items: Sequence[LayerItem], turn: Turn, is_thinned: bool
    ) -> Iterator[Item]:
        for item in items:
            if not isinstance(item, Block):
                yield item
                continue
            if item.scope not in self._windows:
                only = globs_of(self._sink_worker.sink)
                self._windows[item.scope] = _Window(self._every, is_thinned, only, turn.now)
            yield from self._windows[item.scope].add(item, turn.now)
        for window in self._windows.values():
            if turn.end or turn.now >= window.due_at:
                yield from window.close()

    def _share(self) -> str:
        """A wrapper that says nothing gets the least that all of its sinks can do with."""
        sinks = self._sink_worker.binding.sinks
        shares = {_share_of(sink) or "all" for sink in sinks[1:] or sinks}
        least = "thinned" if "thinned" in shares else "none" if shares == {"none"} else "all"
        return _share_of(sinks[0]) or least

    def _steps_only_rise(self) -> bool:
        return any(getattr(x, "_steps_only_rise", False) for x in self._sink_worker.binding.sinks)

    def _no_step_back(self, item: Item) -> Item:
        """A window ends behind the loop's newest points, and wandb's own step would refuse it."""
        if not self._steps_only_rise():
            return item
        self.note([item])
        if isinstance(item, Batch):
            return replace(item, steps=np.full_like(item.steps, self._highest_step))
        return replace(item, step=self._highest_step)


class _Window:
    """Each name's maximum over `every` steps or, if thinned, over those of some seconds."""

    def __init__(self, every: int, is_thinned: bool, only: Globs | None, now: float) -> None:
        self.due_at = math.inf
        self._every, self._is_thinned, self._only = every, is_thinned, only
        self._began_at = now
        self._columns = _Columns([], only, is_thinned)
        self._peaks: Floats = np.empty(0)
        self._count = 0  # of its steps
        self._step, self._time = -1, 0.0  # of the last

    def add(self, block: Block, now: float) -> Iterator[Batch]:
        if block.names is not self._columns.source:
            self._columns = _Columns(block.names, self._only, self._is_thinned)
            self._peaks = widened(self._peaks, len(block.names), NO_POINT)
        if self._every == 1 and not self._is_thinned:
            yield from self._columns.batches(block.steps, block.times, block.values)
            return
        for step, time, row in zip(block.steps, block.times, block.values, strict=True):
            np.maximum(self._peaks, row, out=self._peaks)
            self._count += step != self._step or not self._count
            self._step, self._time = step, time
            if self._count >= self._every and not self._is_thinned:
                yield from self.close()
        if self._count >= self._every and self.due_at == math.inf:
            self.due_at = now + min(THINNED_WINDOW_S, (now - self._began_at) / _RAMP)

    def close(self) -> Iterator[Batch]:
        if self._count:
            peaks, self._peaks = self._peaks, np.full_like(self._peaks, NO_POINT)
            self._count, self.due_at = 0, math.inf
            yield from self._columns.batches([self._step], [self._time], peaks[None])


class _Columns:
    """Those that a sink takes, under the names that it gets."""

    def __init__(self, source: list[str], only: Globs | None, is_thinned: bool) -> None:
        self.source = source
        taken = [at for at, name in enumerate(source) if only is None or matches(name, only)]
        names = [source[at] for at in taken]
        groups: dict[str, list[int]] = {}
        for at, name in zip(taken, _fold(names) if is_thinned else names, strict=True):
            groups.setdefault(name, []).append(at)
        self._names = list(groups)
        self._members = np.array([at for members in groups.values() for at in members], np.intp)
        self._starts = np.cumsum([0, *map(len, groups.values())])[:-1]

    def batches(self, steps: object, times: object, values: Floats) -> Iterator[Batch]:
        """One, unless there is no point."""
        values = values.take(self._members, axis=1)
        if len(self._starts) < len(self._members):
            values = np.maximum.reduceat(values, self._starts, axis=1)
        rows, ids = (values != NO_POINT).nonzero()
        if len(ids):
            when = np.asarray(steps, np.int64)[rows], np.asarray(times, np.float64)[rows]
            rests = np.full(len(ids), np.nan)
            yield Batch(self._names, ids.astype(np.uint16), *when, values[rows, ids], rests)


def _share_of(sink: object) -> str | None:
    """A sink of the user's may mean something else by that name."""
    share = getattr(sink, "layers", None)
    return share if isinstance(share, str) and share in get_args(Layers) else None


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
