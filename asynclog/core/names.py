"""Metric names: checked once, then known by a small number that arrays can carry."""

import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from asynclog.core.derived import Derived
from asynclog.core.locks import reentrant_lock, run_with_lock
from asynclog.core.rules import Reduce, Rule, Rules, find_rules, parse_rules
from asynclog.limits import MAX_LAYER_NAMES, MAX_NAME_LENGTH, MAX_NAMES

ID_COUNT = 2**16 - 1  # ids fit 16 bits, which NumPy sorts in linear time
WEIGHT_ID = ID_COUNT  # stands for a call's weight, when that is a tensor
_MAX_SUMMARY_IDS = MAX_NAMES  # which leaves as many again for names that only other ranks have

_LOCK_PATIENCE_S = 0.2

_Name = TypeVar("_Name")


class LayerName(NamedTuple):
    """Names one statistic of one layer. It is never taken for a name of the user's."""

    statistic: str
    scope: str  # tells a logger's watches apart
    layer: str
    rule: Rule


def check_name(name: object) -> str:
    """The name as a plain string, or an error that says what is wrong with it."""
    if not isinstance(name, str):
        raise TypeError(
            f"a name must be a string, not {type(name).__name__} ({name!r:.60}): pass str(name)"
        )
    if not name:
        raise ValueError("a name must not be empty")
    if len(name) > MAX_NAME_LENGTH:
        raise ValueError(
            f"the name {name[:40]!r}... has {len(name):,} characters, and the limit is "
            f"{MAX_NAME_LENGTH:,}: shorten it"
        )
    try:
        return name.encode().decode()
    except UnicodeEncodeError:
        raise ValueError(f"the name {name!r} is not valid Unicode: drop its surrogates") from None


