"""These pure array functions combine values over steps, windows, epochs and ranks alike.

An entry is one logged value, or any number of them already combined: the two have the same form,
so combining can go on in stages and in any grouping.
"""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from asynclog.core.exact import EXACT_BELOW, Number, split, to_python
from asynclog.core.metrics import Kind, Rule
from asynclog.core.names import Names

ENTRY = np.dtype(
    [
        ("name", np.uint16),
        ("reporters", np.uint16),  # how many ranks' values for this name and step are in it
        ("rank", np.int32),
        ("step", np.int64),
        ("time", np.float64),
        ("value", np.float64),  # with `rest`, as in asynclog.core.exact
        ("rest", np.float64),
        ("weight", np.float64),
        ("order", np.int64),  # see below
        ("tag", np.int64),  # see below
    ],
    align=True,
)
# Two columns change their meaning on the way, which keeps an entry at 64 bytes. No stage needs the
# meaning of an earlier one. This is the full list.
#
# `order` rises in the order of the calls, which says nothing across ranks. So in distributed/:
# - in a message it is MEMBERS, with a bit for each rank of a group whose values are in the entry;
# - while a point waits for a quorum of ranks, it is that point's deadline;
# - when the ranks' points are released, they are numbered again in rising order.
# In points/, a negative `order` and `tag` mark a window's point that is already written.
#
# `tag` is filled and read by each stage under its own name:
# - capture and aggregation: the id of the epoch that the value was logged in. Below NO_SPAN, the
#   value belongs to the task with that tag: a count or a deferred call.
SPAN = "tag"
# - distributed: how far all ranks must be before the entry is written. A negative number marks a
#   late entry, and counts how often its name has gone back to a lower step.
WATERMARK = "tag"
# - points: the number of the entry's window of `every` steps.
WINDOW = "tag"
# - watch: the number of the entry's step, among those that are released together.
ROW = "tag"

Entries = NDArray[np.void]
Indices = NDArray[np.intp]

NO_ENTRIES: Entries = np.empty(0, ENTRY)
NO_STEP = -1  # the step of a value that goes into a summary only
NO_SPAN = 0  # the span id of a value logged outside every epoch


@dataclass(eq=False)
class Span:
    """A span accumulates one epoch. The worker replaces `entries`; any thread may read them."""

    id: int
    name: str
    entries: Entries = field(default_factory=lambda: NO_ENTRIES)
    incomplete: bool = False  # values that belong in it may have been lost


@dataclass(frozen=True)
class Summary:
    """A summary holds a span's values, reduced over all ranks and ready to be written."""

    epoch_name: str
    step: int
    time: float
    entries: Entries
    corrects: bool = False  # it replaces an earlier summary that lacked some ranks


def join(parts: Iterable[Entries]) -> Entries:
    """Return a new array. It is joined as bytes, since NumPy would copy it field by field."""
    buffers: Iterable[Any] = map(np.ascontiguousarray, parts)
    return np.frombuffer(bytearray().join(buffers), ENTRY)


def select(entries: Entries, mask: NDArray[np.bool_]) -> Entries:
    """Return the entries where `mask` is true, or `entries` itself if that is all of them."""
    return entries if mask.all() else entries.compress(mask)


def separate_layers(entries: Entries, names: Names) -> tuple[Entries, Entries]:
    """Return the user's values, and then those of the watches."""
    if Kind.WATCH_TOTAL not in names.kinds:
        return entries, NO_ENTRIES
    is_layer = names.is_layer[entries["name"]]
    return select(entries, ~is_layer), select(entries, is_layer)


def sort_by(entries: Entries, field: str) -> Entries:
    return entries.take(entries[field].argsort(kind="stable"))


def run_bounds(first: NDArray[Any], *others: NDArray[Any]) -> Indices:
    """Return where each run of equal rows begins, and where the last run ends."""
    is_bound = np.empty(len(first) + 1, bool)
    is_bound[0] = is_bound[-1] = True
    differs = np.not_equal(first[1:], first[:-1], is_bound[1:-1])
    for column in others:
        differs |= column[1:] != column[:-1]
    return is_bound.nonzero()[0]


def run_starts(*columns: NDArray[Any]) -> Indices:
    return run_bounds(*columns)[:-1]


def as_dict(entries: Entries, names: Names) -> dict[str, Number]:
    keys = map(names.table.__getitem__, entries["name"].tolist())
    return dict(zip(keys, to_python(entries["value"], entries["rest"]), strict=True))


def combine_by_name(parts: Iterable[Entries], names: Names) -> Entries:
    """Return one entry for each name."""
    return combine(sort_by(join(parts), "name"), names)


