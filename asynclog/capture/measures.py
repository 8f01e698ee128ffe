"""This module names what the logger measures by itself: timers, data wait and throughput."""

from collections.abc import Set
from dataclasses import dataclass, field

from asynclog.capture.plan_cache import PlanCache
from asynclog.core.names import MEASURED, free_name
from asynclog.runtime.diagnostics import Diagnostics


@dataclass
class Measure:
    """The worker reads `columns` for each value, as they change if the measure is renamed."""

    source: str  # the method that asked for it
    name: str
    columns: bytes = field(default=b"", compare=False)  # of a record that is one float


class Measures:
    """Gives each measure an output name of its own. The caller holds the queue's lock.

    The user's own values always keep their name, whichever came first. Each method can be
    run again after Ctrl-C has stopped it half-way.
    """

    def __init__(self, plans: PlanCache, diagnostics: Diagnostics) -> None:
        self.known: dict[tuple[str, str], Measure] = {}  # by source and name; any thread may read
        self._plans = plans
        self._diagnostics = diagnostics
        self._by_id: dict[int, Measure] = {}
        self._user_ids: set[int] = set()

    def add(self, source: str, name: str) -> Measure:
        if (source, name) not in self.known:
            self.known[source, name] = self._assign_name(Measure(source, name), self._user_ids)
        return self.known[source, name]

    def note_user_names(self, name_ids: Set[int]) -> None:
        """Note names that the user logs under, and rename any measure that has one of them."""
        if not name_ids <= self._user_ids:
            for name_id in self._by_id.keys() & name_ids:
                self._assign_name(self._by_id[name_id], self._user_ids | name_ids)
                del self._by_id[name_id]
            self._user_ids |= name_ids

    def _assign_name(self, measure: Measure, user_ids: Set[int]) -> Measure:
        def is_taken(name: str) -> bool:
            name_id = self._plans.names.find(name)
            if name_id is None:
                return False
            return name_id in user_ids or self._by_id.get(name_id, measure) != measure

        output_name = free_name(measure.name, MEASURED, is_taken)
        plan, *_ = self._plans.prepare([output_name], (0.0,))
        [name_id] = plan.name_ids
        self._by_id[name_id], measure.columns = measure, plan.columns
        if output_name != measure.name:
            self._diagnostics.warn_once(
                "measure renamed",
                f"{measure.name!r} also names other values, so what {measure.source}() measures "
                f"is now written as {output_name!r}. Any other timing whose name is taken gets "
                "that suffix too",
            )
        return measure
