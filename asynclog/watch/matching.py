"""The matcher collects each optimizer step's values from all ranks, and gives them their step.

A rank may learn a step long after it has measured it, and a rank that logs no loss, such as a
pipeline's first stage, never learns it. So ranks match their values by *sequence number*, which
counts the measurements. Up to here, an entry has that number in place of its step. The step
follows as a *signal*. Signals are entries too, so the ranks' messages combine them.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from asynclog.core.entries import ENTRY, Entries, run_bounds
from asynclog.core.exact import split, to_python
from asynclog.core.metrics import Kind, Metric, Rule
from asynclog.core.names import ID_COUNT, Names
from asynclog.limits import MAX_STEP

_STEP_TIMEOUT_S = 1_800.0  # far longer than a rank needs to send a step, unless Ctrl-C has lost it
_FLUSH_GRACE_S = 1.5  # a flush waits this long for the other ranks' first values


class Signals(NamedTuple):
    """These are the ids of one watch's signals."""

    # The number of ranks that have sent every value of the previous sequence number. Messages are
    # cut in the order of their steps, so under the same number it could overtake those values.
    passed: int
    # The step, from the ranks that know it, and from the ranks that guess it.
    highest: int
    lowest: int
    guessed: int

    @classmethod
    def of(cls, scope: str, names: Names) -> "Signals":
        rules = zip(cls._fields, (Rule.SUM, Rule.MAX, Rule.MIN, Rule.MAX), strict=True)
        return cls(*names.register([Metric(Kind.SIGNAL, "", rule, x, scope) for x, rule in rules]))

    def all_is_sent(self, *numbers: int) -> Entries:
        return _signals([(self.passed, number + 1) for number in numbers], 1)

    def step_is(self, number: int, step: int, is_guess: bool) -> Entries:
        ids = [self.guessed] if is_guess else [self.highest, self.lowest]
        return _signals([(id, number) for id in ids], step)


class Quorum(NamedTuple):
    world: int
    timeout_s: float
    note_loss: Callable[[str], None]


@dataclass
class _Pending:
    """This is what has arrived for one sequence number."""

    since: float
    parts: list[Entries] = field(default_factory=list)
    ranks: int = 0  # how many ranks have sent all their values
    step: int | None = None
    guess: int | None = None


class Matcher:
    """Each watch has one, on the rank that writes. The worker owns it."""

    def __init__(self, signals: Signals, quorum: Quorum) -> None:
        self._signals = signals
        self._is_signal = np.zeros(ID_COUNT, bool)  # by id
        self._is_signal[list(signals)] = True
        self._quorum = quorum
        self._pending: dict[int, _Pending] = {}  # by sequence number
        self._next = 0  # all sequence numbers below it are released
        self._last_step = -1
        self._any_rank_knows = False
        # Some ranks may have no watch. After a timeout, fewer ranks are expected.
        self._expected_ranks = quorum.world
        self._most_ranks = 1  # that have sent any one sequence number

    def push(
        self, entries: Entries, now: float, flush: bool, close: bool
    ) -> list[tuple[int, list[Entries]]]:
        """Return the step and the values of each measurement that is due, in order."""
        if len(entries):
            self._add(entries, now)
        due = []
        for number, pending in sorted(self._pending.items()):
            if (step := self._step_if_due(pending, now, flush, close)) is None:
                break
            self._last_step, self._next = step, number + 1
            due.append((step, self._pending.pop(number).parts))
        return due

    def _add(self, entries: Entries, now: float) -> None:
        is_signal, numbers = self._is_signal.take(entries["name"]), entries["step"]
        for start, end in pairwise(run_bounds(numbers, is_signal).tolist()):
            if not is_signal.item(start) and (number := numbers.item(start)) >= self._next:
                self._pending.setdefault(number, _Pending(now)).parts.append(entries[start:end])
        signals = entries.compress(is_signal)
        values = to_python(signals["value"], signals["rest"])
        for (id, number), value in zip(signals[["name", "step"]].tolist(), values, strict=True):
            self._add_signal(id, number - (id == self._signals.passed), int(value), now)

    def _add_signal(self, id: int, number: int, value: int, now: float) -> None:
        if number < self._next:
            if id == self._signals.passed:
                self._expected_ranks = self._quorum.world
                self._quorum.note_loss("came too late from some rank, and were written without it")
            return
        pending = self._pending.setdefault(number, _Pending(now))
        if id == self._signals.passed:
            pending.ranks += value
            self._most_ranks = max(self._most_ranks, pending.ranks)
            self._expected_ranks = max(self._expected_ranks, pending.ranks)
        elif id == self._signals.guessed:
            pending.guess = value
        elif pending.step is None:
            pending.step, self._any_rank_knows = value, True
        elif pending.step != value:
            self._quorum.note_loss(
                f"are at step {pending.step} on one rank and at {value} on another, and are "
                "combined even so: all ranks must take the same optimizer steps"
            )

    def _step_if_due(self, pending: _Pending, now: float, flush: bool, close: bool) -> int | None:
        age, step = now - pending.since, pending.step
        if step is None and not self._any_rank_knows:
            step = pending.guess
        if step is None and (close or age >= _STEP_TIMEOUT_S):
            step = min(self._last_step + 1, MAX_STEP)
        needed = self._most_ranks if flush and age >= _FLUSH_GRACE_S else self._expected_ranks
        if step is None or pending.ranks >= needed:
            return step
        if not close and age < self._quorum.timeout_s:
            return None
        if 0 < pending.ranks < self._most_ranks:
            self._quorum.note_loss("did not come from every rank, and were written from the rest")
        self._expected_ranks = max(pending.ranks, 1)
        return step


def _signals(ids_and_numbers: list[tuple[int, int]], value: int) -> Entries:
    other_fields = 0, *split(value), 1, 0, 0
    return np.array([(id, 0, 0, number, *other_fields) for id, number in ids_and_numbers], ENTRY)
