"""The worker derives metrics here: a counter's counts, rates and totals, and extra reductions.

Each `count` call becomes a count and a rate. Epochs and ranks combine counts like any other sum.
After that, the rank that writes turns the counts into running totals.
"""

import math
from collections.abc import Mapping
from itertools import accumulate
from numbers import Integral, Real
from typing import Any

import numpy as np

from asynclog.core.entries import (
    ENTRY,
    NO_ENTRIES,
    NO_STEP,
    Entries,
    combine_by_name,
    join,
    names_in,
    select,
    sort_by,
)
from asynclog.core.exact import Number, split_any, to_python
from asynclog.core.metrics import USER_RULES, Kind, Rule, count_of, rate_of, total_of
from asynclog.core.names import ID_COUNT, Names, check_name
from asynclog.core.tasks import Count, Tagged
from asynclog.runtime.diagnostics import Diagnostics

_SHORTEST_MS = 1e-6


class Counts:
    """The worker owns this, and keeps this rank's counts in it."""

    def __init__(self, names: Names, diagnostics: Diagnostics, amounts: Tagged) -> None:
        self.sums = NO_ENTRIES  # an entry for each counter
        self._names = names
        self._diagnostics = diagnostics
        self._amounts = amounts
        self._calls: list[Count] = []
        self._steps: dict[str, tuple[int, int]] = {}  # each counter's first and last

    def note(self, call: Count) -> None:
        self._calls.append(call)

    def merge_into(self, entries: Entries) -> Entries:
        """Add the counts and rates of the calls that were noted."""
        if not self._calls:
            return entries
        calls, self._calls = self._calls, []
        counters = dict.fromkeys(call.counter for call in calls)
        ids = {name: self._names.register([count_of(name), rate_of(name)]) for name in counters}
        new = np.array([row for x in calls for row in self._rows(x, ids[x.counter])], ENTRY)
        counts = select(new, self._names.is_count[new["name"]])
        self.sums = combine_by_name((self.sums, counts), self._names)
        return sort_by(join((entries, new)), "order")

    def _rows(self, call: Count, ids: list[int]) -> list[tuple[float, ...]]:
        numbers = self._amounts.pop(call.tag, None)  # a call that raised has none
        amount = numbers[0][2:] if numbers else None
        if amount is None or not self._is_valid(call.counter, amount[0]):
            return []
        first, step = self._steps_for(call.counter, call.step)
        where = 0, 0, step, call.time
        rows: list[tuple[float, ...]] = [(ids[0], *where, *amount, 1, call.position, call.span_id)]
        if call.ms is not None and step > first:  # the first step's start was not timed
            ms = max(call.ms, _SHORTEST_MS)
            rate = amount[0] * 1e3 / ms, math.nan
            rows.append((ids[1], *where, *rate, ms, call.position + 1, call.span_id))
        return rows

    def _is_valid(self, name: str, amount: float) -> bool:
        if not (is_valid := 0 <= amount < math.inf):
            self._diagnostics.warn_once(
                ("bad count", name),
                f"{name!r} was given the count {amount}, which is left out of its total: a count "
                "must be finite and not negative",
            )
        return is_valid

    def _steps_for(self, name: str, step: int) -> tuple[int, int]:
        """Return the counter's first step, and the step of this count."""
        first, last = self._steps.get(name, (step, step))
        if step < last:
            self._diagnostics.warn_once(
                ("count went back", name),
                f"{name!r} was counted at step {step} after step {last}. A total cannot go back, "
                f"so that is added at step {last}: use a step that only rises",
            )
        self._steps[name] = first, max(step, last)
        return self._steps[name]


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
            amounts = to_python(entries["value"][at], entries["rest"][at])
            _, *totals = accumulate(amounts, initial=self.latest.get(name, 0))
            # A rank that was late may have counts for steps that are written already.
            steps = np.maximum(entries["step"][at], self._last_steps.get(name, NO_STEP))
            entries["step"][at] = steps = np.maximum.accumulate(steps)
            entries["value"][at], entries["rest"][at] = zip(*map(split_any, totals), strict=True)
            entries["name"][at] = self._names.register([total_of(name)])
            self.latest[name], self._last_steps[name] = totals[-1], steps.item(-1)
        return entries.compress(is_count)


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
