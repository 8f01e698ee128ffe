"""The option `watch` in Lightning and transformers: before clipping, and at the loss's step."""

import functools
import pickle
import warnings
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DataLoader

from asynclog import AsyncLogger, AsyncLogWarning
from integrations.test_lightning import QUIET, pl
from integrations.test_transformers import arguments, make
from support import wandb, watching
from support.tensorboard import scalars
from support.watching import Block, Reference, assert_curves, batches

from asynclog.integrations.lightning import AsyncLogCallback  # isort: skip

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, _ = watching.make()

    def on_train_start(self):
        self.reference, self.steps = Reference(self, Block), 0

    def training_step(self, batch):
        self.log("loss", loss := self.net(batch))
        return loss

    def validation_step(self, batch):
        if self.trainer.sanity_checking:
            return self.net(100 * batch)
        self.reference.sees_outputs = False
        self.log("val", self.net(100 * batch))
        self.reference.sees_outputs = True
        return None

    def on_before_optimizer_step(self, optimizer):
        self.reference.before(self.steps)
        self.steps += 1

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def fit(callback, device="cpu", logger=False, module=None, **options):
    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 1e-3, "max_epochs": 2} | options
    trainer = pl.Trainer(
        accelerator=device, devices=1, callbacks=callback, logger=logger, **QUIET, **options
    )
    data = DataLoader(batches(5), batch_size=None)
    trainer.fit(module := module or Module(), data, data)
    assert not trainer.optimizers[0]._optimizer_step_pre_hooks
    return module.reference.curves()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "precision", ["32", "bf16-mixed", pytest.param("16-mixed", marks=pytest.mark.cuda)]
)
def test_lightning(logger, history, device, precision):
    callback = AsyncLogCallback(logger, watch={"outputs": Block})
    if (device, precision) == ("cuda", "16-mixed"):
        scaler = torch.amp.GradScaler(init_scale=64)
        expected = fit(
            callback, device, plugins=pl.plugins.MixedPrecision(precision, device, scaler)
        )
    else:
        expected = fit(callback, device, precision=precision)
    assert_curves(history(), expected)
    assert [step for step, _ in history()["loss"]] == list(range(6))
    assert callback.watch.heatmap().size and pickle.loads(pickle.dumps(callback.watch)).spikes == []


@pytest.mark.slow
def test_lightning_feeds_the_trainers_own_loggers(run, tmp_path):
    board, table = pl.loggers.TensorBoardLogger("board"), pl.loggers.CSVLogger("table")
    loggers = [board, table, pl.loggers.WandbLogger(experiment=run)]
    expected = fit(AsyncLogCallback(watch={"outputs": Block}), logger=loggers)
    run.finish()
    assert_curves(scalars(board.log_dir), expected)
    rows, peak = wandb.rows(tmp_path), max(x for _, x in expected["grad_norm/total"])
    thinned = wandb.curve(rows, "grad_norm/total", "trainer/global_step")
    assert thinned[-1][0] == 5 and max(x for _, x in thinned) == pytest.approx(peak)
    assert len(wandb.curve(rows, "loss", "trainer/global_step")) == 6
    assert "grad_norm/net.head.bias" in (tmp_path / table.log_dir / "metrics.csv").read_text()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"gradient_accumulation_steps": 3, "gradient_checkpointing": True},
        pytest.param({"fp16": True}, marks=pytest.mark.cuda),
    ],
)
def test_transformers_has_trainers_own_norm_as_its_total(logger, history, device, settings):
    if settings.get("fp16") and device == "cpu":
        pytest.skip("fp16 needs a GPU")
    args = arguments(use_cpu=device == "cpu", max_grad_norm=1e-3, eval_strategy="epoch", **settings)
    trainer = make(args=args, async_logger=logger, watch={"outputs": "*.h.0"})
    trainer.train()
    curves = history()
    theirs = [
        (step, pytest.approx(x, rel=1e-4)) for step, x in curves["train/grad_norm"] if x < 1e30
    ]
    assert theirs and curves["grad_norm/total"] == theirs
    assert len(curves["output_rms/transformer.h.0"]) == len(curves["train/loss"])
    assert trainer.watch.heatmap("output_max").size


