"""One curve from all ranks. They exchange accumulators through the store, never a collective.

    rank -> its group's leader -> the first rank, which merges and writes

Each rank has a slot in the store, which it fills only when its reader has emptied it. The first
rank keeps a board there, which all read: it carries the finished summaries.
"""

import os
from collections import Counter
from typing import Any

import torch.distributed as dist

from asynclog.core.names import Names
from asynclog.distributed.base import Ranks, SingleRank
from asynclog.distributed.coordinator import Coordinator
from asynclog.distributed.job import Job
from asynclog.distributed.peer import Peer
from asynclog.distributed.transport import CoordinatorTransport, PeerTransport
from asynclog.runtime.diagnostics import Diagnostics

_loggers_made: Counter[str] = Counter()  # by group; alike on all its ranks


def join_ranks(
    distributed: Any,
    rank_timeout: float,
    summary_timeout: float,
    names: Names,
    diagnostics: Diagnostics,
) -> Ranks:
    if not (rank_timeout > 0 and summary_timeout > 0):
        raise ValueError("rank_timeout and summary_timeout must be more than 0 seconds")
    if distributed is False or distributed is None:
        return SingleRank()
    if distributed is True and not (dist.is_available() and dist.is_initialized()):
        if os.environ.get("WORLD_SIZE", "1") != "1":
            diagnostics.warn_once(
                "no group",
                "distributed=True, but there is no process group yet, so every rank will write "
                "alone: make the logger after init_process_group()",
            )
        return SingleRank()
    group = dist.group.WORLD if distributed is True else distributed
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(
            f"distributed is {distributed!r}: pass True, or a process group that has this rank"
        )
    if group.size() == 1:
        return SingleRank()
    _loggers_made[group.group_name] += 1
    prefix = f"asynclog/{_loggers_made[group.group_name]}"
    job = Job(group.rank(), dist.get_process_group_ranks(group), rank_timeout, summary_timeout)
    return join_job(group.get_group_store(), prefix, job, names, diagnostics)


def join_job(store: Any, prefix: str, job: Job, names: Names, diagnostics: Diagnostics) -> Ranks:
    if job.index == 0:
        return Coordinator(CoordinatorTransport(store, prefix, job, names), job, names, diagnostics)
    return Peer(PeerTransport(store, prefix, job, names), job, names, diagnostics)
