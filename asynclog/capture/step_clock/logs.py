"""This module holds what both kinds of source know of the loop's `log` calls, and their limits."""

from collections.abc import Sequence
from threading import get_ident

from asynclog.capture.steps import NameIds
from asynclog.device.torch_private import count_autograd_nodes

MAX_WAITING = 2_048  # measurements of one source
MAX_LOGS = 1_024  # between two measurements of a source. After so many, it stops listening
NO_NAMES: NameIds = frozenset()


class Log:
    """Describes the `log` call that is under way on this thread."""

    __slots__ = ("names", "nodes", "step", "thread")

    def __init__(self, step: int, names: NameIds) -> None:
        self.step, self.names = step, names
        self.nodes, self.thread = count_autograd_nodes(), get_ident()


def of_the_loop(logs: Sequence[Log]) -> list[Log]:
    """Leave out names whose step moves without a forward pass, as a validation's batch number."""
    first_steps: dict[tuple[NameIds, int], int] = {}
    others = {x.names for x in logs if first_steps.setdefault((x.names, x.nodes), x.step) != x.step}
    return [log for log in logs if log.names not in others]