class Names:
    """The names of one logger, with the rule of each. Append-only, and shared by all threads.

    The names of epoch summaries, of layers and of derived curves have ids too, but do not count
    towards the limit.
    """

    def __init__(self, reduce: Reduce | None = None) -> None:
        self.table: list[str] = []  # by id. `retitle` replaces it
        self.rules = np.zeros(ID_COUNT, np.uint8)  # by id
        self.unwindowed = np.zeros(ID_COUNT, bool)  # by id: `every` does not apply to it
        self.layers: dict[int, LayerName] = {}  # by id. In `table`, each has only a stand-in
        self.is_layer = np.zeros(ID_COUNT, bool)  # by id
        self.derived: dict[int, Derived] = {}  # by id. In `table`, each has its title
        self.is_count = np.zeros(ID_COUNT, bool)  # by id
        self._layer_ids: dict[LayerName, int] = {}
        self._derived_ids: dict[Derived, int] = {}
        self._title_ids: dict[str, list[int]] = {}  # a counter's counts and totals share a title
        self._retitled_at = 0
        patterns = parse_rules({} if reduce is None else reduce)
        self._patterns = {check_name(pattern): rules for pattern, rules in patterns.items()}
        self.given_patterns = list(self._patterns)  # the keys of `reduce`
        self._ids: dict[str, int] = {}
        self._summary_ids: dict[str, int] = {}
        self._next_id = 0
        self._media_kinds: dict[str, str] = {}
        self._lock = reentrant_lock()

    def ids(self, names: Sequence[str], limit: int = MAX_NAMES) -> list[int]:
        """The id of each name. Takes all the new ones or, with an error, none."""
        with self._lock:
            new = _absent(names, self._ids)
            for name in new:
                self.check_kind(name, "scalar")
            self._check_room(new, limit)
            self._add(new, self._ids)
            return [self._ids[name] for name in names]

    def summary_ids(self, names: Sequence[str]) -> list[int] | None:
        """Like `ids`, for summaries. None if there are too few left."""
        with self._lock:
            new = _absent(names, self._summary_ids)
            room = min(_MAX_SUMMARY_IDS - len(self._summary_ids), ID_COUNT - self._next_id)
            if len(new) > room:
                return None
            self._add(new, self._summary_ids)
            return [self._summary_ids[name] for name in names]

    def layer_ids(self, names: Sequence[LayerName]) -> list[int]:
        """Like `ids`, for a watch."""
        with self._lock:
            while new := _absent(names, self._layer_ids):
                first, end = self._next_id, self._next_id + len(new)
                if len(self.layers) + len(new) > MAX_LAYER_NAMES or end > ID_COUNT:
                    raise ValueError(
                        f"a logger's watches can have {MAX_LAYER_NAMES:,} statistics of layers: "
                        "ask for fewer stats or outputs, or watch a part of the model"
                    )
                ids = dict(zip(new, range(first, end), strict=True))
                layers = {id: name for name, id in ids.items()}
                stand_ins = [sys.intern(f"{name.statistic}/*") for name in new]
                rules = [name.rule for name in new]
                if self._next_id == first:  # as in `_add`
                    self.rules[first:end] = rules
                    self.is_layer[first:end] = True
                    self.table += stand_ins
                    self._next_id = end
                    self.layers |= layers
                    self._layer_ids |= ids
            return [self._layer_ids[name] for name in names]

    def derived_ids(self, names: Sequence[Derived]) -> list[int]:
        """Like `ids`. Only the logger's own threads call it, where no signal handler runs."""
        if not _absent(names, self._derived_ids):
            return [self._derived_ids[name] for name in names]
        with self._lock:
            new = _absent(names, self._derived_ids)
            if len(new) > min(MAX_NAMES - len(self.derived), ID_COUNT - self._next_id):
                raise ValueError(
                    f"{new[-1].source + new[-1].suffix!r} is past the limit of {MAX_NAMES:,} names "
                    "for counters and further rules: give several rules to fewer names"
                )
            for id, name in enumerate(new, self._next_id):
                self.rules[id], self.is_count[id] = name.rule, name.is_count
                self.table.append(name.source + name.suffix)
                self.derived[id], self._derived_ids[name] = name, id
            self._next_id += len(new)
            return [self._derived_ids[name] for name in names]

    def retitle(self) -> dict[str, str]:
        """Move the derived curves whose title is taken. Gives the old titles with the new ones.

        The user's own values keep their name, whichever came first. Only the worker calls this.
        """
        if not self.derived or self._retitled_at == self.count:
            return {}
        # A signal handler that flushes may have stopped the lock's holder, and wait for the worker.
        return run_with_lock(self._lock, _LOCK_PATIENCE_S, self._retitle)

    def _retitle(self, is_locked: bool) -> dict[str, str]:
        if not is_locked:
            return {}
        table, moved, self._retitled_at = self.table[:], {}, self.count
        title_ids: dict[str, list[int]] = {}
        owners: dict[str, object] = dict.fromkeys([*self._ids, *self._media_kinds])
        for id, (source, suffix, _) in self.derived.items():
            while owners.setdefault(table[id], (source, suffix)) != (source, suffix):
                table[id] += "_measured"
                moved[self.table[id]] = table[id]
            title_ids.setdefault(table[id], []).append(id)
        self._title_ids = title_ids
        if moved:  # a new list, as batches and the sinks' caches count on the old one
            self.table = table
        return moved

    @property
    def has_further_rules(self) -> bool:
        """Whether some values need more than their name's rule."""
        return any(len(rules) > 1 or Rule.MAX_RANK in rules for rules in self._patterns.values())

    @property
    def logged(self) -> list[str]:
        """The names that `reduce` applies to."""
        return list(self._ids)

    @property
    def count(self) -> int:
        """It rises with each new name of any kind."""
        return self._next_id + len(self._media_kinds)

    def find(self, name: str) -> int | None:
        return self._ids.get(name, self._summary_ids.get(name))

    def find_derived(self, name: Derived) -> int | None:
        return self._derived_ids.get(name)

    def find_all(self, name: str) -> list[int]:
        """Also the derived curves that have this title."""
        known = self.find(name)
        return [*([] if known is None else [known]), *self._title_ids.get(name, ())]

    def keep_out_of_windows(self, names: Sequence[str]) -> None:
        """For results that are already reduced, such as a validation's."""
        self.unwindowed[self.ids(names)] = True

    def default_to_last(self, names: Sequence[str]) -> None:
        """Unless the user has given a rule for exactly that name."""
        for name in names:
            with self._lock:
                rule, *_ = self._patterns.setdefault(name, (Rule.LAST,))
                if (known := self.find(name)) is not None:
                    self.rules[known] = rule

    def is_media(self, name: str) -> bool:
        return name in self._media_kinds

    def claim_for_media(self, name: str, kind: str) -> None:
        if self._media_kinds.get(name) == kind:
            return
        with self._lock:
            self.check_kind(name, kind)
            if name not in self._media_kinds:
                self._check_room([name], MAX_NAMES)
                self._media_kinds[name] = kind

    def _add(self, names: Sequence[str], register: dict[str, int]) -> None:
        while names:
            first = self._next_id
            ids = {name: known for name in names if (known := self.find(name)) is not None}
            new = [name for name in names if name not in ids]
            end = first + len(new)
            ids.update(zip(new, range(first, end), strict=True))
            rules = [self.rules_for(name)[0] for name in new]
            # Python runs signal handlers only at calls and loops, and from here on there are none.
            # So Ctrl-C cannot part these lines. If a handler has logged new names, start again.
            if self._next_id == first:
                self.rules[first:end] = rules
                self.table += new
                self._next_id = end
                register |= ids
                return

    def check_kind(self, name: str, kind: str) -> None:
        known = "scalar" if name in self._ids else self._media_kinds.get(name, kind)
        if known != kind:
            raise ValueError(
                f"{name!r} is already logged as {known}, and TensorBoard cannot show one name as "
                f"two kinds: give the {kind} another name"
            )

    def _check_room(self, new: Sequence[str], limit: int) -> None:
        room = min(limit - len(self._ids) - len(self._media_kinds), ID_COUNT - self._next_id)
        if new and len(new) > room:
            raise ValueError(
                f"{new[-1]!r} is past the limit of {limit:,} names for one logger: keep the step "
                "and other changing parts out of names"
            )

    def rules_for(self, name: str) -> Rules:
        """The first is the name's own."""
        return find_rules(name, self._patterns)


def _absent(names: Sequence[_Name], register: Mapping[_Name, int]) -> list[_Name]:
    """Not inline: from Python 3.13, Ctrl-C at a loop's `if` skips the end of a `with` around it."""
    return [name for name in dict.fromkeys(names) if name not in register]
