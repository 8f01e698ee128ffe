"""The worker reaches the other ranks through `Ranks`. `SingleRank` serves if there are none."""

from abc import abstractmethod

from asynclog.core.entries import Entries, Summary
from asynclog.core.tasks import Barrier, SummaryRequest, TotalsRequest

# The entries and the summaries (with positions) that are to be written, and whether the barrier
# has nothing more to wait for.
Exchanged = tuple[Entries, list[tuple[int, Summary]], bool]


class Ranks:
    """The worker calls the methods. Any thread may read the attributes."""

    rank: int | None = None  # None when alone
    writes = True
    keeps_worker_awake = False
    progress = 0  # rises while a wait for other ranks makes progress
    extra_patience_s = 0.0  # `progress` may stand still this much longer than usual
    lost = False  # values did not arrive: this rank's or, on the rank that writes, any rank's
    incomplete = 0  # points that lack a rank. It falls if that rank proves to have no value there

    def start(self) -> None:
        """Start to talk to the other ranks. This is called once, when the worker exists."""

    def hurry(self) -> None:
        """Talk to the other ranks now, because a caller waits. Any thread may call this."""

    def forget_counts(self) -> None:
        """Forget all counts, as the totals start again from a checkpoint."""

    @abstractmethod
    def summarize(self, request: SummaryRequest) -> None:
        """Resolve the request, now or later, and write the summary if it has a step."""

    @abstractmethod
    def find_totals(self, request: TotalsRequest, own: Entries) -> None:
        """Resolve the request, now or later. `own` has this rank's sum for each counter."""

    @abstractmethod
    def exchange(self, entries: Entries, barrier: Barrier | None) -> Exchanged:
        """Take this rank's entries, and return what is due."""


class SingleRank(Ranks):
    def __init__(self) -> None:
        self._summaries: list[tuple[int, Summary]] = []

    def summarize(self, request: SummaryRequest) -> None:
        entries = request.span.entries
        if request.step is not None:
            summary = Summary(request.span.name, request.step, request.time, entries)
            self._summaries.append((request.position, summary))
        request.resolve(entries)

    def find_totals(self, request: TotalsRequest, own: Entries) -> None:
        request.resolve(own)

    def exchange(self, entries: Entries, barrier: Barrier | None) -> Exchanged:
        summaries, self._summaries = self._summaries, []
        return entries, summaries, True