def combine(entries: Entries, names: Names, *fields: str) -> Entries:
    """Reduce each run of consecutive entries with the same name and `fields`, by the name's rule.

    A result has the step, time and order of the run's last entry, and the tag of its first. A run
    of one is left exactly as it is. "last" is the last value of the lowest rank.
    """
    bounds = run_bounds(entries["name"], *map(entries.__getitem__, fields))
    starts, ends = bounds[:-1], bounds[1:]
    if len(starts) == len(entries):
        return entries
    result = entries.take(ends - 1)
    result["tag"] = entries["tag"][starts]
    several = ends - starts > 1
    rules = names.rules.take(result["name"])
    with np.errstate(all="ignore"):  # NaN and inf are values like any other
        for column in ("weight", "reporters"):
            result[column] = np.add.reduceat(entries[column], starts)
        for rule in set(rules[several].tolist()):
            (runs,) = (several & (rules == rule)).nonzero()
            if rule in (Rule.MEAN, Rule.RATE):
                if rule == Rule.RATE:
                    _keep_one_ranks_time(entries, starts, ends, runs, result)
                total = np.add.reduceat(entries["value"] * entries["weight"], starts)
                result["value"][runs] = (total / result["weight"])[runs]
                result["rest"][runs] = np.nan
            elif rule == Rule.RMS:  # hypot, so that no square overflows
                fractions = entries["weight"] / result["weight"].repeat(ends - starts)
                roots = np.hypot.reduceat(entries["value"] * np.sqrt(fractions), starts)
                has_nan = np.isnan(np.maximum.reduceat(entries["value"], starts))
                result["value"][runs] = np.where(has_nan, np.nan, roots)[runs]  # also beside inf
            elif rule == Rule.LAST:
                _keep_last(entries, starts, runs, result)
            elif rule == Rule.MAX_RANK:
                _keep_greatest_weight(entries, starts, ends, runs, result)
            else:
                _fold(rule, entries, starts, ends, runs, result)
    return result


def _keep_last(entries: Entries, starts: Indices, runs: Indices, result: Entries) -> None:
    count = len(entries)
    # The lowest rank wins, and within a rank the latest entry. The remainder is the entry's index.
    precedence = np.arange(count) - entries["rank"].astype(np.int64) * count
    chosen = np.maximum.reduceat(precedence, starts)[runs] % count
    for column in ("value", "rest", "rank"):
        result[column][runs] = entries[column][chosen]


def _keep_greatest_weight(
    entries: Entries, starts: Indices, ends: Indices, runs: Indices, result: Entries
) -> None:
    """A NaN weight counts as the greatest. Among equal weights, the lowest value wins."""
    weights = entries["weight"]
    greatest = np.maximum.reduceat(weights, starts)
    is_greatest = (weights == greatest.repeat(ends - starts)) | np.isnan(weights)
    lowest = np.minimum.reduceat(np.where(is_greatest, entries["value"], np.inf), starts)
    result["value"][runs], result["weight"][runs] = lowest[runs], greatest[runs]


def _keep_one_ranks_time(
    entries: Entries, starts: Indices, ends: Indices, runs: Indices, result: Entries
) -> None:
    """Set a rate's weight to one rank's time, so that the mean is all ranks' work over that time.

    A step's values arrive in parts, so it uses the lowest rank's time. An epoch uses the longest.
    """
    lowest = np.minimum.reduceat(entries["rank"], starts)
    is_its_own = entries["rank"] == lowest.repeat(ends - starts)
    times = np.add.reduceat(np.where(is_its_own, entries["weight"], 0), starts)
    longest = np.maximum.reduceat(entries["weight"], starts)
    times = np.where(result["step"] == NO_STEP, longest, times)
    result["weight"][runs], result["rank"][runs] = times[runs], lowest[runs]


_FOLDS: dict[Rule, tuple[np.ufunc, Any]] = {
    Rule.SUM: (np.add, sum),
    Rule.MIN: (np.minimum, min),
    Rule.MAX: (np.maximum, max),
}


def _fold(
    rule: Rule, entries: Entries, starts: Indices, ends: Indices, runs: Indices, result: Entries
) -> None:
    in_float64, exactly = _FOLDS[rule]
    values, rests = entries["value"], entries["rest"]
    result["value"][runs] = in_float64.reduceat(values, starts)[runs]
    rest = np.add.reduceat(rests, starts)[runs]  # NaN unless the whole run is integers
    result["rest"][runs] = rest
    # Where float64 may have rounded, do the run again with Python's integers.
    integers = runs[rest == rest]
    magnitudes = np.add.reduceat(np.abs(values), starts)[integers]
    for run in integers[magnitudes >= EXACT_BELOW].tolist():
        span = slice(starts[run], ends[run])
        exact = exactly(to_python(values[span], rests[span]))
        result["value"][run], result["rest"][run] = split(exact)


def row_width(ids: NDArray[np.uint16]) -> int:
    """If the ids repeat one row of distinct names, return the row's length. Otherwise return 0."""
    packed = ids.tobytes()
    names = array("H", packed + packed[: ids.itemsize])  # so that `index` finds the first again
    width = names.index(names[0], 1) if packed else 0
    repeats = width and packed == packed[: width * ids.itemsize] * (len(ids) // width)
    return width if repeats and len(set(names[:width])) == width else 0


def table_width(entries: Entries) -> int:
    """Return the row length if the entries form a table, and otherwise 0.

    Most loops log the same names at every step. Such entries form a table, with a row for each
    step, if they are in call order and each name's steps rise. A table needs no sorting and has
    nothing to combine, and its last row holds each name's newest value.
    """
    if width := row_width(entries["name"]):
        step, order = entries["step"], entries["order"]
        if (step[width:] > step[:-width]).all() and (order[1:] >= order[:-1]).all():
            return width
    return 0


def last_of_each(entries: Entries) -> Entries:
    """Return the last entry of each name, by rising id."""
    if width := row_width(entries["name"]):
        row = entries[-width:]
        ids = row["name"].tolist()
        return row if ids == sorted(ids) else sort_by(row, "name")
    last = np.full(int(entries["name"].max(initial=0)) + 1, -1)
    last[entries["name"]] = np.arange(len(entries))  # of repeated indices, the last wins
    return entries.take(last[last >= 0])


def names_in(ids: NDArray[np.uint16]) -> list[int]:
    """Return each id once, in rising order."""
    if width := row_width(ids):
        return sorted(ids[:width].tolist())
    return np.flatnonzero(np.bincount(ids)).tolist()
