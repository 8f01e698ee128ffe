"""Third stage: one curve from all ranks. They talk through the store, never a collective.

    peer -> its group's leader (a peer too) -> the coordinator: the first rank, which writes

Each peer has a key in the store, where a message stands until the coordinator has acknowledged it.
A message carries entries, and the peer's watermark: how far it has got. The coordinator writes a
point once all watermarks have reached its step, and counts those that lack a rank. Its own key is a
board, which all peers read for its heartbeat, its acknowledgements and finished summaries.
"""

from collections.abc import Callable

from asynclog.core.names import Names
from asynclog.distributed.base import Ranks, SingleRank
from asynclog.distributed.coordinator import Coordinator
from asynclog.distributed.job import Job, find_job
from asynclog.distributed.peer import Peer
from asynclog.distributed.transport import CoordinatorTransport, PeerTransport
from asynclog.runtime.diagnostics import Diagnostics

__all__ = ["Job", "find_job", "join_job"]


def join_job(
    job: Job | None, names: Names, diagnostics: Diagnostics, wake_worker: Callable[[], None]
) -> Ranks:
    if job is None:
        return SingleRank()
    if job.writes:
        return Coordinator(CoordinatorTransport(job, names), job, names, diagnostics, wake_worker)
    return Peer(PeerTransport(job, names), job, names, diagnostics, wake_worker)
