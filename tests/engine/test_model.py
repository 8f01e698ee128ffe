"""Random programs against a plain synchronous model of the interface."""

import warnings
from collections import defaultdict
from itertools import groupby

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from asynclog import AsyncLogger, AsyncLogWarning
from asynclog.points import windows
from asynclog.sinks import Memory
from support.device import FakeDevice
from support.model import RULES, curves_of, rule_tuples, without_rates

NAMES = ["a", "b", "c"]
COUNTER = "n"


class Model:
    def __init__(self, every, rules, total):
        self.every, self.total = every, total
        self.curves = {name: curves_of(name, its_rules) for name, its_rules in rules.items()}
        self.rules = {COUNTER: "sum"}
        for curves in self.curves.values():
            self.rules |= curves
        self.counted_at = 0
        self.step = self.highest = self.fixed = None
        self.reached = {}  # by name: the highest step that it has had
        self.summarized = {}  # by an epoch's name: the step of its last summary
        self.highest_counted = 0
        self.window, self.window_steps = 0, set()
        self.points = defaultdict(list)  # name -> [window, step, (value, weight) pairs]
        self.epochs = []
        self.summaries = defaultdict(list)

    def reduce(self, name, pairs):
        return RULES[self.rules[name]]([(value, weight, 0) for value, weight in pairs])

    def counted(self, values, weight):
        copies = {curve: v for k, v in values.items() for curve in self.curves.get(k, [k])}
        return {k: v for k, v in copies.items() if weight or self.rules[k] != "mean"}

    @property
    def current(self):
        return self.step if self.fixed is None else self.fixed

    def fix(self, step):
        if step is None and self.fixed is not None:
            self.highest = max(self.highest or 0, self.fixed)
            self.step = max(self.highest, self.highest_counted)
        self.fixed = step

    def log(self, values, step, weight):
        step = self.fixed if step is None else step
        if step is None:
            step = max(self.step or 0, *(self.reached.get(name, -1) + 1 for name in values))
            self.step, self.highest_counted = step, max(self.highest_counted, step)
        else:
            self.step = self.highest = max(self.highest or 0, step)
        self.reached |= {name: max(self.reached.get(name, 0), step) for name in values}
        self.add(values, weight)
        self.plot(self.counted(values, weight), step, weight)

    def count(self, n, step):
        self.total += n
        self.counted_at = max(self.counted_at, self.fixed if step is None else step)
        self.add({COUNTER: n}, 1)
        self.plot({COUNTER: self.total}, self.counted_at, 1)

    def plot(self, values, step, weight):
        for name, value in values.items():
            if len(self.window_steps) == self.every and step not in self.window_steps:
                self.end_window()
            self.window_steps.add(step)
            points = self.points[name]
            if not points or (points[-1][0] != self.window and points[-1][1] != step):
                points.append([self.window, step, []])
            points[-1][1] = step
            points[-1][2].append((value, weight))

    def end_window(self):
        self.window, self.window_steps = self.window + 1, set()

    def add(self, values, weight):
        for name, value in self.counted(values, weight).items() if self.epochs else ():
            self.epochs[-1][2][name].append((value, weight))

    def summary(self):
        return {name: self.reduce(name, pairs) for name, pairs in self.epochs[-1][2].items()}

    def leave(self):
        index, epoch_name, _ = self.epochs[-1]
        step, last = self.current, self.summarized.get(epoch_name, 0)
        if step is None:
            step = index
        elif step < last and self.fixed is None:
            step = max(last, self.highest_counted)
        self.summarized[epoch_name] = step
        for name, value in self.summary().items():
            self.summaries[f"{epoch_name}/{name}"].append((step, value))
        self.epochs.pop()

    def history(self):
        """Of neighbouring points at one step, the later replaces the earlier."""
        curves = {k: [(s, self.reduce(k, p)) for _, s, p in v] for k, v in self.points.items()}
        if COUNTER in curves:
            curves[COUNTER] = [(step, pairs[-1][0]) for _, step, pairs in self.points[COUNTER]]
        return {
            name: [list(same)[-1] for _, same in groupby(points, lambda point: point[0])]
            for name, points in {**curves, **self.summaries}.items()
        }


