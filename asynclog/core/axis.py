"""Charts that run against a counter need its total at each step."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike, NDArray

from asynclog.core.batch import Batch, Item
from asynclog.core.entries import NO_STEP
from asynclog.core.exact import Floats
from asynclog.core.media import Config


class TotalsByStep:
    """Keeps every total, at 16 bytes a step, since an evaluation may come very late."""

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
