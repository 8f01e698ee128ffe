"""Epochs, their summaries, and the newest values."""

import pytest
import torch

from asynclog import AsyncLogError, AsyncLogger, AsyncLogWarning
from asynclog.limits import MAX_NAMES
from support.destinations import InDirectory, InJsonl, InMemory, InMLflow, InWandb
from support.faults import hung, spilled_files


def test_latest(logger, history):
    assert logger.latest == {}
    with logger.epoch(0) as epoch:
        logger.log({"a": 1, "b": 2}, 0)
        logger.log({"a": 3}, 1)
        epoch.add({"a": 100})
    history()
    assert logger.latest == {"a": 3, "b": 2, "epoch/a": pytest.approx(104 / 3), "epoch/b": 2}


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


def summarize(logger, values, step, name="train"):
    with logger.epoch(step, name, step=step) as epoch:
        epoch.add(values)
    return epoch


@pytest.mark.parametrize("destination", [InMemory, InJsonl, InDirectory, InWandb, InMLflow])
def test_a_summary_is_kept_when_log_takes_its_name(destination, request):
    destination = destination(request)
    logger = AsyncLogger(destination.make(destination.sink_class))
    with pytest.warns(AsyncLogWarning, match="'train/loss' was an epoch summary") as caught, logger:
        for step in range(2):
            summarize(logger, {"loss": 10 + step, "other": 0}, step).summary()
        logger.log(2, 1, name="train/loss")
        summarize(logger, 12, 2)
    assert len([each for each in caught if each.category is AsyncLogWarning]) == 1
    curves = destination.curves()
    assert curves["train/loss_epoch"] == [(0, 10), (1, 11), (2, 12)]
    assert (1, 2) in curves["train/loss"]
    assert curves["train/other"] == [(0, 0), (1, 0)]


@pytest.mark.parametrize("log_first", [False, True])
@pytest.mark.parametrize("flushed", [False, True])
def test_a_summary_and_a_point_of_one_name_in_any_order(logger, history, log_first, flushed):
    calls = [lambda: summarize(logger, 1, 0), lambda: logger.log(2, 0, name="train/loss")]
    with pytest.warns(AsyncLogWarning, match="'train/loss_epoch'"):
        for call in calls[::-1] if log_first else calls:
            call()
            if flushed:
                logger.flush()
        assert history() == {"train/loss": [(0, 2)], "train/loss_epoch": [(0, 1)]}


def test_a_summary_that_moves_keeps_clear_of_others_and_can_move_again(logger, history):
    with pytest.warns(AsyncLogWarning, match="_epoch_epoch"):
        summarize(logger, {"a": 1, "a_epoch": 2}, 0)
        for name in ("train/a", "train/a_epoch_epoch"):
            logger.flush()
            logger.log(0, 0, name=name)
        summarize(logger, {"a": 3, "a_epoch": 4}, 1)
        assert history() == {
            "train/a": [(0, 0)],
            "train/a_epoch": [(0, 2), (1, 4)],
            "train/a_epoch_epoch": [(0, 0)],
            "train/a_epoch_epoch_epoch": [(0, 1), (1, 3)],
        }


MEDIA = {
    "histogram": lambda logger: logger.histogram("train/loss", [1.0], 0),
    "image": lambda logger: logger.image("train/loss", [[1.0]], 0),
    "text": lambda logger: logger.log({"train/loss": "high"}, 0),
}


@pytest.mark.parametrize("kind", MEDIA)
def test_media_are_renamed_for_a_summary_that_is_written(logger, memory, history, kind):
    summarize(logger, 1, 0)
    logger.flush()
    with pytest.warns(AsyncLogWarning, match=f"media go to 'train/loss/{kind}'"):
        MEDIA[kind](logger)
        MEDIA[kind](logger)
        summarize(logger, 2, 1)
        assert history() == {"train/loss": [(0, 1), (1, 2)]}
    assert {name: len(each) for name, each in memory.media.items()} == {f"train/loss/{kind}": 2}


@pytest.mark.parametrize("kind", MEDIA)
@pytest.mark.parametrize("media_first", [False, True])
def test_a_summary_is_renamed_for_media(fake_device, logger, memory, history, kind, media_first):
    logger.log(torch.zeros(()), 0, name="holds up the rest")
    calls = [lambda: summarize(logger, 1, 0), lambda: MEDIA[kind](logger)]
    with pytest.warns(AsyncLogWarning, match="written as 'train/loss_epoch'"):
        for call in calls[::-1] if media_first else calls:
            call()
        fake_device.resume()
        assert history()["train/loss_epoch"] == [(0, 1)]
    assert list(memory.media) == ["train/loss"]


def test_summaries_use_up_no_names_and_never_run_out_of_them(memory):
    halves = [{f"{half}{index}": index for index in range(10_000)} for half in "ab"]
    with AsyncLogger(memory) as logger:
        for name in "cdefg":
            with logger.epoch(0, name) as epoch:
                epoch.add(halves[0])
                if name != "c":
                    epoch.add(halves[1])
            assert logger.flush()
        logger.log(1, 0, name="new")
        logger.log(5, 0, name="b7")
    assert len(memory.history) == 90_002 > MAX_NAMES
    assert memory.history["c/a7"] == memory.history["g/b7"] == [(0, 7)]
    assert memory.history["b7"] == [(0, 5)]


@pytest.mark.filterwarnings("ignore::asynclog.AsyncLogWarning")
def test_summaries_come_back_from_the_disk():
    with AsyncLogger(sink := hung(), backlog_bytes=10_000) as logger:
        for step in range(30):
            logger.log(step, step)
            summarize(logger, step, step).summary()
        assert spilled_files()
        sink.recover()
        assert logger.flush()
        logger.log(1, 30, name="new")
    curve = [(step, step) for step in range(30)]
    assert sink.history == {"loss": curve, "train/loss": curve, "new": [(30, 1)]}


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
