"""The words in a metric's name, for telling a training loss from an evaluation's results."""

import re

_WORD = re.compile("[A-Z]?[a-z]+|[A-Z]+(?![a-z])|/")
_EVALUATION = {"val", "valid", "validation", "dev", "eval", "evaluation", "test"}


def words_of(name: str) -> list[str]:
    """In lower case. A slash counts as one."""
    return [word.lower() for word in _WORD.findall(name)]


def is_evaluation(name: str) -> bool:
    return not _EVALUATION.isdisjoint(words_of(name))
