"""What all ranks do alike: keep a watermark, ask for summaries, and talk to the store.

The worker never touches the store, so a store that hangs cannot hold up `log`.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import NDArray

from asynclog.core.entries import WATERMARK, Entries, run_starts
from asynclog.core.names import ID_COUNT, Names
from asynclog.core.tasks import Barrier, SummaryRequest
from asynclog.distributed.job import Job
from asynclog.distributed.messages import FINISHED, LATE, Key, Share, SummaryResult, merge_entries
from asynclog.limits import RANK_TIMEOUT_S, ROUND_S
from asynclog.runtime.diagnostics import Diagnostics
from asynclog.runtime.threads import BackgroundThread

_MAX_WATERMARK_STEP = FINISHED // 2 - 1
_HURRIED_ROUNDS_PER_S = 4_000  # of all ranks together, which is what the store has to serve
_SHORTEST_PAUSE_S = 0.005
_CATCHING_UP_PAUSE_S = 0.05
_STOPPING_S = 2.0


class Rank(ABC):
    """`_round` runs on this rank's own thread, and shares only deques and flags with the worker."""

    keeps_worker_awake = True

    def __init__(
        self, job: Job, names: Names, diagnostics: Diagnostics, wake_worker: Callable[[], None]
    ) -> None:
        self.rank: int | None = job.global_ranks[job.index]
        self.writes = job.writes
        self.progress = 0
        self.extra_patience_s = max(job.rank_timeout - RANK_TIMEOUT_S, 0.0)
        self.lost = False
        self.incomplete = 0
        self._job = job
        self._names = names
        self._diagnostics = diagnostics
        self._wake_worker = wake_worker
        self._watermark = -1
        self._highest_step = -1
        self._reported_at = np.full(ID_COUNT, -1, np.int64)  # by name: its last step
        self._requests: dict[Key, tuple[SummaryRequest, float]] = {}  # with the time of asking
        self._local_summaries = 0
        self._barrier: Barrier | None = None
        self._barrier_since = 0.0
        self._connected = True  # rounds are still being made
        self._stopping = False
        self._thread = BackgroundThread("ranks")

    def start(self) -> None:
        self._thread.wake(self._run_rounds)
        self._wake_worker()

    def hurry(self) -> None:
        if self._connected:
            self._thread.wake(self._run_rounds)

    def summarize(self, request: SummaryRequest) -> None:
        entries = request.span.entries.copy()
        entries["rank"] = self._job.index
        key, mine = request.key, 1 << self._job.index
        share = Share(request.span.name, request.step, request.time, mine, entries, key is None)
        if key is not None:
            self._requests[key] = request, self._job.clock()
            self._send_share(key, share)
            return
        request.resolve(entries)
        if request.step is not None:
            self._local_summaries += 1
            self._send_share((self._job.index, self._local_summaries), share)

    @abstractmethod
    def _send_share(self, key: Key, share: Share) -> None: ...

    @abstractmethod
    def _round(self) -> bool:
        """Talk to the store once. True if there is more to do at once."""

    def _export(self, entries: Entries, barrier: Barrier | None, now: float) -> tuple[Entries, int]:
        """This rank's entries, each with the watermark that it waits for, and its own watermark."""
        watermark = self._watermark
        if len(entries):
            steps = np.minimum(entries["step"], _MAX_WATERMARK_STEP)
            reached = np.maximum.accumulate(np.maximum(steps, self._highest_step))
            self._highest_step = int(reached[-1])
            entries = entries.copy()
            entries[WATERMARK] = np.where(steps < reached, LATE, 2 * steps)
            entries["rank"] = self._job.index
            entries = merge_entries([entries], self._names)
            entries["reporters"] = self._is_first_report(entries)
            watermark = 2 * self._highest_step
        if barrier is not None:
            watermark = FINISHED if barrier.closes else watermark | 1  # odd: it has flushed
            if barrier is not self._barrier:
                self._barrier, self._barrier_since = barrier, now
        return entries, watermark

    def _is_first_report(self, merged: Entries) -> NDArray[np.bool_]:
        """True once for each name and step, so that a quorum counts ranks and not calls."""
        first = np.zeros(len(merged), bool)
        first[run_starts(merged["name"], merged["step"])] = True
        first &= merged["step"] != self._reported_at[merged["name"]]
        self._reported_at[merged["name"]] = merged["step"]
        return first

    def _resolve(self, results: Iterable[SummaryResult]) -> None:
        for key, entries, error in results:
            if key in self._requests:
                self._requests.pop(key)[0].resolve(entries, error)

    def _disconnect(self, barrier: Barrier) -> None:
        self._stopping = True
        self.hurry()
        self._thread.join(0 if barrier.overdue else _STOPPING_S)

    def _run_rounds(self) -> None:
        pause = max(_SHORTEST_PAUSE_S, self._job.world / _HURRIED_ROUNDS_PER_S)
        try:
            while self._connected:
                behind = self._round()
                time.sleep(pause)
                if self._connected and not self._stopping:
                    self._thread.nap(_CATCHING_UP_PAUSE_S if behind else max(ROUND_S - pause, 0))
        except Exception as error:
            self._connected = False
            self._diagnostics.fail_once(
                "store",
                f"rank {self.rank} lost its connection to the other ranks "
                f"({str(error).partition(chr(10))[0]}), so their values no longer combine",
                error,
            )
        finally:
            self._thread.stop()
