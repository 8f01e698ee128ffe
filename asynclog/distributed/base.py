"""What the worker needs from the other ranks, and the trivial case that there are none."""

from collections.abc import Callable
from typing import Protocol

from asynclog.aggregation.summaries import Report, Summary
from asynclog.core.entries import Entries
from asynclog.core.tasks import Barrier


class Ranks(Protocol):
    """The worker calls the methods. Any thread may read the attributes."""

    rank: int | None  # None when alone
    writes: bool
    keeps_worker_awake: bool
    progress: int  # rises for as long as waiting for other ranks is getting somewhere
    extra_patience_s: float  # how much longer than usual it may stand still
    lost: bool  # values of this rank were dropped on the way

    def start(self, wake_worker: Callable[[], None]) -> None: ...

    def hurry(self) -> None:
        """From any thread: somebody is waiting."""

    def share(self, summary: Summary) -> None:
        """See that the summary gets resolved, and written if it has a step."""

    def exchange(
        self, entries: Entries, barrier: Barrier | None
    ) -> tuple[Entries, list[tuple[int, Report]], bool]:
        """Take this rank's entries. Give the entries and the summaries (each with its order) that
        are to be written, and whether `barrier` has nothing more to wait for."""


class Alone:
    rank: int | None = None
    writes = True
    keeps_worker_awake = False
    progress = 0
    extra_patience_s = 0.0
    lost = False

    def __init__(self) -> None:
        self._reports: list[tuple[int, Report]] = []

    def start(self, wake_worker: Callable[[], None]) -> None:
        pass

    def hurry(self) -> None:
        pass

    def share(self, summary: Summary) -> None:
        entries = summary.span.entries
        if summary.step is not None:
            report = Report(summary.span.name, summary.step, summary.time, entries)
            self._reports.append((summary.order, report))
        summary.resolve(entries)

    def exchange(
        self, entries: Entries, barrier: Barrier | None
    ) -> tuple[Entries, list[tuple[int, Report]], bool]:
        reports, self._reports = self._reports, []
        return entries, reports, True
