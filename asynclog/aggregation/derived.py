"""The worker derives metrics here: a counter's counts, rates and totals, and extra reductions.

Each `count` call becomes a count and a rate. Epochs and ranks combine counts like any other sum.
After that, the rank that writes turns the counts into running totals.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate
from numbers import Integral, Real
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from asynclog.core.entries import (
    ENTRY,
    NO_ENTRIES,
    NO_STEP,
    SPAN,
    Entries,
    combine_by_name,
    join,
    names_in,
    select,
    sort_by,
)
from asynclog.core.exact import EXACT_BELOW, Floats, Number, split_any, to_python
from asynclog.core.metrics import USER_RULES, Kind, Rule, count_of, rate_of, total_of
from asynclog.core.names import ID_COUNT, Names, check_name
from asynclog.core.tasks import Count, Tagged
from asynclog.runtime.diagnostics import Diagnostics

_SHORTEST_MS = 1e-6
_NO_AMOUNT = ((0, 0, 0.0, 0.0),)  # for a call that raised. A real one has a tag below 0


class Counts:
    """The worker owns this, and keeps this rank's counts in it."""

    def __init__(self, names: Names, diagnostics: Diagnostics, amounts: Tagged) -> None:
        self.sums = NO_ENTRIES  # an entry for each counter
        self._names = names
        self._diagnostics = diagnostics
        self._amounts = amounts
        # The fields of all calls, in one list. As objects, they would set off full collections.
        self._fields: list[Any] = []
        self._steps: dict[str, tuple[int, int]] = {}  # each counter's first and last

    def note(self, call: Count) -> None:
        self._fields += call

    def merge_into(self, entries: Entries) -> Entries:
        """Add the counts and rates of the calls that were noted."""
        if not self._fields:
            return entries
        fields, self._fields, width = self._fields, [], len(Count._fields)
        counters, tags, steps, times, positions, span_ids, ms = (
            fields[at::width] for at in range(width)
        )
        amounts = [self._amounts.pop(tag, _NO_AMOUNT)[0] for tag in tags]
        found_tags, values, rests = (list(map(itemgetter(at), amounts)) for at in (0, 2, 3))
        counts = np.zeros(len(tags), ENTRY)
        counts["step"], counts["time"], counts["order"] = steps, times, positions
        counts["value"], counts["rest"], counts["weight"], counts[SPAN] = values, rests, 1, span_ids
        ids = {x: self._names.register([count_of(x), rate_of(x)]) for x in dict.fromkeys(counters)}
        counts["name"] = [ids[name][0] for name in counters]
        rates = counts.copy()
        rates["weight"] = np.maximum(np.array(ms, float), _SHORTEST_MS)  # None becomes NaN

        is_kept = self._are_valid(counts, counters) & (np.array(found_tags) != 0)
        has_rate = is_kept & ~np.isnan(rates["weight"])
        for name, (count_id, rate_id) in ids.items():
            if len(at := (is_kept & (counts["name"] == count_id)).nonzero()[0]):
                first, own_steps = self._steps_for(name, counts["step"][at])
                counts["step"][at] = rates["step"][at] = own_steps
                rates["name"][at] = rate_id
                has_rate[at] &= own_steps > first  # the first step's start was not timed
        counts, rates = select(counts, is_kept), select(rates, has_rate)
        with np.errstate(over="ignore"):
            rates["value"], rates["rest"] = rates["value"] * 1e3 / rates["weight"], math.nan
        rates["order"] += 1
        self.sums = combine_by_name((self.sums, counts), self._names)
        return sort_by(join((entries, counts, rates)), "order")

    def _are_valid(self, counts: Entries, counters: Sequence[str]) -> NDArray[np.bool_]:
        are_valid: NDArray[np.bool_] = (counts["value"] >= 0) & (counts["value"] < math.inf)
        for at in (~are_valid).nonzero()[0].tolist():
            self._diagnostics.warn_once(
                ("bad count", counters[at]),
                f"{counters[at]!r} was given the count {counts['value'][at]}, which is left out of "
                "its total: a count must be finite and not negative",
            )
        return are_valid

    def _steps_for(self, name: str, given: NDArray[np.int64]) -> tuple[int, NDArray[np.int64]]:
        """Return the counter's first step, and the steps of these counts, which never fall."""
        first, last = self._steps.get(name, (given.item(0), NO_STEP))
        steps = np.maximum.accumulate(np.maximum(given, last))
        for at in (given < steps).nonzero()[0][:1]:
            self._diagnostics.warn_once(
                ("count went back", name),
                f"{name!r} was counted at step {given[at]} after step {steps[at]}. A total cannot "
                f"go back, so that is added at step {steps[at]}: use a step that only rises",
            )
        self._steps[name] = first, steps.item(-1)
        return first, steps


