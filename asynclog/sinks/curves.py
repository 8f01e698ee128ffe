"""Each name's final points, from the rows of a saved log of either format.

A restart voids all earlier points from its step on. Of those that are left, a point at the step of
its name's previous point corrects that point. In event files, both must be from the same run.
"""

import math
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, MutableSequence, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from asynclog.core.exact import split
from asynclog.sinks.jsonl_reader import first_void_steps, is_restart

# For each name: the numbers of the rows that have it, and its values there.
_Part = dict[str, tuple[MutableSequence[int], MutableSequence[Any]]]


class Curve(NamedTuple):
    rows: NDArray[np.uint32]  # each point's index into the log's `steps` and `times`
    values: NDArray[Any]


class Curves:
    """Making one reads all the rows, and keeps 12 bytes for each point.

    With `exact`, steps and values stay Python numbers of any size, and times are not read.
    """

    def __init__(self, rows: Iterable[dict[str, Any]], *, exact: bool = False) -> None:
        self._exact = exact
        self._parts = [self._new_part()]  # between the restarts
        self._restarts: list[int] = []
        steps: MutableSequence[int] = [] if exact else array("q")
        times = array("d")
        for number, row in enumerate(rows):
            steps.append(row["step"])
            if not exact:
                times.append(math.nan if (when := row.get("time")) is None else when)
            if "resume" in row and is_restart(row):
                self._restarts.append(row["step"])
                self._parts.append(self._new_part())
            part = self._parts[-1]
            for name, value in row["values"].items():
                numbers, values = part[name]
                numbers.append(number)
                try:
                    values.append(value)
                except OverflowError:  # an integer beyond float64
                    values.append(split(value)[0])
        self.steps, self.times = self._as_array(steps), np.asarray(times)

    def take(
        self, runs: Sequence[int] | None = None, *, once: bool = False
    ) -> Iterator[tuple[str, Curve]]:
        """Each name's final points, in the log's order. It lets go of them, so it works once.

        `runs` has a number for each row. A point then corrects only one with the same number,
        and none if that is 0. With `once`, only the last copy of a run's point is kept.
        """
        live = self._take_live()
        for name in list(live):
            curve = _joined(live.pop(name))
            if runs is None:
                yield name, _where(curve, _differ_from_next(self.steps[curve.rows]))
            else:
                yield name, _where(curve, self._are_final(curve, np.asarray(runs), once))

    def _are_final(self, curve: Curve, runs: NDArray[Any], once: bool) -> NDArray[np.bool_]:
        is_final = runs[curve.rows] == 0
        rows = curve.rows[at := np.flatnonzero(~is_final)]
        is_final[at] = _differ_from_next(self.steps[rows]) | _differ_from_next(runs[rows])
        if once:
            order = np.lexsort(keys := (self.times[rows], self.steps[rows], runs[rows]))
            is_final[at[order]] &= np.any([_differ_from_next(key[order]) for key in keys], axis=0)
        return is_final

    def _take_live(self) -> dict[str, list[Curve]]:
        """The pieces of each curve that no restart voids."""
        live = defaultdict(list)
        for part, void_from in zip(self._parts, first_void_steps(self._restarts), strict=True):
            for name in list(part):
                numbers, values = part.pop(name)
                piece = Curve(np.asarray(numbers), self._as_array(values))
                if (are_live := self.steps[piece.rows] < void_from).any():
                    live[name].append(_where(piece, are_live))
        return live

    def _new_part(self) -> _Part:
        return defaultdict(lambda: (array("I"), [] if self._exact else array("d")))

    def _as_array(self, numbers: MutableSequence[Any]) -> NDArray[Any]:
        return np.asarray(numbers, object if self._exact else None)


def _differ_from_next(column: NDArray[Any]) -> NDArray[np.bool_]:
    return np.append(column[:-1] != column[1:], True)[: len(column)]


def _joined(pieces: list[Curve]) -> Curve:
    return Curve(*map(np.concatenate, zip(*pieces, strict=True))) if pieces[1:] else pieces[0]


def _where(curve: Curve, mask: NDArray[np.bool_]) -> Curve:
    return curve if mask.all() else Curve(curve.rows[mask], curve.values[mask])
