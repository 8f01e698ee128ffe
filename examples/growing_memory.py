"""Losses that are kept, to avoid `.item()`, keep their graphs, and memory grows with every step.

It is worst for a loss that never sees `backward()`, as its graph still holds the activations.
Logging the memory in use reveals it. The logger keeps only numbers: `Memory` takes the place of
the list, and the epoch's summary that of the running sum.
"""

import argparse
import copy
import mmap
import time
from pathlib import Path

import torch
from torch import nn

from asynclog import AsyncLogger
from asynclog.sinks import Memory

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--small", action="store_true", help="a quick run, for tests")
small = parser.parse_args().small

device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
steps = 20 if small else 100

model = nn.Sequential(nn.Linear(16, 1024), nn.ReLU(), nn.Linear(1024, 1)).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
train_x, held_out_x = torch.randn(2, 1024, 16, device=device)


def megabytes_in_use() -> float:
    if device.type == "cuda":
        return torch.cuda.memory_allocated() / 1e6
    pages = Path("/proc/self/statm")  # Linux only
    return int(pages.read_text().split()[1]) * mmap.PAGESIZE / 1e6 if pages.exists() else 0.0


def train_step() -> torch.Tensor:
    """Gives the loss on held-out data."""
    optimizer.zero_grad()
    model(train_x).square().mean().backward()
    optimizer.step()
    return model(held_out_x).square().mean()


def keeping_tensors(logger: AsyncLogger) -> float:
    losses = []
    for step in range(steps):
        losses.append(train_step())
        logger.log({"memory_mb": megabytes_in_use()}, step)
    return torch.stack(losses).mean().item()


def cured(logger: AsyncLogger) -> float:
    with logger.epoch(0) as epoch:
        for step in range(steps):
            logger.log({"loss": train_step(), "memory_mb": megabytes_in_use()}, step)
    return epoch["loss"]  # each step's loss is in memory.history["loss"]


with AsyncLogger(None) as logger:
    logger.log(train_step(), name="warm_up")
start = copy.deepcopy(model.state_dict())

print(f"On {device}:")
for loop in (keeping_tensors, cured):
    model.load_state_dict(start)
    memory = Memory()
    with AsyncLogger(memory) as logger:
        began = time.perf_counter()
        mean = loop(logger)
        seconds = time.perf_counter() - began
    (_, first), *_, (_, last) = memory.history["memory_mb"]
    growth = f"memory grew by {max(last - first, 0):.0f} MB"
    print(f"{loop.__name__:15} took {seconds:.3f} s, mean loss {mean:.4f}, {growth}")
