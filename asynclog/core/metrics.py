"""A `Metric` says what a series of numbers is: where it comes from, and how its values combine."""

from enum import IntEnum
from typing import NamedTuple

from asynclog.core.rules import Rule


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
