"""What the worker needs from the other ranks, and the trivial case that there are none."""

from typing import Protocol

from asynclog.core.entries import Entries
from asynclog.core.spans import Summary
from asynclog.core.tasks import Barrier, SummaryRequest, TotalsRequest


class Ranks(Protocol):
    """The worker calls the methods. Any thread may read the attributes."""

    rank: int | None  # None when alone
    writes: bool
    keeps_worker_awake: bool
    progress: int  # rises for as long as waiting for other ranks is getting somewhere
    extra_patience_s: float  # how much longer than usual it may stand still
    lost: bool  # values have not got through: this rank's or, on the one that writes, any rank's
    incomplete: int  # points that lack some rank's share. It falls if that rank proves to have none

    def start(self) -> None:
        """Called once, when the worker exists."""

    def hurry(self) -> None:
        """From any thread: somebody is waiting."""

    def summarize(self, request: SummaryRequest) -> None:
        """See that the summary gets resolved, and written if it has a step."""

    def find_totals(self, request: TotalsRequest, own: Entries) -> None:
        """See that it gets resolved. `own` has the sum of this rank's counts for each counter."""

    def forget_counts(self) -> None:
        """Totals start again, from those of a checkpoint."""

    def exchange(
        self, entries: Entries, barrier: Barrier | None
    ) -> tuple[Entries, list[tuple[int, Summary]], bool]:
        """Take this rank's entries. Give the entries and the summaries (with positions) that
        are to be written, and whether `barrier` has nothing more to wait for."""


class SingleRank:
    rank: int | None = None
    writes = True
    keeps_worker_awake = False
    progress = 0
    extra_patience_s = 0.0
    lost = False
    incomplete = 0

    def __init__(self) -> None:
        self._summaries: list[tuple[int, Summary]] = []

    def start(self) -> None:
        pass

    def hurry(self) -> None:
        pass

    def summarize(self, request: SummaryRequest) -> None:
        entries = request.span.entries
        if request.step is not None:
            summary = Summary(request.span.name, request.step, request.time, entries)
            self._summaries.append((request.position, summary))
        request.resolve(entries)

    def find_totals(self, request: TotalsRequest, own: Entries) -> None:
        request.resolve(own)

    def forget_counts(self) -> None:
        pass

    def exchange(
        self, entries: Entries, barrier: Barrier | None
    ) -> tuple[Entries, list[tuple[int, Summary]], bool]:
        summaries, self._summaries = self._summaries, []
        return entries, summaries, True
