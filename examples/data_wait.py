"""The GPU sits idle while a DataLoader gathers thousands of small rows, one at a time.

`epoch.track` says so in its last line. One cure is to fetch whole batches into pinned memory and
copy them without blocking. If the data fits, a better one is to keep it on the GPU.
"""

import argparse
import time
from collections.abc import Iterable

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from asynclog import AsyncLogger
from asynclog.sinks import Memory

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--small", action="store_true", help="a quick run, for tests")
small = parser.parse_args().small

device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
on_gpu = device.type == "cuda"
steps, batch_size = (5, 500) if small else (50, 5000)
rows, width = steps * batch_size, 1024 if on_gpu else 64

features, targets = torch.randn(rows, 16), torch.randn(rows, 1)
model = nn.Sequential(
    nn.Linear(16, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 1)
).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

Batches = Iterable[tuple[torch.Tensor, torch.Tensor]]


def row_by_row() -> Batches:
    return DataLoader(TensorDataset(features, targets), batch_size, shuffle=True)


def whole_pinned_batches() -> Batches:
    indices = torch.randperm(rows).split(batch_size)
    return DataLoader(TensorDataset(features, targets), None, sampler=indices, pin_memory=on_gpu)


def kept_on_the_device() -> Batches:
    x, y = features.to(device), targets.to(device)
    return ((x[batch], y[batch]) for batch in torch.randperm(rows, device=device).split(batch_size))


def train_step(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    x, y = x.to(device, non_blocking=True), y.to(device, non_blocking=True)
    optimizer.zero_grad()
    loss = nn.functional.mse_loss(model(x), y)
    loss.backward()
    optimizer.step()
    return loss


print(f"On {device}:", flush=True)
for load in (row_by_row, whole_pinned_batches, kept_on_the_device):
    with AsyncLogger(Memory()) as logger:
        logger.log(train_step(*next(iter(load()))), name="warm_up")
        batches = load()
        began = time.perf_counter()
        with logger.epoch(0, load.__name__) as epoch:
            for step, (x, y) in enumerate(epoch.track(batches, total=steps)):
                logger.step = step
                logger.log(train_step(x, y))
        epoch.summary()  # waits for the GPU
        seconds = time.perf_counter() - began
    print(f"{load.__name__} took {seconds:.3f} s\n", flush=True)
