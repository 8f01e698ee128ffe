"""Who takes share, and how long they are waited for."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

_NAMED_RANKS = 16


@dataclass(frozen=True)
class Job:
    index: int  # this process, within the group
    global_ranks: Sequence[int]  # by index: the numbers that users know the ranks by
    rank_timeout: float
    summary_timeout: float

    @property
    def world(self) -> int:
        return len(self.global_ranks)

    def name_ranks(self, indices: Iterable[int]) -> str:
        ranks = [str(self.global_ranks[index]) for index in indices]
        more = f" and {len(ranks) - _NAMED_RANKS} more" if len(ranks) > _NAMED_RANKS else ""
        return f"rank{'s' if len(ranks) > 1 else ''} {', '.join(ranks[:_NAMED_RANKS])}{more}"
