"""A config fills the HParams tab of the real TensorBoard server."""

import math
from pathlib import Path

import pytest
import tensorboardX
from torch.utils.tensorboard import SummaryWriter

import asynclog
from asynclog import AsyncLogger
from asynclog.sinks import Tracker
from support.tensorboard import accumulate, serve
from support.waiting import eventually

BOTH_LOADERS = pytest.mark.parametrize("fast", [True, False], ids=["rust", "python"])


def train(target, *configs, loss=1.0, steps=range(3), **options):
    with AsyncLogger(target, **options) as logger:
        for config in configs:
            logger.config(config)
        for step in steps:
            logger.log(loss, step)


@pytest.mark.slow
@BOTH_LOADERS
def test_the_runs_of_a_sweep_line_up_with_their_metrics(fast):
    train("sweep/nested", {"lr": 1, "model": {"depth": 2, "dims": [1, "a"], "bias": True}}, loss=2)
    train("sweep/blank", {"lr": None, "clip": math.nan, "max": math.inf, "seed": 10**400, "n": 1})
    train("sweep/mixed", {"lr": 2, "seed": 2**64, "n": "auto", "hf_token": "secret"})
    train("sweep/twice", {"lr": 9, "model": {"depth": 9}, "n": 2}, {"lr": 3, "model": {"act": "é"}})
    train("sweep/resumed", {"lr": 4}, steps=range(9))
    train("sweep/resumed", {"lr": 9}, loss=3, steps=range(1, 3), resume_step=1)
    train("sweep/no points", {"lr": 5}, steps=())
    train("sweep/no config")
    for lr, kind in enumerate([SummaryWriter, tensorboardX.SummaryWriter], 6):
        with kind(f"sweep/writer {lr}") as writer:
            train(writer, {"lr": lr})
    train("log.jsonl", {"lr": 8})
    asynclog.replay("log.jsonl", "sweep/replayed")

    loss, model = {"loss": 1}, {"model/depth": 2, "model/dims": "[1, 'a']", "model/bias": True}
    expected = {
        "blank": ({"n": 1}, loss),
        "replayed": ({"lr": 8}, loss),
        "writer 7": ({"lr": 7}, loss),
        "writer 6": ({"lr": 6}, loss),
        "no points": ({"lr": 5}, {}),
        "resumed": ({"lr": 4}, {"loss": 3}),
        "twice": ({"lr": 3, "n": 2, "model/act": "é"}, loss),
        "mixed": ({"lr": 2, "seed": 2**64, "n": "auto", "hf_token": "<HF_TOKEN>"}, loss),
        "nested": ({"lr": 1, **model}, {"loss": 2}),
    }
    with serve("sweep", fast) as server:
        assert eventually(lambda: server.hparams() == expected)
        assert list(server.hparams(sorted_by="lr")) == [*list(expected)[1:], "blank"]
        columns = server.get("data/plugin/hparams/experiment", request="{}")["hparamInfos"]
    assert {x["name"] for x in columns} == {key for row, _ in expected.values() for key in row}
    assert not any(b"secret" in path.read_bytes() for path in Path("sweep").glob("*/*"))


@pytest.mark.slow
@BOTH_LOADERS
def test_the_rows_of_lightning_and_add_hparams_stay_as_they_are(fast):
    loggers = pytest.importorskip("lightning.pytorch.loggers")
    lightning = loggers.TensorBoardLogger("sweep", name="", version="lightning")
    with AsyncLogger(lightning.experiment) as logger:
        logger.config({"ours": 1})
        lightning.log_hyperparams({"lr": 1})  # as `fit` begins
        lightning.experiment.flush()
        logger.log(1.0, 0)
    tracker = loggers.TensorBoardLogger("sweep", name="", version="tracker")
    train(Tracker(tracker), {"lr": 2})
    for each in (lightning, tracker):
        each.finalize("success")
    with SummaryWriter("sweep/own") as writer:
        train(writer, {"lr": 3})
        writer.add_hparams({"lr": 4}, {"hp_metric": 5}, run_name="trial")

    expected = {
        "lightning": ({"lr": 1}, {"hp_metric": -1}),
        "tracker": ({"lr": 2}, {"hp_metric": -1}),
        "own": ({"lr": 3}, {}),  # the other writers have chosen the metrics
        "own/trial": ({"lr": 4}, {"hp_metric": 5}),
    }
    with serve("sweep", fast) as server:
        assert eventually(lambda: server.hparams() == expected)


def test_a_flush_writes_the_settings_and_readers_get_the_config_as_it_was():
    config = {"model": {"depth": 2}, "clip": None}
    with AsyncLogger("run") as logger:
        logger.config(config)
        assert logger.flush()
        (content,) = accumulate("run").PluginTagToContent("hparams").values()
    assert b"model/depth" in content
    assert asynclog.read_config("run") == config
