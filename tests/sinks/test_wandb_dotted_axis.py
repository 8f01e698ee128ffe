"""wandb's service takes the dots in an axis's name for nesting, when it fills in that axis."""

import pytest

from asynclog import AsyncLogger
from asynclog.sinks import Wandb
from support import wandb

pytestmark = pytest.mark.slow
CURVE = [(10, 0), (20, 1), (30, 2)]


def train(logger, axis):
    for step in range(3):
        logger.step = step
        logger.log({"loss": step, "train.lr": step})
        logger.count(axis, 10)


@pytest.mark.parametrize("native_step", [False, True])
@pytest.mark.parametrize("axis", ["train.tokens", "a.b/c.d"])
def test_each_row_has_one_total(axis, native_step):
    with wandb.online() as site, wandb.wandb.init() as run:
        with AsyncLogger(Wandb(run, native_step=native_step), axis=axis) as logger:
            train(logger, axis)
            logger.text("note", "hello")
        run.finish()
    charts = site.charts()
    assert charts["loss"] == charts["train.lr"] == CURVE and charts["note"][0][0] == 30
    assert {total for _, total in charts[axis]} == {10, 20, 30}
    assert axis.partition(".")[0] not in site.summary


@pytest.mark.parametrize("axis", ["tokens", "train.tokens"])
def test_beside_the_users_rows_and_definitions(axis):
    with wandb.online() as site, wandb.wandb.init() as run:
        with AsyncLogger(run, axis=axis) as logger:
            run.define_metric("loss", summary="max")
            run.log({"loss": -1})  # which puts it on the step at first
            train(logger, axis)
            run.log({"loss": -2})
        run.finish()
    assert site.charts()["loss"][1:] == [*CURVE, (30, -2)]
    assert site.summary["loss"] == {"max": 2} and "train" not in site.summary
