"""On the first rank: the warnings that name the ranks that points lack."""

from enum import Enum

from asynclog.distributed.job import Job
from asynclog.distributed.tree import ranks_in
from asynclog.runtime.diagnostics import Diagnostics

_PROMPT_WARNINGS = 5  # after these, ranks are gathered for a while, and named together
_GATHERING_S = 60.0


class Why(Enum):
    LATE = "did not report in time (rank_timeout is {:g} s), so points are written from the rest"
    FAILED = "ended in a failure, so later points are written from the rest"
    UNCLOSED = (
        "did not close in time (rank_timeout is {:g} s), so the last points may be incomplete"
    )
    DROPPED = "could not pass values on, and dropped them, so points are written from the rest"
    LEFT_EPOCH = "left an epoch by an exception, so its summary is written from the rest"


class MissingRanks:
    """Names each rank once. Owned by the worker."""

    def __init__(self, job: Job, diagnostics: Diagnostics) -> None:
        self._job = job
        self._diagnostics = diagnostics
        self._noted = 0  # a bit for each rank
        self._unnamed: dict[Why, int] = {}
        self._warnings = 0
        self._warned_at = 0.0

    def note(self, ranks: int, why: Why) -> None:
        if new := ranks & ~self._noted:
            self._noted |= new
            self._unnamed[why] = self._unnamed.get(why, 0) | new

    def warn(self, now: float, closing: bool) -> None:
        if closing or self._warnings < _PROMPT_WARNINGS or now - self._warned_at >= _GATHERING_S:
            unnamed, self._unnamed = self._unnamed, {}
            for why, ranks in unnamed.items():
                self._warnings, self._warned_at = self._warnings + 1, now
                named = self._job.name_ranks(ranks_in(ranks))
                message = f"{named} {why.value.format(self._job.rank_timeout)}"
                self._diagnostics.fail_once(("missing ranks", ranks), message)
