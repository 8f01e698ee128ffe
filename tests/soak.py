"""Logs from several threads while sinks fail, stall and recover, and accounts for every value.

One sink is down until it is more than ten times `backlog_bytes` behind, and then catches up.
"""

import argparse
import contextlib
import math
import random
import tempfile
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import torch

from asynclog import AsyncLogger, AsyncLogWarning

THREADS = 4
BYTES_PER_VALUE = 34  # in a backlog
OUTAGE_IN_BACKLOGS = 10
MAX_GROWTH_MIB = 32
# Steps that a thread may be ahead of the worker. Calls that wait for it take up to 150 MiB, which
# would hide what the backlog does.
MAX_LEAD = 5_000


class Moody:
    """Checks that each value is the next of its thread, between spells of failing and stalling."""

    def __init__(self, seed, calm):
        self.arrived = [0] * THREADS
        self.wrong = 0
        self.failures = 0
        self._random = random.Random(seed)
        self._calm = calm
        self._failing_until = math.inf  # the first spell begins with the first call

    def write(self, batch):
        self.misbehave(0.3)
        threads = np.array([int(name) for name in list(batch.names)])[batch.ids]
        self.wrong += (batch.values != batch.steps * THREADS + threads).sum()
        for thread in range(THREADS):
            steps = batch.steps[threads == thread]
            self.wrong += (steps != self.arrived[thread] + np.arange(len(steps))).sum()
            self.arrived[thread] += len(steps)

    def misbehave(self, chance):
        if self._calm.is_set() and self.failures:
            return
        self._failing_until = min(self._failing_until, time.monotonic() + 0.5)
        if self._random.random() < chance:
            time.sleep(self._random.random() * 0.3)
        if self._random.random() < chance and time.monotonic() > self._failing_until + 0.3:
            self._failing_until = time.monotonic() + self._random.random() * 0.5
        if time.monotonic() < self._failing_until:
            self.failures += 1
            raise OSError("in a mood")


class MoodyRows(Moody):
    """Fails between rows."""

    def write(self, batch):
        for index, (step, _, values) in enumerate(batch.rows()):
            if index % 1000 == 500:
                self.misbehave(0.01)
            for name, value in values.items():
                self.wrong += (step, value) != (self.arrived[int(name)], step * THREADS + int(name))
                self.arrived[int(name)] += 1
            yield 1


class Down(Moody):
    is_down = True

    def misbehave(self, chance):
        if self.is_down:
            self.failures += 1
            raise OSError("down")


def soak(steps, seed, directory):
    """The outage lasts for the first four fifths of the run."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    outage_values = THREADS * steps * 4 // 5
    backlog_bytes = outage_values * BYTES_PER_VALUE // OUTAGE_IN_BACKLOGS
    calm = threading.Event()
    sinks = {kind.__name__: kind(seed + i, calm) for i, kind in enumerate((Moody, MoodyRows, Down))}
    logger = AsyncLogger(*sinks.values(), backlog_bytes=backlog_bytes, spill_dir=directory)
    samples = []  # values that `Down` lacks, and MiB in memory and on disk

    def train(thread):
        value = torch.tensor(thread, device=device)
        for step in range(steps):
            logger.log(value, step, name=str(thread))
            value += THREADS
            while (
                not step % 100 and logger.latest.get(str(thread), 0) < (step - MAX_LEAD) * THREADS
            ):
                time.sleep(0.01)
            if step % (steps // 50) == 0 and thread == 0:
                logger.flush(timeout=0)  # a deadline that is missed must do no harm

    with warnings.catch_warnings(), ThreadPoolExecutor(THREADS) as pool:
        warnings.simplefilter("ignore", AsyncLogWarning)
        training = [pool.submit(train, thread) for thread in range(THREADS)]
        while (stats := logger.stats()["Down"])["written"] + stats["dropped"] < THREADS * steps:
            samples.append(
                (stats["pending"], psutil.Process().memory_info().rss / 2**20, mib_in(directory))
            )
            sinks["Down"].is_down &= stats["pending"] < outage_values
            if all(each.done() for each in training):
                calm.set()
                sinks["Down"].is_down &= not stats["dropped"]
                [each.result() for each in training]
            time.sleep(0.1)
        is_complete = logger.close()

    for label, stats in logger.stats().items():
        sink = sinks[label]
        print(f"{label}: {sink.failures} failures, {stats['written']:,} values written")
        assert sink.failures
        assert not sink.wrong, "a value is wrong, repeated, missing or out of order"
        assert sink.arrived == [steps] * THREADS and stats["written"] == THREADS * steps
    assert is_complete and not list(Path(directory).iterdir())

    behind, resident, on_disk = np.array(samples).T
    # By the time that twice the bound is waiting, the memory is in full use.
    settled = np.argmax(behind * BYTES_PER_VALUE >= 2 * backlog_bytes)
    early, late = resident[: settled + 1].max(), resident[settled:].max()
    print(
        f"Outage: {behind.max() * BYTES_PER_VALUE / backlog_bytes:.1f} times a backlog of "
        f"{backlog_bytes / 2**20:.1f} MiB, with at most {on_disk.max():.0f} MiB on disk\n"
        f"Resident memory: at most {early:.0f} MiB up to twice the backlog, {late:.0f} MiB after"
    )
    assert behind.max() >= outage_values and on_disk.max() > 0
    assert late - early < MAX_GROWTH_MIB, "memory grows"


def mib_in(directory):
    size = 0
    for path in Path(directory).glob("*/*"):
        with contextlib.suppress(FileNotFoundError):
            size += path.stat().st_size
    return size / 2**20


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="scripts/soak", description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000, help="for each of four threads")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        soak(options.steps, options.seed, directory)
