"""Which ranks log together, where they meet, and how long they wait for each other."""

import os
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from asynclog.device.torch_private import store_of
from asynclog.runtime.diagnostics import warn

_NAMED_RANKS = 16

_loggers_made: Counter[str] = Counter()  # by process group; alike on all its ranks


@dataclass(frozen=True)
class Job:
    store: Any
    prefix: str  # of this logger's keys in the store
    index: int  # this process, within the group
    global_ranks: Sequence[int]  # by index: the numbers that users know the ranks by
    rank_timeout: float
    summary_timeout: float
    clock: Callable[[], float] = time.monotonic  # every deadline between ranks is read from it

    @property
    def writes(self) -> bool:
        return self.index == 0

    @property
    def world(self) -> int:
        return len(self.global_ranks)

    def name_ranks(self, indices: Iterable[int]) -> str:
        ranks = [str(self.global_ranks[index]) for index in indices]
        more = f" and {len(ranks) - _NAMED_RANKS} more" if len(ranks) > _NAMED_RANKS else ""
        return f"rank{'s' if len(ranks) > 1 else ''} {', '.join(ranks[:_NAMED_RANKS])}{more}"


def find_job(distributed: Any, rank_timeout: float, summary_timeout: float) -> Job | None:
    """The job that `AsyncLogger(distributed=...)` means, or None if this rank is alone."""
    if not (rank_timeout > 0 and summary_timeout > 0):
        raise ValueError("rank_timeout and summary_timeout must be more than 0 seconds")
    if distributed is False or distributed is None:
        return None
    if distributed is True and not (dist.is_available() and dist.is_initialized()):
        if os.environ.get("WORLD_SIZE", "1") != "1":
            warn(
                "distributed=True, but there is no process group yet, so every rank will write "
                "alone: make the logger after init_process_group()"
            )
        return None
    group = dist.group.WORLD if distributed is True else distributed
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(
            f"distributed is {distributed!r}: pass True, or a process group that has this rank"
        )
    if group.size() == 1:
        return None
    _loggers_made[group.group_name] += 1
    prefix = f"asynclog/{_loggers_made[group.group_name]}"
    ranks = dist.get_process_group_ranks(group)
    return Job(store_of(group), prefix, group.rank(), ranks, rank_timeout, summary_timeout)
