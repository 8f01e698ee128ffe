"""This package makes one curve from all ranks. They talk through the store, never a collective.

A value takes this way. Each rank's worker calls `exchange` once per tick, and a store thread of its
own does all reading and writing of the store.

1. rank.py: The rank marks the entry with its step, and raises its own watermark, which says how
   far the rank has got. peer.py queues both as a message (messages.py).
2. transport.py: The message goes to the leader of the rank's group. The leader merges the group's
   messages, and the first rank reads them.
3. coordinator.py: The first rank puts the watermark into its rank table, and the entry into
   point_buffer.py.
4. waiting.py: The point is due when all ranks have reached its step, or at the deadline. `exchange`
   then returns the merged point, and the worker sends it to the sinks. Points that lack a rank
   are counted.

Epoch summaries (summary_buffer.py), totals (total_buffer.py) and values at earlier steps
(late_steps.py) travel and wait in the same way. Answers return in the first rank's key.
"""

from collections.abc import Callable

from asynclog.core.names import Names
from asynclog.distributed.base import Ranks, SingleRank
from asynclog.distributed.coordinator import Coordinator
from asynclog.distributed.job import Job, find_job
from asynclog.distributed.peer import Peer
from asynclog.runtime.diagnostics import Diagnostics

__all__ = ["Job", "find_job", "join_job"]


def join_job(
    job: Job | None, names: Names, diagnostics: Diagnostics, wake_worker: Callable[[], None]
) -> Ranks:
    if job is None:
        return SingleRank()
    return (Coordinator if job.writes else Peer)(job, names, diagnostics, wake_worker)
