"""Keeping a curve in order when its target has later steps than those that are replayed."""

from collections.abc import Iterator
from operator import itemgetter

from asynclog.core.batch import Batch
from asynclog.core.media import Config
from asynclog.errors import AsyncLogError
from asynclog.replaying.contents import TargetContents, _indexes_by_name
from asynclog.replaying.saved_log import NAMED_MEDIA, SavedLog
from asynclog.sinks import files
from asynclog.sinks.jsonl_rows import line
from asynclog.sinks.tensorboard.files import prefix_between

_TRIES = 3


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
    after = min([after, *(at for at, start in contents.starts.items() if at > before and start > when)])
    if after == len(contents.files):
        return None
    prefix = prefix_between(contents.files[after - 1] if after else "", contents.files[after], when)
    if prefix is None or before >= after:
        raise ValueError(
            f"nothing was sent: these values belong amid those of {contents.files[after]}, and would "
            "make TensorBoard hide its later steps. Send them to a new directory, which it shows "
            "as a run of its own"
        )
    return prefix


def sort_jsonl(path: str) -> None:
    """If a curve goes back in both step and time, append a restart and then the rows by time.

    The file is never rewritten, since a job may be appending to it.
    """
    for _ in range(_TRIES):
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


def _missing_ranges(contents: TargetContents, log: SavedLog) -> Iterator[tuple[str, int, float, float]]:
    """For each name in each missing item, yield its first step, and its first and last time."""
    for item in map(contents.missing_part, log.items()):
        if isinstance(item, Batch):
            steps = contents.steps_of(item)
            for name, at in _indexes_by_name(item):
                yield name, steps[at[0]], item.times[at[0]], item.times[at[-1]]
        elif item is not None and not isinstance(item.content, Config):
            yield item.name, contents.steps_of(item).item(), item.time, item.time
