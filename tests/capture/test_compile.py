"""`log` inside `torch.compile`."""

import dataclasses
import enum
from collections import OrderedDict, namedtuple

import numpy as np
import pandas as pd
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from asynclog import AsyncLogError

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.slow
@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_right_values_and_no_recompile_per_step(logger, history, where, backend):
    counter = CompileCounterWithBackend(backend)
    weight = torch.ones(4, device=where, requires_grad=True)

    @torch.compile(backend=counter, fullgraph=True)
    def train(x, step, lr):
        loss = (weight * x).sum()
        logger.log(loss, step)
        logger.log({"lr": lr, "nested": {"tokens": step * 3}}, step, name="train", weight=2)
        scratch = x * 2
        logger.log(scratch[:2], step, name=["a", "b"])
        scratch += 1
        return loss + scratch.sum()

    steps = [*range(20), 2**40]
    for index, step in enumerate(steps):
        train(torch.full((4,), float(index), device=where), step, 0.1 / (index + 1)).backward()
    assert counter.frame_count <= 2  # the second makes the step and the rate symbolic
    assert history() == {
        "loss": [(step, 4 * i) for i, step in enumerate(steps)],
        "train/lr": [(step, 0.1 / (i + 1)) for i, step in enumerate(steps)],
        "train/nested/tokens": [(step, 3 * step) for step in steps],
        **{name: [(step, 2 * i) for i, step in enumerate(steps)] for name in "ab"},
    }


def test_epochs_and_calls_without_a_step(logger, history):
    counter = CompileCounterWithBackend("aot_eager")

    @torch.compile(backend=counter, fullgraph=True)
    def evaluate(epoch, x):
        logger.log(x.sum(), name="sum")
        epoch.add(x.mean(), weight=len(x))

    for index in range(12):
        with logger.epoch(index, "val") as epoch:
            evaluate(epoch, torch.full((2,), float(index)))
    assert counter.frame_count == 1
    assert history()["val/loss"] == [(index, index) for index in range(12)]
    assert history()["sum"] == [(index, 2 * index) for index in range(12)]


def test_a_mistake_is_still_named(logger):
    train = torch.compile(lambda x: logger.log(x + 1, 0), backend="aot_eager", fullgraph=True)
    with pytest.raises(ValueError, match="'loss' has 3 elements"):
        train(torch.ones(3))


Split = enum.Enum("Split", ["TRAIN"])
Pair = namedtuple("Pair", ["first", "second"])


@dataclasses.dataclass
class Output:
    loss: torch.Tensor
    missing: None = None


@pytest.mark.slow
@pytest.mark.parametrize("where", DEVICES)
def test_a_graph_with_no_backward_pass_logs_too(logger, history, where):
    @torch.compile(fullgraph=True)
    def evaluate(x):
        logger.log(x + 1)
        return x * 2

    for step in range(3):
        evaluate(torch.tensor(float(step), device=where))
    assert history() == {"loss": [(0, 1), (1, 2), (2, 3)]}


def test_a_mapping_of_odd_entries_stays_in_the_graph(logger, memory, history):
    def train(x, step, name):
        odd = {"none": None, "note": "text", "lr": [0.5], "classes": x * 2, 7: [x[0], {"a": 2}]}
        logger.log({**odd, Split.TRAIN: Pair(1, Output(x.sum())), "empty": []}, step, name=name)
        logger.log({"none": None}, step, name=name)

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(train, backend=counter, fullgraph=True)
    for step in range(4):
        compiled(torch.arange(2.0) + step, step, "compiled")
        train(torch.arange(2.0) + step, step, "eager")
    assert counter.frame_count <= 2
    written = {**history(), **memory.media}
    eager = {name[6:]: points for name, points in written.items() if name.startswith("eager/")}
    assert len(eager) == 8 and len(written) == 16
    assert eager == {name: written[f"compiled/{name}"] for name in eager}


def test_what_cannot_be_traced_breaks_the_graph_but_works(logger, history):
    @torch.compile(backend="eager")
    def train(x, other):
        logger.log({"loss": x.sum(), "other": other}, 3)

    train(torch.ones(2), pd.Series({"a": 0.5}))
    assert history() == {"loss": [(3, 2)], "other/a": [(3, 0.5)]}
    with pytest.raises(ValueError, match="'other/1' stands twice"):
        train(torch.ones(2), {1: 1, "1": 2})


def test_timers_and_media_break_the_graph_but_work(logger, memory, history):
    @torch.compile(backend="aot_eager")
    def train(x, step):
        with logger.timer("block"):
            y = x * 2
        logger.histogram("spread", y, step)
        logger.log(y.sum(), step)

    for step in range(12):
        train(torch.ones(3), step)
    assert [step for step, _ in history()["time/block"]] == list(range(12))
    assert [each.max for _, each in memory.media["spread"]] == [2] * 12


@pytest.mark.cuda
def test_reduce_overhead_is_right_or_refuses(logger, history):
    @torch.compile(mode="reduce-overhead", fullgraph=True)
    def train(x, step):
        loss = (x * 2).sum()
        logger.log(loss, step)
        return loss + 1

    try:
        for step in range(30):
            train(torch.full((4,), float(step), device="cuda"), step)
    except AsyncLogError as error:
        assert "after each replay" in str(error)
        print("reduce-overhead refuses")
    else:
        assert history()["loss"] == [(step, 8 * step) for step in range(30)]
        print("reduce-overhead is right")


def test_a_loop_that_the_compiler_gives_up_on(logger, history):
    @torch.compile(backend="aot_eager")
    def train(x):
        for step in range(12):
            torch._dynamo.graph_break()
            logger.log({f"m{step}": x.sum(), "numpy": np.float32(step), "flag": True}, step)
            logger.log(OrderedDict(ordered=x.sum()), np.int64(step), weight=np.float64(2))

    train(torch.ones(3))
    assert history()["numpy"] == [(step, step) for step in range(12)]
    assert history()["ordered"] == [(step, 3) for step in range(12)]
    assert history()["m11"] == [(11, 3)]
