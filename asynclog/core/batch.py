"""A sink gets scalar points in batches, as columns. For an axis, each point also gets a total."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from asynclog.core.entries import ENTRY, NO_STEP, Entries, Indices, run_bounds
from asynclog.core.exact import Floats, Number, as_x_values, to_python
from asynclog.core.media import Config, Media
from asynclog.core.pickling import pickled_with

_FIELDS = "name", "step", "time", "value", "rest"  # of an entry, that become a batch's columns
_POINT_BYTES = sum(ENTRY[field].itemsize for field in _FIELDS)


class Row(NamedTuple):
    """A row holds consecutive points of one step."""

    step: int
    time: float  # of the last call among them, in seconds since 1970
    values: dict[str, Number]


@pickled_with(remainders="remainders")
@dataclass(frozen=True, eq=False)
class Batch:
    """Points in the order of their calls, one for each position of the columns.

    All sinks share one batch: read it, never change it. A point with the name and step of that
    name's previous point is a correction, and replaces it.
    """

    names: Sequence[str]  # by id. Another batch may have other ids for the same names
    ids: NDArray[np.uint16]
    steps: NDArray[np.int64]
    times: Floats
    values: Floats
    remainders: Floats  # of an integer, what its float64 value lacks. NaN for a float
    # For a sink that charts against a counter: its total at each point's step, and its name.
    totals: Floats | None = None
    axis: str | None = None

    def __len__(self) -> int:
        return len(self.ids)

    def rows(self) -> Iterator[Row]:
        """Yield the same points as Python objects, in which integers are exact."""
        names = list(map(self.names.__getitem__, self.ids.tolist()))
        numbers = to_python(self.values, self.remainders)
        last = self.row_bounds[1:] - 1
        spans = pairwise(self.row_bounds.tolist())
        for (start, end), step, time in zip(
            spans, self.steps[last].tolist(), self.times[last].tolist(), strict=True
        ):
            yield Row(step, time, dict(zip(names[start:end], numbers[start:end], strict=True)))

    def charted_rows(self) -> Iterator[Row]:
        """Yield the same rows, each with its x value in place of its step."""
        x_values = self.x_values[self.row_bounds[:-1]].tolist()
        return (Row(x, *row[1:]) for x, row in zip(x_values, self.rows(), strict=True))

    @property
    def x_values(self) -> NDArray[np.int64]:
        """The steps or, with an axis, the totals as whole numbers."""
        return self.steps if self.totals is None else as_x_values(self.totals)

    @cached_property
    def row_bounds(self) -> Indices:
        """Where each row starts, and where the last one ends."""
        return run_bounds(self.steps)

    @property
    def nbytes(self) -> int:
        return len(self.ids) * _POINT_BYTES + (0 if self.totals is None else self.totals.nbytes)

    def columns(self) -> tuple[NDArray[Any], ...]:
        return self.ids, self.steps, self.times, self.values, self.remainders

    def slice(self, start: int, end: int | None = None) -> Self:
        return self if start == 0 and end in (None, len(self)) else self._at(np.s_[start:end])

    def take(self, which: NDArray[Any]) -> Self:
        """Return the points at these indices, or where this mask is true."""
        return self if which.dtype == bool and which.all() else self._at(which)

    def newest(self) -> Self:
        """Return only the last point of each name."""
        return self.take(np.sort(len(self) - 1 - np.unique(self.ids[::-1], return_index=True)[1]))

    def _at(self, index: Any) -> Self:
        totals = None if self.totals is None else self.totals[index]
        ids, steps, times, values, remainders = (column[index] for column in self.columns())
        return type(self)(self.names, ids, steps, times, values, remainders, totals, self.axis)


Item = Batch | Media  # what a sink is given in one call


def batch_of(entries: Entries, names: Sequence[str]) -> Batch:
    ids, steps, times, values, remainders = (entries[field].copy() for field in _FIELDS)
    return Batch(names, ids, steps, times, values, remainders)


class TotalsByStep:
    """Keeps a counter's total at every step (16 bytes each), as an evaluation may come late."""

    def __init__(self, start: float) -> None:
        self._steps = np.array([NO_STEP], np.int64)
        self._totals = np.array([start], np.float64)
        self._size = 1

    @property
    def last_step(self) -> int:
        """This is the step of the last count, or NO_STEP."""
        return int(self._steps.item(self._size - 1))

    def extend(self, steps: NDArray[np.int64], totals: Floats) -> None:
        """The steps never go back. Of several totals at one step, the last holds."""
        is_last = np.append(steps[1:] != steps[:-1], True)
        start = self._size - (steps.item(0) == self.last_step)
        end = start + int(is_last.sum())
        if end > len(self._steps):
            self._steps = np.resize(self._steps, 2 * end)
            self._totals = np.resize(self._totals, 2 * end)
        self._steps[start:end], self._totals[start:end] = steps[is_last], totals[is_last]
        self._size = end

    def at(self, steps: ArrayLike) -> Floats:
        return self._totals[self._steps[: self._size].searchsorted(steps, "right") - 1]

    def gaps_among(self, steps: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return the steps that have no total, although a later step has. Step 0 needs none."""
        inner = steps[(steps > 0) & (steps < self.last_step)]
        return np.setdiff1d(inner, self._steps[: self._size])


def has_steps(item: Item) -> bool:
    return isinstance(item, Batch) or not isinstance(item.content, Config)


def step_of(item: Item) -> int:
    """Return the step of media, or of a batch's first point."""
    return int(item.steps[0]) if isinstance(item, Batch) else item.step


def steps_of(item: Item) -> NDArray[np.int64]:
    return item.steps if isinstance(item, Batch) else np.array([item.step], np.int64)


def on_axis(item: Item, axis: str, totals: Floats) -> Item:
    """Return the item with `totals`, which has a total for each of the item's steps."""
    if isinstance(item, Batch):
        return replace(item, axis=axis, totals=totals)
    return replace(item, axis=axis, total=totals.item())
