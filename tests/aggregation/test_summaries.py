"""Epochs, their summaries, and the newest values."""

import pytest

from asynclog import AsyncLogError, AsyncLogger, AsyncLogWarning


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
    with pytest.warns(AsyncLogWarning, match="'val/f1' is written as 'val/f1_epoch'") as caught:
        with logger.epoch(0, "val") as epoch:
            epoch.add({"val/accuracy": 1, "f1": 2, "val/f1": 3})
            logger.log(4, 0, name="val/loss")
        logger.flush()
    assert len(caught) == 1
    assert epoch["accuracy"] == epoch["val/accuracy"] == 1
    assert history() == {
        "val/accuracy": [(0, 1)],
        "val/f1": [(0, 2)],
        "val/f1_epoch": [(0, 3)],
        "val/loss": [(0, 4)],
        "val/loss_epoch": [(0, 4)],
    }


def test_a_summary_beside_its_own_curve_is_no_cause_for_a_warning(logger, history):
    for step in range(2):
        with logger.epoch(step, "train"):
            logger.log(step, step, name="train/loss")
    assert history() == {"train/loss": [(0, 0), (1, 1)], "train/loss_epoch": [(0, 0), (1, 1)]}


def test_summaries_whose_names_are_taken_warn_once(logger, history):
    with pytest.warns(AsyncLogWarning, match="'0' is written as 'val/0_epoch'") as caught:
        logger.log(dict.fromkeys(map(str, range(100)), 1), 0, name="val")
        with logger.epoch(0, "val") as epoch:
            epoch.add(dict.fromkeys(map(str, range(100)), 2))
        assert history()["val/99_epoch"] == [(0, 2)]
    assert len(caught) == 1


def test_logging_under_the_name_of_a_summary_warns(logger, history):
    with logger.epoch(0, "val") as epoch:
        epoch.add(1)
    logger.flush()
    with pytest.warns(AsyncLogWarning, match="'val/loss' was an epoch summary"):
        logger.log(2, 1, name="val/loss")
        logger.flush()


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
