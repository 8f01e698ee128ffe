"""AsyncLogCallback against Lightning's own TensorBoard logger, on the same seed."""

import os
import pickle
import threading
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from asynclog import AsyncLogger, AsyncLogWarning, read_jsonl
from support.tensorboard import distinct, scalars
from support.waiting import ROOT, eventually, run_python, run_script
from support.waits import Waits, assert_adds_none

pl = pytest.importorskip("lightning.pytorch")

from torchmetrics.classification import MulticlassAccuracy  # noqa: E402

from asynclog.integrations import lightning_private  # noqa: E402
from asynclog.integrations.lightning import AsyncLogCallback  # noqa: E402

BATCHES = 7
QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}


class Plain(pl.LightningModule):
    def __init__(self, lr=0.1):
        super().__init__()
        self.save_hyperparameters()
        self.net = torch.nn.Linear(4, 3)

    def loss(self, batch):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("loss", loss, prog_bar=True)
        self.log("bar_only", -loss, prog_bar=True, logger=False)
        return loss

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("val", self.loss(batch), on_step=True, on_epoch=True, prog_bar=True)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), self.hparams.lr)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Thorough(Plain):
    """Logs in every way that there is."""

    def __init__(self):
        super().__init__()
        self.accuracy = MulticlassAccuracy(3)
        self.val_accuracy = MulticlassAccuracy(3)

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.accuracy(self.net(batch[0]), batch[1])
        self.log("accuracy", self.accuracy, on_step=True, on_epoch=True, prog_bar=True)
        self.log_dict({"both": 2 * loss, "constant": 1.0}, on_step=True, on_epoch=True)
        self.log("worst", loss, on_step=False, on_epoch=True, reduce_fx="max")
        return loss

    def on_train_batch_end(self, *_):
        self.log("after_batch", self.net.weight.norm())

    def on_train_epoch_end(self):
        self.log("after_epoch", self.net.bias.sum())

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        super().validation_step(batch, batch_idx)
        self.val_accuracy.update(self.net(batch[0]), batch[1])
        self.log("val_accuracy", self.val_accuracy)

    def on_validation_epoch_end(self):
        self.log("after_validation", self.net.bias.max())

    def test_step(self, batch):
        self.log("test", self.loss(batch), on_step=True, on_epoch=True)


class Manual(Plain):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(super().training_step(batch, batch_idx))
        if batch_idx % 2:
            self.optimizers().step()
            self.optimizers().zero_grad()


class OwnStep(Plain):
    def training_step(self, batch, batch_idx):
        self.log("step", 100.0 * self.global_step)
        return super().training_step(batch, batch_idx)


def loader(batches=BATCHES, device="cpu"):
    x = torch.randn(4 * batches - 1, 4, generator=torch.Generator().manual_seed(batches))
    return DataLoader(TensorDataset(x.to(device), x[:, :3].argmax(1).to(device)), batch_size=4)


def fit(module=Plain, val=(3,), ckpt_path=None, **options):
    torch.manual_seed(0)
    defaults = {"max_epochs": 2, "accelerator": "cpu", "devices": 1, "logger": False, **QUIET}
    trainer = pl.Trainer(**defaults | options)
    device = trainer.strategy.root_device
    val_loaders = [loader(batches, device) for batches in val]
    trainer.fit(module(), loader(device=device), val_loaders, ckpt_path=ckpt_path)
    return trainer


def stock_logger():
    return pl.loggers.TensorBoardLogger("stock", name="", version="", default_hp_metric=False)


def both(run, callbacks=list):
    """Stock logging's curves, and ours."""
    run(logger=stock_logger(), log_every_n_steps=1, callbacks=callbacks())
    with AsyncLogger("ours") as logger:
        run(callbacks=[AsyncLogCallback(logger), *callbacks()])
    return distinct(scalars("stock")), scalars("ours")


