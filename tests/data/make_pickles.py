"""Writes pickles-0.1.pickle into the working directory. Run it with release 0.1 on the path."""

import pickle
from pathlib import Path

import torch

import asynclog
from asynclog import AsyncLogger
from asynclog.integrations.accelerate import AsyncLogTracker
from asynclog.integrations.lightning import AsyncLogCallback
from asynclog.sinks import Console, Jsonl, Memory, MLflow, Rejected, TensorBoard, Wandb


class Keeper:
    def write(self, batch):
        self.batch, self.rows = batch, list(batch.rows())

    def write_media(self, media):
        self.media = media


memory, keeper = Memory(), Keeper()
used = [TensorBoard("run"), Jsonl("run.jsonl"), Console()]
with AsyncLogger(memory, keeper, *used, strict=True) as logger:
    logger.config({"lr": 0.1})
    logger.histogram("weights", torch.tensor([0.0, 1, 4]), 0, bins=2)
    logger.image("sample", torch.ones(2, 3), 0)
    logger.text("note", "hello", 0)
    logger.flush()
    logger.log({"loss": 2.5, "tokens": 2**60 + 1}, 0)
    logger.log(1.25, 1)
with asynclog.find_syncs(quiet=True) as report:
    torch.ones(()).item()
with asynclog.SummaryWriter("written") as writer:
    writer.add_scalar("loss", 2.5, 0)

objects = {
    "logger": logger,
    "memory": memory,
    "media": memory.media,
    "envelope": keeper.media,
    "batch": keeper.batch,
    "rows": keeper.rows,
    "new sinks": [TensorBoard("run"), Jsonl("run.jsonl"), Console(), MLflow(), Wandb(), Memory()],
    "used sinks": used,
    "closed writer": writer,
    "callback": AsyncLogCallback(logger),
    "tracker": AsyncLogTracker(logger),
    "report": report,
    "errors": [asynclog.NonFiniteError("nan"), Rejected("no")],
}
each = {name: pickle.dumps(value) for name, value in objects.items()}
Path("pickles-0.1.pickle").write_bytes(pickle.dumps(each))
