"""What an object's own `to_dict()` hides stays hidden, by whichever route it is logged."""

import argparse
import dataclasses
import io
from collections import deque, namedtuple
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd
import pydantic
import pytest
import torch
import transformers

from asynclog import AsyncLogger, AsyncLogWarning
from asynclog.sinks import Console

SECRET = "s3cr3t"


@dataclasses.dataclass
class Login:
    user: str = "somebody"
    password: str = SECRET

    def to_dict(self):
        return {"user": self.user, "password": "<hidden>"}

    __hash__ = object.__hash__


class LoginDict(dict):
    def to_dict(self):
        return Login().to_dict()


@dataclasses.dataclass
class Fields:
    inner: Any


class Exports(Fields):
    def to_dict(self):
        return {"inner": self.inner}


class Model(pydantic.BaseModel):
    inner: Any


class Printable:
    def __init__(self, inner):
        self.inner = inner

    def __repr__(self):
        return f"Printable({self.inner!r})"


def arguments():
    """A subclass, as its `repr` has the token."""
    return transformers.Seq2SeqTrainingArguments("somebody", hub_token=SECRET, report_to=[])


@pytest.fixture
def outputs():
    """A logger, and a function that closes it and gives all that its sinks hold."""
    logger = AsyncLogger("run", "run.jsonl", Console(stream=(console := io.StringIO())))

    def read():
        assert logger.close()
        files = [*Path("run").iterdir(), Path("run.jsonl")]
        return [console.getvalue(), *(path.read_text(errors="replace") for path in files)]

    with logger:
        yield logger, read


def assert_masked(read):
    for text in read():
        assert SECRET not in text and "somebody" in text


HOLDERS = {
    "alone": lambda x: x,
    "dict": lambda x: {"a": {"b": x}},
    "list": lambda x: {"a": [(x,), deque([x])]},
    "named tuple": namedtuple("Pair", "inner"),
    "dataclass": lambda x: Fields(Fields(x)),
    "namespace": lambda x: argparse.Namespace(a=SimpleNamespace(b=x)),
    "to_dict": Exports,
    "pydantic": lambda x: Model(inner=[Model(inner={"a": Fields(x)})]),
    "array": lambda x: {"a": np.array([x, None], object)},
    "object": Printable,
    "object as text": lambda x: {"a": Printable(Printable([x]))},
    "partial": lambda x: {"a": partial(print, args=x)},
}


@pytest.mark.parametrize("make", [arguments, Login, lambda: LoginDict(password=SECRET)])
@pytest.mark.parametrize("holder", HOLDERS)
def test_to_dict_wins_at_every_depth(outputs, holder, make):
    logger, read = outputs
    logger.config(HOLDERS[holder](make()))
    assert_masked(read)


def test_in_a_set_and_as_a_key(outputs):
    logger, read = outputs
    logger.config({"a": {Login()}, Login(): 1})
    assert_masked(read)


@pytest.mark.parametrize("fields", [vars, dataclasses.asdict])
def test_the_hub_token_is_masked_in_raw_fields_too(outputs, fields):
    logger, read = outputs
    logger.config(fields(arguments()))
    logger.log({"args": Fields({"hub_token": SECRET})})
    logger.config({"HUB-TOKEN": SECRET, "hf_token": SECRET})
    assert_masked(read)


def test_other_tokens_stay(logger, memory):
    logger.config(settings := {"eos_token": "</s>", "hub_token": None})
    assert logger.flush() and memory.config == settings


class Broken(Login):
    def to_dict(self):
        raise ValueError(f"cannot export {self!r}")


class Huge(Login):
    def to_dict(self):
        return dict.fromkeys(range(20_000))


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_to_dict_that_raises_gives_neither_fields_nor_its_message(outputs, holder):
    logger, read = outputs
    with pytest.warns(AsyncLogWarning, match=r"Broken.to_dict\(\) raised ValueError") as caught:
        logger.config(HOLDERS[holder](Broken()))
    assert SECRET not in str([*read(), *(each.message for each in caught)])


def test_what_to_dict_gives_is_within_the_limits(outputs):
    logger, read = outputs
    with pytest.warns(AsyncLogWarning, match="20,000 elements") as caught:
        logger.config({"a": Huge()})
    assert SECRET not in str([*read(), *(each.message for each in caught)])


def test_a_table_stays_text_and_a_dict_may_export_itself(logger, memory):
    class Itself(dict):
        def to_dict(self):
            return self

    logger.config({"table": (table := pd.DataFrame({"x": [1]})), "dict": Itself(a=1)})
    assert logger.flush() and memory.config == {"table": str(table), "dict": {"a": 1}}


class Net(torch.nn.Linear):
    def forward(self, x):
        return {"loss": super().forward(x).sum()}


@pytest.mark.slow
def test_through_trainer(outputs):
    from asynclog.integrations.transformers import AsyncLogTrainer

    logger, read = outputs
    args = transformers.TrainingArguments(
        "somebody", hub_token=SECRET, max_steps=1, report_to=[], save_strategy="no", use_cpu=True
    )
    data = [{"x": torch.ones(1)}]
    AsyncLogTrainer(Net(1, 1), args, train_dataset=data, async_logger=logger).train()
    assert_masked(read)


@pytest.mark.slow
def test_through_accelerate(outputs):
    from asynclog.integrations.accelerate import AsyncLogTracker

    logger, read = outputs
    tracker = AsyncLogTracker(logger)
    tracker.store_init_configuration({"args": arguments(), "login": Login()})
    tracker.finish()
    assert_masked(read)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_through_lightning(outputs):
    import lightning

    from asynclog.integrations.lightning import AsyncLogCallback

    class Module(lightning.LightningModule):
        def __init__(self, args, login):
            super().__init__()
            self.save_hyperparameters()

        def training_step(self, batch):
            return None

        def configure_optimizers(self):
            return None

    logger, read = outputs
    options = {"logger": False, "enable_checkpointing": False, "accelerator": "cpu"}
    trainer = lightning.Trainer(max_epochs=1, callbacks=[AsyncLogCallback(logger)], **options)
    trainer.fit(Module(arguments(), Login()), [torch.ones(1)])
    assert_masked(read)