@pytest.fixture(autouse=True)
def no_warnings_from_the_worker(capsys):
    yield
    assert "asynclog:" not in capsys.readouterr().err


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"accumulate_grad_batches": 3},
        {"val_check_interval": 3},
        {"val": (3, 5)},
        {"num_sanity_val_steps": 0, "max_steps": 10},
        {"enable_progress_bar": True},
        {"module": Manual},
        {"module": OwnStep, "val": ()},
    ],
    ids=lambda options: "-".join(options),
)
def test_the_curves_are_lightnings_own(options):
    stock, ours = both(lambda **logging: fit(**{"module": Thorough} | options | logging))
    assert len(ours["loss"]) > 5
    assert ours == stock


def test_the_test_stage_has_the_same_curves():
    def run(**logging):
        trainer = fit(Thorough, **logging)
        trainer.test(trainer.lightning_module, loader(4), verbose=False)

    stock, ours = both(run)
    assert len(ours["test_step"]) == 4
    assert ours == stock


def test_a_resumed_run_has_the_same_curves():
    fit(max_epochs=1, accumulate_grad_batches=2).save_checkpoint("first.ckpt")
    stock, ours = both(
        lambda **logging: fit(ckpt_path="first.ckpt", accumulate_grad_batches=2, **logging)
    )
    assert [step for step, _ in ours["loss"]] == [4, 5, 6, 7]
    assert ours == stock


def test_the_learning_rate_monitor_logs_through_it():
    stock, ours = both(
        lambda **logging: fit(**logging | {"log_every_n_steps": 1}),
        lambda: [pl.callbacks.LearningRateMonitor("step")],
    )
    assert len(ours["lr-SGD"]) == 2 * BATCHES
    assert ours == stock


def test_a_value_that_is_logged_only_sometimes_is_not_repeated():
    class Sometimes(Plain):
        def training_step(self, batch, batch_idx):
            if batch_idx % 3 == 0:
                self.log("rare", 1.0)
            return super().training_step(batch, batch_idx)

        def validation_step(self, batch, batch_idx):
            if batch_idx == 1:
                self.log("rare_val", 1.0, on_step=True, on_epoch=False)

    stock, ours = both(lambda **logging: fit(Sometimes, **logging))
    assert len(stock.pop("rare")) == 2 * BATCHES
    assert len(stock.pop("rare_val")) == 4
    assert ours.pop("rare") == [(step, 1.0) for step in (0, 3, 6, 7, 10, 13)]
    assert ours.pop("rare_val") == [(1, 1.0), (4, 1.0)]
    assert ours == stock


def test_two_results_at_one_step_are_not_averaged(logger, history):
    trainer = fit(Thorough, callbacks=[AsyncLogCallback(logger)], max_epochs=1)
    module = trainer.lightning_module
    module.test_step = lambda batch: module.log("test", module.loss(batch))
    first, second = (trainer.test(module, loader(n), verbose=False)[0]["test"] for n in (2, 3))
    assert first != second
    assert history()["test"] == [(BATCHES, first)]


def test_checkpoints_and_early_stopping_work_as_without_it(logger):
    def run(root, *callbacks):
        best = pl.callbacks.ModelCheckpoint(monitor="val", mode="max", filename="{epoch}-{val}")
        stop = pl.callbacks.EarlyStopping("val", mode="max", patience=2)
        options = {"enable_checkpointing": True, "max_epochs": 20, "default_root_dir": root}
        trainer = fit(callbacks=[*callbacks, best, stop], **options)
        return trainer.current_epoch, os.path.relpath(best.best_model_path, root)

    epochs, path = run("ours", AsyncLogCallback(logger))
    assert epochs == 3
    assert (epochs, path) == run("stock")


def test_another_logger_keeps_its_own_pace(logger, history):
    fit(logger=stock_logger(), log_every_n_steps=5, callbacks=[AsyncLogCallback(logger)])
    assert len(history()["loss"]) == 2 * BATCHES
    assert scalars("stock")["loss"] == history()["loss"][4::5]


