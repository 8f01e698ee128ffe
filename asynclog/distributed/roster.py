"""On the first rank: what is known of each rank."""

import numpy as np
from numpy.typing import NDArray

from asynclog.distributed.messages import FINISHED, Status


class Roster:
    """Owned by the worker. Each array has a cell for each rank."""

    def __init__(self, world: int, timeout_s: float) -> None:
        self.statuses = dict.fromkeys(range(world), Status())
        self.watermarks = np.full(world, -1, np.int64)
        self.failed_at = np.full(world, FINISHED, np.int64)
        self.dropped = np.zeros(world, np.int64)
        self.asked = np.zeros(world, np.int64)
        self.heard_at = np.zeros(world)
        self.gone = np.zeros(world, bool)
        self._timeout_s = timeout_s

    def update(self, statuses: dict[int, Status]) -> None:
        if statuses:
            self.statuses |= statuses
            ranks = list(statuses)
            columns = dict(zip(Status._fields, zip(*statuses.values(), strict=True), strict=True))
            self.watermarks[ranks] = columns["watermark"]
            for field in ("failed_at", "dropped", "asked"):
                getattr(self, field)[ranks] = columns[field]

    @property
    def finished(self) -> NDArray[np.bool_]:
        """It has sent all that it will."""
        return self.watermarks == FINISHED

    @property
    def failed(self) -> NDArray[np.bool_]:
        """It has finished, but before its time."""
        return self.failed_at != FINISHED

    @property
    def steps(self) -> NDArray[np.int64]:
        """The step that it has got to. One that closed properly is past them all."""
        return np.minimum(self.watermarks, self.failed_at) // 2

    def silent(self, now: float) -> NDArray[np.bool_]:
        """Its logger reports even while its loop stands still, so this one is dead or frozen."""
        return now - self.heard_at > self._timeout_s
