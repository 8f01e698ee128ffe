"""What a sink is handed: scalar points, as columns."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from asynclog.core.entries import ENTRY, Entries, Indices, run_bounds
from asynclog.core.exact import Floats, Number, as_places, to_python
from asynclog.core.media import Media
from asynclog.core.pickling import pickled_with

_FIELDS = "name", "step", "time", "value", "rest"  # of an entry, that become a batch's columns
_POINT_BYTES = sum(ENTRY[field].itemsize for field in _FIELDS)


class Row(NamedTuple):
    """Neighbouring points of one step."""

    step: int
    time: float  # of the last call among them, in seconds since 1970
    values: dict[str, Number]


@pickled_with(remainders="_rests")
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
    _rests: Floats  # what makes integers exact: see `exact`
    # For a sink that charts against a counter: its total at each point's step, and its name.
    totals: Floats | None = None
    axis: str | None = None

    @classmethod
    def _of(cls, entries: Entries, names: Sequence[str]) -> Self:
        ids, steps, times, values, rests = (entries[field].copy() for field in _FIELDS)
        return cls(names, ids, steps, times, values, rests)

    def __len__(self) -> int:
        return len(self.ids)

    def rows(self) -> Iterator[Row]:
        """The same points as Python objects, in which integers are exact."""
        names = list(map(self.names.__getitem__, self.ids.tolist()))
        numbers = to_python(self.values, self._rests)
        last = self._row_bounds[1:] - 1
        spans = pairwise(self._row_bounds.tolist())
        for (start, end), step, time in zip(
            spans, self.steps[last].tolist(), self.times[last].tolist(), strict=True
        ):
            yield Row(step, time, dict(zip(names[start:end], numbers[start:end], strict=True)))

    def _charted_rows(self) -> Iterator[Row]:
        """The same rows, each with its place on the chart for its step."""
        places = self._places[self._row_bounds[:-1]].tolist()
        return (Row(place, *row[1:]) for place, row in zip(places, self.rows(), strict=True))

    @property
    def _places(self) -> NDArray[np.int64]:
        """Where the points stand in a chart whose only axis is a whole number."""
        return self.steps if self.totals is None else as_places(self.totals)

    @cached_property
    def _row_bounds(self) -> Indices:
        """Where each row starts, and where the last one ends."""
        return run_bounds(self.steps)

    @property
    def _nbytes(self) -> int:
        return len(self.ids) * _POINT_BYTES + (0 if self.totals is None else self.totals.nbytes)

    def _slice(self, start: int, end: int | None = None) -> Self:
        if start == 0 and end in (None, len(self)):
            return self
        return self._take(slice(start, end))

    def _where(self, mask: NDArray[np.bool_]) -> Self:
        return self if mask.all() else self._take(mask)

    def _take(self, index: Any) -> Self:
        totals = None if self.totals is None else self.totals[index]
        ids, steps, times, values, rests = (column[index] for column in self._columns())
        return type(self)(self.names, ids, steps, times, values, rests, totals, self.axis)

    def _ends_with(self, other: "Batch") -> bool:
        """Whether this batch's last points are all of the other's."""
        if len(other) > len(self):
            return False
        pairs = zip(self._slice(len(self) - len(other))._columns(), other._columns(), strict=True)
        return all(np.array_equal(ours, theirs, equal_nan=True) for ours, theirs in pairs) and all(
            self.names[name] == other.names[name] for name in np.unique(other.ids).tolist()
        )

    def _newest(self) -> Self:
        """Only the last point of each name."""
        return self._take(np.sort(len(self) - 1 - np.unique(self.ids[::-1], return_index=True)[1]))

    def _columns(self) -> tuple[NDArray[Any], ...]:
        return self.ids, self.steps, self.times, self.values, self._rests


Item = Batch | Media  # what a sink is given in one call