def test_windows_leave_results_alone(memory):
    options = {"module": Thorough, "max_epochs": 5}
    fit(logger=stock_logger(), **options)
    with AsyncLogger(memory, every=50) as logger:
        fit(callbacks=[AsyncLogCallback(logger)], **options)
    for name in ("val_epoch", "val_accuracy", "worst", "both_epoch", "after_epoch"):
        assert len(memory.history[name]) == 5
        assert memory.history[name] == scalars("stock")[name]
    assert len(memory.history["loss"]) == 1
    assert memory.history["epoch"] == [(5 * BATCHES - 1, 4)]


def test_a_module_finds_a_logger_and_its_folder_where_the_trainer_has_none(logger, memory):
    class Drawing(Plain):
        def on_train_end(self):
            self.logger.experiment.image("weights", self.net.weight.sigmoid())
            assert self.logger.log_dir == self.trainer.log_dir == self.trainer.default_root_dir

    fit(Drawing, callbacks=[AsyncLogCallback(logger)])
    assert list(memory.media) == ["weights"]


def test_hyperparameters_become_the_config(logger, memory):
    class WithTable(Plain):
        def __init__(self):
            super().__init__()
            self.save_hyperparameters({"table": torch.zeros(1000, 128).numpy()})

    with pytest.warns(AsyncLogWarning, match="a short text in place of 'table'"):
        fit(WithTable, callbacks=[AsyncLogCallback(logger)])
    assert memory.config == {"lr": 0.1, "table": "<ndarray of shape (1000, 128)>"}


class Recording(pl.loggers.Logger):
    name = version = ""

    def __init__(self):
        super().__init__()
        self.rows, self.threads = [], set()

    def log_metrics(self, metrics, step):
        self.rows.append({"step": step, **metrics})
        self.threads.add(threading.current_thread().name)

    def log_hyperparams(self, params):
        pass

    def steps(self, name):
        return [row["step"] for row in self.rows if name in row]


@pytest.mark.parametrize(("every_step", "steps"), [(True, range(BATCHES)), (False, [2, 5])])
def test_a_logger_of_the_users_own_class_is_fed_from_the_background(every_step, steps):
    class Sparse(Plain):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 0:
                self.log("first", 1.0)

        def on_train_end(self):
            assert own.steps("loss") == list(steps)

    options = {"logger": (own := Recording()), "log_every_n_steps": 3, "max_epochs": 1}
    fit(Sparse, callbacks=[AsyncLogCallback(every_step=every_step)], **options)
    assert own.threads == {"asynclog-Recording"}
    assert own.steps("first") == [0] * every_step + [2, 5]  # Lightning repeats it in its own rows


def test_one_that_holds_the_trainer_is_called_as_before():
    class Introducing(Plain):
        def prepare_data(self):
            self.logger.trainer = self.trainer

    with pytest.warns(AsyncLogWarning, match="Recording is called as before"):
        options = {"logger": (own := Recording()), "log_every_n_steps": 3, "max_epochs": 1}
        fit(Introducing, callbacks=[AsyncLogCallback()], **options)
    assert (own.threads, own.steps("loss")) == ({"MainThread"}, [2, 5])


def test_a_logger_that_is_set_late_takes_nothing_away(logger, history):
    class Late(Plain):
        def on_fit_start(self):
            self.trainer.logger = own

    own = Recording()
    fit(Late, callbacks=[AsyncLogCallback(), AsyncLogCallback(logger)])
    assert own.steps("loss") == [step for step, _ in history()["loss"]] == list(range(2 * BATCHES))


class Inspecting(pl.Callback):
    batches = 0

    def on_train_batch_end(self, trainer, module, outputs, *_):
        assert trainer.progress_bar_metrics["loss"] == outputs["loss"].item()
        self.batches += 1

    def on_train_start(self, trainer, module):
        assert pickle.loads(pickle.dumps(trainer)).logger.rows == trainer.logger.rows


