"""The names that epoch summaries are written under, and keeping other values out of them."""

from collections import deque
from collections.abc import Container, Sequence
from dataclasses import replace

import numpy as np

from asynclog.core.batch import Batch
from asynclog.core.entries import Entries
from asynclog.core.media import Config, Histogram, Image, Media, Text
from asynclog.core.names import Names
from asynclog.core.spans import Summary
from asynclog.core.tables import names_in
from asynclog.runtime.diagnostics import Diagnostics

_REMEMBERED_BYTES = 4 * 2**20
_BATCH_OVERHEAD_BYTES = 1024
_KINDS: dict[type, str] = {Histogram: "histogram", Image: "image", Text: "text"}


class SummaryCurves:
    """Owned by the worker. A *title* is the name of a summary's curve.

    A summary makes way for whatever has its name. If it is written already when `log` takes that
    name, it is written again under the new one, since the new points may replace the old. Media
    that come too late make way instead: TensorBoard shows only the first kind under a name.
    """

    def __init__(self, names: Names, diagnostics: Diagnostics, summed_up: Container[int]) -> None:
        """`summed_up`: the ids of names that were given to `log` inside an epoch."""
        self._names = names
        self._diagnostics = diagnostics
        self._summed_up = summed_up
        self._stepwise: set[int] = set()  # the ids of names that have per-step points
        self._media_names: set[str] = set()  # also those that `names` has no claim for
        self._written_at: dict[str, int] = {}  # a title -> its last step
        self._moved: dict[str, str] = {}  # a title that `log` has taken -> the new one
        self._recent: deque[Batch] = deque()
        self._recent_bytes = 0

    def to_batch(self, summary: Summary) -> Batch:
        points = summary.entries.copy()
        points["step"], points["time"] = summary.step, summary.time
        metrics = [self._names.table[name] for name in points["name"].tolist()]
        titles = self.titles(summary.epoch_name, metrics)
        for title in titles:
            if self._written_at.get(title) == summary.step and not summary.corrects:
                self._diagnostics.warn_once(
                    "two summaries",
                    f"two summaries of {title!r} stand at step {summary.step}, "
                    "where dashboards show only the later: pass step= to epoch(), or another name",
                )
        return self._write(Batch._of(points, self._names.table), titles)

    def make_way_for(self, points: Entries) -> list[Batch]:
        """Note names that have per-step points. Gives the summaries that had them, renamed."""
        present = names_in(points["name"])
        if self._stepwise.issuperset(present):
            return []
        new = [name for name in present if name not in self._stepwise]
        self._stepwise.update(new)
        taken = [x for name in new if (x := self._names.table[name]) in self._written_at]
        for title in taken:
            self._moved[title] = self._unused(title, "_epoch")
            self._written_at[self._moved[title]] = self._written_at[title]
            self._diagnostics.warn_once(
                "summary moved",
                f"{title!r} was an epoch summary and is now given to log() too, so its summaries, "
                f"also those so far, go to {self._moved[title]!r}",
            )
        return self._write_again(set(taken)) if taken else []

    def keep_apart(self, media: Media) -> Media:
        """The media, under another name if a summary has been written under its own."""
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

    def titles(self, epoch_name: str, metrics: list[str]) -> list[str]:
        """`<epoch name>/<metric>` for each, with `_epoch` added until that name is free."""
        prefix = f"{epoch_name}/"
        titles: dict[str, str] = {}
        used: set[str] = set()
        # Of "f1" and "val/f1", which both want "val/f1", the first gets it.
        for metric in sorted(metrics, key=lambda metric: metric.startswith(prefix)):
            title = wanted = metric if metric.startswith(prefix) else prefix + metric
            while title in used or self._is_taken(title):
                title = self._moved.get(title) or f"{title}_epoch"
            if title != self._moved.get(wanted, wanted) and not self._is_usual(metric, title):
                self._diagnostics.warn_once(
                    "summary renamed",
                    f"the summary of {metric!r} is written as {title!r}, since {wanted!r} names "
                    "other values. Any other summary whose name is taken gets that suffix too",
                )
            used.add(titles.setdefault(metric, title))
        return [titles[metric] for metric in metrics]

    def _is_taken(self, title: str, by_media_too: bool = True) -> bool:
        if not self._stepwise.isdisjoint(self._names.find_all(title)):
            return True
        is_media = title in self._media_names or self._names.is_media(title)
        return is_media and by_media_too and title not in self._written_at

    def _unused(self, name: str, suffix: str, for_media: bool = False) -> str:
        while name in self._written_at or self._is_taken(name, by_media_too=not for_media):
            name += suffix
        return name

    def _is_usual(self, metric: str, title: str) -> bool:
        """`train/loss_epoch` beside the `train/loss` that it sums up is ordinary use.

        The user's curve has its name, and nothing else could be meant by either.
        """
        is_summed_up = any(id in self._summed_up for id in self._names.find_all(metric))
        return title == f"{metric}_epoch" and is_summed_up

    def _write_again(self, titles: set[str]) -> list[Batch]:
        copies = []
        for batch in list(self._recent):
            old = [batch.names[name] for name in batch.ids.tolist()]
            if new := [self._moved[title] for title in old if title in titles]:
                part = batch._where(np.array([title in titles for title in old]))
                copies.append(self._write(part, new))
        return copies

    def _write(self, batch: Batch, titles: list[str]) -> Batch:
        """The batch under these titles. If ids have run out, it brings names of its own."""
        ids = self._names.summary_ids(titles)
        names: Sequence[str] = titles if ids is None else self._names.table
        batch = replace(batch, names=names, ids=np.array(ids or range(len(titles)), np.uint16))
        self._written_at.update(dict.fromkeys(titles, int(batch.steps[0])))
        self._recent.append(batch)
        self._recent_bytes += batch._nbytes + _BATCH_OVERHEAD_BYTES
        while self._recent_bytes > _REMEMBERED_BYTES:
            self._recent_bytes -= self._recent.popleft()._nbytes + _BATCH_OVERHEAD_BYTES
        return batch
