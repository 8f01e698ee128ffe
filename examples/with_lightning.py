"""Lightning: one callback, and `self.log` reaches TensorBoard at every step with no wait.

python examples/with_lightning.py
tensorboard --logdir runs --samples_per_plugin scalars=1000000
"""

import lightning as L
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from asynclog.integrations.lightning import AsyncLogCallback


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 4))

    def training_step(self, batch):
        x, y = batch
        loss = F.cross_entropy(self.net(x), y)
        self.log("train/loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch):
        x, y = batch
        self.log("val/accuracy", (self.net(x).argmax(1) == y).float().mean(), prog_bar=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


def loader(size):
    x = torch.randn(size, 16)
    return DataLoader(TensorDataset(x, x[:, :4].argmax(1)), batch_size=64)


trainer = L.Trainer(
    default_root_dir="runs", callbacks=[AsyncLogCallback()], max_epochs=3, devices=1
)
trainer.fit(Classifier(), loader(4096), loader(512))
