"""The drop-in SummaryWriter puts the same data in TensorBoard as torch's."""

import inspect
from pathlib import Path

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from torch.utils.tensorboard import SummaryWriter as Stock

from asynclog import AsyncLogger, SummaryWriter
from support import wandb
from support.tensorboard import scalars
from support.waiting import run_script


def contents(directory):
    """By run and tag: each step with its value, whatever its kind."""
    found = {}
    for path in sorted(Path(directory).rglob("*tfevents*")):
        for event in LegacyEventFileLoader(str(path)).Load():
            for value in event.summary.value:
                if value.HasField("histo"):
                    value.histo.sum = round(value.histo.sum, 6)
                    value.histo.sum_squares = round(value.histo.sum_squares, 6)
                    value.histo.bucket_limit[:] = np.round(value.histo.bucket_limit, 12)
                when = event.wall_time if event.wall_time < 1e6 else None
                run = str(path.parent.relative_to(directory))
                found.setdefault((run, value.tag), []).append((event.step, when, value))
    return found


def use(writer, device):
    generator = torch.Generator().manual_seed(0)

    def random(*shape):
        return torch.rand(shape, generator=generator).to(device)

    for step in (0, 1, 1, None, np.int64(5), 6.7):
        value = random()
        writer.add_scalar("loss", value, step)
        writer.add_scalars("pair/x", {"a": value, "b": 2}, step)
        value.zero_()
    writer.add_scalar("timed", np.array([[3]]), 2, walltime=12.5)
    writer.add_scalar("negative", 1, -1)
    writer.add_scalar("long" * 300, True, 1)
    writer.add_scalar("new", random(1), 1, new_style=True, double_precision=True)
    for bins in ("tensorflow", "auto", 7, [0, 0.1, 0.5, 0.8]):
        for max_bins in (None, 3):
            writer.add_histogram("weights", random(50, 9) - 0.2, 1, bins, 3.0, max_bins)
    writer.add_histogram("array", np.arange(5), 1)
    writer.add_image("image", random(3, 4, 5), 1)
    writer.add_image("image", (random(4, 5) * 255).byte(), 2, dataformats="HW")
    writer.add_images("images", random(10, 1, 4, 5).half(), 3)
    writer.add_text("text", "hello", 1)
    writer.add_pr_curve("curve", np.array([0, 1]), np.array([0.2, 0.7]), 1)
    writer.add_hparams({"lr": 0.1}, {"accuracy": 0.5}, run_name="trial")


def test_the_same_data(device):
    with Stock("stock") as stock, SummaryWriter("ours") as ours:
        use(stock, device)
        use(ours, device)
        ours.flush()
        stock.flush()
        assert contents("ours") == contents("stock")
    assert len(contents("ours")) > 12


def test_the_same_signatures():
    def parameters(method):
        return [(p.name, p.default) for p in inspect.signature(method).parameters.values()]

    for name, method in inspect.getmembers(Stock, inspect.isfunction):
        assert parameters(getattr(SummaryWriter, name)) == parameters(method), name


def test_no_method_waits_for_the_device(fake_device):
    writer = SummaryWriter("run")
    use(writer, "cpu")
    assert (".", "loss") not in contents("run")
    fake_device.resume()
    writer.close()
    assert len(contents("run")[".", "loss"]) == 6


def test_writing_after_close_opens_it_again():
    writer = SummaryWriter("run")
    for step in range(2):
        writer.add_scalar("loss", step, step)
        writer.close()
    writer.close()
    assert sorted(scalars("run")["loss"]) == [(0, 0), (1, 1)]


def test_mistakes_raise_at_the_call():
    with SummaryWriter("run") as writer:
        with pytest.raises(ValueError, match="'loss' has 2 elements"):
            writer.add_scalar("loss", torch.ones(2))
        with pytest.raises(TypeError, match="'loss' is of type dict"):
            writer.add_scalar("loss", {"a": 1})
        with pytest.raises(ValueError, match="'image' has shape"):
            writer.add_image("image", torch.ones(2, 2))


def test_as_a_loggers_target():
    with SummaryWriter("run") as writer, AsyncLogger(writer) as logger:
        logger.log(1, 0)
        logger.flush()
        assert scalars("run") == {"loss": [(0, 1)]}


@pytest.mark.slow
def test_never_closed():
    run_script("""
        import torch
        from asynclog import SummaryWriter

        writer = SummaryWriter("run")
        writer.add_scalar("loss", torch.ones(()), 0)
        writer.add_scalars("pair", {"a": 2}, 0)
    """)
    assert scalars("run") == {"loss": [(0, 1)]}
    assert scalars("run/pair_a") == {"pair": [(0, 2)]}


@pytest.mark.slow
@pytest.mark.parametrize("imported_first", [True, False])
def test_under_sync_tensorboard_each_value_arrives_once(tmp_path, imported_first):
    run_script(f"""
        import torch, wandb, asynclog

        {"asynclog.SummaryWriter" if imported_first else ""}
        wandb.init(sync_tensorboard=True)
        with asynclog.SummaryWriter("run") as writer:
            for step in range(20):
                writer.add_scalar("loss", torch.tensor(float(step)), step)
        wandb.finish()
    """)
    assert wandb.curve(wandb.rows(tmp_path), "loss") == [(step, step) for step in range(20)]