class Totals:
    """The writing rank's worker keeps all ranks' totals here. Any thread may read `latest`."""

    def __init__(self, names: Names, resumed: Mapping[str, Number]) -> None:
        self._names = names
        self.restart(resumed)

    def restart(self, resumed: Mapping[str, Number]) -> None:
        self.latest = dict(resumed)
        self._last_steps: dict[str, int] = {}

    def replace_counts(self, entries: Entries) -> Entries:
        """Replace each count with its running total, in place, and return those totals."""
        if Kind.COUNT not in self._names.kinds:
            return NO_ENTRIES
        is_count = self._names.is_count[entries["name"]]
        for id in names_in(entries["name"][is_count]):
            name, (at,) = self._names.metrics[id].source, (entries["name"] == id).nonzero()
            values, rests = _add_up(self.latest.get(name, 0), entries.take(at))
            # A rank that was late may have counts for steps that are written already.
            steps = np.maximum(entries["step"][at], self._last_steps.get(name, NO_STEP))
            entries["step"][at] = steps = np.maximum.accumulate(steps)
            entries["value"][at], entries["rest"][at] = values, rests
            entries["name"][at] = self._names.register([total_of(name)])
            [self.latest[name]] = to_python(values[-1:], rests[-1:])
            self._last_steps[name] = steps.item(-1)
        return entries.compress(is_count)


def _add_up(start: Number, counts: Entries) -> tuple[Floats, Floats]:
    """Return the total after each count, as values and rests."""
    value, rest = split_any(start)
    with np.errstate(over="ignore"):
        totals = np.append(value, counts["value"]).cumsum()[1:]
    if totals[-1] < EXACT_BELOW:  # so each rest is 0, or NaN from the first float on
        return totals, rest + counts["rest"].cumsum()
    _, *exact = accumulate(to_python(counts["value"], counts["rest"]), initial=start)
    values, rests = np.array(list(map(split_any, exact))).T
    return values, rests


def check_totals(totals: Mapping[str, Any] | None) -> dict[str, Number]:
    """Return the totals as plain numbers. A checkpoint may have turned them into tensors."""
    if not isinstance(totals, Mapping | None):
        raise TypeError(f"totals maps counters to numbers, as in {{'tokens': {totals!r:.60}}}")
    checked: dict[str, Number] = {}
    for name, total in (totals or {}).items():
        number = total.item() if getattr(total, "shape", None) in ((), (1,)) else total
        if not isinstance(number, Real):
            raise TypeError(f"totals[{name!r}] must be a number, not {total!r:.60}")
        if not 0 <= float(number) < math.inf:
            raise ValueError(f"totals[{name!r}] must be finite and not negative, not {number}")
        checked[check_name(name)] = int(number) if isinstance(number, Integral) else float(number)
    return checked


class ExtraReductions:
    """Copies each value once for each extra rule of its name, so that every metric has one rule.

    The worker owns it.
    """

    def __init__(self, names: Names, rank: int) -> None:
        self._names = names
        self._rank = rank
        self._is_needed = names.has_extra_reductions
        # By id: how many rules it has, or 0 until it has been seen, and the id for each.
        self._sizes = np.zeros(ID_COUNT if self._is_needed else 0, np.uint8)
        self._ids = np.zeros((len(self._sizes), len(USER_RULES)), np.uint16)

    def apply(self, entries: Entries) -> Entries:
        """Return each entry followed by its copies, or `entries` itself if no name needs copies."""
        if not self._is_needed:
            return entries
        for id in names_in(entries["name"][self._sizes[entries["name"]] == 0]):
            extras = self._names.extra_reductions(self._names.metrics[id])
            ids = [id, *self._names.register(extras)]
            self._sizes[id], self._ids[id, : len(ids)] = len(ids), ids
        sizes = self._sizes[entries["name"]].astype(np.intp)
        entries = entries.repeat(sizes)
        sources = entries["name"].copy()
        columns = np.arange(len(entries)) - (sizes.cumsum() - sizes).repeat(sizes)
        entries["name"] = names = self._ids[sources, columns]
        self._names.unwindowed[names[self._names.unwindowed[sources]]] = True

        is_max_rank = self._names.rules[names] == Rule.MAX_RANK
        entries["weight"][is_max_rank] = entries["value"][is_max_rank]
        entries["value"][is_max_rank], entries["rest"][is_max_rank] = self._rank, 0
        return entries
