"""This module holds what both kinds of source know of the loop's `log` calls, and their limits."""

from collections.abc import Sequence
from dataclasses import dataclass

from asynclog.capture.steps import NameIds

MAX_WAITING = 2_048  # measurements of one source
MAX_LOGS = 1_024  # between two measurements of a source. After so many, it stops listening
NO_NAMES: NameIds = frozenset()


@dataclass(slots=True)
class Log:
    step: int
    names: NameIds
    nodes: int
    thread: int


def of_the_loop(logs: Sequence[Log]) -> list[Log]:
    """Leave out names whose step moves without a forward pass, as a validation's batch number."""
    first_steps: dict[tuple[NameIds, int], int] = {}
    others = {x.names for x in logs if first_steps.setdefault((x.names, x.nodes), x.step) != x.step}
    return [log for log in logs if log.names not in others]
