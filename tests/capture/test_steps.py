"""Which step a value gets, and how the values of a step or a window make one point."""

import time

import pytest

from asynclog import AsyncLogger, AsyncLogWarning
from asynclog.delivery import windows
from asynclog.sinks import Memory
from support.waiting import eventually


def test_micro_batches_make_one_point():
    rows = []
    reduce = {"*": "max", "tokens": "sum", "l[or]*": "last", "loss": "mean"}
    with AsyncLogger(lambda *row: rows.append(row), reduce=reduce) as logger:
        for step in range(2):
            for value in (1, 4, 1):
                logger.log({"loss": value, "tokens": value, "lr": value, "norm": value}, step)
    assert rows == [(step, {"loss": 2, "tokens": 6, "lr": 1, "norm": 4}) for step in range(2)]


def test_without_a_step_a_repeated_name_moves_on(logger, history):
    assert logger.step == 0
    for value in range(2):
        logger.log(value, name="a")
        logger.log(value, name="b")
    logger.log(7, 10, name="a")
    logger.log(8, name="b")
    logger.log(9, name="b")
    assert logger.step == 11
    logger.log(5, 3, name="late")
    assert logger.step == 10
    assert history() == {
        "a": [(0, 0), (1, 1), (10, 7)],
        "b": [(0, 0), (1, 1), (10, 8), (11, 9)],
        "late": [(3, 5)],
    }


def test_a_late_evaluation_is_kept_and_does_not_split_a_step(logger, history):
    logger.log(1.0, 50)
    logger.log(0.9, 20, name="accuracy")
    logger.log(3.0, 50)
    assert history() == {"loss": [(50, 2.0)], "accuracy": [(20, 0.9)]}


def test_going_backwards_is_written_with_one_warning(logger, history):
    with pytest.warns(AsyncLogWarning, match="'loss' went back from step 5 to step 2") as caught:
        for step in (5, 2, 1):
            logger.log(step, step)
            points = history()["loss"]
    assert len(caught) == 1
    assert points == [(5, 5), (2, 2), (1, 1)]


def test_the_newest_step_comes_out_by_itself_and_is_corrected(monkeypatch):
    monkeypatch.setattr(windows, "HOLD_S", 0.1)
    rows = []
    with AsyncLogger(lambda *row: rows.append(row)) as logger:
        logger.log(1.0, 0)
        eventually(lambda: rows)
        logger.log(3.0, 0)
        eventually(lambda: len(rows) == 2)
    assert rows == [(0, {"loss": 1.0}), (0, {"loss": 2.0})]


def test_a_wake_up_in_the_middle_of_a_step_does_not_split_it(monkeypatch):
    monkeypatch.setattr(windows, "HOLD_S", 1e9)
    rows = []
    with AsyncLogger(lambda *row: rows.append(row)) as logger:
        logger.log(0.0, 0)
        logger.log(1.0, 1)
        eventually(lambda: rows)
        logger.log(3.0, 1)
    assert rows == [(0, {"loss": 0.0}), (1, {"loss": 2.0})]


def test_every_reduces_over_windows_and_can_be_set_per_sink(memory):
    dense = Memory(every=1)
    with AsyncLogger(memory, dense, every=3) as logger:
        for step in range(0, 70, 10):
            logger.log(step, step)
            if step == 30:
                logger.log(1, step, name="rare")
    assert memory.history == {"loss": [(20, 10), (50, 40), (60, 60)], "rare": [(30, 1)]}
    assert len(dense.history["loss"]) == 7


def test_wall_time_is_that_of_the_call(fake_device):
    class Times:
        def write(self, batch):
            self.seen = [row.time for row in batch.rows()]

    with AsyncLogger(sink := Times()) as logger:
        before = time.time()
        logger.log(1, 0)
        after = time.time()
    assert before <= sink.seen[0] <= after


def test_resume_step_is_the_current_step(memory):
    memory.history["loss"] = [(99, 0), (100, 0), (150, 0)]
    with AsyncLogger(memory, resume_step=100) as logger:
        assert logger.step == 100
        logger.log(1)
        logger.log(2)
    assert memory.history["loss"] == [(99, 0), (100, 1), (101, 2)]
