"""A script's own counts are logged at the framework's step."""

import torch
from torch.utils.data import DataLoader
from transformers import TrainerCallback

from integrations.test_lightning import QUIET, pl
from integrations.test_transformers import arguments, make

from asynclog.integrations.lightning import AsyncLogCallback  # isort: skip


def test_lightning(logger, history):
    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(()))

        def training_step(self, batch):
            logger.count("batches")
            self.log("loss", loss := self.weight * batch)
            return loss

        def validation_step(self, batch):
            self.log("val", batch, on_step=True)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    options = {"accumulate_grad_batches": 2, "max_epochs": 2, "accelerator": "cpu", **QUIET}
    data = DataLoader(torch.ones(6), batch_size=None)
    pl.Trainer(callbacks=AsyncLogCallback(logger), logger=False, **options).fit(
        Module(), data, data
    )
    assert history()["batches"] == [(step, 2 * (step + 1)) for step, _ in history()["loss"]]
    logger.log(0, 99, name="after")
    logger.count("batches")
    assert history()["batches"][-1] == (99, 13)


def test_transformers(logger, history):
    class Counting(TrainerCallback):
        def on_substep_end(self, *_, **__):
            logger.count("batches")

        on_step_end = on_substep_end

    args = arguments(gradient_accumulation_steps=2, eval_on_start=True, max_steps=2)
    make(args=args, async_logger=logger, callbacks=[Counting()]).train()
    assert history()["batches"] == [(1, 2), (2, 4)]
    assert [step for step, _ in history()["train/loss"]] == [1, 2]
