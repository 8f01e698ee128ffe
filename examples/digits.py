"""Trains a small network on handwritten digits, and logs every step to TensorBoard and wandb.

The data is scikit-learn's copy of "Optical Recognition of Handwritten Digits" by E. Alpaydin and
C. Kaynak (1998), from the UCI Machine Learning Repository.
"""

import argparse
import os
import shlex
import sys
import time
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, pad

from asynclog import AsyncLogger

BATCH = 32
HELD_OUT = 300


def load(device: str) -> tuple[Tensor, Tensor]:
    pixels, labels = load_digits(return_X_y=True)
    order = torch.randperm(len(labels))
    x, y = torch.tensor(pixels).float() / 16, torch.tensor(labels)
    return x[order].to(device), y[order].to(device)


def train(
    logger: AsyncLogger, epochs: int, on_step: Callable[[Tensor], object] = lambda loss: None
) -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x, y = load(device)
    layers = OrderedDict(hidden=nn.Linear(64, 128), relu=nn.ReLU(), out=nn.Linear(128, 10))
    model = nn.Sequential(layers).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, fused=True)
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=1)
    logger.watch(model, optimizer, stats="grad_norm")  # each layer, at each step
    logger.config({"batch": BATCH, "epochs": epochs, "device": device})
    logger.image("data/digits", pad(x[:32].view(-1, 1, 8, 8), (1, 1, 1, 1)))

    step = 0
    for index in range(epochs):
        # Dashboards sort by name, so the capitals put "Train" and "Val" on the first screen.
        with logger.epoch(index, "Train") as epoch:
            order = HELD_OUT + torch.randperm(len(x) - HELD_OUT, device=device)
            for rows in epoch.track(order.split(BATCH)):
                logger.step = step
                loss = cross_entropy(model(x[rows]), y[rows])
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                logger.log(loss, name="Train/loss", weight=len(rows))  # returns at once
                on_step(loss)
                step += 1

        with logger.epoch(index, "Val") as val, torch.no_grad():
            for rows in torch.arange(HELD_OUT, device=device).split(128):
                logits = model(x[rows])
                loss = cross_entropy(logits, y[rows])
                accuracy = (logits.argmax(1) == y[rows]).float().mean()
                val.add({"loss": loss, "accuracy": accuracy}, weight=len(rows))
        logger.log(optimizer.param_groups[0]["lr"], name="Train/lr")
        plateau.step(val["loss"])  # the only line that waits for the GPU
    print(f"Accuracy on the held-out digits: {val['accuracy']:.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--out", type=Path, default=Path("runs", time.strftime("demo-%m%d-%H%M%S")))
    options = parser.parse_args()

    os.environ.setdefault("WANDB_MODE", "offline")  # needs no account
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    options.out.mkdir(parents=True, exist_ok=True)
    events = options.out / "tensorboard"
    with wandb.init(project="asynclog-demo", dir=str(options.out)) as run:
        with AsyncLogger(events, run) as logger:
            train(logger, options.epochs)
        wandb_directory = Path(run.dir).parent

    tools = Path(sys.executable).parent
    print("Open the dashboards with:")
    every_point = "--samples_per_plugin", "scalars=1000000"  # or it shows a random 1,000
    print(" ", shlex.join(map(str, [tools / "tensorboard", "--logdir", events, *every_point])))
    print(" ", shlex.join(map(str, [tools / "wandb", "leet", wandb_directory])))


if __name__ == "__main__":
    main()
