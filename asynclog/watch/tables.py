"""The worker's stage for all of a logger's watches, between the ranks and delivery."""

import numpy as np
from numpy.typing import NDArray

from asynclog.core.entries import Entries, select
from asynclog.core.layers import LayerItem
from asynclog.core.metrics import Kind
from asynclog.core.names import ID_COUNT, Names
from asynclog.runtime.diagnostics import Diagnostics
from asynclog.watch.assembly import Assembly, Quorum, Signals
from asynclog.watch.table import Table


class Tables:
    """The worker owns this. Any thread may call `table`."""

    def __init__(self, names: Names, diagnostics: Diagnostics, quorum: Quorum) -> None:
        self._names = names
        self._diagnostics = diagnostics
        self._quorum = quorum
        self._assemblies: dict[str, Assembly] = {}  # by scope
        self._tables: dict[str, Table] = {}  # by scope
        self._scopes: dict[str, int] = {}  # each has a number, from 1
        self._scope_of = np.zeros(ID_COUNT, np.uint16)  # by id
        self._known = 0  # how many ids that covers

    @property
    def waits_for_time(self) -> bool:
        return any(table.waits_for_time for table in list(self._tables.values()))

    def table(self, scope: str) -> Table:
        """Another rank may watch what this one does not, so the worker makes them too."""
        known = self._tables.get(scope)
        return known or self._tables.setdefault(scope, Table(scope, self._names, self._diagnostics))

    def push(self, entries: Entries, now: float, hurry: bool, closes: bool) -> list[LayerItem]:
        items: list[LayerItem] = []
        if Kind.WATCH_TOTAL in self._names.kinds:
            numbers = self._scopes_of(entries)
            for scope, number in self._scopes.items():
                if scope not in self._assemblies:
                    self._assemblies[scope] = Assembly(Signals.of(scope, self._names), self._quorum)
                own = select(entries, numbers == number)
                whole = self._assemblies[scope].push(own, now, hurry, closes)
                items += self.table(scope).push(whole, now, hurry, closes)
        return items

    def _scopes_of(self, entries: Entries) -> NDArray[np.uint16]:
        new = self._names.metrics[self._known :]
        for id, metric in enumerate(new, self._known):
            if metric.is_from_watch:
                self._scope_of[id] = self._scopes.setdefault(metric.scope, len(self._scopes) + 1)
        self._known += len(new)
        return self._scope_of[entries["name"]]
