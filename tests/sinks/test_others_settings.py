"""`read_config` and `read_runs` on the settings that other libraries write to event files."""

import math
from pathlib import Path

import pytest
import torch
from torch.utils.tensorboard import SummaryWriter

import asynclog
from asynclog import AsyncLogger, read_config, read_runs, read_table


@pytest.fixture(params=["torch", "tensorboardX", "drop-in"])
def kind(request):
    if request.param == "tensorboardX":
        return pytest.importorskip("tensorboardX").SummaryWriter
    return SummaryWriter if request.param == "torch" else asynclog.SummaryWriter


def rows(table, *keys):
    return list(zip(*(table[key].tolist() for key in keys), strict=True))


def test_add_hparams_belongs_to_the_run_that_called_it(kind):
    for name, size in (("a", 32), ("b", 64)):
        with kind(f"runs/{name}") as writer:
            writer.add_scalar("loss", 1, 0)
            for score in (2, 3):
                writer.add_hparams({"size": size, "lr": 0.1}, {"score": score, "loss": 9})
            writer.add_hparams({"optimizer": "sgd", "amp": True, "clip": math.inf}, {})
    config = read_config("runs/a")
    assert config == {"size": 32, "lr": 0.1, "optimizer": "sgd", "amp": True, "clip": math.inf}
    assert type(config["size"]) is int
    assert read_table("runs/a")["name"].tolist() == ["loss"]
    assert rows(read_runs("runs"), "run", "size", "name", "value") == [
        (*run, *point)
        for run in (("a", 32), ("b", 64))
        for point in (("loss", 1), ("score", 2), ("score", 3), *[("hparams/loss", 9)] * 2)
    ]


def test_trials_of_one_writer_are_runs_of_their_own(kind):
    with kind("runs") as writer:
        for lr in (0.25, 0.5):
            writer.add_hparams({"lr": lr}, {"score": 4 * lr})
    assert read_config("runs") == {}
    trials = sorted(x for x in Path("runs").iterdir() if x.is_dir())
    assert [read_config(x) for x in trials] == [{"lr": 0.25}, {"lr": 0.5}]
    assert rows(read_runs("runs"), "lr", "value") == [(0.25, 1), (0.5, 2)]


def test_a_run_inside_another_keeps_its_settings():
    with AsyncLogger("run") as outer, AsyncLogger("run/inner") as inner:
        outer.log(1, 0)
        inner.config({"lr": 0.5})
        inner.log(2, 0)
    assert read_config("run") == {}
    assert rows(read_runs("run"), "run", "value") == [("run", 1), ("run/inner", 2)]


def test_a_loggers_config_comes_whole_and_alone():
    config = {"model": {"depth": 2, "widths": [8, 4]}, "seed": None}
    with SummaryWriter("run") as writer, AsyncLogger(writer) as logger:
        logger.config(config)
        writer.add_hparams({"other": 1}, {})
        writer.add_text("args", '{"more": 1}')
    assert read_config("run") == config


def test_the_users_own_data_under_the_trainers_tags():
    with SummaryWriter("run") as writer:
        for text in ("--lr 0.1", "[1]"):
            writer.add_text("args", text)
        writer.add_histogram("model_config/text_summary", torch.ones(2))
    assert read_config("run") == {}


def test_a_remote_run(object_store):
    with SummaryWriter(f"{object_store.url}/a") as writer:
        writer.add_hparams({"lr": 0.5}, {"score": 1})
    assert read_config(f"{object_store.url}/a") == {"lr": 0.5}
    assert rows(read_runs(object_store.url), "run", "name") == [("a", "score")]


@pytest.mark.slow
def test_lightning():
    loggers = pytest.importorskip("lightning.pytorch.loggers")
    for depth in (2, 3):
        tracker = loggers.TensorBoardLogger("logs")
        tracker.log_hyperparams({"lr": 0.1, "model": {"depth": depth}})
        tracker.log_metrics({"loss": 0.5}, 3)
        tracker.finalize("success")
    assert read_config(tracker.log_dir) == {"lr": 0.1, "model/depth": 3}
    assert rows(read_runs("logs", only="loss"), "run", "model/depth") == [
        ("lightning_logs/version_0", 2),
        ("lightning_logs/version_1", 3),
    ]


@pytest.mark.slow
def test_the_hugging_face_trainer():
    hf = pytest.importorskip("transformers")
    model = hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=1))
    options = {"max_steps": 1, "logging_steps": 1, "learning_rate": 0.25, "save_strategy": "no"}
    arguments = hf.TrainingArguments("out", use_cpu=True, report_to="tensorboard", **options)
    data = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 8
    hf.Trainer(model, arguments, train_dataset=data).train()
    [run] = Path("out/runs").iterdir()
    config = read_config(run)
    assert (config["learning_rate"], config["model_config"]["n_embd"]) == (0.25, 8)
    assert rows(read_runs("out", only="train/loss"), "run", "step") == [(f"runs/{run.name}", 1)]
