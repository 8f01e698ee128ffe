"""The curves that the logger makes from the user's values: for further rules, and of counters."""

from typing import NamedTuple

from asynclog.core.rules import Rule


class Derived(NamedTuple):
    """Names one such curve. Its *title* is the source and the suffix, unless that is taken.

    Ranks send it as it is, so that a rank which never logs the source still knows the rule.
    """

    source: str
    suffix: str
    rule: Rule

    @property
    def is_count(self) -> bool:
        return self == count_of(self.source)


def by_rule(name: str, rule: Rule) -> Derived:
    return Derived(name, f"_{rule.name.lower()}", rule)


def count_of(counter: str) -> Derived:
    """What each call adds. Epochs and ranks sum it up, and it never reaches a sink as a point."""
    return Derived(counter, "", Rule.SUM)


def total_of(counter: str) -> Derived:
    """The running total, which only rises."""
    return Derived(counter, "", Rule.MAX)


def rate_of(counter: str) -> Derived:
    return Derived(counter, "_per_second", Rule.RATE)
