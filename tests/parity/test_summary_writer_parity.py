"""Scripts for torch's SummaryWriter leave the same directory when they are given ours."""

import enum
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

import matplotlib.figure
import numpy as np
import pytest
import torch
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from torch import nn
from torch.utils.tensorboard import SummaryWriter as Stock

from asynclog import SummaryWriter
from support.comparing import assert_same, everything


def tutorial(writer_class, root, device):
    class Prefixing(writer_class):
        def add_scalar(self, tag, value, *args, **kwargs):
            super().add_scalar(f"resumed/{tag}", value, *args, **kwargs)

    torch.manual_seed(0)
    images, labels = torch.rand(12, 1, 8, 8).to(device), (torch.arange(12) % 3).to(device)
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 8), nn.ReLU(), nn.Linear(8, 3)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    writer = writer_class(Path(root) / "run", filename_suffix=".mine", max_queue=2, flush_secs=1)
    writer.add_custom_scalars({"Losses": {"all": ["Multiline", ["Loss/train", "Loss/test"]]}})
    writer.add_custom_scalars_multilinechart(["a", "b"])
    writer.add_custom_scalars_marginchart(["a", "b", "c"])
    writer.add_text("config", "lr: **0.1**")
    writer.add_images("batch", images)
    writer.add_graph(model, images)
    for step in range(4):
        loss = nn.functional.cross_entropy(logits := model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        writer.add_scalar("Loss/train", loss, step)
        writer.add_scalar("Loss/test", loss.item() * 2, step, new_style=step == 2)
        writer.add_scalar("lr", optimizer.param_groups[0]["lr"], global_step=step)
        writer.add_scalars("Training vs. Validation/Loss", {"train": loss, "val": step}, step)
        for name, parameter in model.named_parameters():
            writer.add_histogram(name, parameter, step)
            writer.add_histogram(f"{name}.grad", parameter.grad, step, bins=10)
        writer.add_image("sample", images[step], 2 * step)
        boxes = torch.tensor([[1, 1, 5, 5]])
        writer.add_image_with_boxes("sample", images[step], boxes, 2 * step + 1, labels=["a"])
        writer.add_pr_curve("class 0", labels == 0, logits.softmax(1)[:, 0], step)
        images.mul_(0.9)
    writer.flush()

    figure = matplotlib.figure.Figure(figsize=(1, 1), dpi=20)
    figure.subplots().plot([1, 2])
    writer.add_figure("predictions", figure, 4, close=False)
    writer.add_figure("several", [figure, figure], 4, close=False)
    for step in (4, 5):
        writer.add_embedding(images.flatten(1), labels.tolist(), images.cpu(), step)
    writer.add_audio("sound", torch.linspace(-1, 1, 50).to(device), 4, sample_rate=8_000)
    writer.add_video("video", torch.rand(1, 2, 3, 4, 4), 4)
    writer.add_mesh("mesh", torch.rand(1, 4, 3), torch.ones(1, 4, 3), global_step=4)
    writer.add_tensor("logits", logits.detach(), 4)
    writer.add_histogram_raw("1.bias", 0, 1, 2, 1, 1, [0.5, 1], [1, 1], 4)
    writer.add_pr_curve_raw("raw", *[[2, 1]] * 4, [0.5, 1], [1, 0.5], 4, 2)
    writer.add_hparams({"lr": 0.1, "adam": False}, {"hparam/loss": loss}, run_name="trial")
    writer.file_writer.add_summary(Summary(value=[{"tag": "lr", "simple_value": 0}]), 4)
    writer.file_writer.add_event(Event(session_log=SessionLog(status=SessionLog.START)), 4)
    writer.close()
    writer.add_scalar("Loss/train", 0.0, 4)
    writer.close()

    with Prefixing(f"{root}/run", purge_step=2) as writer:
        writer.add_scalar("Loss/train", loss, 2)


def test_the_tutorial(device):
    tutorial(Stock, "stock", device)
    tutorial(SummaryWriter, "ours", device)
    assert everything("ours") == everything("stock")
    assert len(everything("ours")) == 12


class Tag(enum.StrEnum):
    LOSS = "loss"


def odd_calls(device):
    def tensor(*values, dtype=torch.float32):
        return torch.tensor(values, dtype=torch.float64).to(device, dtype)

    one, nan, inf = tensor(0.25), float("nan"), float("inf")
    spread = torch.linspace(-1, 2, 31).to(device)
    tags = ["a", "", "损失", "x" * 2_000, b"bytes", None, Tag.LOSS, 3, ["a"], "\ud800"]
    steps = [None, -1, 2.7, "3", True, np.uint8(4), torch.tensor([5]), 2**63, "x", [1], nan]
    times = [0, 12.5, np.float32(2), "now", [1]]
    scalars = [one, one[None], one[0].half(), one.bool(), 1, True, 2**70, 1e39, nan, "0.25", b"2"]
    scalars += [np.float16(1), np.array([[2]]), np.array("3"), Fraction(1, 4), Decimal("0.5")]
    scalars += [None, "text", [0.1], (1,), {"a": 1}, tensor(), tensor(1, 2), np.ones(2)]
    scalars += [one.to_sparse(), np.ma.array([1.5]), np.longdouble(1)]
    image = spread[:24].reshape(3, 2, 4)
    for method, value in [("add_scalar", one), ("add_histogram", spread), ("add_image", image)]:
        yield from ((method, (tag, value, 1), {}) for tag in tags)
        yield from ((method, ("step", value, step), {}) for step in steps)
        yield from ((method, ("time", value, 1), {"walltime": when}) for when in times)
    for value in scalars:
        yield "add_scalar", ("value", value, 1, 2.0), {}
        yield "add_scalar", ("new", value, 1), {"new_style": True, "double_precision": True}
        yield "add_scalars", ("values", {"first": 1, "odd": value, "last": one}, 1), {}
    for main_tag, values in [("a", {1: 1}), (1, {"a": 1}), ("a", [1]), ("", {"b/c": one, "": 1})]:
        yield "add_scalars", (main_tag, values, 1), {}

    for bins in ["auto", "no", 1, 6, 30, np.int64(3), 0, 2.5, None, [0, 1], [1, 0], [1], range(3)]:
        yield "add_histogram", ("bins", spread, 1, bins), {}
    for max_bins in (1, 4, 10_000, 0):
        yield "add_histogram", ("max_bins", spread, 1), {"max_bins": max_bins}
    histograms = [tensor(1, 1), tensor(1, nan), tensor(1, inf), tensor(-inf, 1, inf), tensor()]
    histograms += [spread.long(), spread.bool(), spread.half(), np.arange(4), 3, [1, 2], None]
    yield from (("add_histogram", ("histogram", value, 1), {}) for value in histograms)
    yield "add_histogram", ("constant", tensor(1, 1), 1, 4), {}

    for shape in [(2, 4), (1, 2, 4), (2, 3, 4), (5, 2, 1), (2, 1, 3, 4), (1, 4, 2, 3), (0, 2, 2)]:
        pixels = spread[: np.prod(shape)].reshape(shape)
        for axes in ("HW", "wh", "CHW", "HWC", "NHW", "NCHW", "NHWC", "HHW"):
            yield "add_images", ("axes", pixels, 1), {"dataformats": axes}
    images = [image.long(), image.bool(), image.abs().byte(), image.double(), image.tolist(), None]
    images += [image.cpu().numpy()[:, ::-1], image.cpu().numpy().astype(">f4")]
    yield from (("add_image", ("image", value, 1), {}) for value in images)


def outcome(writer, method, args, kwargs):
    try:
        getattr(writer, method)(*args, **kwargs)
    except Exception as error:
        return error


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_odd_arguments_give_the_same_data_or_the_same_error(device):
    with Stock("stock") as stock, SummaryWriter("ours") as ours:
        for call in odd_calls(device):
            expected, found = outcome(stock, *call), outcome(ours, *call)
            assert (found is None) == (expected is None), (call, expected, found)
            if device == "cpu" and call[1][0] != "bins":  # NumPy meets bad bins at another place
                assert isinstance(found, type(expected)), (call, expected, found)
    assert_same(everything("ours"), everything("stock"))
