"""Configs of every library, and entries that cannot be copied."""

import argparse
import dataclasses
import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pydantic
import pytest
import torch
import wandb
from omegaconf import OmegaConf

from asynclog import AsyncLogWarning

SETTINGS = {"lr": 0.1, "model": {"layers": [1, 2]}}


@pytest.fixture
def written(logger, memory):
    def write(config):
        logger.config(config)
        assert logger.flush()
        return json.loads(json.dumps(memory.config))

    return write


def test_a_config_is_copied_at_the_call(device, logger, memory):
    @dataclasses.dataclass
    class Optimizer:
        betas: tuple = (0.9, np.float32(0.5))

    scale = torch.tensor([2, 3], device=device)
    settings = argparse.Namespace(optimizer=Optimizer(), path=Path("a"), scale=scale, tags=["x"])
    logger.config(settings)
    settings.tags.append("y")
    scale.zero_()
    logger.flush()
    expected = {"optimizer": {"betas": [0.9, 0.5]}, "path": "a", "scale": [2, 3], "tags": ["x"]}
    assert memory.config == expected


class Pydantic(pydantic.BaseModel):
    lr: float
    model: dict
    token: str = pydantic.Field("secret", exclude=True)


class Plain:
    lr = 0.1
    model = SimpleNamespace(layers=(1, 2))

    def method(self):
        pass


class Exported:
    def to_dict(self):
        return SETTINGS


def wandb_config():
    config = wandb.Config()
    config.update(SETTINGS)
    return config


@pytest.mark.parametrize(
    "make",
    [
        wandb_config,
        lambda: SimpleNamespace(**SETTINGS),
        lambda: Pydantic(**SETTINGS),
        lambda: OmegaConf.create({"lr": 0.1, "model": {"layers": [1, "${oc.decode:'2'}"]}}),
        lambda: Plain,
        Plain,
        Exported,
    ],
)
def test_configs_of_other_libraries(written, make):
    assert written(make()) == SETTINGS


def test_numbers_stay_numbers(written):
    subclasses = {"float": type("F", (float,), {})(0.5), "int": type("I", (int,), {})(2)}
    given = {**subclasses, "array": np.array(3), "flag": np.True_, 4: None}
    assert str(written(given)) == "{'float': 0.5, 'int': 2, 'array': 3, 'flag': True, '4': None}"


def test_hydras_missing_values_and_bad_interpolations(written):
    config = OmegaConf.create({"data": "???", "out": ["${nowhere}", 1], "lr": 0.1})
    with pytest.warns(AsyncLogWarning, match="in place of 'data'.*'out/0'"):
        read = written(config)
    assert "Missing mandatory value" in read["data"] and "nowhere" in read["out"][0]
    assert (read["out"][1], read["lr"]) == (1, 0.1)


class Unprintable:
    def __str__(self):
        raise RuntimeError("no text")


def nested(depth, keys):
    return dict.fromkeys(keys, nested(depth - 1, keys)) if depth else 0


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda: np.zeros((1000, 128)), "<ndarray of shape (1000, 128)>"),
        (lambda: torch.zeros(1000, 128), "<Tensor of shape (1000, 128)>"),
        (lambda: [[0] * 128] * 1000, "<list of about 128,000 elements>"),
        (lambda: bytes(10**5), "<bytes of 400,003 characters>"),
        (lambda: (loop := []).append(loop) or loop, "<contains itself>"),
        (lambda: (loop := {}).update(a=loop) or loop, "<contains itself>"),
        (lambda: nested(30, "a"), "<nested more than 16 deep>"),
        (lambda: torch.ones(2, device="meta"), "meta device"),
        (lambda: 10**5000, "<ValueError"),
        (Unprintable, "<RuntimeError: no text>"),
        (lambda: {Unprintable(): 1}, "<RuntimeError: no text>"),
    ],
)
def test_one_odd_entry_becomes_short_text(written, make, text):
    with pytest.warns(AsyncLogWarning, match="in place of 'odd"):
        read = written({"odd": make(), **SETTINGS})
    odd = str(read.pop("odd"))
    assert text in odd and len(odd) < 250 and read == SETTINGS


def test_a_config_that_unfolds_without_end(written, monkeypatch):
    monkeypatch.setattr("asynclog.capture.configs.MAX_CONFIG_PARTS", 500)
    with pytest.warns(AsyncLogWarning, match="past the limit of 500 parts"):
        assert written({"odd": nested(14, "abcdefgh"), "lr": 0.1})["lr"] == 0.1


def test_what_has_no_named_parts_is_still_written(written):
    assert written(None) == {}
    with pytest.warns(AsyncLogWarning, match="list goes under 'config'"):
        assert written([1]) == {"config": [1]}
