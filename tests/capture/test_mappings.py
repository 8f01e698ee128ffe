"""Dicts of metrics as other people's code makes them, and other libraries' types."""

import dataclasses
import decimal
import enum
from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import pandas as pd
import PIL.Image
import pydantic
import pytest
import torch
from omegaconf import OmegaConf

from asynclog import AsyncLogger, AsyncLogWarning
from asynclog.capture.flattening import flatten
from asynclog.limits import MAX_VECTOR_LENGTH
from asynclog.sinks import Text

Split = enum.Enum("Split", ["TRAIN"])
Label = enum.IntEnum("Label", ["CAT"])
Metric = enum.Enum("Metric", {"F1": "f1"}, type=str)


class Foreign:
    """An array of another library, which shares nothing with NumPy's but the protocol."""

    def __init__(self, values):
        self._values = values

    def __array__(self, dtype=None, copy=None):
        return np.array(self._values)


class KeysOnly:
    def keys(self):
        return ["a", "b"]

    def __getitem__(self, key):
        return {"a": 1, "b": 0.5}[key]


class Model(pydantic.BaseModel):
    a: int = 1
    b: float = 0.5


class Float(float):
    pass


ENTRIES = {
    "none": (None, {}),
    "empty list": ([], {}),
    "empty tensor": (torch.ones(0), {}),
    "list of one": ([0.1], {"x": 0.1}),
    "list": ((1, None, torch.tensor(0.5)), {"x/0": 1, "x/2": 0.5}),
    "list of one dict": ([{"lr": 0.1}], {"x/0/lr": 0.1}),
    "list of dicts": ([{"lr": 0.1}, {"lr": 0.2}], {"x/0/lr": 0.1, "x/1/lr": 0.2}),
    "array": (np.array([2**60 + 1, 3], ">i8")[::-1], {"x/0": 3, "x/1": 2**60 + 1}),
    "column": (np.array([[0.5], [1.5]]), {"x/0": 0.5, "x/1": 1.5}),
    "matrix": (np.array([[1, 2], [3, 4]]).T, {"x/0/0": 1, "x/0/1": 3, "x/1/0": 2, "x/1/1": 4}),
    "objects": (np.array([None, 2]), {"x/1": 2}),
    "keys": ({3: 1, np.int64(4): 2, 0.5: 3}, {"x/3": 1, "x/4": 2, "x/0.5": 3}),
    "enums": ({Split.TRAIN: 1, Label.CAT: 2, Metric.F1: 3}, {"x/TRAIN": 1, "x/CAT": 2, "x/f1": 3}),
    "foreign integer": (Foreign(7), {"x": 7}),
    "foreign vector": (Foreign([0.5, 1]), {"x/0": 0.5, "x/1": 1.0}),
    "float subclass": (Float(2), {"x": 2.0}),
    "decimal": (decimal.Decimal("0.25"), {"x": 0.25}),
    "long double": (np.array(0.5, np.longdouble), {"x": 0.5}),
}


@pytest.mark.parametrize("case", ENTRIES)
def test_an_entry_beside_the_loss(logger, history, case):
    entry, expected = ENTRIES[case]
    expected = {"loss": 2.0, **expected}
    for step in range(2):
        logger.log({"x": entry, "loss": torch.tensor(2.0)}, step)
    with logger.epoch(0, "val") as epoch:
        written = dict(history())
        epoch.add({"x": entry, "loss": 2.0})
    assert written == {name: [(0, value), (1, value)] for name, value in expected.items()}
    assert all(type(written[name][0][1]) is type(value) for name, value in expected.items())
    assert epoch.summary() == expected
    assert set(flatten({"x": entry, "loss": 2.0}, None).names) == set(expected)


@pytest.mark.parametrize(
    "container",
    [
        namedtuple("Metrics", "a b")(1, 0.5),
        dataclasses.make_dataclass("Metrics", ["a", "b", "c"])(torch.tensor(1), 0.5, None),
        pd.Series({"a": 1, "b": 0.5}),
        OmegaConf.create({"a": 1, "b": 0.5}),
        SimpleNamespace(a=1, b=0.5),
        Model(),
        KeysOnly(),
    ],
    ids=lambda container: type(container).__name__,
)
def test_containers_of_other_libraries(logger, history, container):
    logger.log(container, 0)
    logger.log({"in": container}, 0)
    assert history() == {"a": [(0, 1)], "b": [(0, 0.5)], "in/a": [(0, 1)], "in/b": [(0, 0.5)]}


def test_another_librarys_failure_becomes_our_error(logger):
    with pytest.raises(TypeError, match="'x' is a DictConfig whose entries cannot be read"):
        logger.log({"x": OmegaConf.create({"a": "${nowhere}"})})
    with pytest.raises(TypeError, match="'x' is a Foreign that NumPy cannot read"):
        logger.log({"x": Foreign([[1], [2, 3]])})


