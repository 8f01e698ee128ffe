"""Writes saved-0.2/ into the working directory. Run it with release 0.2 on the path."""

import shutil
import time
import warnings
from pathlib import Path

import torch

from asynclog import AsyncLogger
from asynclog.sinks import Rejected

warnings.simplefilter("ignore")
(OUT := Path("saved-0.2")).mkdir()


class Failing:
    def __init__(self, error):
        self.error = error

    def write(self, batch):
        raise self.error

    write_media = write


def train(logger, steps):
    logger.config({"lr": 0.1, "model": {"name": "é"}})
    for step in steps:
        logger.count("tokens", 10, step)
        logger.log({"loss": step / 4, "big": 2**60 + step}, step)
        logger.flush(timeout=0.1)
    logger.log({"nan": float("nan"), "inf": float("inf")}, steps[-1])
    pixels = torch.arange(18, dtype=torch.uint8).view(2, 3, 3)
    for step in steps[-2:]:
        logger.histogram("weights", torch.tensor([0.0, 1, 4]), step, bins=2)
        logger.image("sample", pixels, step, layout="HWC")
        logger.text("note", "two\nlines, é", step)
        logger.flush(timeout=0.1)


def keep(spill_dir, pattern, name):
    (OUT / name).mkdir()
    for path in Path(spill_dir).glob(f"*/{pattern}"):
        shutil.copy(path, OUT / name)
    assert any((OUT / name).iterdir()), name


for suffix, axis in ("", None), ("-with-axis", "tokens"):
    down, refusing = Failing(ConnectionError("down")), Failing(Rejected("no"))

    train(logger := AsyncLogger(down, axis=axis, spill_dir=f"a{suffix}"), range(4))
    logger.close(timeout=0.5)
    keep(f"a{suffix}", "*.jsonl", f"saved{suffix}")

    with AsyncLogger(refusing, axis=axis, spill_dir=f"b{suffix}") as logger:
        train(logger, range(4))
    keep(f"b{suffix}", "*-refused.jsonl", f"refused{suffix}")

    # The segments as SIGKILL leaves them. The first item of each kind stays in memory.
    train(logger := AsyncLogger(down, axis=axis, spill_dir=f"c{suffix}", backlog_bytes=1), range(4))
    time.sleep(1)
    keep(f"c{suffix}", "*.0*.jsonl", f"spilled{suffix}")
    logger.close(timeout=0.5)
    if axis:
        keep(f"c{suffix}", "*.jsonl", "saved-after-spilling-with-axis")

with AsyncLogger(OUT / "run.jsonl") as logger:
    train(logger, range(4))
with AsyncLogger(OUT / "run.jsonl", resume_step=3, totals={"tokens": 30}) as logger:
    logger.log(9.0, 3)
    logger.flush()
    logger.log(-7.5, 3)  # a correction, to the mean 0.75
    logger.flush()
    logger.config({"resumed": True})
