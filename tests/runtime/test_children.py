"""What DataLoader workers and other child processes log and count reaches the parent's logger."""

import io
import multiprocessing
import os
import pickle
import signal
import threading

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import DataLoader

from asynclog import AsyncLogError, AsyncLogger, AsyncLogWarning, read_jsonl
from asynclog.capture import channel
from support.ranks import loggers_in_one_process
from support.waiting import DEADLINE_S, eventually, run_script

pytestmark = [
    pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork"),
    pytest.mark.filterwarnings("ignore:.*multi-threaded, use of fork:DeprecationWarning"),
]


def start(work):
    (child := multiprocessing.get_context("fork").Process(target=work)).start()
    return child


def in_child(work):
    (child := start(work)).join(DEADLINE_S)
    assert child.exitcode == 0


@pytest.fixture
def no_thread(monkeypatch):
    """So that only the parent's own calls empty the pipe."""
    monkeypatch.setattr(channel.Channel, "receive", lambda _: None)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_data_loader_workers(method):
    source = """
        import sys, torch
        from asynclog import AsyncLogger

        class Rows(torch.utils.data.Dataset):
            def __init__(self, logger):
                self.logger = logger
            def __len__(self):
                return 100
            def __getitem__(self, index):
                self.logger.log({"row": {"index": torch.tensor(index)}})
                self.logger.count("rows")
                assert self.logger.flush()
                return index

        if __name__ == "__main__":
            logger = AsyncLogger("run.jsonl")
            logger.log(0, 0)  # still pending when the workers start
            loader = torch.utils.data.DataLoader(
                Rows(logger), num_workers=2, multiprocessing_context=sys.argv[1]
            )
            with logger.epoch(0) as epoch:
                for step, batch in enumerate(loader):
                    if step:
                        logger.log(batch, step)
            assert (epoch["row/index"], logger.total("rows")) == (49.5, 100)
            assert logger.close()
    """
    assert "asynclog" not in run_script(source, method)[1]
    curves = read_jsonl("run.jsonl")
    assert curves["loss"] == [(step, step) for step in range(100)]
    assert curves["rows"][-1][1] == 100


def test_each_kind_of_number(logger, history):
    def work():
        logger.log({"big": 2**60 + 1, "numpy": np.float32(0.5), "flag": True, "gone": None}, 3)
        logger.log(torch.tensor([1, 2], dtype=torch.bfloat16), 4, name=["a", "b"])
        logger.log(torch.ones((), requires_grad=True), 5, weight=torch.tensor(3))
        logger.log(5, 5)
        logger.count("n", torch.tensor(2), 6)
        logger.count("n", np.int64(3), 7)

    in_child(work)
    assert [step for step, _ in history().pop("n_per_second")] == [7]
    assert {name: points for name, points in history().items() if "second" not in name} == {
        "big": [(3, 2**60 + 1)],
        "numpy": [(3, 0.5)],
        "flag": [(3, 1)],
        "a": [(4, 1)],
        "b": [(4, 2)],
        "loss": [(5, 2)],
        "n": [(6, 2), (7, 5)],
    }
    assert logger.step == 0


def test_values_arrive_without_a_flush(logger, memory):
    in_child(lambda: logger.log(1))
    eventually(lambda: memory.history == {"loss": [(0, 1)]})


@pytest.mark.parametrize("read", ["flush", "close", "total", "summary", "epoch", "step"])
def test_the_parent_includes_all_that_came_before(no_thread, logger, memory, read):
    in_child(lambda: logger.log(100, name="early"))
    with logger.epoch(0) as epoch:
        in_child(lambda: (logger.log(2), logger.count("n", 3)))
        if read == "total":
            assert logger.total("n") == 3
        elif read == "summary":
            assert epoch["loss"] == 2
        elif read != "epoch":
            if read == "step":
                logger.step = 9
            assert logger.close() if read == "close" else logger.flush()
            assert (memory.history["loss"], memory.history["n"]) == ([(0, 2)], [(0, 3)])
    assert read == "close" or epoch.summary() == {"loss": 2, "n": 3}


def test_a_child_moves_none_of_the_trainings_steps(logger, history):
    model = torch.nn.Linear(1, 1)
    logger.watch(model, optimizer := torch.optim.SGD(model.parameters(), 0.1))
    for step in range(4):
        logger.count("tokens", 10)
        (loss := model(torch.ones(1)).sum()).backward()
        in_child(lambda: [(logger.log(1, name="load/loss"), logger.count("rows")) for _ in "abc"])
        eventually(lambda step=step: logger.latest.get("rows") == 3 * (step + 1))
        logger.log(loss)
        optimizer.step()
    steps = {name: [step for step, _ in points] for name, points in history().items()}
    assert steps["loss"] == steps["tokens"] == steps["grad_norm/total"] == [0, 1, 2, 3]
    assert steps["load/loss"] == steps["rows"] == [0, 1, 2]


