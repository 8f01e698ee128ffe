"""Both sides of each diff in the porting guide run, with the same results. Only the first waits."""

import re
from pathlib import Path

import pytest
import torch

from asynclog import AsyncLogger, find_syncs
from asynclog.sinks import Memory
from asynclog.syncs.hooks import DebugMode
from support.tensorboard import scalars
from support.waiting import ROOT

GUIDE = (ROOT / "docs/porting.md").read_text()
DIFFS = {
    section.partition("\n")[0]: diff
    for section in re.split(r"^#+ ", GUIDE, flags=re.M)
    for diff in re.findall(r"^```diff\n(.*?)^```", section, re.M | re.S)
}
KEPT_TENSOR, REFILLED_BUFFER = "A kept tensor changes", "A pinned buffer is refilled too early"
PRELUDE = (ROOT / "tests/support/docs_prelude.py").read_text()
IMPORTS = """
import math, time
from ignite.engine import Events, create_supervised_trainer
from lightning.fabric import Fabric
from lightning.fabric.loggers import TensorBoardLogger
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm
"""


class Meter(list):
    def update(self, value, count):
        self.append((value, count))

    @property
    def avg(self):
        return sum(value * count for value, count in self) / sum(count for _, count in self)


class Run:
    """One side of a diff: the script before porting ("-"), or after ("+")."""

    def __init__(self, title, sign, device, monkeypatch):
        Path(sign).mkdir()
        lines = [line[1:] for line in DIFFS[title].splitlines() if line[0] in (" ", sign)]
        with monkeypatch.context() as patch, AsyncLogger(memory := Memory()) as logger:
            patch.chdir(sign)
            names = self.names = self._prepare(title, device) | {"logger": logger}
            with find_syncs(quiet=True) as report:
                exec("\n".join(lines), names)
        self.waits = report.over(len(names["loader"]) // 2)
        self.curves = scalars(run) if (run := Path(sign, "runs/exp1")).exists() else memory.history
        self.weights = torch.nn.utils.parameters_to_vector(names["model"].parameters())

    @staticmethod
    def _prepare(title, device):
        exec(PRELUDE + IMPORTS, names := {"device": device, "meter": Meter(), "outputs": []})
        names["model"].to(device)
        names["buffer"] = torch.empty(8, 4, pin_memory=device == "cuda")
        if title == "A NaN guard":
            names["rows"].tensors[0][20] = torch.nan
        if "to_device" not in DIFFS[title]:  # the other diffs leave the uploads out
            names["loader"] = [[x.to(device) for x in batch] for batch in names["loader"]]
        return names


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def run_both(request, monkeypatch):
    if request.param == "cpu":  # predict the waits, even if another test has started CUDA
        monkeypatch.setattr(DebugMode, "has_gpu", lambda _: False)
        monkeypatch.setattr(torch.cuda, "synchronize", torch.cpu.synchronize)
    return lambda title: [Run(title, sign, request.param, monkeypatch) for sign in "-+"]


def test_each_diff_is_found():
    assert len(DIFFS) == GUIDE.count("```diff")


@pytest.mark.parametrize("title", [x for x in DIFFS if x not in (KEPT_TENSOR, REFILLED_BUFFER)])
def test_the_diff_removes_the_waits_and_keeps_the_results(run_both, title):
    before, after = run_both(title)
    assert before.waits and not after.waits
    if title == "`GradScaler`":  # a fused optimizer rounds differently
        assert torch.allclose(after.weights, before.weights)
    else:
        assert torch.equal(after.weights, before.weights)
    assert after.names.get("best") == before.names.get("best")
    assert title == "Validation" or after.names["meter"] == before.names["meter"]
    for name, curve in before.curves.items():
        assert [step for step, _ in after.curves[name]] == [step for step, _ in curve]
        assert name == "time/step" or after.curves[name] == curve


def test_a_kept_tensor_is_four_times_too_low(run_both):
    before, after = run_both(KEPT_TENSOR)
    losses = [after.names["evaluate"](*batch).item() for batch in after.names["loader"]]
    assert after.curves["loss"] == list(enumerate(losses))
    assert before.curves["loss"] == [(step, loss / 4) for step, loss in enumerate(losses)]


def test_to_device_takes_each_batch_from_a_refilled_buffer(run_both):
    _, after = run_both(REFILLED_BUFFER)
    model, device = after.names["model"], after.names["device"]
    expected = [model(x.to(device)) for x, _ in after.names["loader"]]
    assert torch.equal(torch.cat(after.names["outputs"]), torch.cat(expected))
    assert not after.waits
