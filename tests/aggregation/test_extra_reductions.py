"""Several rules for one name. The model tests have the arithmetic."""

import math

import pytest

from asynclog import AsyncLogger, AsyncLogWarning
from support.ranks import loggers_in_one_process
from support.tensorboard import scalars

ALL = {"loss": ("mean", "max", "max_rank")}


def test_a_spike_outlives_its_window(memory):
    with AsyncLogger(memory, every=50, reduce={"loss": ["mean", "max"]}) as logger:
        for step in range(50):
            logger.log(100.0 if step == 7 else 1.0, step)
    assert memory.history == {"loss": [(49, 2.98)], "loss_max": [(49, 100)]}
    assert logger.latest == {"loss": 1}


@pytest.mark.parametrize("spike", [100.0, math.inf, math.nan])
def test_the_rank_that_had_the_spike_is_named(memory, spike):
    with loggers_in_one_process(3, memory, reduce=ALL, on_nonfinite="ignore") as (loggers, _):
        for rank, logger in enumerate(loggers):
            logger.log(spike if rank == 1 else 1.0, 0)
            logger.log(-math.inf, 1)
    assert memory.history["loss_max"][0] == (0, pytest.approx(spike, nan_ok=True))
    assert memory.history["loss_max_rank"] == [(0, 1), (1, 0)]


def test_a_slow_rank_shows_in_its_timer(memory, fake_device):
    fake_device.resume()
    with loggers_in_one_process(3, memory, reduce={"time/*": ALL["loss"]}) as (loggers, _):
        for logger, ms in zip(loggers, [10, 10, 40], strict=True):
            with logger.timer("step", 0):
                fake_device.work(ms)
    expected = {"time/step": 20, "time/step_max": 40, "time/step_max_rank": 2}
    assert memory.history == {name: [(0, value)] for name, value in expected.items()}


def test_a_nan_is_reported_once_under_the_users_name(memory):
    cases = []
    with AsyncLogger(memory, reduce=ALL, on_nonfinite=lambda *case: cases.append(case)) as logger:
        logger.log(math.inf, 3)
    assert cases == [("loss", 3, math.inf)]


def test_a_summary_stands_beside_each_curve_that_it_sums_up(memory):
    with AsyncLogger(memory, reduce={"*": ("mean", "max")}) as logger, logger.epoch(0, "train"):
        logger.log({"train/loss": 1}, 0)
        logger.log({"train/loss": 3}, 1)
    assert memory.history["train/loss_max"] == [(0, 1), (1, 3)]
    assert memory.history["train/loss_max_epoch"] == [(1, 3)]


@pytest.mark.parametrize("users_first_step", [0, 2])
def test_the_users_values_keep_their_name(users_first_step):
    with (
        pytest.warns(AsyncLogWarning, match="is now written as 'loss_max_measured'") as caught,
        AsyncLogger("run", reduce={"loss": ("mean", "max")}) as logger,
    ):
        for step in range(4):
            logger.log(step, step)
            if step >= users_first_step:
                logger.log({"loss_max": 7}, step)
            logger.flush()
    curves, before = scalars("run"), [(step, step) for step in range(users_first_step)]
    assert len(caught) == 1
    assert curves["loss_max"] == before + [(step, 7) for step in range(users_first_step, 4)]
    assert before + curves["loss_max_measured"] == curves["loss"]


@pytest.mark.parametrize(
    "rules", [(), ("mean", "mean"), ("mean", "p99"), {"max"}, [["max"]], "rate"]
)
def test_bad_rules(rules):
    with pytest.raises(ValueError, match=r"reduce\['loss'\] is"):
        AsyncLogger(None, reduce={"loss": rules})
