"""Several rules for one name: each value is entered again under a name for each further rule."""

import numpy as np

from asynclog.core.derived import by_rule
from asynclog.core.entries import Entries
from asynclog.core.names import ID_COUNT, Names
from asynclog.core.rules import USERS_RULES, Rule
from asynclog.core.tables import names_in
from asynclog.runtime.diagnostics import Diagnostics


class FurtherRules:
    """Owned by the worker. The later stages then see only names with one rule each."""

    def __init__(self, names: Names, diagnostics: Diagnostics, rank: int) -> None:
        self._names = names
        self._diagnostics = diagnostics
        self._rank = rank
        self._is_needed = names.has_further_rules
        # By id: how many rules it has, or 0 until it has been seen, and the id for each.
        self._sizes = np.zeros(ID_COUNT if self._is_needed else 0, np.uint8)
        self._ids = np.zeros((len(self._sizes), len(USERS_RULES)), np.uint16)

    def apply(self, entries: Entries) -> Entries:
        """Each entry is followed by its copies. Gives `entries` itself if no name needs this."""
        if not self._is_needed:
            return entries
        for id in names_in(entries["name"][self._sizes[entries["name"]] == 0]):
            ids = [id, *self._further_ids(id)]
            self._sizes[id], self._ids[id, : len(ids)] = len(ids), ids
        sizes = self._sizes[entries["name"]].astype(np.intp)
        entries = entries.repeat(sizes)
        sources = entries["name"].copy()
        places = np.arange(len(entries)) - (sizes.cumsum() - sizes).repeat(sizes)
        entries["name"] = names = self._ids[sources, places]
        self._names.unwindowed[names[self._names.unwindowed[sources]]] = True

        names_a_rank = self._names.rules[names] == Rule.MAX_RANK
        entries["weight"][names_a_rank] = entries["value"][names_a_rank]
        entries["value"][names_a_rank], entries["rest"][names_a_rank] = self._rank, 0
        return entries

    def _further_ids(self, id: int) -> list[int]:
        if id in self._names.derived:
            return []
        name = self._names.table[id]
        try:
            _, *further = self._names.rules_for(name)
            return self._names.derived_ids([by_rule(name, rule) for rule in further])
        except ValueError as error:
            self._diagnostics.fail_once("derived names", str(error))
            return []
