"""A rule says how one name's values are reduced. The `reduce` option maps names to rules."""

from collections.abc import Mapping, Sequence
from enum import IntEnum
from fnmatch import fnmatchcase
from typing import Any

Reduce = Mapping[str, str | Sequence[str]]  # as users give it


class Rule(IntEnum):
    MEAN = 0
    SUM = 1
    MIN = 2
    MAX = 3
    LAST = 4
    MAX_RANK = 5  # the value is a rank, the weight is what it logged, and the greatest weight wins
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
