"""Writes events-0.2/ into the working directory. Run it with release 0.2 on the path."""

import json
import socket
import time
import warnings
from pathlib import Path

import fsspec
from torch.utils.tensorboard import SummaryWriter

from asynclog import AsyncLogger, replay

socket.gethostname = lambda: "host"
warnings.filterwarnings("ignore", ".*already holds a run")


def train(target, steps, **options):
    """Each point is first written as its step, and then corrected to its step + 1."""
    with AsyncLogger(target, **options) as logger:
        logger.config({"steps": len(steps)})
        for step in steps:
            logger.log(step, step)
            logger.flush()
            logger.log(step + 2, step)


for root in ("events-0.2/local", "memory://remote"):
    train(root, range(3))
    train(root, [2], resume_step=2)
    train(root, [2, 0])  # a second run
fsspec.filesystem("memory").get("remote", "events-0.2/remote", recursive=True)

with SummaryWriter("events-0.2/given") as writer:
    for value in range(2):
        writer.add_scalar("mine", value)
    train(writer, range(2))

with AsyncLogger("events-0.2/replayed") as logger:
    logger.log(0, 0)
rows = [{"step": step, "time": time.time(), "values": {"loss": step + 1}} for step in range(2)]
(saved := Path("saved.jsonl")).write_text("".join(json.dumps(row) + "\n" for row in rows))
replay(saved, "events-0.2/replayed")
saved.unlink()
