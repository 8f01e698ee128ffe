"""The register of metrics: under signals, at its limit, and when names clash."""

import itertools
import sys
from contextlib import contextmanager, suppress

import pytest
import torch

import asynclog
from asynclog import AsyncLogger, AsyncLogWarning
from asynclog.core import names as names_module
from asynclog.core.metrics import Kind, Metric, Rule, count_of, extra_reduction, logged
from asynclog.core.names import Names
from asynclog.sinks import Memory

CALLS = {
    "ids": lambda names: names.ids(["old", "sum a", "b"]),
    "register": lambda names: names.register([count_of("sum n"), logged("sum a"), logged("b")]),
    "claim_for_media": lambda names: names.claim_for_media("b", "image"),
}


@contextmanager
def signal_at(point, handler):
    """Handlers run at a function's entry or after a C call.

    This gives a list that is empty if the block has fewer points.
    """
    seen, fired = itertools.count(), []

    def profile(frame, event, _):
        is_ours = frame.f_globals["__name__"] == Names.__module__
        if is_ours and event in ("call", "c_return") and next(seen) == point:
            fired.append(True)
            handler()

    sys.setprofile(profile)
    try:
        with suppress(KeyboardInterrupt):
            yield fired
    finally:
        sys.setprofile(None)


def interrupt(names):
    raise KeyboardInterrupt


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
@pytest.mark.parametrize("handler", [interrupt, lambda names: names.ids(["sum c", "sum a"])])
def test_a_signal_at_any_point(call, handler):
    for point in itertools.count():
        names = Names({"sum *": ("sum", "max")})
        names.ids(["old"])
        with signal_at(point, lambda names=names: handler(names)) as fired:
            call(names)
        if not fired:
            break
        call(names)
        names.ids(["new"])
        assert list(map(names.id_of, names.metrics)) == list(range(len(names.table)))
        for metric, name, rule in zip(names.metrics, names.table, names.rules, strict=False):
            assert name == metric.name
            if metric.kind != Kind.LOGGED:
                assert rule == metric.rule
            elif name.startswith("sum "):
                assert rule == Rule.SUM and f"{name}_max" in names.table
            else:
                assert rule == Rule.MEAN
        assert names.is_media("b") != ("b" in names.table)
    assert point > 3


def test_who_keeps_a_name_does_not_depend_on_who_came_first():
    statistic = Metric(Kind.STATISTIC, "w_max", Rule.MAX, "grad_max")
    rivals = [logged("grad_max/w_max"), extra_reduction("grad_max/w", Rule.MAX), statistic]
    for order in itertools.permutations(rivals):
        names = Names()
        for metric in order:
            names.register([metric])
            names.resolve_clashes()
        outputs = [names.table[id] for id in names.register(rivals)]
        assert outputs == ["grad_max/w_max" + "_measured" * count for count in range(3)]


def test_a_watch_avoids_the_name_of_a_summary(memory):
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0)
    with pytest.warns(AsyncLogWarning, match="watch.. measures"), AsyncLogger(memory) as logger:
        logger.watch(model, optimizer, stats="grad_norm")
        with logger.epoch(0, "grad_norm") as epoch:
            epoch.add({"bias": 7})
        logger.flush()
        logger.step = 1
        model(torch.ones(1)).backward()
        optimizer.step()
    assert memory.history["grad_norm/bias"] == [(0, 7)]
    assert memory.history["grad_norm/bias_measured"] == [(1, 1)]


def watch_a_layer(logger):
    model = torch.nn.Linear(1, 1)
    logger.watch(model, torch.optim.SGD(model.parameters(), 0), stats=["grad_max", "grad_norm"])


# Each with the number of names that it takes.
NAME_USERS = {
    "log": (lambda logger: logger.log({"b": 1, "c": 1}, 0), 2),
    "extra reductions": (lambda logger: logger.log({"several": 1}, 0), 3),
    "count": (lambda logger: logger.count("n", 1, 0), 4),
    "text": (lambda logger: logger.text("note", "text", 0), 1),
    "watch": (watch_a_layer, 5 + 2 * 2),
}


@pytest.mark.parametrize(("call", "size"), NAME_USERS.values(), ids=NAME_USERS)
def test_all_kinds_share_one_limit_which_the_call_meets(memory, monkeypatch, call, size):
    with AsyncLogger(memory, reduce={"[as]*": ("mean", "max", "min")}) as logger:
        logger.log({"a": 1}, 0)
        monkeypatch.setattr(names_module, "MAX_NAMES", 3 + size - 1)
        with pytest.raises(ValueError, match=r"past the limit .*further rules need \d"):
            call(logger)
        assert logger.flush() and sorted(memory.history) == ["a", "a_max", "a_min"]
        monkeypatch.setattr(names_module, "MAX_NAMES", 3 + size)
        call(logger)
    assert logger.close()


@pytest.mark.slow
def test_all_within_the_limit_arrive_and_their_file_replays(memory):
    """With the summaries, the file has more names than there are ids."""
    model = torch.nn.ParameterList(torch.ones(1) for _ in range(8_900))
    optimizer = torch.optim.SGD(model.parameters(), 0)
    with AsyncLogger(memory, "log.jsonl", reduce={"*": ("mean", "max")}) as logger:
        logger.step = 0
        logger.watch(model, optimizer, stats=["weight_norm", "weight_max", "grad_max"])
        with logger.epoch(0):
            for half in "ab":
                logger.log({f"{half}{index}": index for index in range(9_500)})
            with pytest.raises(ValueError, match="watches need 26,700"):
                logger.log({f"c{index}": index for index in range(500)})
        optimizer.step()
    assert sum(name.endswith("_max") for name in memory.history) == 2 * 19_000
    assert len(memory.history) == 4 * 19_000 + 2 * 8_900
    asynclog.replay("log.jsonl", again := Memory())
    assert again.history == memory.history
