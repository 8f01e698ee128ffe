"""The register of a logger's metrics gives each one an id for arrays, and a name for sinks."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from asynclog.core.locks import reentrant_lock, run_with_lock
from asynclog.core.metrics import (
    Kind,
    Metric,
    Reduce,
    Rule,
    Rules,
    amount_of,
    extra_reduction,
    find_rules,
    logged,
    parse_rules,
    rate_of,
    total_of,
    watch_total,
)
from asynclog.limits import MAX_NAME_LENGTH, MAX_NAMES

ID_COUNT = MAX_NAMES  # the length of an array that is indexed by id
WEIGHT_ID = 2**16 - 1  # marks a call's weight, when that is a tensor
MEASURED = "_measured"  # the suffix for values that the logger makes, if their name is taken

_LOCK_PATIENCE_S = 0.2
# After the user's own values, these groups choose their output names in this order.
_PRECEDENCE = (Kind.EXTRA, Kind.TOTAL, Kind.RATE), (Kind.WATCH_TOTAL,), (Kind.STATISTIC,)
# What to do at the limit, for the kinds that may take many names.
_ADVICE = {
    Kind.EXTRA: "give several rules to fewer names (further rules need {:,})",
    Kind.STATISTIC: (
        "ask for fewer stats or outputs, or watch a part of the model (watches need {:,})"
    ),
}


class Rename(NamedTuple):
    old: str
    new: str
    is_from_watch: bool

    @property
    def warning(self) -> tuple[object, str]:
        """These are the arguments for `warn_once`."""
        start = f"{self.old!r} also names other values, so what"
        if self.is_from_watch:
            return "watch renamed", (
                f"{start} watch() measures is written as {self.new!r}. Any other statistic whose "
                "name is taken gets that suffix too"
            )
        return ("renamed", self.old), (
            f"{start} count() or reduce= makes under that name is now written as {self.new!r}"
        )


def free_name(name: str, suffix: str, is_taken: Callable[[str], object]) -> str:
    """Values that lose a clash get their suffix added, until the name is free."""
    while is_taken(name):
        name += suffix
    return name


def check_name(name: object) -> str:
    """Give the name as a plain string, or raise an error that says what is wrong with it."""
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
    """All threads share one logger's register, which only grows.

    A metric is registered together with those that the worker will make from it. So the user's call
    meets the limit, and the worker never does. Media count towards the limit, but need no id. Epoch
    summaries need neither, as their batches bring their own names.
    """

    def __init__(self, reduce: Reduce | None = None) -> None:
        # By id:
        self.metrics: list[Metric] = []
        self.table: list[str] = []  # the output names. `resolve_clashes` may replace this list
        self.rules = np.zeros(ID_COUNT, np.uint8)
        self.unwindowed = np.zeros(ID_COUNT, bool)  # `every` does not apply to it
        self.is_count = np.zeros(ID_COUNT, bool)
        self.is_layer = np.zeros(ID_COUNT, bool)  # it comes from a watch

        self.kinds: set[Kind] = set()  # those that have a metric
        self.summary_names: set[str] = set()  # only the worker adds to them
        patterns = parse_rules({} if reduce is None else reduce)
        self._patterns = {check_name(pattern): rules for pattern, rules in patterns.items()}
        self.given_patterns = list(self._patterns)  # the keys of `reduce`
        # Whether some values need more than their name's one rule, as "max_rank" does too.
        self.has_extra_reductions = any(len(x) > 1 or Rule.MAX_RANK in x for x in patterns.values())
        self._ids: dict[Metric, int] = {}
        self._logged_ids: dict[str, int] = {}  # a part of those, by name
        self._media_kinds: dict[str, str] = {}
        self._count = 0  # of metrics and media
        self._resolved_at = 0  # that count, when clashes were last resolved
        self._ids_by_output_name: dict[str, list[int]] = {}  # as of then, without logged names
        self._lock = reentrant_lock()

    # Registering.

    def register(self, metrics: Sequence[Metric]) -> list[int]:
        """Give each metric's id. This adds all the new metrics, or raises and adds none."""
        with suppress(KeyError):  # known metrics need no lock
            return list(map(self._ids.__getitem__, metrics))
        with self._lock:
            self._add(metrics)
        return list(map(self._ids.__getitem__, metrics))

    def ids(self, names: Sequence[str]) -> list[int]:
        """Register names that are logged."""
        return self.register(list(map(logged, names)))

    def claim_for_media(self, name: str, kind: str) -> None:
        if self._media_kinds.get(name) == kind:
            return
        with self._lock:
            self.check_kind(name, kind)
            if self._count >= MAX_NAMES and name not in self._media_kinds:
                raise self._past_the_limit(name, [])
            if name not in self._media_kinds:
                self._media_kinds[name] = kind
                self._count += 1

    def note_summaries(self, names: Sequence[str]) -> None:
        """The worker writes epoch summaries under these names."""
        if not self.summary_names.issuperset(names):
            self.summary_names.update(names)
            self._resolved_at = -1

    def check_kind(self, name: str, kind: str) -> None:
        known = "scalar" if name in self._logged_ids else self._media_kinds.get(name, kind)
        if known != kind:
            raise ValueError(
                f"{name!r} is already logged as {known}, and TensorBoard cannot show one name as "
                f"two kinds: give the {kind} another name"
            )

    def _add(self, metrics: Sequence[Metric]) -> None:
        while True:
            count, first = self._count, len(self.metrics)
            asked = _absent(metrics, self._ids)
            derived = [each for metric in asked for each in self._made_from(metric)]
            new = _absent(asked + derived, self._ids)
            end = first + len(new)
            ids = dict(zip(new, range(first, end), strict=True))
            logged_ids = {x.source: id for x, id in ids.items() if x.kind == Kind.LOGGED}
            for name in logged_ids:
                self.check_kind(name, "scalar")
            if new and count + len(new) > MAX_NAMES:
                raise self._past_the_limit(asked[-1].name, new)
            names, kinds = [x.name for x in new], {x.kind for x in new}
            rules = [self.rules_for(x.source)[0] if x.rule is None else x.rule for x in new]
            is_count, is_layer = [x.kind == Kind.COUNT for x in new], [x.is_from_watch for x in new]
            # Python runs signal handlers only at calls and loops, and from here on there are none.
            # So Ctrl-C cannot part these lines. If a handler has logged new names, start again.
            if self._count == count:
                self.rules[first:end] = rules
                self.is_count[first:end] = is_count
                self.is_layer[first:end] = is_layer
                self.table += names
                self.metrics += new
                self.kinds |= kinds
                self._count += end - first
                self._logged_ids |= logged_ids
                self._ids |= ids  # last, as other threads read it without the lock
                return

    def _made_from(self, metric: Metric) -> list[Metric]:
        if metric.kind == Kind.COUNT:
            return [make(metric.source) for make in (rate_of, total_of, amount_of)]
        if metric.is_from_watch:
            return [watch_total(metric.scope)]
        return self.extra_reductions(metric)

    def _past_the_limit(self, name: str, new: list[Metric]) -> ValueError:
        counts = Counter(metric.kind for metric in self.metrics + new)
        advice = ["keep the step and other changing parts out of names"]
        advice += [text.format(counts[kind]) for kind, text in _ADVICE.items() if counts[kind]]
        return ValueError(
            f"{name!r} is past the limit of {MAX_NAMES:,} names for one logger: "
            + "; or ".join(advice)
        )

    # Output names.

    def resolve_clashes(self) -> list[Rename]:
        """Rename the metrics whose output name is taken. Only the worker calls this.

        The user's own values and media keep their names, whichever came first. Extra reductions
        and counters choose next, oldest first. Watches come last, and also avoid epoch summaries.
        """
        if self._resolved_at == self._count or self.kinds <= {Kind.LOGGED}:
            return []
        # A signal handler that flushes may have stopped the lock's holder, and wait for the worker.
        return run_with_lock(self._lock, _LOCK_PATIENCE_S, self._resolve_clashes)

    def _resolve_clashes(self, is_locked: bool) -> list[Rename]:
        if not is_locked:
            return []
        self._resolved_at = self._count
        table, renames = self.table[:], []
        ids_by_name: dict[str, list[int]] = {}
        taken = {*self._logged_ids, *self._media_kinds}
        derived = [(id, x) for id, x in enumerate(self.metrics) if x.rule is not None]
        for kinds in _PRECEDENCE:
            for id, metric in [each for each in derived if each[1].kind in kinds]:
                name = free_name(table[id], MEASURED, taken.__contains__)
                if name != table[id]:
                    renames.append(Rename(table[id], name, metric.is_from_watch))
                table[id], ids_by_name[name] = name, [id]
                taken.add(name)
            taken |= self.summary_names
        for id, metric in derived:
            if metric.kind == Kind.COUNT:  # an epoch's sum of counts has the name of the total
                table[id] = table[self._ids[total_of(metric.source)]]
                ids_by_name[table[id]].append(id)
        self._ids_by_output_name = ids_by_name
        if table != self.table:  # a new list, as batches and the sinks' caches rely on the old one
            self.table = table
        return renames

    def is_taken(self, name: str) -> bool:
        return bool(self.find_all(name)) or self.is_media(name) or name in self.summary_names

    # Looking up.

    def id_of(self, metric: Metric) -> int | None:
        return self._ids.get(metric)

    def find(self, name: str) -> int | None:
        """Return the id of a logged name."""
        return self._logged_ids.get(name)

    def find_all(self, name: str) -> list[int]:
        """Return the ids of all metrics that have this output name."""
        known = self.find(name)
        return [*([] if known is None else [known]), *self._ids_by_output_name.get(name, ())]

    def is_media(self, name: str) -> bool:
        return name in self._media_kinds

    def sources(self, kind: Kind) -> list[str]:
        return [metric.source for metric in self.metrics if metric.kind == kind]

    # Rules.

    def rules_for(self, name: str) -> Rules:
        """The first rule is for the name itself. Each other rule makes an extra reduction."""
        return find_rules(name, self._patterns)

    def extra_reductions(self, metric: Metric) -> list[Metric]:
        if metric.kind != Kind.LOGGED or not self.has_extra_reductions:
            return []
        return [extra_reduction(metric.source, rule) for rule in self.rules_for(metric.source)[1:]]

    def keep_out_of_windows(self, names: Sequence[str]) -> None:
        """`every` must not apply to results that are already reduced, such as a validation's."""
        self.unwindowed[self.ids(names)] = True

    def default_to_last(self, names: Sequence[str]) -> None:
        """Give these the rule "last", unless the user has given a rule for exactly that name."""
        for name in names:
            with self._lock:
                rule, *_ = self._patterns.setdefault(name, (Rule.LAST,))
                if (known := self.find(name)) is not None:
                    self.rules[known] = rule


def _absent(metrics: Iterable[Metric], ids: Mapping[Metric, int]) -> list[Metric]:
    """Not inline: from Python 3.13, Ctrl-C at a loop's `if` skips the end of a `with` around it."""
    return [metric for metric in dict.fromkeys(metrics) if metric not in ids]
