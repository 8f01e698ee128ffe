"""Where entries become batches, and fan out to the sinks' backlogs."""

from collections.abc import Callable, Sequence

import numpy as np

from asynclog.core.batch import Batch, Item
from asynclog.core.entries import Entries
from asynclog.core.flag import Flag
from asynclog.core.names import Names
from asynclog.core.state import CloseReason
from asynclog.core.tasks import Barrier
from asynclog.delivery.sink_worker import SinkWorker
from asynclog.delivery.windows import Windows
from asynclog.runtime.diagnostics import Diagnostics

UNMERGED = 0  # as `every`: each value is a point of its own, as with torch's SummaryWriter

Extra = tuple[int, Item]  # a position in the queue, and media or a summary, which no window reduces


class Dispatcher:
    """Sinks with the same `every` share their windows and their batches.

    Owned by the worker. Any thread may read `needs_backpressure`.
    """

    def __init__(
        self,
        sink_workers: Sequence[SinkWorker],
        default_every: int,
        names: Names,
        diagnostics: Diagnostics,
        clock: Callable[[], float],
    ) -> None:
        self._sink_workers = sink_workers
        self._names = names
        self._diagnostics = diagnostics
        self._clock = clock
        self._by_every: dict[int, list[SinkWorker]] = {}
        for sink_worker in sink_workers:
            every = getattr(sink_worker.sink, "every", None) or default_every
            self._by_every.setdefault(every, []).append(sink_worker)
        self._windows = {
            every: Windows(every, names, self._went_back)
            for every in self._by_every
            if every != UNMERGED
        }

    @property
    def holding(self) -> bool:
        return any(windows.holding for windows in self._windows.values())

    @property
    def needs_backpressure(self) -> bool:
        """Whether a backlog is full, and may not drop."""
        return any(each.backlog.full and not each.may_drop for each in self._sink_workers)

    def watch_sinks(self) -> bool:
        """Warn of any that hang. True while there are some to watch."""
        return any([each.watch() for each in self._sink_workers])  # noqa: C419 (all must be asked)

    def advance(self, item: Item) -> None:
        """Note that the loop has reached this item's step, so that earlier steps go out first."""
        for windows in self._windows.values():
            windows.advance(int(item.steps[0]) if isinstance(item, Batch) else item.step)

    def push(self, entries: Entries, extras: Sequence[Extra], barriers: Sequence[Barrier]) -> None:
        """Send on the points that are due, and the extras between them. Barriers make more due."""
        now = self._clock()
        for every, sink_workers in self._by_every.items():
            end = any(every == 1 or barrier.ends_windows for barrier in barriers)
            points = entries if every == UNMERGED else self._windows[every].push(entries, now, end)
            items = self._interleave(points, extras)
            for sink_worker in sink_workers:
                sink_worker.put(items)

    def flush(self, close_reason: CloseReason | None) -> list[Flag]:
        """Have each sink flushed and, given a reason, closed. Gives an event for each."""
        methods = ["flush"]
        if close_reason is not None:
            methods.append("close")
        if close_reason is CloseReason.SIGNAL:
            methods.append("terminate")
        return [[each.command(method) for method in methods][-1] for each in self._sink_workers]

    def _interleave(self, points: Entries, extras: Sequence[Extra]) -> list[Item]:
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