def test_the_step_is_the_parents_of_now_unless_the_child_sets_its_own(logger, history):
    def work():
        go.wait()
        logger.log(1)
        logger.step = 20
        logger.log(2)

    logger.step, go = 3, multiprocessing.get_context("fork").Event()
    child = start(work)
    logger.step = 7
    go.set(), child.join()
    assert history() == {"loss": [(7, 1), (20, 2)]} and logger.step == 7


def test_parent_and_child_count_one_name(logger, history):
    logger.log(0, 0)
    logger.count("n", 1, 1)
    in_child(lambda: logger.count("n", 10))
    assert history()["n"] == [(1, 11)]


def test_bad_input_raises_in_the_child(logger, history):
    def work():
        for call in (
            lambda: logger.log("text"),
            lambda: logger.log(torch.ones(2)),
            lambda: logger.log(1, -1),
            lambda: logger.log(1, weight=-1),
            lambda: logger.log(1, name=""),
            lambda: logger.count("n", -1),
            lambda: logger.count("n", torch.tensor(1j)),
        ):
            with pytest.raises((TypeError, ValueError)):
                call()
        logger.log(1)

    in_child(work)
    assert history() == {"loss": [(0, 1)]}


def test_what_cannot_be_sent_is_told_and_the_numbers_beside_it_arrive(logger, history):
    def work():
        with pytest.warns(AsyncLogWarning, match="belongs to another process"):
            logger.log({"note": "text", "loss": 1})

    in_child(work)
    assert history() == {"loss": [(0, 1)]}


def test_a_name_that_only_the_parent_can_refuse(memory):
    logger = AsyncLogger(memory)
    logger.text("note", "text")
    with pytest.warns(AsyncLogWarning, match="a child process logged is left out.*'note'"):
        in_child(lambda: (logger.log(1, name="note"), logger.log(2)))
        assert not logger.close()
    assert memory.history == {"loss": [(0, 2)]}


@pytest.mark.parametrize("strict", [False, True])
def test_a_child_is_told_once_the_parents_logger_is_closed(strict):
    def work():
        go.wait()
        told = pytest.raises(AsyncLogError) if strict else pytest.warns(AsyncLogWarning)
        with told:
            logger.count("n")

    logger, go = AsyncLogger(None, strict=strict), multiprocessing.get_context("fork").Event()
    children = [start(work), start(work)]
    logger.close(), go.set()
    assert [(child.join(), child.exitcode)[1] for child in children] == [0, 0]


def test_large_calls_of_many_children_and_one_that_is_killed_in_a_call(memory):
    row = {f"metric/{index}": 1 for index in range(3000)}

    def die():
        write = os.write
        os.write = lambda *arguments: (write(*arguments), os.kill(os.getpid(), signal.SIGKILL))
        logger.log(row)

    with AsyncLogger(memory, reduce={"*": "sum"}) as logger:
        children = [start(die), *(start(lambda: [logger.log(row) for _ in range(5)]) for _ in "ab")]
        assert [(each.join(), each.exitcode)[1] for each in children] == [-signal.SIGKILL, 0, 0]
    assert memory.history == {name: [(0, 10)] for name in row}


def test_a_grandchild(logger, history):
    in_child(lambda: in_child(lambda: logger.log(1)))
    assert history() == {"loss": [(0, 1)]}


def test_it_costs_nothing_until_a_fork_and_leaves_nothing_behind():
    def traces():
        names = [thread.name for thread in threading.enumerate()]
        return names.count("asynclog-children"), psutil.Process().num_fds()

    threads, descriptors = traces()
    with AsyncLogger(None, catch_sigterm=False) as logger:
        logger.log(1), pickle.dumps(logger)
        assert traces() == (threads, descriptors)
        for _ in range(2):
            start(int).join()
            assert traces()[0] == threads + 1
    assert traces()[0] == threads and traces()[1] <= descriptors


def test_a_saved_model_is_the_same_whether_or_not_there_are_children(logger):
    def saved():
        torch.save({"logger": logger}, file := io.BytesIO())
        return pickle.dumps(logger), len(file.getvalue())

    before = saved()
    in_child(int)
    assert saved() == before


def test_each_ranks_workers_count(memory):
    def load(logger):
        def collate(rows):
            logger.count("rows", len(rows))

        options = {"num_workers": 1, "multiprocessing_context": "fork", "collate_fn": collate}
        for step, _ in enumerate(DataLoader(range(20), 2, **options)):
            logger.log(1, step)

    with loggers_in_one_process(2, memory) as (loggers, on_each):
        for logger in loggers:
            load(logger)
        assert on_each(lambda logger: logger.total("rows")) == [40, 40]
    assert memory.history["rows"][-1][1] == 40
    assert memory.history["loss"] == [(step, 1) for step in range(10)]
