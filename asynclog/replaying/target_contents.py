"""A replay into event files or JSON Lines reads the target first, and fits its values in.

Values are saved at the end of a job, and may be replayed long after the next job has started. By
then the target may have some of those values, a restart that discards others, and later steps. The
replay must repeat nothing, and must keep each curve in order.
"""

import math
import os
from array import array
from collections import defaultdict
from collections.abc import Iterator
from operator import itemgetter
from typing import Any

import numpy as np

from asynclog.core.batch import Batch, Item, steps_of
from asynclog.core.exact import split
from asynclog.core.media import Config, Media
from asynclog.errors import AsyncLogError
from asynclog.replaying.saved_log import NAMED_MEDIA, RowCheck, SavedLog
from asynclog.sinks import Jsonl, TensorBoard, files
from asynclog.sinks.jsonl_rows import is_restart, line, read_rows
from asynclog.sinks.tensorboard.files import prefix_between
from asynclog.sinks.tensorboard.reader import event_files
from asynclog.sinks.tensorboard.records import CONFIG_TAGS

_POINT = np.dtype([("step", "i8"), ("time", "f8"), ("value", "f8"), ("file", "i4")])
_NO_POINTS = np.zeros(0, _POINT)
_SORT_TRIES = 3


class TargetContents:
    """This reads the target, and keeps 28 bytes for each point that no restart has discarded."""

    def __init__(self, sink: object) -> None:
        self.is_known = False  # False for a kind of target that cannot be read
        self.files: list[str] = []  # the names of the event files, in the order that they are read
        self.starts: dict[int, float] = {}  # a file's index -> the time of its first event
        self._precision: Any = np.float64
        self._restarts: list[tuple[int, float]] = []  # the step and the time
        self._media: set[tuple[str | None, int, float]] = set()  # a config has no name
        self._columns: dict[str, list[Any]] = defaultdict(lambda: [array(x) for x in "qddi"])
        if isinstance(sink, Jsonl):
            self._read_jsonl(sink.path)
        elif isinstance(sink, TensorBoard) and sink._writer is None:
            self._read_events(sink.directory)
        self._points = {name: _by_step(self._columns.pop(name)) for name in list(self._columns)}
        self.has_points = bool(self._points)

    def missing_part(self, item: Item) -> Item | None:
        """Return the part of the item to send, or None.

        A point is left out if the target has it, has a newer value, or has discarded it since.
        """
        steps = self.steps_of(item)
        if isinstance(item, Media):
            name = None if isinstance(item.content, Config) else item.name
            is_discarded = name is not None and self._are_discarded(steps.item(), item.time)
            return None if is_discarded or (name, steps.item(), item.time) in self._media else item
        is_needless = np.zeros(len(item), bool) | self._are_discarded(steps, item.times)
        for name, at in _indexes_by_name(item) if self.has_points else ():
            if len(points := self.points_of(name)):
                last = points[np.searchsorted(points["step"], steps[at], "right") - 1]
                with np.errstate(over="ignore"):
                    values = item.values[at].astype(self._precision)
                # A row of JSON Lines has one time for all its points, so times need not be equal.
                is_same = np.isclose(last["value"], values, rtol=0, atol=0, equal_nan=True)
                is_newer = last["time"] > item.times[at]
                is_needless[at] |= (last["step"] == steps[at]) & (is_same | is_newer)
        return item.take(~is_needless) if not is_needless.all() else None

    def steps_of(self, item: Item) -> Any:
        """Return the steps as the target stores them. Event files store x values instead."""
        if not self.files:
            return steps_of(item)
        return item.x_values if isinstance(item, Batch) else np.array([item.x_value])

    def points_of(self, name: str) -> Any:
        """Return the points by step. Each has `step`, `time`, `value` and a `file` index."""
        return self._points.get(name, _NO_POINTS)

    def _are_discarded(self, steps: Any, times: Any) -> Any:
        return np.any([(steps >= step) & (times < when) for step, when in self._restarts], axis=0)

    def _read_jsonl(self, path: str) -> None:
        self.is_known, when = True, 0.0
        for row in read_rows(path, RowCheck()) if os.path.isfile(path) else ():
            step, when = row["step"], row.get("time", when)
            if is_restart(row):
                self._restart(step, when)
            for name, value in row["values"].items():
                self._add(step, when, name, split(value)[0] if type(value) is int else value)
            for name in (name for kind in NAMED_MEDIA for name in row.get(kind, ())):
                self._add(step, when, name, None)
            if "config" in row:
                self._media.add((None, step, when))

    def _read_events(self, directory: str) -> None:
        self.is_known, self._precision = True, np.float32
        for file in event_files(directory):
            self.files.append(file.name)
            for event, _ in file.events():
                if file.unread:  # TensorBoard stops at damage, so it lacks all that follows
                    break
                step, when = event.step, event.wall_time
                self.starts.setdefault(len(self.files) - 1, when)
                if event.session_log.status == event.session_log.START:
                    self._restart(step, when)
                for value in event.summary.value:
                    is_scalar = value.HasField("simple_value")
                    self._add(step, when, value.tag, value.simple_value if is_scalar else None)
                    if value.tag in CONFIG_TAGS:
                        self._media.add((None, step, when))

    def _add(self, step: int, when: float, name: str, value: float | None) -> None:
        """Record one point. `value` is None for media."""
        if value is None:
            self._media.add((name, step, when))
        steps, times, values, files = self._columns[name]
        steps.append(step)
        times.append(when)
        values.append(math.nan if value is None else value)
        files.append(max(len(self.files) - 1, 0))

    def _restart(self, step: int, when: float) -> None:
        self._restarts.append((step, when))
        for columns in self._columns.values():
            is_kept = np.array(columns[0]) < step
            columns[:] = (array(x.typecode, np.array(x)[is_kept].tobytes()) for x in columns)


