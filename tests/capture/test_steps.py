"""Which step a value gets, and how the values of a step or a window make one point."""

import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from asynclog import AsyncLogger, AsyncLogWarning
from asynclog.points import windows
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


def steps_of(points):
    return [step for step, _ in points]


def test_a_fixed_step_is_that_of_all_that_is_given_none(logger, memory, history):
    for step in (10, 20):
        with logger.epoch(0) as epoch:
            for _ in epoch.track([0], quiet=True):
                logger.step = step
                logger.log(1.0)
                logger.log({"loss": 3.0, "note": "text"})
                logger.histogram("spread", torch.ones(2))
                with logger.timer("after"):
                    pass
    curves = history()
    assert curves["loss"] == curves["epoch/loss"] == [(10, 2.0), (20, 2.0)]
    assert {"time/after", "time/data_wait"} < curves.keys() and len(memory.media) == 2
    for points in (*curves.values(), *memory.media.values()):
        assert steps_of(points) == [10, 20]


def test_a_hook_logs_at_the_fixed_step(logger, history):
    layer = torch.nn.Identity()
    layer.register_forward_hook(lambda _, __, output: logger.log(output, name="output"))
    for step in (5, 10):
        logger.step = step
        logger.log(layer(torch.tensor(step)) + layer(torch.tensor(step + 2)))
    assert history() == {"output": [(5, 6), (10, 11)], "loss": [(5, 12), (10, 22)]}


def test_a_given_step_leaves_the_fixed_one_alone(logger, history):
    logger.step = 5
    for given in (2, 900):
        with logger.timer("block"):
            logger.log(1, given, name="other")
        logger.log(given)
        assert logger.step == 5
    assert history()["loss"] == [(5, 451)]
    assert history()["other"] == [(2, 1), (900, 1)]
    assert steps_of(history()["time/block"]) == [5]


def test_a_lower_step_is_a_restart_and_none_counts_on_from_the_highest(logger, memory, history):
    with pytest.warns(AsyncLogWarning, match="'loss' went back from step 8 to step 3"):
        for step in (8, 3, None, None):
            logger.step = step
            logger.log(1)
            logger.text("note", "text")
        assert steps_of(history()["loss"]) == steps_of(memory.media["note"]) == [8, 3, 9, 10]


def test_counting_starts_at_a_step_that_was_only_set(logger, history):
    logger.step = 100
    logger.step = None
    logger.log(1)
    logger.log(2)
    assert history() == {"loss": [(100, 1), (101, 2)]}


@pytest.mark.parametrize("bad", [-1, 2**63, 1.5, True, "3", torch.ones(2)])
def test_a_fixed_step_is_checked(logger, bad):
    logger.step = torch.tensor(4)
    with pytest.raises((TypeError, ValueError), match=r"logger\.step must be"):
        logger.step = bad
    assert logger.step == 4 and type(logger.step) is int


@pytest.mark.parametrize("length", [1, 2, 4])
@pytest.mark.parametrize("first_epoch", [0, 1])
@pytest.mark.parametrize("resume_step", [None, 100])
def test_a_counted_name_goes_on_beside_one_that_has_epochs_for_steps(
    memory, length, first_epoch, resume_step
):
    epochs, first = range(first_epoch, first_epoch + 3), resume_step or 0
    with AsyncLogger(memory, resume_step=resume_step) as logger:
        for epoch in epochs:
            for index in range(length):
                logger.log(index)
                logger.log(index, name="lr")
            logger.log(0.5, epoch, name="val")
    expected = [(first + index, index % length) for index in range(3 * length)]
    assert memory.history["loss"] == memory.history["lr"] == expected
    assert steps_of(memory.history["val"]) == list(epochs)


def test_media_timers_and_summaries_never_go_back(logger, memory, history):
    for index in range(3):
        with logger.epoch(index) as epoch:
            for _ in epoch.track(range(4), quiet=True):
                with logger.timer("block"):
                    pass
                if index:
                    logger.log(0.5, 0, name="late")
                logger.log(1.0)
                logger.text("note", "text")
            if index:
                logger.log(0.5, index, name="val")
                logger.text("note", "text")
                logger.log({"note": "text"})
    curves = history()
    assert steps_of(curves["loss"]) == steps_of(curves["time/block"]) == list(range(12))
    assert steps_of(curves["time/data_wait"]) == list(range(12))
    assert steps_of(curves["epoch/loss"]) == [3, 7, 11]
    assert steps_of(memory.media["note"]) == sorted([*range(12), 7, 7, 11, 11])


def test_a_name_without_a_step_keeps_to_the_given_ones_beside_it(logger, history):
    for epoch in range(3):
        for _ in range(4):
            logger.log(1.0)
        logger.log(0.5, epoch, name="accuracy")
        logger.log(0.5, name="f1")
    assert steps_of(history()["f1"]) == [0, 1, 2]


def test_a_late_step_does_not_take_a_resumed_run_back_to_its_start(memory):
    with AsyncLogger(memory, resume_step=100) as logger:
        for index in range(2):
            with logger.epoch(index):
                for _ in range(5):
                    logger.log(1.0)
                logger.log(0.5, index, name="val")
    assert steps_of(memory.history["epoch/loss"]) == [104, 109]


def test_no_threads_name_goes_back(logger, history):
    together = threading.Barrier(3)

    def run(name):
        for index in range(100):
            together.wait(60)
            logger.log(index, index // 10 if name == "given" else None, name=name)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(run, ["a", "given", "b"]))
    for name in "ab":
        steps, values = zip(*history()[name], strict=True)
        assert list(steps) == sorted(set(steps)) and values == tuple(range(100))


def test_counting_does_no_work_for_other_names(logger):
    """By the memory that it takes, which unlike time is the same on a busy machine."""
    for start in range(0, 18_000, 6_000):
        logger.log(dict.fromkeys(map(str, range(start, start + 6_000)), 1))
    logger.log(1, name="first")
    logger.flush()
    tracemalloc.start()
    logger.log(1, name="second")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 100_000
