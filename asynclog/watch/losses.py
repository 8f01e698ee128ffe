"""Which of the loop's `log` calls have the training loss, and so say what step it is."""

from collections import deque
from enum import IntEnum
from threading import get_ident
from typing import NamedTuple

from asynclog.capture.steps import NameIds
from asynclog.core.names import Names
from asynclog.core.words import is_evaluation, words_of
from asynclog.device.torch_private import count_autograd_nodes

_MOST_LOGS = 1_024  # that are remembered between two optimizer steps; and forms of call


class Merit(IntEnum):
    """Only the calls of the highest that has been seen count."""

    NONE = 0  # nothing but results of evaluations and epochs
    BESIDE_EVALUATION = 1
    OTHER = 2
    LOSS = 3


class Loss(NamedTuple):
    step: int
    nodes: int  # that autograd had made by then


class LossFinder:
    """Used under the queue's lock."""

    def __init__(self, names: Names) -> None:
        self._names = names
        self._logs: deque[tuple[int, NameIds, int, int]] = deque(maxlen=_MOST_LOGS)
        self._thread: int | None = None  # that steps. Each counts its own nodes
        self._merits: dict[NameIds, Merit] = {}
        self._best = Merit.BESIDE_EVALUATION
        self._last: tuple[int, NameIds] = -1, frozenset()  # of the calls that counted

    def see_log(self, step: int, names: NameIds) -> None:
        """This is inside `log`, so all thought is left for later."""
        self._logs.append((step, names, count_autograd_nodes(), get_ident()))

    def follow_this_thread(self) -> None:
        self._thread = get_ident()

    def take(self) -> list[Loss]:
        """Since the last call. One that is behind the others has an axis of its own, as a rule the
        epoch. Only if it has their names has the loop begun again."""
        found: list[Loss] = []
        for step, names, nodes, thread in [self._logs.popleft() for _ in range(len(self._logs))]:
            is_behind = step < self._last[0] and names.isdisjoint(self._last[1])
            if (
                thread == self._thread
                and not is_behind
                and (merit := self._merit(names)) >= self._best
            ):
                if merit > self._best:
                    found, self._best = [], merit
                found.append(Loss(step, nodes))
                self._last = step, names
        return found

    def _merit(self, ids: NameIds) -> Merit:
        if ids not in self._merits:
            if len(self._merits) >= _MOST_LOGS:
                self._merits.clear()
            self._merits[ids] = _merit([self._names.table[id] for id in ids])
        return self._merits[ids]


def _merit(names: list[str]) -> Merit:
    others = [words_of(name) for name in names if not is_evaluation(name)]
    of_a_step = [each for each in others if "epoch" not in each]
    if not of_a_step:
        return Merit.NONE
    if len(others) < len(names):
        return Merit.BESIDE_EVALUATION
    return Merit.LOSS if any("loss" in word for each in of_a_step for word in each) else Merit.OTHER
