"""Scripts for wandb leave the same run when `logger.log` takes the place of `run.log` calls."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
import wandb
from torch import nn

from asynclog import AsyncLogger
from support.comparing import assert_same
from support.wandb import online

pytestmark = pytest.mark.slow


def item(value):
    return value.item() if torch.is_tensor(value) else value


def outcome(script, before, *, ours):
    def stock_log(values, step=None):
        wandb.log({key: item(value) for key, value in values.items()}, step=step)

    with online() as backend, wandb.init(config={"lr": 0.1}) as run:
        before(run)
        with AsyncLogger(run) if ours else nullcontext() as logger:
            script(run, logger.log if ours else stock_log)
    return backend


def the_same(script, before=lambda run: None):
    """What the site shows. The logger adds `global_step`, as the axis of metrics that have none."""
    stock, ours = (outcome(script, before, ours=ours) for ours in (False, True))
    shown = ours.shown()
    del shown["charts"]["global_step"], shown["summary"]["global_step"]
    assert_same(shown, stock.shown())
    for name in shown["charts"]:
        theirs = stock.definition(name)
        assert ours.definition(name) == theirs | {"axis": theirs["axis"] or "global_step"}, name
    return shown


def training(steps, watch=None, device="cpu"):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 1)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    if watch:
        watch(model)
    for step in steps:
        loss = model(torch.randn(8, 4).to(device)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield step, loss


def picture(shade):
    return wandb.Image(np.full((4, 4, 3), shade, np.uint8), caption=f"shade {shade}")


def test_the_tutorial(device):
    def script(run, log):
        run.config.update({"layers": [4, 4]})
        run.define_metric("val/*", summary="min")
        run.define_metric("accuracy", summary="max")
        table = wandb.Table(columns=["step", "guess"])

        def watch(model):
            run.watch(model, log="all", log_freq=1)

        for step, loss in training(range(6), watch, device):
            log({"loss": loss, "accuracy": step % 4 / 4}, step)
            if step % 2:
                table.add_data(step, "cat")
                log({"val/loss": abs(step - 3), "samples": [picture(step), picture(9)]}, step)
            log({"spread": wandb.Histogram([0, step + 1], num_bins=2)}, step)
            run.log({"own": step, "sample": picture(0), "deep": {"er": 1}}, step, commit=True)
        log({"guesses": table}, 6)
        table.add_data(-1, "too late")
        run.summary["best"] = 0.75

    shown = the_same(script)
    assert [step for step, _ in shown["charts"]["gradients/0.weight"]] == list(range(6))
    assert shown["summary"]["val/loss"] == {"min": 0}
    assert len(shown["files"]) == 13


def define(run):
    run.define_metric("tokens")
    run.define_metric("ppl", step_metric="tokens", summary="min")
    run.define_metric("val/*", step_metric="epoch", summary="max")
    run.define_metric("loss", summary="mean")


@pytest.mark.parametrize("when", ["before the logger", "before logging", "after logging"])
def test_the_users_axes_and_summaries(when):
    def script(run, log):
        if when == "after logging":
            log({"ppl": 9, "tokens": 0, "loss": 2.0, "val/f1": 0, "epoch": 0}, 0)
            run.summary.get("ppl")  # which waits for that row
        if when != "before the logger":
            define(run)
        for step in range(1, 5):
            values = {"loss": 2.0, "ppl": abs(step - 2), "tokens": 100 * step}
            log(values | ({"val/f1": 1 / step, "epoch": step // 2} if step % 2 else {}), step)

    shown = the_same(script, define if when == "before the logger" else lambda run: None)
    assert shown["charts"]["ppl"][-2:] == [(300, 1), (400, 2)]
    assert shown["charts"]["val/f1"][-1] == (1, 1 / 3)
    assert shown["summary"]["ppl"] == {"min": 0}


def test_a_script_without_steps():
    def script(run, log):
        for _, loss in training(range(4), lambda model: run.watch(model, log_freq=1)):
            run.log({"lr": 0.1}, commit=False)
            log({"loss": loss})

    assert the_same(script)["charts"]["lr"] == [(step, 0.1) for step in range(4)]


def test_the_summary_is_read_and_written():
    def script(run, log):
        for step in range(4):
            log({"acc": step, "loss": -step, "later": step, "gone": step}, step)
        run.log({}, commit=True)
        run.summary["acc"] = 99
        run.summary.update({"later": -1})
        del run.summary["gone"]
        run.summary["seen"] = run.summary["loss"]
        log({"later": 4}, 4)

    assert the_same(script)["summary"] == {"acc": 99, "loss": -3, "seen": -3, "later": 4}


def test_the_users_rows_are_put_together_as_by_wandb():
    def script(run, log):
        for step in range(10):
            log({"loss": step}, step)
        for value in range(3):
            run.log({"own": value, f"part {value}": value}, step=10)
        run.log({"own": 3}, step=30, commit=False)
        run.log({"own": 4, "joins": 1})
        run.log({"next": 1})
        run.log({"own": 5}, step=40, commit=True)
        run.log({"left open": 1}, step=50, commit=False)

    assert the_same(script)["charts"]["own"] == [(10, 2), (30, 4), (40, 5)]


def test_the_users_calls_without_a_step_or_at_the_runs_step():
    def script(run, log):
        for step in (0, 100, 200):
            log({"loss": step}, step)
            run.log({"at run.step": step}, step=run.step)
            if step:
                run.log({"val": step})
        run.log({"test": run.step})

    charts = the_same(script)["charts"]
    assert (charts["val"], charts["test"]) == ([(100, 100), (200, 200)], [(201, 201)])


def test_a_row_that_is_open_when_the_logger_is_made():
    def script(run, log):
        run.log({"val": 2}, step=10, commit=True)
        log({"loss": 1}, 50)

    shown = the_same(script, lambda run: run.log({"val": 1}, step=5))
    assert shown["charts"]["val"] == [(5, 1), (10, 2)]


def test_the_summary_has_what_came_last_whichever_way_it_came():
    def script(run, log):
        log({"acc": 1, "both": 1, "spread": wandb.Histogram([1, 2])}, 0)
        run.log({}, commit=True)
        run.summary.update({"both": 2, "spread": "mine"})
        run.log({"acc": 3, "both": 3}, step=1)

    assert the_same(script)["summary"] == {"acc": 3, "both": 3, "spread": "mine"}
