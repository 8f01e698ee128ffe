"""On the first rank: the ranks' shares of each summary come together here."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from asynclog.core.entries import NO_ENTRIES
from asynclog.core.names import Names
from asynclog.core.spans import Summary
from asynclog.distributed.messages import Key, Share, SummaryResult

_REMEMBERED_FAILURES = 1_000


@dataclass
class _Pending:
    share: Share
    since: float
    written: bool = False


class SummaryBuffer:
    """Owned by the worker.

    A summary is written like a point: after `rank_timeout`, from the ranks that have reported. But
    it is only ever read whole, so that all ranks read the same number.
    """

    def __init__(
        self,
        world: int,
        rank_timeout: float,
        summary_timeout: float,
        names: Names,
        name_ranks: Callable[[Iterable[int]], str],
        went_without: Callable[[Iterable[int]], None],
    ) -> None:
        self._everyone = (1 << world) - 1
        self._rank_timeout = rank_timeout
        self._summary_timeout = summary_timeout
        self._names = names
        self._name_ranks = name_ranks
        self._went_without = went_without
        self._open: dict[Key, _Pending] = {}
        self._failed: dict[Key, SummaryResult] = {}
        self._repeats: list[SummaryResult] = []  # failures to post again, for ranks that came late

    def __bool__(self) -> bool:
        return bool(self._open or self._repeats)

    def holds_unwritten(self, rank: int) -> bool:
        return any(
            each.share.step is not None and not each.written and each.share.ranks >> rank & 1
            for each in self._open.values()
        )

    def add(self, key: Key, share: Share, now: float) -> None:
        if key in self._failed:  # too late: this rank gets the answer that the others got
            self._repeats.append(self._failed[key])
        elif pending := self._open.get(key):
            pending.share = pending.share.merged(share, self._names)
        else:
            self._open[key] = _Pending(share, now)

    def conclude(self, now: float, ended: int) -> tuple[list[SummaryResult], list[Summary]]:
        """What to answer, and what to write. `ended` has a bit for each rank that is done."""
        results, self._repeats = self._repeats, []
        summaries = []
        for key, pending in list(self._open.items()):
            share, waited = pending.share, now - pending.since
            missing = 0 if share.local else self._everyone & ~share.ranks
            over = not missing & ~ended or waited >= self._summary_timeout
            is_due = over or (waited >= self._rank_timeout and not pending.written)
            if is_due and share.step is not None:
                if missing:
                    self._went_without(_ranks_in(missing))
                summaries.append(
                    Summary(
                        share.epoch_name, share.step, share.time, share.entries, pending.written
                    )
                )
                pending.written = True
            if over:
                del self._open[key]
                if missing:
                    results.append(self._fail(key, share, missing))
                elif not share.local:
                    results.append(SummaryResult(key, share.entries, None))
        return results, summaries

    def _fail(self, key: Key, share: Share, missing: int) -> SummaryResult:
        error = (
            f"the {share.epoch_name!r} summary lacks {self._name_ranks(_ranks_in(missing))}: every "
            "rank must run the epoch and read it at the same places, or it needs local=True"
        )
        self._failed[key] = SummaryResult(key, NO_ENTRIES, error)
        if len(self._failed) > _REMEMBERED_FAILURES:
            del self._failed[next(iter(self._failed))]
        return self._failed[key]


def _ranks_in(bits: int) -> list[int]:
    return [rank for rank in range(bits.bit_length()) if bits >> rank & 1]
