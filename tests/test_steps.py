"""Steps, windows and epochs."""

import time

import pytest

from asynclog import AsyncLogError, AsyncLogger, AsyncLogWarning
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


def test_latest(logger, history):
    assert logger.latest == {}
    with logger.epoch(0) as epoch:
        logger.log({"a": 1, "b": 2}, 0)
        logger.log({"a": 3}, 1)
        epoch.add({"a": 100})
    history()
    assert logger.latest == {"a": 3, "b": 2}


def test_summaries_and_where_they_stand(logger, history):
    with logger.epoch(3, "val") as no_step_yet:
        no_step_yet.add(1.0)
    with logger.epoch(0) as outer:
        logger.log(2.0, 10)
        assert outer["loss"] == 2.0
        with logger.epoch(0, "test", step=7) as inner:
            inner.add(50.0)
            logger.log(9.0, 10, name="inner")
        logger.log(4.0, 11)
    assert outer.summary() == {"loss": 3.0}
    assert history() == {
        "val/loss": [(3, 1.0)],
        "loss": [(10, 2.0), (11, 4.0)],
        "inner": [(10, 9.0)],
        "test/loss": [(7, 50.0)],
        "test/inner": [(7, 9.0)],
        "epoch/loss": [(11, 3.0)],
    }


def test_summary_names_never_collide(logger, history):
    with logger.epoch(0, "val") as epoch:
        epoch.add({"val/accuracy": 1, "f1": 2, "val/f1": 3})
        logger.log(4, 0, name="val/loss")
    assert epoch["accuracy"] == epoch["val/accuracy"] == 1
    assert history() == {
        "val/accuracy": [(0, 1)],
        "val/f1": [(0, 2)],
        "val/f1_epoch": [(0, 3)],
        "val/loss": [(0, 4)],
        "val/loss_epoch": [(0, 4)],
    }


def test_two_summaries_are_never_averaged():
    rows = []
    logger = AsyncLogger(lambda *row: rows.append(row), every=10)
    with pytest.warns(AsyncLogWarning, match="two summaries"), logger:
        for value in (1, 3):
            with logger.epoch(0, "val") as epoch:
                epoch.add(value)
    assert rows == [(0, {"val/loss": 1}), (0, {"val/loss": 3})]


def test_one_name_under_two_epoch_names_points_to_add(logger):
    with pytest.warns(AsyncLogWarning, match=r"'train' and 'val'.*epoch\.add") as caught:
        for step, name in enumerate(["train", "val"] * 2):
            with logger.epoch(step, name):
                logger.log(1, step)
        logger.flush()
    assert len(caught) == 1


def test_an_exception_writes_no_summary(logger, history):
    with pytest.raises(ZeroDivisionError), logger.epoch(0):
        logger.log(1, 0)
        raise ZeroDivisionError
    assert history() == {"loss": [(0, 1)]}


def test_misusing_an_epoch(logger):
    epoch = logger.epoch(0)
    with pytest.raises(AsyncLogError, match="inside the"):
        epoch.summary()
    with epoch:
        epoch.add(1)
    with pytest.raises(AsyncLogError, match="inside the"):
        epoch.add(1)
    with pytest.raises(AsyncLogError, match="entered once"), epoch:
        pass
    with pytest.raises(KeyError, match=r"no 'accuracy'; it has \['loss'\]"):
        epoch["accuracy"]


def test_a_closed_logger_refuses_values_and_keeps_its_summaries(logger):
    with logger.epoch(0) as epoch:
        logger.log(1, 0)
    assert logger.close() and logger.close() and logger.flush()
    with pytest.raises(AsyncLogError, match="closed"):
        logger.log(1, 1)
    assert epoch["loss"] == 1


def test_resume_step_is_the_current_step(memory):
    memory.history["loss"] = [(99, 0), (100, 0), (150, 0)]
    with AsyncLogger(memory, resume_step=100) as logger:
        assert logger.step == 100
        logger.log(1)
        logger.log(2)
    assert memory.history["loss"] == [(99, 0), (100, 1), (101, 2)]
