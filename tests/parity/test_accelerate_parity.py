"""Accelerate scripts leave the same runs when they add `log_in_background` and drop `.item()`."""

from pathlib import Path

import numpy as np
import pytest
import torch
import wandb

from support.comparing import assert_same, everything, mlflow_run, with_and_without
from support.wandb import online

accelerate = pytest.importorskip("accelerate")

from asynclog.integrations.accelerate import log_in_background  # noqa: E402
from integrations.test_accelerate import fresh_state, train  # noqa: E402, F401

pytestmark = pytest.mark.slow


def start(log_with, ours, **options):
    accelerator = accelerate.Accelerator(log_with=log_with, cpu=True, project_dir="logs")
    accelerator.init_trackers("tests", config={"lr": 0.1, "model": "linear"}, **options)
    if ours:
        log_in_background(accelerator)
    train(accelerator, (lambda tensor: tensor) if ours else torch.Tensor.item)
    return accelerator


def test_tensorboard_and_wandb_as_in_the_diffusers_scripts():
    images = np.linspace(0, 255, 2 * 4 * 4 * 3).astype(np.uint8).reshape(2, 4, 4, 3)

    def script(ours):
        with online() as backend:
            accelerator = start(["tensorboard", "wandb"], ours)
            accelerator.log({"val": {"cat": 0.5, "dog": 1}, "note": "fine"}, step=11)
            for tracker in accelerator.trackers:
                if tracker.name == "tensorboard":
                    tracker.writer.add_images("validation", images, 11, dataformats="NHWC")
                if tracker.name == "wandb":
                    tracker.log({"validation": [wandb.Image(x, caption="a") for x in images]})
            accelerator.log({"loss": 0.5}, step=13)
            run = accelerator.get_tracker("wandb", unwrap=True)
            run.log({"direct": 1}, step=14)
            accelerator.log({"loss": 0.25}, step=15, log_kwargs={"wandb": {"commit": True}})
            accelerator.get_tracker("wandb").log_table("table", columns=["a"], data=[[1]])
            board = accelerator.get_tracker("tensorboard")
            board.log_images({"more": images}, 15, dataformats="NHWC")
            accelerator.log({"loss": 0.125}, step=17)
            run.summary["step"] = run.step
            accelerator.end_training()
        for index, folder in enumerate(sorted(Path("logs/tests").glob("[0-9]*"))):
            folder.rename(f"logs/hparams-{index}")  # its name is the time
        return backend.shown(), everything("logs")

    (shown, files), (stock_shown, stock_files) = with_and_without(script)
    assert_same(shown, stock_shown)
    assert [step for step, _ in shown["charts"]["loss"]] == [*range(12), 13, 15, 17]
    assert shown["charts"]["validation"][0][0] == 11 and len(shown["files"]) == 3
    for found in (files, stock_files):  # the script's own calls to the writer do not wait
        found["tests/events"] = sorted(found["tests/events"][0])
    assert_same(files, stock_files)


def test_dvclive_beside_the_scripts_own_calls():
    pytest.importorskip("dvclive")

    def script(ours):
        accelerator = start("dvclive", ours, init_kwargs={"dvclive": {"save_dvc_exp": False}})
        for step in (20, 30):
            accelerator.log({"loss": 0.5}, step=step)
            accelerator.get_tracker("dvclive", unwrap=True).log_metric("own", step)
        accelerator.end_training()
        return everything("dvclive")

    ours, stock = with_and_without(script)
    assert_same(ours, stock)
    assert ours["plots/metrics/own.tsv"].split()[2:] == [b"21", b"20", b"31", b"30"]


def test_mlflow(store):
    def script(ours):
        accelerator = start("mlflow", ours)
        run_id = accelerator.get_tracker("mlflow", unwrap=True).info.run_id
        accelerator.end_training()
        return mlflow_run(store, run_id)

    before = len(store.search_runs([store.get_experiment_by_name("tests").experiment_id]))
    ours, stock = with_and_without(script)
    assert_same(ours, stock)
    assert len(ours["curves"]["loss"]) == 12
    after = len(store.search_runs([store.get_experiment_by_name("tests").experiment_id]))
    assert after == before + 2