def replacing(hook, replace):
    """A module that replaces its optimizer once, in that hook of the second epoch."""

    def method(self, *args, **kwargs):
        if self.current_epoch == 1 and self.trainer.optimizers[0] is vars(self)["first"]:
            replace(self.trainer)
        return getattr(Module, hook)(self, *args, **kwargs)

    def on_train_start(self):
        Module.on_train_start(self)
        self.first = self.trainer.optimizers[0]

    members = {hook: functools.wraps(getattr(Module, hook))(method)}
    return type("Replacing", (Module,), members | {"on_train_start": on_train_start})()


@pytest.mark.parametrize("accumulates", [1, 2])
@pytest.mark.parametrize("hook", ["on_train_epoch_start", "on_train_batch_start", "training_step"])
def test_lightning_follows_a_new_optimizer(logger, history, hook, accumulates):
    module = replacing(hook, lambda trainer: trainer.strategy.setup_optimizers(trainer))
    callback = AsyncLogCallback(logger, watch={"outputs": Block})
    expected = fit(callback, module=module, accumulate_grad_batches=accumulates)
    assert module.trainer.optimizers[0] is not module.first
    assert not module.first._optimizer_step_pre_hooks
    assert_curves(history(), expected)


def test_lightning_trains_on_with_a_new_optimizer_that_cannot_be_watched(logger, history):
    def replace(trainer):
        trainer.optimizers = [torch.optim.SGD([torch.ones(1, requires_grad=True)])]

    with pytest.warns(AsyncLogWarning, match="goes on without the watch.*holds none"):
        fit(AsyncLogCallback(logger, watch=True), module=replacing("on_train_epoch_start", replace))
    assert [len(history()[name]) for name in ("grad_norm/total", "loss")] == [3, 6]


def test_a_csv_logger_is_not_warned_of_what_the_user_never_logged(tmp_path):
    module, table = Module(), pl.loggers.CSVLogger("table")
    factors = iter([*[1] * 18, 1e6, 1e6])  # a spike, which has a text
    module.net.head.bias.register_hook(lambda gradient: gradient * next(factors))
    callback = AsyncLogCallback(watch=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit(callback, logger=table, module=module, max_epochs=4)
    assert callback.watch.spikes
    assert not [str(x.message) for x in caught if x.category is AsyncLogWarning]
    assert "grad_norm/total" in (tmp_path / table.log_dir / "metrics.csv").read_text()


def test_transformers_trains_on_with_a_layerwise_optimizer(logger, history):
    from transformers.trainer_pt_utils import LayerWiseDummyOptimizer

    def trainer(watch):
        optimizers = LayerWiseDummyOptimizer({}), None
        return make(async_logger=logger, watch=watch, optimizers=optimizers)

    with pytest.raises(ValueError, match="'grad_mean' is no statistic"):
        trainer({"stats": "grad_mean"}).train()
    with pytest.warns(AsyncLogWarning, match="goes on without the watch.*layerwise"):
        (trained := trainer(True)).train()
    assert trained.watch is None and len(history()["train/loss"]) == trained.state.global_step


@pytest.mark.parametrize("inner", ["plain", "zero"])
def test_accelerates_wrapper_for_deepspeed(logger, history, inner):
    """Without ZeRO or mixed precision, DeepSpeed steps the plain optimizer."""
    from accelerate.utils.deepspeed import DeepSpeedOptimizerWrapper

    make(async_logger=logger)  # which sets Accelerate's state
    model, optimizer = watching.make()
    if inner == "zero":
        zero = SimpleNamespace(optimizer=optimizer, param_groups=optimizer.param_groups)
        with pytest.raises(TypeError, match=r"DeepSpeed's optimizers.*cannot be watched"):
            logger.watch(model, DeepSpeedOptimizerWrapper(zero))
    else:
        logger.watch(model, DeepSpeedOptimizerWrapper(optimizer))
        reference = watching.train_clipped(logger, model, optimizer, batches(2))
        assert_curves(history(), reference.curves())


def test_a_bad_option_is_refused_at_once():
    with pytest.raises(TypeError, match="watch takes True, or options"):
        AsyncLogCallback(watch="all")
    with pytest.raises(TypeError, match="'log_freq'"), AsyncLogger(None) as logger:
        make(async_logger=logger, watch={"log_freq": 1})
