"""Removing `.item()` gains nothing while any other line still waits for the GPU.

`find_syncs` names those lines, as `asynclog syncs train.py` does for a whole script. On the CPU
it predicts them, and the two loops take about as long as each other.
"""

import argparse
import io
import math
import time

import torch
from torch import nn
from tqdm import tqdm

from asynclog import AsyncLogger, find_syncs, to_device, to_host
from asynclog.sinks import Memory

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--small", action="store_true", help="a quick run, for tests")
small = parser.parse_args().small

device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
on_gpu = device.type == "cuda"
steps = 5 if small else 100
width, rows = (2048, 2048) if on_gpu and not small else (256, 256)

model = nn.Sequential(
    nn.Linear(512, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 1)
).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
pageable = torch.randn(rows, 512)


def with_hidden_waits(logger: AsyncLogger) -> None:
    bar = tqdm(range(steps), file=io.StringIO())
    for step in bar:
        x = pageable.to(device)
        errors = (model(x)[:, 0] - x[:, 1]).square()
        loss = errors[x[:, 0] > 0].mean()
        logger.log(loss, step)
        if not loss.isfinite():
            break
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        bar.set_postfix(loss=loss.detach())


def cured(logger: AsyncLogger) -> None:
    bar = tqdm(range(steps), file=io.StringIO())
    with logger.epoch(0) as epoch:
        for step in bar:
            x = to_device(pageable, device)  # for a loader: epoch.track(loader, device=device)
            errors = (model(x)[:, 0] - x[:, 1]).square()
            mask = x[:, 0] > 0
            loss = (errors * mask).sum() / mask.sum()
            logger.log(loss, step)
            pending = to_host(loss)
            optimizer.zero_grad()
            loss.backward()
            if not math.isfinite(pending.item()):  # it waits for the forward pass only
                break
            optimizer.step()
            bar.set_postfix(epoch.running)


print(f"On {device}:")
for loop in (with_hidden_waits, cured):
    with AsyncLogger(Memory()) as logger, find_syncs(quiet=True) as report:
        loop(logger)
    with AsyncLogger(Memory()) as logger:  # timed apart, as the finder slows a loop
        began = time.perf_counter()
        loop(logger)
        torch.get_device_module(device).synchronize()
        print(f"\n{loop.__name__} took {time.perf_counter() - began:.3f} s\n{report}")