def test_callbacks_see_exact_values_and_can_copy_the_trainer():
    fit(logger=Recording(), callbacks=[AsyncLogCallback(), watch := Inspecting()], max_epochs=1)
    assert watch.batches == BATCHES


def test_the_trainers_own_logger_is_fed_though_the_device_lags(fake_device):
    class Lagging(pl.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            if batch_idx == BATCHES - 1:
                assert "loss" not in scalars("stock")
                fake_device.resume()

    try:
        fit(logger=stock_logger(), callbacks=[AsyncLogCallback(), Lagging()], max_epochs=1, val=())
    finally:
        fake_device.resume()
    assert [step for step, _ in scalars("stock")["loss"]] == list(range(BATCHES))


def test_a_tuners_trial_steps_are_not_logged(logger, history):
    def run(*callbacks, **options):
        finder = pl.callbacks.LearningRateFinder(num_training_steps=15, update_attr=False)
        fit(callbacks=[*callbacks, finder], max_epochs=4, val=(), **options)

    run(AsyncLogCallback(logger))
    run(logger=stock_logger(), log_every_n_steps=1)
    assert history()["loss"] == scalars("stock")["loss"]


@pytest.mark.parametrize("bar", ["TQDMProgressBar", "RichProgressBar"])
def test_no_step_reads_a_tensor_and_the_bar_shows_values(bar, fake_device, logger, monkeypatch):
    reads, shown = [], []
    item = torch.Tensor.item
    monkeypatch.setattr(torch.Tensor, "item", lambda tensor: reads.append(1) or item(tensor))

    class Watch(pl.Callback):
        def on_train_epoch_start(self, *_):
            reads.clear()

        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            def metrics():
                return trainer.progress_bar_callback.get_metrics(trainer, module)

            if batch_idx == BATCHES - 1:
                assert metrics() == {}  # the device has finished nothing so far
                fake_device.resume()
                eventually(lambda: metrics().get("loss") == item(outputs["loss"]))
                shown.append(metrics())
                assert not reads

    callbacks = [AsyncLogCallback(logger), Watch(), getattr(pl.callbacks, bar)()]
    try:
        trainer = fit(callbacks=callbacks, enable_progress_bar=True, max_epochs=1)
    finally:
        fake_device.resume()
    assert shown[0]["bar_only"] == -shown[0]["loss"]
    assert trainer.progress_bar_metrics == fit(max_epochs=1).progress_bar_metrics


def test_the_trainer_is_left_as_it_was_even_after_an_exception(logger, history):
    class Failing(Plain):
        def on_train_epoch_end(self):
            raise KeyError("failed")

    trainer = pl.Trainer(logger=False, callbacks=[AsyncLogCallback(logger)], devices=1, **QUIET)
    stock = type(trainer._logger_connector)
    with pytest.raises(KeyError, match="failed"):
        trainer.fit(Failing(), loader())
    assert trainer.loggers == []
    assert type(trainer._logger_connector) is stock
    assert len(history()["loss"]) == BATCHES


def test_without_a_private_name_it_warns_and_logs_as_any_logger(monkeypatch):
    monkeypatch.setattr(lightning_private, "NAMES", (*lightning_private.NAMES, "_renamed"))
    with pytest.warns(AsyncLogWarning, match="this version of Lightning"):
        stock, ours = both(lambda **logging: fit(Thorough, **logging | {"log_every_n_steps": 1}))
    assert ours == stock


def test_it_serves_pytorch_lightning_too(logger, history):
    old = pytest.importorskip("pytorch_lightning")

    class Module(old.LightningModule):
        def validation_step(self, batch, batch_idx):
            self.log("index", float(batch_idx), on_step=True, prog_bar=True)

    trainer = old.Trainer(logger=False, callbacks=[AsyncLogCallback(logger)], devices=1, **QUIET)
    trainer.validate(Module(), loader(3), verbose=False)
    assert history()["index_step"] == [(0, 0), (1, 1), (2, 2)]


@pytest.mark.slow
def test_of_two_ranks_the_first_logs_unless_the_logger_combines_them():
    script = Path("ranks.py")
    script.write_text(
        """
import lightning.pytorch as pl, torch
from asynclog import AsyncLogger
from asynclog.integrations.lightning import AsyncLogCallback

class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(1, 1)
    def training_step(self, batch):
        self.log("rank", float(self.global_rank))
        self.log("own/tokens", 1.0)
        self.log("all/tokens", 1.0, sync_dist=True, reduce_fx="sum")
        return self.net(batch).sum()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())

torch.distributed.init_process_group("gloo")
combined = AsyncLogger("all.jsonl", distributed=True, reduce={"*/tokens": "sum"})
with AsyncLogger("first.jsonl") as first, combined:
    callbacks = [AsyncLogCallback(first), AsyncLogCallback(combined)]
    trainer = pl.Trainer(
        accelerator="cpu", devices=2, max_steps=3, logger=False, callbacks=callbacks
    )
    trainer.fit(Module(), torch.utils.data.DataLoader(torch.ones(8, 1)))
"""
    )
    launch = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    _, err = run_python("-m", "torch.distributed.run", *launch, "--local-addr=127.0.0.1", script)
    assert "asynclog:" not in err
    assert read_jsonl("first.jsonl")["rank"] == [(0, 0), (1, 0), (2, 0)]
    assert read_jsonl("all.jsonl")["rank"] == [(0, 0.5), (1, 0.5), (2, 0.5)]
    for name in ("own/tokens", "all/tokens"):  # what Lightning has added up is not added up again
        assert read_jsonl("all.jsonl")[name] == [(0, 2), (1, 2), (2, 2)]


@pytest.mark.slow
def test_a_missing_lightning_is_named():
    source = """
        import sys
        sys.modules["lightning"] = sys.modules["pytorch_lightning"] = None
        import asynclog.integrations.lightning
    """
    assert "pip install lightning" in run_script(source, status=1)[1]


@pytest.mark.slow
def test_the_example_runs():
    run_python(ROOT / "examples/with_lightning.py")
    curves = scalars("runs/lightning_logs/version_0")
    assert len(curves["train/loss"]) == 192
    assert curves["val/accuracy"][-1][1] > 0.8


def waits(module, callbacks=(), **options):
    """From the second step to the last."""

    class Counting(pl.Callback):
        def on_train_batch_start(self, trainer, *_):
            counter.start() if 1 <= trainer.global_step < trainer.max_steps - 1 else counter.stop()

    with Waits() as counter:
        fit(module, accelerator="cuda", callbacks=[*callbacks, Counting()], **options)
    return counter.places


@pytest.mark.cuda
@pytest.mark.parametrize("bar", [False, True])
def test_on_a_gpu_it_adds_no_wait(bar, logger, history):
    class Silent(Plain):
        def log(self, *args, **kwargs):
            super().log(*args, **kwargs | {"prog_bar": False})

    # With a bar, the end of an epoch waits. Without one, validation is inside the count too.
    options = {"max_steps": BATCHES if bar else BATCHES + 3, "enable_progress_bar": bar}
    none = waits(Silent, **options)
    stock = waits(Plain, logger=stock_logger(), log_every_n_steps=1, **options)
    ours = waits(Plain, [AsyncLogCallback(logger)], **options)
    assert_adds_none(ours, stock=stock, none=none)
    assert dict(history()["loss"]) == pytest.approx(dict(scalars("stock")["loss"]), rel=1e-4)

    own = pl.loggers.TensorBoardLogger("own", name="", version="")
    ours = waits(Plain, [AsyncLogCallback()], logger=own, log_every_n_steps=2, **options)
    assert_adds_none(ours, stock=stock, none=none)
    assert dict(scalars("own")["loss"]) == pytest.approx(dict(history()["loss"]), rel=1e-4)
