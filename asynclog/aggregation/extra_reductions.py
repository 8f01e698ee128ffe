"""If a name has several rules, each of its values is copied for each extra reduction."""

import numpy as np

from asynclog.core.entries import Entries, names_in
from asynclog.core.names import ID_COUNT, Names
from asynclog.core.rules import USER_RULES, Rule


class ExtraReductions:
    """The worker owns this. The later stages then see only metrics with one rule each."""

    def __init__(self, names: Names, rank: int) -> None:
        self._names = names
        self._rank = rank
        self._is_needed = names.has_extra_reductions
        # By id: how many rules it has, or 0 until it has been seen, and the id for each.
        self._sizes = np.zeros(ID_COUNT if self._is_needed else 0, np.uint8)
        self._ids = np.zeros((len(self._sizes), len(USER_RULES)), np.uint16)

    def apply(self, entries: Entries) -> Entries:
        """Each entry is followed by its copies. Gives `entries` itself if no name needs this."""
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

        names_a_rank = self._names.rules[names] == Rule.MAX_RANK
        entries["weight"][names_a_rank] = entries["value"][names_a_rank]
        entries["value"][names_a_rank], entries["rest"][names_a_rank] = self._rank, 0
        return entries
