"""What the docs' examples take for granted: a model, its data, and a loop's variables."""

import itertools  # noqa: F401

import torch
from torch.utils.data import DataLoader, TensorDataset

import asynclog  # noqa: F401
from asynclog import AsyncLogger  # noqa: F401

torch.manual_seed(0)
step, e, epochs, rank, lr = 0, 0, 2, 0, 0.01
model, loss_fn = torch.nn.Linear(4, 1), torch.nn.MSELoss()
optimizer = torch.optim.SGD(model.parameters(), lr=lr)
plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
rows = TensorDataset(torch.randn(64, 4), torch.randn(64, 1))
loader = train_loader = val_loader = DataLoader(rows, 8)
predictions = [(torch.zeros(3, 5), torch.tensor(labels)) for labels in ([1, 2, -100], [0, 3, 4])]


def evaluate(x, y):
    return loss_fn(model(x), y)


def train_step(x, y):
    optimizer.zero_grad()
    (loss := evaluate(x, y)).backward()
    optimizer.step()
    return loss


x, y = rows[:8]
loss, accuracy = train_step(x, y), torch.tensor(0.5)
checkpoint = {"optimizer": optimizer.state_dict()}
