"""A job says which ranks log together, which store they use, and how long they wait."""

import os
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch.distributed as dist

from asynclog.device.torch_private import store_of
from asynclog.runtime.diagnostics import warn

_SHORTEST_RANGE = 4

_loggers_made: Counter[str] = Counter()  # by process group. All its ranks have the same count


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
        """Return a text such as "ranks 1, 2, 8 to 15"."""
        ranks = sorted(self.global_ranks[index] for index in indices)
        parts = []
        for _, neighbours in groupby(enumerate(ranks), lambda pair: pair[1] - pair[0]):
            run = [str(rank) for _, rank in neighbours]
            parts += run if len(run) < _SHORTEST_RANGE else [f"{run[0]} to {run[-1]}"]
        return f"rank{'s' if len(ranks) > 1 else ''} {', '.join(parts)}"


def find_job(distributed: Any, rank_timeout: float, summary_timeout: float) -> Job | None:
    """Return the job that `AsyncLogger(distributed=...)` means, or None if this rank is alone."""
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
    store = _store_for(group)
    _loggers_made[group.group_name] += 1
    prefix = f"asynclog/{_loggers_made[group.group_name]}"
    ranks = dist.get_process_group_ranks(group)
    return Job(store, prefix, group.rank(), ranks, rank_timeout, summary_timeout)


def _store_for(group: dist.ProcessGroup) -> Any:
    if dist.get_backend(group) == dist.Backend.MPI:
        raise ValueError(
            "the ranks' loggers talk through torch.distributed's store, and the 'mpi' backend has "
            "none: pass another backend to init_process_group(), or distributed=False"
        )
    stores: Any = dist  # they have no annotations
    inner = store = store_of(group)
    while isinstance(inner, stores.PrefixStore):
        inner = inner.underlying_store
    if isinstance(inner, stores.FileStore) and group.rank() == 0:
        warn(
            "the ranks' loggers talk through torch.distributed's store, which with "
            f"init_method='file://...' keeps every message, so {inner.path} will grow until the "
            "job ends: use torchrun, or init_method='tcp://...'"
        )
    return store
