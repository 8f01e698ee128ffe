"""The worker reaches the other ranks through `Ranks`. `SingleRank` serves if there are none."""

from typing import Protocol

from asynclog.core.entries import Entries, Summary
from asynclog.core.tasks import Barrier, SummaryRequest, TotalsRequest


class Ranks(Protocol):
    """The worker calls the methods. Any thread may read the attributes."""

    rank: int | None  # None when alone
    writes: bool
    keeps_worker_awake: bool
    progress: int  # rises while a wait for other ranks makes progress
    extra_patience_s: float  # `progress` may stand still this much longer than usual
    lost: bool  # values did not arrive: this rank's or, on the rank that writes, any rank's
    incomplete: int  # points that lack a rank. It falls if that rank proves to have no value there

    def start(self) -> None:
        """Start to talk to the other ranks. This is called once, when the worker exists."""

    def hurry(self) -> None:
        """Talk to the other ranks now, because a caller waits. Any thread may call this."""

    def summarize(self, request: SummaryRequest) -> None:
        """Resolve the request, now or later, and write the summary if it has a step."""

    def find_totals(self, request: TotalsRequest, own: Entries) -> None:
        """Resolve the request, now or later. `own` has this rank's sum for each counter."""

    def forget_counts(self) -> None:
        """Forget all counts, as the totals start again from a checkpoint."""

    def exchange(
        self, entries: Entries, barrier: Barrier | None
    ) -> tuple[Entries, list[tuple[int, Summary]], bool]:
        """Take this rank's entries. Return the entries and the summaries (with positions) that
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