def test_several_vectors_among_scalars(device, logger, history):
    recall = torch.arange(6.0, device=device)[::2]
    counts = torch.tensor([[5], [6]], device=device)
    half = torch.tensor([0.5, 1.5], dtype=torch.bfloat16, device=device)
    weight = torch.tensor(2.0, device=device)
    logger.log({"h": half, "loss": recall[1], "n": counts, "r": recall, "lr": 1}, 0, weight=weight)
    for tensor in (recall, counts, half):
        tensor.zero_()
    expected = {"h/0": 0.5, "h/1": 1.5, "loss": 2, "n/0": 5, "n/1": 6, "r/0": 0, "r/1": 2, "r/2": 4}
    assert history() == {name: [(0, value)] for name, value in {**expected, "lr": 1}.items()}


def test_a_vector_is_one_copy_and_no_wait(fake_device, logger, history):
    logger.log({"loss": torch.tensor(1.0), "classes": torch.arange(100.0)}, 0)
    assert len(fake_device.copies) == 1
    fake_device.resume()
    assert history()["classes/99"] == [(0, 99)]


def test_an_earlier_call_never_decides_how_a_later_one_is_read(device, logger, history):
    grid = torch.arange(4.0, device=device).view(2, 2)
    calls = [grid[1, 1], grid[0], grid[:, 0], None, grid[1, 0], grid, grid.t(), [7], grid.view(4)]
    for step, value in enumerate(calls):
        logger.log({"x": value}, step)
    for step, key in enumerate([1, True, 1.0, Label.CAT], len(calls)):
        logger.log({key: grid[1, 1]}, step)
    read = history()
    assert read["x"] == [(0, 3), (4, 2), (7, 7)]
    assert read["x/1"] == [(1, 1), (2, 2), (8, 1)]
    assert read["x/0/1"] == [(5, 1), (6, 2)]
    assert [read[name] for name in ("1", "True", "1.0", "CAT")] == [[(s, 3)] for s in range(9, 13)]


@pytest.mark.parametrize("make", [torch.arange, np.arange, range, lambda n: pd.Series(range(n))])
def test_a_vector_past_the_limit_is_left_out_with_one_warning(logger, history, make):
    with pytest.warns(AsyncLogWarning, match="'long' is left out.* 1,001 elements") as caught:
        for step in range(2):
            logger.log({"long": make(MAX_VECTOR_LENGTH + 1), "loss": 1}, step)
    assert len(caught) == 1 and history() == {"loss": [(0, 1), (1, 1)]}
    logger.log({"full": make(MAX_VECTOR_LENGTH)}, 2)
    assert history()["full/999"] == [(2, 999)]


def test_text_and_pictures_get_the_step_of_their_call(logger, memory, history, content):
    for word in ("warm", "cool"):
        picture = PIL.Image.new("RGB", (1, 1), "red")
        logger.log({"loss": 1, "phase": word, "sample": picture}, name="train")
        picture.putpixel((0, 0), 0)
    assert history() == {"train/loss": [(0, 1), (1, 1)]}
    assert memory.media["train/phase"] == [(0, Text("warm")), (1, Text("cool"))]
    assert content("train/sample").pixels.tolist() == [[[255, 0, 0]]]


def test_a_name_that_is_text_at_one_step_and_a_number_at_the_next(logger, memory, history):
    with pytest.warns(AsyncLogWarning) as caught:
        for step, value in enumerate(["n/a", 0.5, "n/a", 0.75, "n/a"]):
            logger.log({"loss": 1, "auc": value}, step)
    first, second = (str(warning.message) for warning in caught)
    assert "'auc' was text and is now a number" in first and "goes to 'auc/text'" in second
    assert history()["auc"] == [(1, 0.5), (3, 0.75)] and len(history()["loss"]) == 5
    steps = {name: [step for step, _ in items] for name, items in memory.media.items()}
    assert steps == {"auc": [0], "auc/text": [2, 4]}


def test_log_and_text_share_a_name(logger, memory):
    logger.text("note", "a", 0)
    logger.log({"note": "b"}, 1)
    logger.text("note", "c", 2)
    assert logger.flush()
    assert [text.text for _, text in memory.media["note"]] == ["a", "b", "c"]


def test_a_summary_leaves_out_text_with_a_warning(logger):
    with logger.epoch(0) as epoch, pytest.warns(AsyncLogWarning, match="'phase' is left out"):
        epoch.add({"loss": 1, "phase": "warm"})
    assert epoch.summary() == {"loss": 1}


def test_a_logger_that_writes_nothing_takes_the_same():
    with AsyncLogger(None) as logger:
        logger.log({"loss": 1, "phase": "warm", "classes": [2, 3], "none": None})
        assert logger.flush()
        assert logger.latest == {"loss": 1, "classes/0": 2, "classes/1": 3}
