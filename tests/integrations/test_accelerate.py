"""AsyncLogTracker against Accelerate's own TensorBoard tracker, on the same seed."""

import numpy as np
import pytest
import torch
from PIL import Image

from asynclog import AsyncLogger
from support.tensorboard import scalars
from support.waiting import ROOT, run_python, run_script
from support.waits import Waits, assert_adds_none

accelerate = pytest.importorskip("accelerate")

from asynclog.integrations.accelerate import AsyncLogTracker, log_in_background  # noqa: E402


@pytest.fixture(autouse=True)
def fresh_state():
    """Accelerate keeps its device and its place in a data loader for the whole process."""
    accelerate.state.GradientState._reset_state()
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def start(log_with, project="stock", cpu=True, **options):
    accelerator = accelerate.Accelerator(log_with=log_with, cpu=cpu, project_dir=".", **options)
    accelerator.init_trackers(project)
    return accelerator


def train(accelerator, read=lambda tensor: tensor):
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1).to(accelerator.device)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
    step = 0
    for batch in torch.randn(12, 8, 4, device=accelerator.device):
        with accelerator.accumulate(model):
            loss = model(batch).square().mean()
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                norm = accelerator.clip_grad_norm_(model.parameters(), 1.0)
                accelerator.log({"loss": read(loss), "norm": read(norm), "lr": 0.1}, step=step)
                if step % 3 == 0:
                    accelerator.log({"rare": read(model.bias.sum())}, step=step)
                step += 1
            optimizer.step()
            optimizer.zero_grad()


@pytest.mark.parametrize("accumulation", [1, 3])
def test_the_curves_are_those_of_the_stock_tracker(accumulation):
    stock = start("tensorboard", gradient_accumulation_steps=accumulation)
    train(stock, torch.Tensor.item)
    stock.end_training()
    with AsyncLogger("ours") as logger:
        ours = start(AsyncLogTracker(logger), gradient_accumulation_steps=accumulation)
        train(ours)
        ours.end_training()
        assert len(scalars("ours")["loss"]) == 12 // accumulation
        assert scalars("ours") == scalars("stock")


def test_training_needs_no_value_to_arrive(fake_device, logger, history):
    train(start(AsyncLogTracker(logger)))
    assert not logger.latest
    fake_device.resume()
    assert len(history()["loss"]) == 12


@pytest.mark.parametrize("first", [True, False])
def test_nor_does_it_with_the_scripts_own_tracker(fake_device, first):
    accelerator = accelerate.Accelerator(log_with="tensorboard", cpu=True, project_dir=".")
    calls = [lambda: log_in_background(accelerator), lambda: accelerator.init_trackers("stock")]
    for call in calls if first else calls[::-1]:
        call()
    train(accelerator)
    assert not scalars("stock")
    fake_device.resume()
    accelerator.end_training()
    assert len(scalars("stock")["loss"]) == 12


def test_it_takes_a_config_text_nested_values_and_options(logger, memory, history):
    accelerator = accelerate.Accelerator(log_with=AsyncLogTracker(logger), cpu=True)
    accelerator.init_trackers("project", config={"lr": 0.1})
    accelerator.log({"val": {"loss": 1.0}, "note": "text", "missing": None}, step=2)
    accelerator.log({"val": {"loss": 5.0}}, step=2, log_kwargs={"asynclog": {"weight": 3}})
    assert history() == {"val/loss": [(2, 4.0)]}
    assert list(memory.media) == ["note"]
    assert memory.config == {"lr": 0.1}
    assert accelerator.get_tracker("asynclog", unwrap=True) is logger


def test_it_takes_images_as_the_stock_trackers_do(logger, memory):
    images = {
        "batch": np.zeros((2, 3, 5, 5)),
        "tensors": [torch.zeros(3, 5, 5)] * 2,
        "pillow": [Image.new("RGB", (5, 5))] * 2,
    }
    start(AsyncLogTracker(logger)).get_tracker("asynclog").log_images(images, step=1)
    assert logger.flush()
    assert memory.media.keys() == images.keys()


@pytest.mark.slow
def test_a_missing_accelerate_is_named():
    source = """
        import sys
        sys.modules["accelerate"] = None
        import asynclog.integrations.accelerate
    """
    assert "pip install accelerate" in run_script(source, status=1)[1]


@pytest.mark.slow
def test_the_example_runs():
    run_python(ROOT / "examples/with_accelerate.py")
    losses = scalars("runs/accelerate")["loss"]
    assert len(losses) == 256
    assert losses[-1][1] < losses[0][1]


def waits(accelerator, **options):
    with Waits() as counter:
        counter.start()
        train(accelerator, **options)
    accelerator.end_training()
    return counter.places


@pytest.mark.cuda
def test_on_a_gpu_it_adds_no_wait(memory):
    torch.zeros(1, device="cuda")  # so that a logger loads its kernel when it is made
    none = waits(start(None, cpu=False))
    stock = waits(start("tensorboard", cpu=False), read=torch.Tensor.item)
    with AsyncLogger(memory) as logger:
        assert_adds_none(waits(start(AsyncLogTracker(logger), cpu=False)), stock=stock, none=none)
    log_in_background(accelerator := start("tensorboard", "own", cpu=False))
    assert_adds_none(waits(accelerator), stock=stock, none=none)
    for ours in (memory.history, scalars("own")):
        assert dict(ours["loss"]) == pytest.approx(dict(scalars("stock")["loss"]), rel=1e-4)
