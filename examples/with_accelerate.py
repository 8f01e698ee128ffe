"""Accelerate: add one line, and give `accelerator.log` the tensor instead of `loss.item()`.

python examples/with_accelerate.py
tensorboard --logdir runs --samples_per_plugin scalars=1000000
"""

import torch
from accelerate import Accelerator
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from asynclog.integrations.accelerate import log_in_background

accelerator = Accelerator(log_with="tensorboard", project_dir="runs")
accelerator.init_trackers("accelerate", config={"lr": 3e-3})
log_in_background(accelerator)

inputs = torch.randn(16384, 16)
data = TensorDataset(inputs, inputs[:, :4].argmax(1))
loader = DataLoader(data, batch_size=64, pin_memory=torch.cuda.is_available())
model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 4))
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

for step, (x, y) in enumerate(loader):
    loss = F.cross_entropy(model(x), y)
    accelerator.backward(loss)
    grad_norm = accelerator.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    accelerator.log({"loss": loss, "grad_norm": grad_norm}, step=step)

accelerator.end_training()
