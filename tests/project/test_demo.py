"""The demo's losses, read back from each real destination, are what `.item()` gives."""

import runpy
from pathlib import Path

import pytest
import torch

from asynclog import AsyncLogger
from support import tensorboard
from support.ranks import LOOPBACK
from support.waiting import ROOT, run_python
from support.wandb import Backend, curve, rows

DEMO = ROOT / "examples" / "digits.py"
LOSS = "Train/loss"
train = runpy.run_path(DEMO)["train"]


def items(*targets):
    losses = []
    with AsyncLogger(*targets) as logger:
        train(logger, 2, lambda loss: losses.append(loss.item()))
    assert len(losses) > 90 and losses[-1] < losses[0] / 2
    return list(enumerate(losses))


@pytest.mark.slow
def test_the_demo_in_both_dashboards():
    out, err = run_python(DEMO, "--epochs", 2, "--out", "out")
    assert "AsyncLogWarning" not in err
    expected = items(None)
    assert curve(rows("out"), LOSS) == expected
    for fast in (True, False):
        with tensorboard.serve("out/tensorboard", fast) as server:
            assert server.shows({LOSS: expected})
            assert [step for step, _ in server.scalars()["Val/accuracy"]] == [46, 93]
            assert len(server.scalars()["grad_norm/total"]) == len(expected)
    tags = tensorboard.accumulate("out/tensorboard").Tags()
    assert min(tags["scalars"] + tags["images"] + tags["tensors"]) == LOSS  # the first card
    *_, open_tensorboard, open_wandb = out.splitlines()
    assert "tensorboard --logdir out/tensorboard --samples_per_plugin " in open_tensorboard
    assert Path(open_wandb.partition("wandb leet ")[2]).is_dir()


@pytest.mark.slow
def test_wandb_in_online_mode():
    with Backend() as backend:
        run_python(DEMO, "--epochs", 2, **backend.environment())
        assert curve(backend.rows(), LOSS) == items(None)


@pytest.mark.cuda
@pytest.mark.parametrize("kernel", ["1", "0"])
def test_training_under_sync_debug_mode(run, tmp_path, monkeypatch, kernel):
    monkeypatch.setenv("ASYNCLOG_KERNEL", kernel)
    with AsyncLogger("run", run) as logger:
        # The first call after the data and the model have moved to the GPU.
        monkeypatch.setattr(logger, "config", lambda _: torch.cuda.set_sync_debug_mode("error"))
        losses = []
        try:
            train(logger, 2, lambda loss: losses.append(loss.detach()))
        finally:
            assert logger.flush()
            torch.cuda.set_sync_debug_mode("default")
    run.finish()
    expected = [(step, loss.item()) for step, loss in enumerate(losses)]
    assert tensorboard.scalars("run")[LOSS] == curve(rows(tmp_path), LOSS) == expected


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [0, 2])
def test_the_ddp_example(ranks):
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *LOOPBACK]
    run_python(*(launcher if ranks else []), ROOT / "examples" / "ddp.py")
    curves = tensorboard.scalars("runs/ddp")
    assert {value for _, value in curves["rows"]} == {65 if ranks else 32}
    assert curves["epoch/loss"][-1][1] < 1e-4
