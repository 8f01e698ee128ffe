"""Whole training scripts on real model classes, each written in three ways and raced.

A round runs a block of steps of each way, in shuffled order, on one model. A speed-up is the mean
of the middle half, over the rounds, of the stock script's step time over that way's.
"""

import gc
import itertools
import random
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import nullcontext
from importlib.util import find_spec
from typing import Self

import torch

from asynclog import AsyncLogger, read_table
from benchmarks.frameworks import undisturbed
from benchmarks.race import for_seconds
from benchmarks.scripts import frameworks, one_wait, plain
from benchmarks.scripts.base import Clock, Script
from benchmarks.spread import Estimate, estimate, midmean
from benchmarks.threads import thread_seconds, threads_named

SCRIPTS: list[type[Script]] = [*frameworks.SCRIPTS, *plain.SCRIPTS]
WAYS = ("stock", "asynclog", "by hand", "stock again")
BACKGROUND_S = 4.2


class Log:
    """A logger to TensorBoard, whose points are counted at the end."""

    def __enter__(self) -> Self:
        self._directory = tempfile.TemporaryDirectory()
        self.logger, self.steps = AsyncLogger(self._directory.name), 0
        return self

    def __exit__(self, error: type | None, *_: object) -> None:
        with self._directory as directory:
            self.logger.close()
            count = list(read_table(directory)["name"]).count("train/loss")
        if error is None and count != self.steps:
            raise RuntimeError(f"{count} of {self.steps} steps were logged")


def porting(device: str, quick: bool) -> Iterator[dict]:
    return run(device, quick, one_wait.SCRIPTS)


def run(device: str, quick: bool, kinds: list[type[Script]] = SCRIPTS) -> Iterator[dict]:
    for kind in kinds:
        if not find_spec(kind.library):
            print(f"{kind.name} is left out: it needs {kind.library}", file=sys.stderr)
            continue
        torch.manual_seed(0)
        with undisturbed():
            script = kind(device, small=quick or device == "cpu")
            row = race(script, 0 if quick else script.seconds)
        del script
        gc.collect()
        torch.cuda.empty_cache()
        yield row


def race(script: Script, seconds: float) -> dict:
    steps = 2 if script.small else script.steps
    shuffler, rounds, share = random.Random(0), [], 0.0
    # A new logger for each block would disturb a CPU-bound loop. Frameworks count steps anew.
    with Log() if script.is_cpu_bound else nullcontext() as log:
        for way in WAYS[:3] if seconds else ():  # to warm up
            time_block(script, way, 1, log)
        for _ in itertools.takewhile(for_seconds(seconds), itertools.count()):
            order = shuffler.sample(WAYS, len(WAYS))
            rounds.append({way: time_block(script, way, steps, log) for way in order})
        step_ms = estimate([times["stock"] for times in rounds])
        if log and seconds:  # its short blocks miss the worker's wake-ups, so add those in full
            share = background_share(script, round(1e3 * BACKGROUND_S / step_ms.value), log)

    def speed_up(way: str, over: str) -> Estimate:
        ratio = estimate([times[over] / times[way] for times in rounds], midmean)
        return ratio.times(1 / (1 + share)) if way == "asynclog" else ratio

    return {
        "script": script.name,
        "stock, ms": step_ms,
        **{way: speed_up(way, "stock") for way in WAYS[1:]},
        "asynclog over by hand": speed_up("asynclog", "by hand"),
        "background, %": 100 * share or None,
        "rounds": len(rounds),
    }


def time_block(script: Script, way: str, steps: int, log: Log | None) -> float:
    """The ms of a step."""
    clock = Clock(script.device, script.lead, steps)
    if way == "asynclog":
        with nullcontext(log) if log else Log() as log:
            clock.first_step, log.steps = log.steps, log.steps + clock.steps
            script.ours(clock, log.logger)
    else:
        (script.by_hand if way == "by hand" else script.stock)(clock)
    return clock.step_ms()


def background_share(script: Script, steps: int, log: Log) -> float:
    """The CPU time of the logger's threads, over the time of the loop."""
    threads = threads_named("asynclog")
    before, began = thread_seconds(threads), time.perf_counter()
    time_block(script, "asynclog", steps, log)
    return (thread_seconds(threads) - before) / (time.perf_counter() - began)
