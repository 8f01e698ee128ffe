"""This module accumulates each epoch's values, and names the summaries that come from them."""

from collections.abc import Container
from itertools import pairwise

from asynclog.aggregation.summary_curves import SummaryCurves
from asynclog.core.entries import (
    NO_STEP,
    SPAN,
    Entries,
    combine,
    join,
    run_bounds,
    select,
    sort_by,
)
from asynclog.core.metrics import Kind
from asynclog.core.names import Names
from asynclog.core.spans import Span
from asynclog.core.tables import names_in
from asynclog.runtime.diagnostics import Diagnostics


class Summaries:
    """The worker owns this. Any thread may call `open`."""

    def __init__(self, names: Names, diagnostics: Diagnostics) -> None:
        self._names = names
        self._diagnostics = diagnostics
        self._spans: dict[int, Span] = {}
        self._logged_under: dict[int, str] = {}  # name id -> the epoch name it was first logged in
        self.curves = SummaryCurves(names, diagnostics, self._logged_under)

    def open(self, span: Span) -> None:
        self._spans[span.id] = span

    def close(self, span: Span) -> None:
        self._spans.pop(span.id, None)

    def mark_incomplete(self, span_ids: Container[int] | None = None) -> None:
        """Record that these spans have lost values. By default, that means all open spans."""
        for span in list(self._spans.values()):
            span.incomplete |= span_ids is None or span.id in span_ids

    def add(self, entries: Entries) -> None:
        """Add each entry to the span that it was logged in."""
        if not self._spans:
            return
        bounds = run_bounds(entries[SPAN])
        if len(bounds) > 2:
            entries = sort_by(entries, SPAN)
            bounds = run_bounds(entries[SPAN])
        for start, end in pairwise(bounds.tolist()):
            if span := self._spans.get(entries[SPAN].item(start)):
                part = entries[start:end]
                self._check_epoch_names(span, part)
                span.entries = combine(sort_by(join((span.entries, part)), "name"), self._names)

    def _check_epoch_names(self, span: Span, entries: Entries) -> None:
        for name in names_in(select(entries, entries["step"] != NO_STEP)["name"]):
            first = self._logged_under.setdefault(name, span.name)
            if first != span.name and self._names.metrics[name].kind == Kind.LOGGED:
                self._diagnostics.warn_once(
                    "two epoch names",
                    f"{self._names.table[name]!r} is logged in both {first!r} and {span.name!r} "
                    "epochs, which mixes them in one curve: use epoch.add() for values that "
                    "belong in a summary only, or another name",
                )
