"""`log` inside `torch.compile`."""

import dataclasses
import enum
import threading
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
    with pytest.raises(ValueError, match="'other/1' appears twice"):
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


def test_plain_numbers_inside_a_timer(logger, history):
    @torch.compile(backend="aot_eager")
    def train(x, step):
        with logger.timer("block"):
            logger.step = step
            logger.log({"lr": 0.5})
            logger.count("n", 2)
            epoch.add({"size": 3})
            return x * logger.step

    with logger.epoch(0) as epoch:
        assert [train(torch.ones(()), step) for step in range(3)] == [0, 1, 2]
    assert history()["lr"] == [(0, 0.5), (1, 0.5), (2, 0.5)]
    assert history()["n"] == [(0, 2), (1, 4), (2, 6)]
    assert epoch["size"] == 3


@pytest.mark.cuda
def test_reduce_overhead(logger, history):
    @torch.compile(mode="reduce-overhead", fullgraph=True)
    def train(x, step):
        loss = (x * 2).sum()
        logger.log(loss, step)
        return loss + 1

    for step in range(30):
        train(torch.full((4,), float(step), device="cuda"), step)
    assert history()["loss"] == [(step, 8 * step) for step in range(30)]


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


@pytest.mark.parametrize(
    ("where", "options"),
    [
        ("cpu", {"backend": "aot_eager"}),
        pytest.param("cpu", {"mode": "reduce-overhead"}, marks=pytest.mark.slow),
        pytest.param("cuda", {"mode": "reduce-overhead"}, marks=pytest.mark.cuda),
    ],
)
@pytest.mark.filterwarnings("ignore:.*cannot use CUDA graphs")
def test_a_fixed_step_and_a_tensor_step_never_recompile(logger, history, where, options):
    @torch.compile(fullgraph=True, dynamic=False, **options)
    def train(x, given):
        logger.log(x.sum())
        logger.log(x.sum() + 2)
        logger.log(x.sum(), given, name="given")
        logger.step += 1
        logger.log(x.sum(), logger.step + 1, name="ahead")
        return x + 1

    steps = range(0, 120, 10)
    for step in steps:
        logger.step = step
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            train(torch.full((1,), float(step), device=where), torch.tensor(2 * step))
        assert logger.step == step + 1
    assert history() == {
        "loss": [(step, step + 1) for step in steps],
        "given": [(2 * step, step) for step in steps],
        "ahead": [(step + 2, step) for step in steps],
    }


@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_the_step_is_set_and_read_in_order(logger, history, backend):
    counter = CompileCounterWithBackend(backend)
    weight = torch.ones((), requires_grad=True)

    @torch.compile(backend=counter, fullgraph=True)
    def train(step):
        before = logger.step
        logger.step = step
        logger.log(weight * before)
        logger.step = None
        logger.log(1)
        return weight * logger.step

    for step in range(10, 130, 10):
        (result := train(step)).backward()
        assert result == step + 1
    assert counter.frame_count <= 2
    assert history()["loss"][:4] == [(10, 0), (11, 1), (20, 11), (21, 1)]


def test_a_module_sets_the_step_of_the_logger_that_it_holds(logger, history):
    class Model(torch.nn.Module):
        def forward(self, x):
            self.logger.step += 10
            self.logger.log(x + 1)

    model = Model()
    model.logger = logger
    counter = CompileCounterWithBackend("aot_eager")
    model.compile(backend=counter, fullgraph=True, dynamic=False)
    for _ in range(3):
        model(torch.ones(()))
    assert history() == {"loss": [(10, 2), (20, 2), (30, 2)]} and counter.frame_count == 2


def test_a_step_that_was_never_set_is_an_int_that_a_whole_graph_may_branch_on(logger, history):
    @torch.compile(backend="eager", fullgraph=True)
    def train(x):
        if logger.step % 5 == 0:
            logger.log(x + 1)

    for step in range(12):
        logger.log(0, step, name="lr")
        train(torch.ones(()))
    assert history()["loss"] == [(0, 2), (5, 2), (10, 2)]


def test_a_branch_on_the_step_breaks_the_graph_but_works(logger, history):
    @torch.compile(backend="eager")
    def train(x):
        if logger.step % 5 == 0:
            logger.log(x + 1)

    for step in range(12):
        logger.step = step
        train(torch.ones(()))
    assert history() == {"loss": [(0, 2), (5, 2), (10, 2)]}


@pytest.mark.parametrize("bad", [-1, 1.5, True, "3"])
def test_a_step_that_compiled_code_sets_is_checked(logger, bad):
    @torch.compile(backend="aot_eager")
    def train(x):
        logger.step = bad
        return x + 1

    with pytest.raises((TypeError, ValueError), match=r"logger\.step must be"):
        train(torch.ones(1))


def test_add_outside_its_block_raises(logger, history):
    add = torch.compile(lambda epoch, x: epoch.add(x + 1), backend="aot_eager", fullgraph=True)
    epoch = logger.epoch(0)
    with pytest.raises(AsyncLogError, match=r"epoch\.add\(\) belongs inside"):
        add(epoch, torch.ones(1))
    with epoch:
        add(epoch, torch.ones(1))
    with pytest.raises(AsyncLogError, match=r"epoch\.add\(\) belongs inside"):
        add(epoch, torch.ones(1))
    assert history() == {"epoch/loss": [(0, 2)]}


def test_an_epoch_inside_compiled_code(logger, history):
    @torch.compile(backend="aot_eager")
    def evaluate(x, index):
        with logger.epoch(index, "val") as epoch:
            epoch.add(x + 1)
            torch._dynamo.graph_break()
            epoch.add(x + 3)
        return epoch["loss"]

    assert [evaluate(torch.ones(1) * index, index) for index in range(3)] == [2, 3, 4]
    assert history() == {"val/loss": [(0, 2), (1, 3), (2, 4)]}


def test_one_compiled_function_feeds_each_threads_epoch(logger, history):
    log = torch.compile(lambda x, name: logger.log(x + 1, 0, name=name), backend="aot_eager")

    def evaluate():
        with logger.epoch(0, "val"):
            log(torch.tensor(9.0), "accuracy")
            opened.set()
            logged.wait()

    opened, logged = threading.Event(), threading.Event()
    with logger.epoch(0):
        (thread := threading.Thread(target=evaluate)).start()
        opened.wait(60)
        log(torch.tensor(1.0), "loss")
        logged.set()
        thread.join()
    assert history().keys() == {"loss", "accuracy", "epoch/loss", "val/accuracy"}