def _by_step(columns: list[Any]) -> Any:
    points = np.empty(len(columns[0]), _POINT)
    points["step"], points["time"], points["value"], points["file"] = columns
    return points[np.argsort(points["step"], kind="stable")]


def _indexes_by_name(batch: Batch) -> Iterator[tuple[str, Any]]:
    """Yield each name, with the indexes of its points."""
    order = np.argsort(batch.ids, kind="stable")
    for at in np.split(order, np.flatnonzero(np.diff(batch.ids[order])) + 1):
        yield batch.names[batch.ids[at[0]]], at


def event_file_prefix(contents: TargetContents, log: SavedLog) -> str | None:
    """Return the prefix that sorts new event files into place, or None if they can come last.

    TensorBoard reads files in the order of their names. When a curve goes back to an earlier step,
    TensorBoard hides its later steps.
    """
    ranges: dict[str, tuple[int, float, float]] = {}
    for name, step, start, end in _missing_ranges(contents, log):
        ranges[name] = *ranges.get(name, (step, start))[:2], end
    if not ranges:
        return None
    before, after = -1, len(contents.files)  # the new files must be between these two
    for name, (step, start, end) in ranges.items():
        points = contents.points_of(name)
        is_later = (points["step"] > step) & (points["time"] > start)
        before = points["file"][points["time"] <= end].max(initial=before)
        after = points["file"][is_later].min(initial=after)
    when = min(start for _, start, _ in ranges.values())
    # A job that began later may have yet to log these names.
    later_jobs = (at for at, start in contents.starts.items() if at > before and start > when)
    after = min([after, *later_jobs])
    if after == len(contents.files):
        return None
    prefix = prefix_between(contents.files[after - 1] if after else "", contents.files[after], when)
    if prefix is None or before >= after:
        raise ValueError(
            f"nothing was sent: these values belong amid those of {contents.files[after]}, and "
            "would make TensorBoard hide its later steps. Send them to a new directory, which it "
            "shows as a run of its own"
        )
    return prefix


def sort_jsonl(path: str) -> None:
    """If a curve goes back in both step and time, append a restart and then the rows by time.

    The file is never rewritten, since a job may be appending to it.
    """
    for _ in range(_SORT_TRIES):
        size, log = files.size(path), SavedLog([path], lambda: None)
        if (step := _first_late_step(log)) is None:
            return
        rows = sorted((x for x in log.kept_rows() if x["step"] >= step), key=itemgetter("time"))
        # This restart has time 0. A later replay would otherwise treat it as a job's restart, and
        # discard older values.
        lines = ["\n" * files.ends_mid_line(path), line(step, 0.0, {}, resume=True)]
        for row in rows:
            if (media := {x: row[x] for x in NAMED_MEDIA if x in row}) or row["values"]:
                lines.append(line(row["step"], row["time"], row["values"], **media))
        data = "".join(lines).encode()
        if files.size(path) == size:  # else the restart would discard rows that were added since
            files.append(path, data)
            return
    raise AsyncLogError(
        f"all was sent, but after later steps, and a job is writing to {path} too often for "
        "them to be put in order: replay once more when it has ended"
    )


def _first_late_step(log: SavedLog) -> int | None:
    last: dict[str, tuple[int, float]] = {}
    late = []
    for row in log.kept_rows():
        step, when = row["step"], row["time"]
        for name in row["values"]:
            if name in last and step < last[name][0] and when < last[name][1]:
                late.append(step)
            last[name] = step, when
    return min(late, default=None)


def _missing_ranges(
    contents: TargetContents, log: SavedLog
) -> Iterator[tuple[str, int, float, float]]:
    """For each name in each missing item, yield its first step, and its first and last time."""
    for item in map(contents.missing_part, log.items()):
        if isinstance(item, Batch):
            steps = contents.steps_of(item)
            for name, at in _indexes_by_name(item):
                yield name, steps[at[0]], item.times[at[0]], item.times[at[-1]]
        elif item is not None and not isinstance(item.content, Config):
            yield item.name, contents.steps_of(item).item(), item.time, item.time
