"""Epoch summaries: accumulating them, and naming their points."""

from collections.abc import Container

import numpy as np

from asynclog.core.batch import Batch
from asynclog.core.entries import (
    NO_STEP,
    SPAN,
    Entries,
    combine,
    join,
    run_starts,
    select,
    sort_by,
)
from asynclog.core.names import ID_COUNT, Names
from asynclog.core.spans import NO_SPAN, Span, Summary
from asynclog.runtime.diagnostics import Diagnostics


class Summaries:
    """Owned by the worker, but for `open`."""

    def __init__(self, names: Names, diagnostics: Diagnostics) -> None:
        self._names = names
        self._diagnostics = diagnostics
        self._spans: dict[int, Span] = {}
        self._stepwise = np.zeros(ID_COUNT, bool)  # by name id: it has per-step points
        self._logged_under: dict[int, str] = {}  # name id -> the epoch name it was first logged in
        self._written_at: dict[int, int] = {}  # a summary's name id -> its last step
        self._summary_ids = np.zeros(0, np.int64)  # the same ids, for `note_points`

    def open(self, span: Span) -> None:
        self._spans[span.id] = span

    def close(self, span: Span) -> None:
        self._spans.pop(span.id, None)

    def note_loss(self, span_ids: Container[int] | None = None) -> None:
        """Values that belong in these spans, by default in any, are lost."""
        for span in list(self._spans.values()):
            span.incomplete |= span_ids is None or span.id in span_ids

    def add(self, entries: Entries) -> None:
        """Feed each entry to the span that it was logged in."""
        entries = select(entries, entries[SPAN] != NO_SPAN)
        starts = run_starts(entries[SPAN])
        if len(starts) > 1:
            entries = sort_by(entries, SPAN)
            starts = run_starts(entries[SPAN])
        for part in np.split(entries, starts[1:]) if len(entries) else ():
            if span := self._spans.get(int(part[SPAN][0])):
                self._check_epoch_names(span, part)
                span.entries = combine(sort_by(join((span.entries, part)), "name"), self._names)

    def note_points(self, entries: Entries) -> None:
        """Note the names that have per-step points, which no summary may take."""
        self._stepwise[entries["name"]] = True
        for name in self._summary_ids[self._stepwise[self._summary_ids]][:1].tolist():
            title = self._names.table[name]
            self._diagnostics.warn_once(
                "summary renamed",
                f"{title!r} was an epoch summary and is now given to log() too: "
                f"later summaries go to '{title}_epoch'",
            )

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
        if len(self._summary_ids) != len(self._written_at):
            self._summary_ids = np.fromiter(self._written_at, np.int64)
        return Batch._of(points, self._names.table)

    def _titles(self, epoch_name: str, metrics: list[str]) -> list[str]:
        """`<epoch name>/<metric>` for each, with `_epoch` added until that name is free."""
        prefix = f"{epoch_name}/"
        titles: dict[str, str] = {}
        used: set[str] = set()
        # Of "f1" and "val/f1", which both want "val/f1", the first gets it.
        for metric in sorted(metrics, key=lambda metric: metric.startswith(prefix)):
            title = wanted = metric if metric.startswith(prefix) else prefix + metric
            while title in used or self._is_taken(title):
                title += "_epoch"
            if title != wanted and not self._is_expected(metric, title):
                self._diagnostics.warn_once(
                    "summary renamed",
                    f"the summary of {metric!r} is written as {title!r}, since {wanted!r} names "
                    "other values. Any other summary whose name is taken gets that suffix too",
                )
            used.add(titles.setdefault(metric, title))
        return [titles[metric] for metric in metrics]

    def _is_taken(self, title: str) -> bool:
        name = self._names.find(title)
        return self._names.is_media(title) or (name is not None and bool(self._stepwise[name]))

    def _is_expected(self, metric: str, title: str) -> bool:
        """`train/loss_epoch` beside the `train/loss` that it sums up is ordinary use.

        The user's curve has its name, and nothing else could be meant by either.
        """
        return title == f"{metric}_epoch" and self._names.find(metric) in self._logged_under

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
