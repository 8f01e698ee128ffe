"""Lightning scripts leave the same files and runs when they are given `AsyncLogCallback()`."""

import csv
from pathlib import Path

import pytest
import torch

from support.comparing import assert_same, everything, mlflow_run, with_and_without
from support.tensorboard import scalars
from support.wandb import online

pl = pytest.importorskip("lightning.pytorch")

from asynclog.integrations.lightning import AsyncLogCallback  # noqa: E402
from integrations.test_lightning import BATCHES, Thorough, fit, loader  # noqa: E402

pytestmark = pytest.mark.slow


def train(module, *, ours, **options):
    callbacks = [
        pl.callbacks.ModelCheckpoint(monitor="val", filename="{epoch}-{val:.3f}", save_last=True),
        pl.callbacks.LearningRateMonitor("step"),
        pl.callbacks.EarlyStopping("val"),
        *[AsyncLogCallback()] * ours,
    ]
    defaults = {"logger": True, "log_every_n_steps": 1, "enable_checkpointing": True}
    trainer = fit(module, callbacks=callbacks, **defaults | options)
    results = trainer.test(dataloaders=loader(4), ckpt_path="best", verbose=False)
    return results, {name: float(value) for name, value in trainer.logged_metrics.items()}


class Illustrated(Thorough):
    example_input_array = property(lambda self: torch.ones(1, 4))

    def forward(self, x):
        return self.net(x)

    def on_train_start(self):
        self.logger.log_hyperparams(self.hparams, {"hp/accuracy": 0})

    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx % 3 == 0:
            writer = self.logger.experiment
            writer.add_image("batch", batch[0][None].sigmoid(), self.global_step)
            writer.add_histogram("weights", self.net.weight, self.global_step)
            self.logger.log_metrics({"direct": self.net.bias.sum()}, self.global_step)

    def on_validation_end(self):
        name = f"{self.logger.name}-{self.logger.version}-{self.global_step}.txt"
        Path(self.logger.log_dir, name).write_text(type(self.logger).__name__)


def events_by_tag(found):
    """The script's own calls to the writer do not wait for those of Lightning."""
    for path in [path for path in found if path.endswith("events")]:
        found[path] = [sorted(map(str, events)) for events in found[path]]
    return found


@pytest.mark.parametrize("options", [{}, {"accumulate_grad_batches": 2, "val_check_interval": 4}])
def test_the_default_logger_over_two_runs(options):
    def script(ours):
        return [train(Illustrated, ours=ours, **options) for _ in range(2)]

    assert_same(*with_and_without(script))
    ours, stock = (events_by_tag(everything(root, unread=".ckpt")) for root in ("ours", "stock"))
    assert_same(ours, stock)
    assert {f"lightning_logs/version_{n}/checkpoints/last.ckpt" for n in (0, 1)} < set(ours)
    assert b"lr: 0.1" in ours["lightning_logs/version_1/hparams.yaml"]


def test_several_loggers_get_every_step_beside_what_they_had(device):
    def script(ours):
        loggers = [pl.loggers.TensorBoardLogger("tb", version=0), pl.loggers.CSVLogger("csv")]
        accelerator = "cuda" if device == "cuda" else "cpu"
        train(Thorough, ours=ours, logger=loggers, log_every_n_steps=5, accelerator=accelerator)
        with open("csv/lightning_logs/version_0/metrics.csv") as file:
            rows = [{key: x for key, x in row.items() if x} for row in csv.DictReader(file)]
        return scalars("tb/lightning_logs/version_0"), rows

    (curves, rows), (stock_curves, stock_rows) = with_and_without(script)
    assert [step for step, _ in curves["loss"]] == list(range(2 * BATCHES))
    assert [int(row["step"]) for row in rows if "loss" in row] == list(range(2 * BATCHES))
    assert curves.keys() == stock_curves.keys()
    for name, points in stock_curves.items():
        assert set(points) <= set(curves[name]), name
    assert [row for row in rows if row in stock_rows] == stock_rows
    assert everything("ours").keys() == everything("stock").keys()


class ForWandb(Thorough):
    def on_fit_start(self):
        self.logger.watch(self, log="all", log_freq=2, log_graph=False)
        self.logger.experiment.define_metric("val_epoch", summary="min")
        self.logger.experiment.config["extra"] = 1

    def on_validation_epoch_end(self):
        super().on_validation_epoch_end()
        shade = torch.full((3, 4, 4), self.global_step / 20).numpy().transpose(1, 2, 0)
        self.logger.log_image("samples", [(255 * shade).astype("uint8")] * 2, caption=["a", "b"])
        self.logger.log_text("guesses", columns=["step"], data=[[str(self.global_step)]])

    def on_train_batch_end(self, *_):
        self.logger.experiment.log({"direct": self.global_step})

    def on_train_end(self):
        summary = self.logger.experiment.summary
        summary["loss"], summary["seen"] = -1, summary["direct"]


def test_the_wandb_logger():
    def script(ours):
        with online() as backend:
            logger = pl.loggers.WandbLogger(project="tests", id="run")
            train(ForWandb, ours=ours, logger=logger)
            logger.experiment.finish()
        files = sorted(str(path) for path in Path("tests").rglob("*"))
        return backend.shown(), [sorted(row) for row in backend.rows()], files

    ours, stock = with_and_without(script)
    assert_same(ours, stock)
    shown, _, files = ours
    assert {"gradients/net.weight", "samples", "guesses", "loss"} < set(shown["charts"])
    assert (shown["summary"]["loss"], shown["summary"]["seen"]) == (-1, 2 * BATCHES)
    assert "tests/run/checkpoints/last.ckpt" in files


def test_the_scripts_own_wandb_steps_are_not_overtaken_by_the_added_rows():
    class Stepping(Thorough):
        def on_train_epoch_end(self):
            self.logger.experiment.log({"own": self.current_epoch}, step=self.global_step)

    def script(ours):
        with online() as backend:
            logger = pl.loggers.WandbLogger(project="tests")
            train(Stepping, ours=ours, logger=logger, log_every_n_steps=50, max_epochs=4, val=(1,))
            logger.experiment.log({"own": 4}, step=50)
            logger.experiment.finish()
        return [value for _, value in backend.charts()["own"]]

    assert list(with_and_without(script)) == [[0, 1, 2, 3, 4]] * 2


class UsingTheExperiment(Thorough):
    def on_train_batch_end(self, *_):
        self.logger.experiment.log_metric("own", self.global_step)


def test_dvclive():
    dvclive = pytest.importorskip("dvclive.lightning")

    def script(ours):
        return train(
            UsingTheExperiment, ours=ours, logger=dvclive.DVCLiveLogger(save_dvc_exp=False)
        )

    assert_same(*with_and_without(script))
    ours, stock = (everything(root, unread=".ckpt") for root in ("ours", "stock"))
    assert_same(ours, stock)
    assert len(ours["dvclive/plots/metrics/loss.tsv"].splitlines()) > 2 * BATCHES


def test_mlflow(store):
    def script(ours):
        logger = pl.loggers.MLFlowLogger("tests", tracking_uri=store.tracking_uri)
        train(Thorough, ours=ours, logger=logger)
        return mlflow_run(store, logger.run_id)

    ours, stock = with_and_without(script)
    assert_same(ours, stock)
    assert len(ours["curves"]["loss"]) == 2 * BATCHES
