"""Logs from several threads while sinks fail, stall and recover, and accounts for every value."""

import argparse
import random
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import torch

from asynclog import AsyncLogger, AsyncLogWarning

THREADS = 4
MAX_GROWTH_MIB = 48


class Moody:
    """Counts how often each value arrives, between spells of failing and of stalling."""

    def __init__(self, steps, seed, calm):
        self.arrivals = np.ones((THREADS, steps), np.uint8) - 1  # touched now, not during the run
        self.wrong = 0
        self.failures = 0
        self._random = random.Random(seed)
        self._calm = calm
        self._failing_until = 0.0

    def write(self, batch):
        self.misbehave(0.3)
        threads = np.array([int(name) for name in list(batch.names)])[batch.ids]
        np.add.at(self.arrivals, (threads, batch.steps), 1)
        self.wrong += (batch.values != batch.steps * THREADS + threads).sum()

    def misbehave(self, chance):
        if self._calm.is_set():
            return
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
                self.arrivals[int(name), step] += 1
                self.wrong += value != step * THREADS + int(name)
            yield 1


class Down(Moody):
    """Down for the whole run, so that its backlog overflows."""

    def misbehave(self, chance):
        if not self._calm.is_set():
            self.failures += 1
            raise OSError("down")


def soak(steps, seed, backlog_bytes):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    calm = threading.Event()
    kinds = (Moody, MoodyRows, Down)
    sinks = {kind.__name__: kind(steps, seed + i, calm) for i, kind in enumerate(kinds)}
    logger = AsyncLogger(*sinks.values(), backlog_bytes=backlog_bytes)
    resident = []

    def train(thread):
        value = torch.tensor(thread, device=device)
        for step in range(steps):
            logger.log(value, step, name=str(thread))
            value += THREADS
            if step % (steps // 50) == 0 and thread == 0:
                resident.append(psutil.Process().memory_info().rss / 2**20)
                logger.flush(timeout=0)  # a deadline that is missed must do no harm

    with warnings.catch_warnings(), ThreadPoolExecutor(THREADS) as pool:
        warnings.simplefilter("ignore", AsyncLogWarning)
        list(pool.map(train, range(THREADS)))
        calm.set()
        logger.close()

    for label, stats in logger.stats().items():
        sink = sinks[label]
        print(
            f"{label}: {sink.failures} failures, {stats['written']:,} written, "
            f"{stats['dropped']:,} dropped"
        )
        assert not sink.wrong, "a wrong value"
        assert sink.arrivals.max() == 1, "a value was written twice"
        assert sink.arrivals.sum() == stats["written"] and not stats["pending"]
        assert stats["written"] + stats["dropped"] == THREADS * steps, (
            "a value is not accounted for"
        )
    half = len(resident) // 2
    early, late = max(resident[:half]), max(resident[half:])
    print(f"Resident memory: at most {early:.0f} MiB in the first half, {late:.0f} in the second")
    assert late - early < MAX_GROWTH_MIB, "memory grows"
    return logger.stats()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="scripts/soak", description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000, help="for each of four threads")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    soak(options.steps, options.seed, backlog_bytes=32 * 2**20)
