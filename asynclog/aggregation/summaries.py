"""This module accumulates each epoch's values, and names the summaries that come from them."""

from collections import deque
from collections.abc import Container
from dataclasses import replace
from itertools import pairwise

import numpy as np

from asynclog.core.batch import Batch, batch_of
from asynclog.core.entries import (
    NO_STEP,
    SPAN,
    Entries,
    Span,
    Summary,
    combine,
    join,
    names_in,
    run_bounds,
    select,
    sort_by,
)
from asynclog.core.media import Config, Histogram, Image, Media, Text
from asynclog.core.metrics import Kind
from asynclog.core.names import Names, free_name
from asynclog.runtime.diagnostics import Diagnostics

_REMEMBERED_BYTES = 4 * 2**20
_BATCH_OVERHEAD_BYTES = 1024
_KINDS: dict[type, str] = {Histogram: "histogram", Image: "image", Text: "text"}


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


class SummaryCurves:
    """This gives summaries their output names, and keeps other values out of their curves.

    The worker owns this. A summary is renamed if other values have its name. If `log` takes the
    name after the summary was written, the summary is written again under a new name, since the new
    points may replace the old ones. Media that come later are renamed instead, because TensorBoard
    shows only the first kind of data under a name.
    """

    def __init__(self, names: Names, diagnostics: Diagnostics, summarized: Container[int]) -> None:
        """`summarized` holds the ids of the names that were given to `log` inside an epoch."""
        self._names = names
        self._diagnostics = diagnostics
        self._summarized = summarized
        self._per_step_ids: set[int] = set()  # the ids of names that have per-step points
        self._media_names: set[str] = set()  # including those that `names` does not know
        self._written_at: dict[str, int] = {}  # an output name -> its last step
        self._renamed: dict[str, str] = {}  # an output name that `log` has taken -> the new one
        self._recent: deque[Batch] = deque()
        self._recent_bytes = 0

    def to_batch(self, summary: Summary) -> Batch:
        points = summary.entries.copy()
        points["step"], points["time"] = summary.step, summary.time
        metrics = [self._names.table[name] for name in points["name"].tolist()]
        outputs = self.output_names(summary.epoch_name, metrics)
        for output in outputs:
            if self._written_at.get(output) == summary.step and not summary.corrects:
                self._diagnostics.warn_once(
                    "two summaries",
                    f"two summaries of {output!r} are at step {summary.step}, "
                    "where dashboards show only the later: pass step= to epoch(), or another name",
                )
        return self._write(batch_of(points, self._names.table), outputs)

    def rename_summaries_for(self, points: Entries) -> list[Batch]:
        """Record the names of these points. Return summaries that had those names, renamed."""
        present = names_in(points["name"])
        if self._per_step_ids.issuperset(present):
            return []
        new = [name for name in present if name not in self._per_step_ids]
        self._per_step_ids.update(new)
        taken = [x for name in new if (x := self._names.table[name]) in self._written_at]
        for output in taken:
            self._renamed[output] = self._unused(output, "_epoch")
            self._written_at[self._renamed[output]] = self._written_at[output]
            self._diagnostics.warn_once(
                "summary moved",
                f"{output!r} was an epoch summary and is now given to log() too, so its summaries, "
                f"also those so far, go to {self._renamed[output]!r}",
            )
        return self._write_again(set(taken)) if taken else []

    def rename_media_if_taken(self, media: Media) -> Media:
        """Give the media another name if a summary has been written under its own."""
        if isinstance(media.content, Config):
            return media
        if media.name in self._written_at:
            name = self._unused(media.name, f"/{_KINDS.get(type(media.content), 'media')}", True)
            self._diagnostics.warn_once(
                ("media renamed", media.name),
                f"{media.name!r} is already an epoch summary, and TensorBoard cannot show one name "
                f"as two kinds, so these media go to {name!r}",
            )
            media = replace(media, name=name)
        self._media_names.add(media.name)
        return media

    def output_names(self, epoch_name: str, metrics: list[str]) -> list[str]:
        """Name each summary `<epoch name>/<metric>`, and add `_epoch` until that name is free."""
        prefix = f"{epoch_name}/"
        outputs: dict[str, str] = {}
        used: set[str] = set()
        # Of "f1" and "val/f1", which both want "val/f1", the first gets it.
        for metric in sorted(metrics, key=lambda metric: metric.startswith(prefix)):
            output = wanted = metric if metric.startswith(prefix) else prefix + metric
            while output in used or self._is_taken(output):
                output = self._renamed.get(output) or f"{output}_epoch"
            if output != self._renamed.get(wanted, wanted) and not self._is_expected_rename(
                metric, output
            ):
                self._diagnostics.warn_once(
                    "summary renamed",
                    f"the summary of {metric!r} is written as {output!r}, since {wanted!r} names "
                    "other values. Any other summary whose name is taken gets that suffix too",
                )
            used.add(outputs.setdefault(metric, output))
        return [outputs[metric] for metric in metrics]

    def _is_taken(self, output: str, by_media_too: bool = True) -> bool:
        if not self._per_step_ids.isdisjoint(self._names.find_all(output)):
            return True
        is_media = output in self._media_names or self._names.is_media(output)
        return is_media and by_media_too and output not in self._written_at

    def _unused(self, name: str, suffix: str, for_media: bool = False) -> str:
        def is_taken(name: str) -> bool:
            return name in self._written_at or self._is_taken(name, by_media_too=not for_media)

        return free_name(name, suffix, is_taken)

    def _is_expected_rename(self, metric: str, output: str) -> bool:
        """Tell whether a rename needs no warning.

        It is normal that `train/loss_epoch` summarizes `train/loss`. The user's curve keeps its
        name, and neither name is ambiguous.
        """
        is_summarized = any(id in self._summarized for id in self._names.find_all(metric))
        return output == f"{metric}_epoch" and is_summarized

    def _write_again(self, outputs: set[str]) -> list[Batch]:
        copies = []
        for batch in list(self._recent):
            old = [batch.names[name] for name in batch.ids.tolist()]
            if new := [self._renamed[output] for output in old if output in outputs]:
                part = batch.take(np.array([output in outputs for output in old]))
                copies.append(self._write(part, new))
        return copies

    def _write(self, batch: Batch, outputs: list[str]) -> Batch:
        """Return the batch with one output name for each point. Summaries use up no name ids."""
        self._names.note_summaries(outputs)
        batch = replace(batch, names=outputs, ids=np.arange(len(outputs), dtype=np.uint16))
        self._written_at.update(dict.fromkeys(outputs, int(batch.steps[0])))
        self._recent.append(batch)
        self._recent_bytes += batch.nbytes + _BATCH_OVERHEAD_BYTES
        while self._recent_bytes > _REMEMBERED_BYTES:
            self._recent_bytes -= self._recent.popleft().nbytes + _BATCH_OVERHEAD_BYTES
        return batch
