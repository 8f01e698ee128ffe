"""Random programs run on several ranks, and must match a plain synchronous model."""

from collections import defaultdict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from asynclog.distributed import messages
from asynclog.points import windows
from asynclog.sinks import Memory
from support.model import RULES, curves_of, rule_tuples, without_rates
from support.ranks import loggers_in_one_process

WORLD = 5
GLOBAL_RANKS = [2, 3, 5, 7, 11]

ranks = st.integers(0, WORLD - 1)
logs = st.tuples(ranks, st.sampled_from("ab"), st.integers(-3, 3), st.sampled_from([1, 1, 0, 2]))
counts = st.tuples(ranks, st.sampled_from("mn"), st.integers(0, 9) | st.integers(2**53, 2**62))
steps = st.tuples(st.lists(logs | counts, min_size=1, max_size=12), st.booleans())


class Model:
    def __init__(self, rules, every):
        self.rules, self.every = rules, every
        self.calls = defaultdict(list)  # by curve and its rule: step, value, weight, rank
        self.counts = defaultdict(list)  # by counter: step, n
        self.steps = set()

    def log(self, step, rank, name, value, weight):
        for curve, rule in curves_of(name, self.rules[name]).items():
            if weight or rule != "mean":
                self.calls[curve, rule].append((step, value, weight, GLOBAL_RANKS[rank]))
                self.steps.add(step)

    def count(self, step, name, n):
        self.counts[name].append((step, n))
        self.steps.add(step)

    def total(self, name, through=float("inf")):
        resumed = 100 if name == "n" else 0
        return resumed + sum(n for step, n in self.counts.get(name, ()) if step <= through)

    def in_windows(self, calls):
        """Return each window's calls, by the window's last step."""
        window_of = {step: at // self.every for at, step in enumerate(sorted(self.steps))}
        by_window = defaultdict(list)
        for call in calls:
            by_window[window_of[call[0]]].append(call)
        return {each[-1][0]: [call[1:] for call in each] for each in by_window.values()}

    def curves(self):
        return {
            curve: [(s, pytest.approx(RULES[rule](x))) for s, x in self.in_windows(calls).items()]
            for (curve, rule), calls in self.calls.items()
        } | {
            name: [(step, self.total(name, step)) for step in self.in_windows(calls)]
            for name, calls in self.counts.items()
        }

    def summary(self):
        return {
            curve: pytest.approx(RULES[rule]([call[1:] for call in calls]))
            for (curve, rule), calls in self.calls.items()
        } | {name: sum(n for _, n in calls) for name, calls in self.counts.items()}


@pytest.mark.slow
@settings(max_examples=25)
@given(
    program=st.lists(steps, min_size=2, max_size=8),
    every=st.sampled_from([1, 1, 3]),
    rules=st.fixed_dictionaries(dict.fromkeys("ab", rule_tuples)),
)
def test_random_programs_on_several_ranks(program, every, rules):
    memory, model = Memory(), Model(rules, every)
    options = {"every": every, "reduce": rules, "totals": {"n": 100}, "global_ranks": GLOBAL_RANKS}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(windows, "HOLD_S", 1e9)
        patch.setattr(messages, "_SMALLEST_GROUP", 2)  # so that leaders merge, too
        with loggers_in_one_process(WORLD, memory, **options) as (loggers, on_all):
            epochs = [logger.epoch(0, step=99).__enter__() for logger in loggers]
            for step, (calls, reads_total) in enumerate(program):
                for rank, name, *arguments in calls:
                    if len(arguments) == 2:
                        loggers[rank].log(arguments[0], step, name=name, weight=arguments[1])
                        model.log(step, rank, name, *arguments)
                    else:
                        loggers[rank].count(name, *arguments, step)
                        model.count(step, name, *arguments)
                if reads_total:
                    assert on_all(lambda logger: logger.total("n")) == [model.total("n")] * WORLD
            for epoch in epochs:
                epoch.__exit__(None, None, None)
            for summary in on_all(lambda epoch: epoch.summary(), epochs):
                assert without_rates(summary) == model.summary()
    summaries = {f"epoch/{name}": [(99, value)] for name, value in model.summary().items()}
    assert without_rates(memory.history) == model.curves() | summaries
