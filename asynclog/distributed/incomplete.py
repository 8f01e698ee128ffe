"""The first rank counts the points that were written without some rank's value.

A point that is written before a rank has reached its step may still be complete, since that rank
may log nothing there. So the point is only suspect, until the rank has passed the step. A suspect
point is counted if the rank is absent, or if fewer ranks than usual have reported the point. A
point is incomplete for certain once a value for it arrives too late.
"""

import numpy as np
from numpy.typing import NDArray

from asynclog.core.entries import Entries
from asynclog.core.names import ID_COUNT
from asynclog.distributed.messages import MAX_WATERMARK_STEP
from asynclog.distributed.tree import RankSet, rank_set, ranks_in
from asynclog.distributed.waiting import RankTable

PointKeys = NDArray[np.int64]

_REMEMBERED = 2**16  # certain points, and as many suspect ones. Past that, the count is approximate
_SUSPECT = np.dtype([("key", np.int64), ("step", np.int64), ("fewer", bool)], align=True)


def point_keys(points: Entries) -> PointKeys:
    """Return one number for each pair of a name and a step."""
    return points["step"] * (ID_COUNT + 1) + points["name"]


class IncompletePoints:
    """The worker owns this count."""

    def __init__(self, table: RankTable) -> None:
        self._table = table
        self._certain = 0
        self._certain_keys: PointKeys = np.empty(0, np.int64)  # so that no point counts twice
        self._suspects = np.empty(0, _SUSPECT)

    def add_certain(self, keys: PointKeys) -> None:
        new = np.setdiff1d(keys, self._certain_keys)
        self._certain += len(new)
        self._certain_keys = np.append(self._certain_keys, new)[-_REMEMBERED:]

    def add_suspects(
        self, keys: PointKeys, steps: NDArray[np.int64], fewer: NDArray[np.bool_]
    ) -> None:
        """Add written points. `fewer` says which of them have fewer reporters than usual."""
        suspects = np.empty(len(keys), _SUSPECT)
        suspects["key"], suspects["fewer"] = keys, fewer
        suspects["step"] = np.minimum(steps, MAX_WATERMARK_STEP)
        self._suspects = np.concatenate((self._suspects, suspects))

    def count(self) -> tuple[int, RankSet]:
        """Return the number of incomplete points, and the absent ranks that they lack."""
        steps, absent = self._table.steps, self._table.absent
        slowest = steps.min()
        suspects = self._suspects[self._suspects["step"] >= slowest]
        self._suspects = suspects[-_REMEMBERED:]
        newest = suspects["step"].max(initial=slowest)
        if newest == slowest:
            return self._certain, 0
        counted = suspects["step"] > steps[ranks_in(absent)].min(initial=newest)
        if forgotten := len(suspects) - len(self._suspects):
            self.add_certain(suspects["key"][:forgotten][counted[:forgotten]])
        counted |= suspects["fewer"] & (suspects["step"] > slowest)
        count = self._certain
        if counted.any():
            count += len(np.setdiff1d(suspects["key"][counted], self._certain_keys))
        return count, absent & rank_set(steps < newest)
