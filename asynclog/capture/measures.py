"""The names of what the logger measures by itself: timers, data wait and throughput."""

from collections.abc import Set
from dataclasses import dataclass, field

from asynclog.capture.plan_cache import PlanCache
from asynclog.core.names import MEASURED, free_name
from asynclog.runtime.diagnostics import Diagnostics


@dataclass
class Measure:
    """The worker reads `columns` for each value, as they change if the user takes the name."""

    source: str  # the method that asked for it
    name: str
    columns: bytes = field(default=b"", compare=False)  # of a record that is one float


class Measures:
    """Keeps each measure in a curve of its own. Used under the queue's lock.

    The user's own values always keep their name, whichever came first. Each method can be
    run again after Ctrl-C has stopped it half-way.
    """

    def __init__(self, plans: PlanCache, diagnostics: Diagnostics) -> None:
        self.known: dict[tuple[str, str], Measure] = {}  # by source and name; any thread may read
        self._plans = plans
        self._diagnostics = diagnostics
        self._by_id: dict[int, Measure] = {}
        self._users_ids: set[int] = set()

    def add(self, source: str, name: str) -> Measure:
        if (source, name) not in self.known:
            self.known[source, name] = self._place(Measure(source, name), self._users_ids)
        return self.known[source, name]

    def make_way_for(self, name_ids: Set[int]) -> None:
        """Note names that the user logs under."""
        if not name_ids <= self._users_ids:
            for name_id in self._by_id.keys() & name_ids:
                self._place(self._by_id[name_id], self._users_ids | name_ids)
                del self._by_id[name_id]
            self._users_ids |= name_ids

    def _place(self, measure: Measure, users_ids: Set[int]) -> Measure:
        def is_taken(name: str) -> bool:
            name_id = self._plans.names.find(name)
            if name_id is None:
                return False
            return name_id in users_ids or self._by_id.get(name_id, measure) != measure

        title = free_name(measure.name, MEASURED, is_taken)
        plan, *_ = self._plans.prepare([title], (0.0,))
        [name_id] = plan.name_ids
        self._by_id[name_id], measure.columns = measure, plan.columns
        if title != measure.name:
            self._diagnostics.warn_once(
                "measure renamed",
                f"{measure.name!r} also names other values, so what {measure.source}() measures "
                f"is now written as {title!r}. Any other timing whose name is taken gets that "
                "suffix too",
            )
        return measure
