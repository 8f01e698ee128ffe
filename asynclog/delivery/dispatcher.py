"""Where entries become batches, and fan out to the sink_workers."""

import time
from collections.abc import Sequence

import numpy as np

from asynclog.core.batch import Batch
from asynclog.core.entries import Entries
from asynclog.core.names import Names
from asynclog.delivery.sink_worker import Item, SinkWorker
from asynclog.delivery.windows import Windows
from asynclog.runtime.diagnostics import Diagnostics

UNMERGED = 0  # as `every`: each value is a point of its own, as with torch's SummaryWriter


class Dispatcher:
    """Lanes with the same `every` share their windows and their batches. Owned by the worker."""

    def __init__(
        self, sink_workers: Sequence[tuple[SinkWorker, int]], names: Names, diagnostics: Diagnostics
    ) -> None:
        self._names = names
        self._diagnostics = diagnostics
        self._sink_workers: dict[int, list[SinkWorker]] = {}
        for sink_worker, every in sink_workers:
            self._sink_workers.setdefault(every, []).append(sink_worker)
        self._windows = {
            every: Windows(every, names, self._went_back)
            for every in self._sink_workers
            if every != UNMERGED
        }

    @property
    def holding(self) -> bool:
        return any(windows.holding for windows in self._windows.values())

    def advance(self, item: Item) -> None:
        """Note that the loop has reached this item's step, so that earlier steps go out first."""
        for windows in self._windows.values():
            windows.advance(int(item.steps[0]) if isinstance(item, Batch) else item.step)

    def push(self, entries: Entries, extras: Sequence[tuple[int, Item]], end: bool) -> None:
        """Send on the points that are due, with each extra (a summary, media) at its order."""
        now = time.monotonic()
        for every, sink_workers in self._sink_workers.items():
            points = entries if every == UNMERGED else self._windows[every].push(entries, now, end)
            for item in self._interleave(points, extras):
                for sink_worker in sink_workers:
                    sink_worker.put(item)

    def _interleave(self, points: Entries, extras: Sequence[tuple[int, Item]]) -> list[Item]:
        cuts = np.searchsorted(points["order"], np.array([at for at, _ in extras], np.int64))
        items: list[Item] = []
        for index, part in enumerate(np.split(points, cuts)):
            if index:
                items.append(extras[index - 1][1])
            if len(part):
                items.append(Batch._of(part, self._names.table))
        return items

    def _went_back(self, name: str, before: int, after: int) -> None:
        self._diagnostics.warn_once(
            "backwards",
            f"{name!r} went back from step {before} to step {after}. It is still written, but "
            "TensorBoard then hides its later points: use a step that only rises, or "
            "resume_step= after a restart",
        )
