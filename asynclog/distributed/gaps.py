"""On the first rank: how many points lack some rank's share.

That a point was written before a rank had reached its step proves nothing, since that rank may have
no share in it. It is known to lack one when the share comes too late. Until the rank has moved on,
it is taken to lack one if the rank is absent, or if fewer ranks than usual have reported it.
"""

import numpy as np
from numpy.typing import NDArray

from asynclog.core.entries import Entries
from asynclog.core.names import ID_COUNT
from asynclog.distributed.messages import MAX_WATERMARK_STEP

Keys = NDArray[np.int64]

_REMEMBERED = 2**16  # points of each kind. Past that, the count is approximate
_DOUBT = np.dtype([("key", np.int64), ("step", np.int64), ("fewer", bool)], align=True)


def keys_of(points: Entries) -> Keys:
    """A number for each name and step."""
    return points["step"] * (ID_COUNT + 1) + points["name"]


class Gaps:
    """Owned by the worker."""

    def __init__(self) -> None:
        self.count = 0  # as of the last `review`
        self._known = 0
        self._known_keys: Keys = np.empty(0, np.int64)  # the latest, so that none counts twice
        self._doubts = np.empty(0, _DOUBT)  # points of steps that some rank has not left behind

    def add(self, keys: Keys) -> None:
        """These points lack a share for good."""
        new = np.setdiff1d(keys, self._known_keys)
        self._known += len(new)
        self._known_keys = np.append(self._known_keys, new)[-_REMEMBERED:]

    def doubt(self, keys: Keys, steps: NDArray[np.int64], fewer: NDArray[np.bool_]) -> None:
        """These points are written, and ranks that have not passed `steps` may have a share."""
        doubts = np.empty(len(keys), _DOUBT)
        doubts["key"], doubts["fewer"] = keys, fewer
        doubts["step"] = np.minimum(steps, MAX_WATERMARK_STEP)
        self._doubts = np.concatenate((self._doubts, doubts))

    def review(self, steps: NDArray[np.int64], absent: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Count anew, given each rank's step. Tells which of the absent ranks points lack."""
        slowest = steps.min()
        doubts = self._doubts = self._doubts[self._doubts["step"] >= slowest]
        self.count = self._known
        newest = doubts["step"].max(initial=slowest)
        if newest == slowest:
            self._doubts = doubts[-_REMEMBERED:]
            return np.zeros_like(absent)
        lacking = doubts["step"] > steps.min(where=absent, initial=newest)
        if excess := max(len(doubts) - _REMEMBERED, 0):
            self.add(doubts["key"][:excess][lacking[:excess]])
            self._doubts = doubts[excess:]
        lacking |= doubts["fewer"] & (doubts["step"] > slowest)
        self.count = self._known
        if lacking.any():
            self.count += len(np.setdiff1d(doubts["key"][lacking], self._known_keys))
        return absent & (steps < newest)