numbers = st.integers(-1000, 1000) | st.integers(-4000, 4000).map(lambda n: n / 4)
values = st.dictionaries(st.sampled_from(NAMES), numbers, min_size=1)
amounts = st.integers(0, 1000) | st.integers(2**53, 2**62)
weights = st.sampled_from([1, 1, 0, 2, 0.5])
moves = st.sampled_from([None, 0, 0, 1, 1, 1, 3, -2])
operations = st.one_of(
    *[st.tuples(st.just("log"), values, weights, st.booleans(), moves)] * 3,
    *[st.tuples(st.just("count"), amounts, st.booleans(), moves)] * 2,
    st.tuples(st.just("add"), values, weights, st.booleans()),
    st.tuples(st.just("fix"), moves | st.none()),
    st.tuples(st.just("enter"), st.sampled_from(["train", "val"])),
    st.tuples(st.sampled_from(["leave", "read", "flush", "wake", "total"])),
)


def as_given(values, weight, as_tensors):
    if not as_tensors:
        return values, weight
    return {name: torch.tensor(value) for name, value in values.items()}, torch.tensor(weight)


def play(program, logger, model):
    epochs, step = [], 0
    for index, (operation, *arguments) in enumerate([*program, *[("leave",)] * len(program)]):
        if operation == "log":
            *given, move = arguments
            step = max(step + (move or 0), 0)
            value, weight = as_given(*given)
            logger.log(value, None if move is None else step, weight=weight)
            model.log(given[0], None if move is None else step, given[1])
            assert logger.step == model.current
        elif operation == "count":
            n, as_tensor, move = arguments
            step = max(step + (move or 0), 0)
            given = None if move is None and model.fixed is not None else step
            logger.count(COUNTER, torch.tensor(n) if as_tensor else n, given)
            model.count(n, given)
        elif operation == "total":
            assert logger.total(COUNTER) == model.total
        elif operation == "fix":
            step = max(step + (arguments[0] or 0), 0)
            logger.step = fixed = None if arguments[0] is None else step
            model.fix(fixed)
        elif operation == "enter":
            epochs.append(logger.epoch(index, *arguments).__enter__())
            model.epochs.append((index, *arguments, defaultdict(list)))
        elif operation == "flush":
            assert logger.flush()
            model.end_window()
        elif operation == "wake":  # where the worker cuts its batches must not matter
            with logger.epoch(0, "empty") as empty:
                empty.summary()
        elif epochs and operation == "add":
            value, weight = as_given(*arguments)
            epochs[-1].add(value, weight=weight)
            model.add(*arguments[:2])
        elif epochs and operation == "read":
            assert without_rates(epochs[-1].summary()) == pytest.approx(model.summary())
        elif epochs:
            epochs.pop().__exit__(None, None, None)
            model.leave()


@settings(max_examples=300)
@given(
    program=st.lists(operations, min_size=5, max_size=50),
    every=st.sampled_from([1, 1, 2, 3, 5]),
    rules=st.fixed_dictionaries(dict.fromkeys(NAMES, rule_tuples)),
    total=st.sampled_from([0, 2**70 + 1]),
    transfer=st.sampled_from([None, "kernel", "events"]),
)
def test_random_programs(program, every, rules, total, transfer):
    memory, model = Memory(), Model(every, rules, total)
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        warnings.simplefilter("ignore", AsyncLogWarning)
        patch.setattr(windows, "HOLD_S", 1e9)
        if transfer:
            FakeDevice(patch, transfer).resume()
        with AsyncLogger(memory, every=every, reduce=rules, totals={COUNTER: total}) as logger:
            play(program, logger, model)
    expected = model.history()
    assert without_rates(memory.history).keys() == expected.keys()
    assert memory.history.get(COUNTER) == expected.get(COUNTER)  # to the last digit
    for name, points in expected.items():
        assert memory.history[name] == [(step, pytest.approx(value)) for step, value in points]
