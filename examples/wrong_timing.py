"""`time.time()` around GPU code times its launch, and the cost lands on the next line that waits.

`torch.cuda.synchronize()` gives true times, but slows the loop. `logger.timer` gives them without.
On the CPU, which does its work at once, all three agree.
"""

import argparse
import time

import torch
from torch import nn

from asynclog import AsyncLogger
from asynclog.sinks import Memory

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--small", action="store_true", help="a quick run, for tests")
small = parser.parse_args().small

device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
synchronize = torch.get_device_module(device).synchronize
steps = 5 if small else 50
width, rows = (2048, 4096) if device.type == "cuda" and not small else (256, 256)

model = nn.Sequential(*(nn.Linear(width, width) for _ in range(4))).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
x = torch.randn(rows, width, device=device)


def prepare_batch() -> None:
    time.sleep(0.004)  # stands for work on the host, which the GPU could overlap


def train_step() -> torch.Tensor:
    optimizer.zero_grad()
    loss = model(x).square().mean()
    loss.backward()
    optimizer.step()
    return loss


def with_the_host_clock() -> str:
    training = reading = 0.0
    for _ in range(steps):
        prepare_batch()
        began = time.time()
        loss = train_step()
        trained = time.time()
        loss.item()
        training += trained - began
        reading += time.time() - trained
    return f"train_step {training / steps * 1e3:5.2f} ms, item {reading / steps * 1e3:.2f} ms"


def with_synchronize() -> str:
    training = 0.0
    for _ in range(steps):
        prepare_batch()
        began = time.time()
        train_step()
        synchronize()
        training += time.time() - began
    return f"train_step {training / steps * 1e3:5.2f} ms"


def with_a_timer() -> str:
    with logger.epoch(0) as epoch:
        for step in range(steps):
            logger.step = step
            prepare_batch()
            with logger.timer("train_step"):
                loss = train_step()
            logger.log(loss)
    return f"train_step {epoch['time/train_step']:5.2f} ms"


with AsyncLogger(Memory()) as logger:
    logger.log(train_step(), 0, name="warm_up")
    print(f"On {device}:")
    for label, loop in [
        ("time.time()", with_the_host_clock),
        ("synchronize()", with_synchronize),
        ("logger.timer()", with_a_timer),
    ]:
        synchronize()
        began = time.perf_counter()
        verdict = loop()
        synchronize()
        print(f"{label:15} loop took {time.perf_counter() - began:.3f} s, and says: {verdict}")
