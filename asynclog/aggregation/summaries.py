"""Epoch summaries: accumulating them, and naming their points."""

import threading
from collections.abc import Container
from dataclasses import dataclass, field

import numpy as np

from asynclog.core.batch import Batch
from asynclog.core.entries import (
    NO_ENTRIES,
    NO_STEP,
    Entries,
    combine,
    join,
    run_starts,
    select,
    sort_by,
)
from asynclog.core.names import ID_COUNT, Names
from asynclog.core.tasks import Task
from asynclog.runtime.diagnostics import Diagnostics

NO_SPAN = 0  # the span id of a value logged outside every epoch


@dataclass(eq=False)
class Span:
    """One epoch's accumulator. The worker replaces `entries`; any thread may read them."""

    id: int
    name: str
    entries: Entries = field(default_factory=lambda: NO_ENTRIES)
    spoiled: bool = False  # values that belong in it may have been lost


@dataclass(eq=False)
class SummaryRequest(Task):
    """A request for a span's summary. The user's thread makes it, and the worker resolves it."""

    span: Span
    key: tuple[object, ...] | None  # the same on every rank; None: this rank's values only
    final: bool  # the epoch is over
    step: int | None  # where to write it, if anywhere
    time: float
    done: threading.Event = field(default_factory=threading.Event)
    entries: Entries = field(default_factory=lambda: NO_ENTRIES)
    error: str | None = None

    def resolve(self, entries: Entries = NO_ENTRIES, error: str | None = None) -> None:
        self.entries, self.error = entries, error
        self.done.set()

    def abandon(self) -> None:
        self.resolve(error="this summary lacks values: the device or the worker failed")


@dataclass(frozen=True)
class Summary:
    """A summary that is ready to be written."""

    epoch_name: str
    step: int
    time: float
    entries: Entries
    corrects: bool = False  # it went out before, without some ranks


class Summaries:
    """Owned by the worker, but for `open`."""

    def __init__(self, names: Names, diagnostics: Diagnostics) -> None:
        self._names = names
        self._diagnostics = diagnostics
        self._spans: dict[int, Span] = {}
        self._stepwise = np.zeros(ID_COUNT, bool)  # by name id: it has per-step points
        self._logged_under: dict[int, str] = {}  # name id -> the epoch name it was first logged in
        self._written_at: dict[int, int] = {}  # a summary's name id -> its last step

    def open(self, span: Span) -> None:
        self._spans[span.id] = span

    def close(self, span: Span) -> None:
        self._spans.pop(span.id, None)

    def spoil(self, span_ids: Container[int] | None = None) -> None:
        """Values that belong in these spans, by default in any, are lost."""
        for span in list(self._spans.values()):
            span.spoiled |= span_ids is None or span.id in span_ids

    def add(self, entries: Entries) -> None:
        """Feed each entry to the span that its group names."""
        entries = select(entries, entries["group"] != NO_SPAN)
        starts = run_starts(entries["group"])
        if len(starts) > 1:
            entries = sort_by(entries, "group")
            starts = run_starts(entries["group"])
        for part in np.split(entries, starts[1:]) if len(entries) else ():
            if span := self._spans.get(int(part["group"][0])):
                self._check_epoch_names(span, part)
                span.entries = combine(sort_by(join((span.entries, part)), "name"), self._names)

    def note_points(self, entries: Entries) -> None:
        """Note the names that have per-step points, which no summary may take."""
        self._stepwise[entries["name"]] = True

    def to_batch(self, summary: Summary) -> Batch:
        points = summary.entries.copy()
        metrics = [self._names.table[name] for name in points["name"].tolist()]
        points["name"] = self._names.ids(self._titles(summary.epoch_name, metrics), ID_COUNT)
        points["step"], points["time"] = summary.step, summary.time
        for name in points["name"].tolist():
            if self._written_at.get(name) == summary.step and not summary.corrects:
                self._diagnostics.warn_once(
                    "two summaries",
                    f"two summaries of {self._names.table[name]!r} stand at step {summary.step}, "
                    "where dashboards show only the later: pass step= to epoch(), or another name",
                )
            self._written_at[name] = summary.step
        return Batch._of(points, self._names.table)

    def _titles(self, epoch_name: str, metrics: list[str]) -> list[str]:
        prefix = f"{epoch_name}/"
        titles: dict[str, str] = {}
        used: set[str] = set()
        for metric in sorted(metrics, key=lambda metric: metric.startswith(prefix)):
            title = metric if metric.startswith(prefix) else prefix + metric
            while title in used or self._is_taken(title):
                title += "_epoch"
            used.add(titles.setdefault(metric, title))
        return [titles[metric] for metric in metrics]

    def _is_taken(self, title: str) -> bool:
        name = self._names.find(title)
        if name is None or not self._stepwise[name]:
            return self._names.is_media(title)
        if name in self._written_at:
            self._diagnostics.warn_once(
                "summary renamed",
                f"{title!r} was an epoch summary and is now given to log() too: "
                f"later summaries go to '{title}_epoch'",
            )
        return True

    def _check_epoch_names(self, span: Span, entries: Entries) -> None:
        logged = np.bincount(entries["name"][entries["step"] != NO_STEP])
        for name in np.flatnonzero(logged).tolist():
            first = self._logged_under.setdefault(name, span.name)
            if first != span.name:
                self._diagnostics.warn_once(
                    "two epoch names",
                    f"{self._names.table[name]!r} is logged in both {first!r} and {span.name!r} "
                    "epochs, which mixes them in one curve: use epoch.add() for values that "
                    "belong in a summary only, or another name",
                )
