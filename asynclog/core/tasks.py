"""A task is anything that the worker is asked to do besides reading scalars.

Tasks share the scalars' queue, and so stay in order with them. The worker waits until a task
`has_arrived`, accumulates its `records` with the scalars around it, and then calls `run`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Protocol

from asynclog.core.entries import NO_ENTRIES, NO_STEP, Entries, Span
from asynclog.core.exact import Number
from asynclog.core.locks import Flag
from asynclog.core.media import Media
from asynclog.core.state import CloseReason

# By tag, the numbers that tasks are waiting for. Each has its tag, name id, value and rest.
Tagged = dict[int, Sequence[tuple[int, int, float, float]]]


class Count(NamedTuple):
    """Describes one call of `count`. Its amount travels separately, like a logged value."""

    counter: str
    tag: int  # the amount has it in place of a span's id
    step: int
    time: float
    position: int
    span_id: int
    ms: float | None  # device time since this counter's previous call


class Start(NamedTuple):
    """Holds the step and the totals that a run resumes from."""

    step: int | None  # the sinks discard their points from this step on
    totals: Mapping[str, Number]


FRESH = Start(None, {})


class TaskHandler(Protocol):
    """A running task can call these methods of the worker."""

    def send_media(self, media: Media, position: int, nonfinite: float | None = None) -> None: ...

    def send_layers(self, entries: Entries) -> None: ...

    def report_origin(self, case: tuple[str, int, float], what: str, why: str) -> None: ...

    def note_count(self, count: Count) -> None: ...

    def summarize(self, request: "SummaryRequest") -> None: ...

    def find_totals(self, request: "TotalsRequest") -> None: ...

    def reach_barrier(self, barrier: "Barrier") -> None: ...

    def restart(self, start: Start, highest_step: int) -> None: ...


class Task:
    """The user's thread submits it. From then on the worker owns it. This base does nothing."""

    position = 0  # set as it is queued
    size = 1  # how many positions it takes
    nbytes = 0  # media memory that it holds
    runs_first = False  # in its tick, it runs before any scalars are accumulated
    does_without_device = False  # it still runs if `has_arrived` fails for good

    def has_arrived(self) -> bool:
        """Whether the device has finished the work that the task depends on."""
        return True

    def records(self) -> list[Any]:
        """Return any scalars that the task has measured, as queue records."""
        return []

    def run(self, worker: TaskHandler) -> None:
        """The worker calls this once all that was logged before the task is accumulated."""

    def abandon(self) -> None:
        """`run` has failed: release whoever waits for the task."""


class FunctionTask(Task):
    def __init__(self, function: Callable[[], object]) -> None:
        self._function = function

    def run(self, worker: TaskHandler) -> None:
        self._function()


class Barrier(Task):
    """`flush` and `close` queue a barrier. All that was queued before it must reach the sinks."""

    def __init__(
        self,
        close_reason: CloseReason | None = None,
        *,
        ends_windows: bool = True,
        wanted: Sequence[int] = (),
    ) -> None:
        self.close_reason = close_reason  # None for a flush
        self.ends_windows = ends_windows  # if not, points are sent sooner, but are not changed
        self.wanted = wanted  # ids of names whose points are due, even if their step is not over
        self.is_queued = False
        self.is_forced = False  # it was queued ahead of any measurements that wait for a step
        self.passed = Flag()  # set once all before it is in the sinks' backlogs
        self.sinks_done: list[Flag] = []  # by then, an event for each sink
        self.overdue = False  # its deadline is over: pass it without waiting for other ranks

    @property
    def closes(self) -> bool:
        return self.close_reason is not None

    def run(self, worker: TaskHandler) -> None:
        worker.reach_barrier(self)


@dataclass(eq=False, kw_only=True)
class Request(Task):
    """The user's thread makes it and may wait for `done`. The worker resolves it."""

    what: ClassVar[str]  # what it asks for, as error messages name it

    done: Flag = field(default_factory=Flag)
    entries: Entries = field(default_factory=lambda: NO_ENTRIES)
    error: str | None = None

    def resolve(self, entries: Entries = NO_ENTRIES, error: str | None = None) -> None:
        self.entries, self.error = entries, error
        self.done.set()

    def abandon(self) -> None:
        self.resolve(error=f"this {self.what} lacks values: the device or the worker failed")


@dataclass(eq=False)
class TotalsRequest(Request):
    """Asks for a counter's total over all ranks. The answer may hold other counters too."""

    what = "total"

    counter: str | None  # None asks for all
    highest_step: int = NO_STEP  # once it is resolved: the highest of the ranks that have asked

    def run(self, worker: TaskHandler) -> None:
        worker.find_totals(self)


@dataclass(eq=False)
class RestartRequest(Request):
    """`load_state_dict` queues this. All that was logged before it has passed a barrier."""

    what = "state"

    start: Start
    highest_step: int

    def run(self, worker: TaskHandler) -> None:
        worker.restart(self.start, self.highest_step)
        self.resolve()


@dataclass(eq=False)
class SummaryRequest(Request):
    what = "summary"

    span: Span
    key: tuple[object, ...] | None  # the same on every rank; None: this rank's values only
    final: bool  # the epoch is over
    step: int | None  # where to write the summary, if anywhere
    time: float
    order: int  # how many shared epochs of its name had begun by then

    def run(self, worker: TaskHandler) -> None:
        worker.summarize(self)
