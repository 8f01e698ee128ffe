"""A `Metric` says where a series of numbers comes from, and by which `Rule` its values combine."""

from collections.abc import Mapping, Sequence
from enum import IntEnum
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

Reduce = Mapping[str, str | Sequence[str]]  # as users give it


class Rule(IntEnum):
    MEAN = 0
    SUM = 1
    MIN = 2
    MAX = 3
    LAST = 4
    MAX_RANK = 5  # the value is a rank, the weight is what it logged, and the greatest weight wins
    # Users can choose the rules above. Each rule has its arithmetic in `entries.combine`.
    RMS = 6  # for a watch: the root of the weighted mean square
    RATE = 7  # for a counter: the weight is a duration, and the ranks' durations overlap


Rules = tuple[Rule, ...]

USER_RULES = {rule.name.lower(): rule for rule in Rule if rule < Rule.RMS}


def parse_rules(reduce: Reduce) -> dict[str, Rules]:
    if not isinstance(reduce, Mapping):
        raise TypeError(f"reduce maps names or globs to rules, as in {{'*': {reduce!r}}}")
    return {pattern: _parse(pattern, given) for pattern, given in reduce.items()}


def find_rules(name: str, patterns: Mapping[str, Rules]) -> Rules:
    """An exact name wins, and then the longest glob."""
    if name in patterns:
        return patterns[name]
    matches = [glob for glob in patterns if fnmatchcase(name, glob)]
    return patterns[max(matches, key=len)] if matches else (Rule.MEAN,)


def _parse(pattern: str, given: Any) -> Rules:
    # A set is refused, since the order matters. Hydra's lists are sequences, but not `list`s.
    words = given if isinstance(given, Sequence) and not isinstance(given, str) else [given]
    if not words or not all(isinstance(word, str) and word in USER_RULES for word in words):
        raise ValueError(
            f"reduce[{pattern!r}] is {given!r}: use one of {', '.join(USER_RULES)}, "
            "or a tuple of them"
        )
    if len(set(words)) < len(words):
        raise ValueError(f"reduce[{pattern!r}] is {given!r}, which has a rule twice")
    return tuple(USER_RULES[word] for word in words)


class Kind(IntEnum):
    LOGGED = 0  # given to `log` or `epoch.add`. A timer logs its values in the same way
    EXTRA = 1  # an extra reduction of a logged name, such as `loss_max`
    COUNT = 2  # what each `count` call adds. Sinks get the running total instead
    TOTAL = 3  # a counter's running total
    RATE = 4  # a counter's amount per second
    WATCH_TOTAL = 5  # a watch's norm of all gradients
    STATISTIC = 6  # one statistic of one watched layer
    SIGNAL = 7  # what the ranks tell each other about a watch's steps. Sinks never get it


class Metric(NamedTuple):
    """Equal records mean the same metric on every rank, so ranks send these in place of ids."""

    kind: Kind
    source: str  # the logged name, the counter or the layer
    rule: Rule | None = None  # None if the logger's `reduce` chooses it
    statistic: str = ""  # of a watch
    scope: str = ""  # tells a logger's watches apart

    @property
    def name(self) -> str:
        """This is the output name, unless other values have it: see `Names.resolve_clashes`."""
        match self.kind:
            case Kind.LOGGED | Kind.COUNT | Kind.TOTAL:
                return self.source
            case Kind.EXTRA:
                assert self.rule is not None
                return f"{self.source}_{self.rule.name.lower()}"
            case Kind.RATE:
                return f"{self.source}_per_second"
            case _:
                return watch_name(self.statistic, self.scope, self.source)

    @property
    def is_from_watch(self) -> bool:
        return self.kind >= Kind.WATCH_TOTAL


def logged(name: str) -> Metric:
    return Metric(Kind.LOGGED, name)


def extra_reduction(name: str, rule: Rule) -> Metric:
    return Metric(Kind.EXTRA, name, rule)


def amount_of(counter: str) -> Metric:
    """`count` logs its argument under this name, which errors quote. No sink gets it."""
    return logged(f"count({counter:.100})")


def count_of(counter: str) -> Metric:
    return Metric(Kind.COUNT, counter, Rule.SUM)


def total_of(counter: str) -> Metric:
    """A total only rises, so the greatest value is the newest."""
    return Metric(Kind.TOTAL, counter, Rule.MAX)


def rate_of(counter: str) -> Metric:
    return Metric(Kind.RATE, counter, Rule.RATE)


def watch_total(scope: str) -> Metric:
    return Metric(Kind.WATCH_TOTAL, "total", Rule.RMS, "grad_norm", scope)


def watch_name(group: str, scope: str, layer: str) -> str:
    return "/".join(filter(None, (group, scope, layer)))
