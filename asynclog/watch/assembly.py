"""Putting each optimizer step together from all ranks, and giving it its step.

A rank may learn a step long after it has measured it, and one that logs no loss, such as a
pipeline's first stage, never does. So ranks do not match their entries by step, but by *serial*: a
count of the steps that they have measured. It stands in the entries' step until here. The rest
travels as *signals*, which are entries too, and so combine over the ranks on their way.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from asynclog.core.entries import ENTRY, NO_ENTRIES, Entries, join, select, sort_by
from asynclog.core.exact import split, to_python
from asynclog.core.metrics import Kind, Metric
from asynclog.core.names import Names
from asynclog.core.rules import Rule
from asynclog.limits import MAX_STEP

_STEP_PATIENCE_S = 1_800.0  # far more than a rank takes to tell, unless Ctrl-C has lost that
_FLUSH_GRACE_S = 1.5  # for the other ranks' first values, before a flush does without them


class Signals(NamedTuple):
    """Their ids."""

    # How many ranks have sent all of the serial before. Messages are cut in the order of their
    # steps, so under that serial itself it could come ahead of the rest.
    passed: int
    # The step, by the ranks that know it, and by those that have only counted.
    highest: int
    lowest: int
    guessed: int

    @classmethod
    def of(cls, scope: str, names: Names) -> "Signals":
        rules = zip(cls._fields, (Rule.SUM, Rule.MAX, Rule.MIN, Rule.MAX), strict=True)
        return cls(*names.register([Metric(Kind.SIGNAL, "", rule, x, scope) for x, rule in rules]))

    def all_is_sent(self, serial: int) -> Entries:
        return _signal([self.passed], serial + 1, 1)

    def step_is(self, serial: int, step: int, is_guess: bool) -> Entries:
        return _signal([self.guessed] if is_guess else [self.highest, self.lowest], serial, step)


class Quorum(NamedTuple):
    world: int
    timeout_s: float
    note_loss: Callable[[str], None]


@dataclass
class _Serial:
    since: float
    passed: int = 0
    step: int | None = None
    guess: int | None = None


class Assembly:
    """Of one watch, on the rank that writes. Owned by the worker."""

    def __init__(self, signals: Signals, quorum: Quorum) -> None:
        self._signals = signals
        self._quorum = quorum
        self._waiting: dict[int, _Serial] = {}
        self._chunks: list[tuple[int, Entries]] = []  # each behind its lowest serial
        self._next = 0  # all serials below it have gone
        self._last_step = -1
        self._any_rank_knows = False
        # Not every rank need watch. That shows when a serial has had its full time.
        self._expected = quorum.world
        self._most = 1  # ranks that any serial has had

    def push(self, entries: Entries, now: float, flush: bool, close: bool) -> Entries:
        """Gives the entries that are whole, at their steps, in order."""
        if len(entries):
            self._take(entries, now)
        steps: dict[int, int] = {}
        for serial in sorted(self._waiting):
            if (step := self._step_if_due(self._waiting[serial], now, flush, close)) is None:
                break
            steps[serial], self._last_step, self._next = step, step, serial + 1
            del self._waiting[serial]
        return self._release(steps) if steps else NO_ENTRIES

    def _take(self, entries: Entries, now: float) -> None:
        is_signal = np.isin(entries["name"], self._signals)
        signals, values = entries[is_signal], select(entries, ~is_signal)
        columns = signals["name"].tolist(), signals["step"].tolist()
        for name, serial, number in zip(
            *columns, to_python(signals["value"], signals["rest"]), strict=True
        ):
            self._see(name, serial - (name == self._signals.passed), int(number), now)
        if len(values := select(values, values["step"] >= self._next)):
            self._chunks.append((int(values["step"].min()), values))

    def _see(self, name: int, serial: int, number: int, now: float) -> None:
        signals = self._signals
        if serial < self._next:
            if name == signals.passed:
                self._expected = self._quorum.world
                self._quorum.note_loss("came too late from some rank, and were written without it")
            return
        waiting = self._waiting.setdefault(serial, _Serial(now))
        if name == signals.passed:
            waiting.passed += number
            self._most = max(self._most, waiting.passed)
            self._expected = max(self._expected, waiting.passed)
        elif name == signals.guessed:
            waiting.guess = number
        elif waiting.step is None:
            waiting.step, self._any_rank_knows = number, True
        elif waiting.step != number:
            self._quorum.note_loss(
                f"stand at step {waiting.step} on one rank and at {number} on another, and are "
                "combined even so: all ranks must take the same optimizer steps"
            )

    def _step_if_due(self, waiting: _Serial, now: float, flush: bool, close: bool) -> int | None:
        age, step = now - waiting.since, waiting.step
        if step is None and not self._any_rank_knows:
            step = waiting.guess
        if step is None and (close or age >= _STEP_PATIENCE_S):
            step = min(self._last_step + 1, MAX_STEP)
        needed = self._most if flush and age >= _FLUSH_GRACE_S else self._expected
        if step is None or waiting.passed >= needed:
            return step
        if not close and age < self._quorum.timeout_s:
            return None
        if 0 < waiting.passed < self._most:
            self._quorum.note_loss("did not come from every rank, and were written from the rest")
        self._expected = max(waiting.passed, 1)
        return step

    def _release(self, steps: dict[int, int]) -> Entries:
        chunks = [each for lowest, each in self._chunks if lowest < self._next]
        self._chunks = [each for each in self._chunks if each[0] >= self._next]
        entries = sort_by(join(chunks), "step")
        due, rest = np.split(entries, [entries["step"].searchsorted(self._next)])
        if len(rest):
            self._chunks.append((self._next, rest))
        places = np.searchsorted(list(steps), due["step"])
        due["step"] = np.array(list(steps.values()), np.int64)[places]
        return due


def _signal(names: list[int], serial: int, number: int) -> Entries:
    entries = np.zeros(len(names), ENTRY)
    entries["name"], entries["step"], entries["weight"] = names, serial, 1
    entries["value"], entries["rest"] = split(number)
    return entries
