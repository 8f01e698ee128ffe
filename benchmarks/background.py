"""The CPU time of a logger's own threads, while a launch-bound loop logs at every step.

Much of it is a fixed cost for each tick, so nothing is flushed, opened or closed meanwhile. All
variants log in the same loop, which gives each many ticks. Their ticks are set apart in time.
"""

import gc
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil
import torch

from asynclog.limits import TICK_S
from benchmarks import variants, workloads
from benchmarks.spread import estimate
from benchmarks.threads import thread_seconds, threads_named
from benchmarks.variants import OURS, WANDB, WANDB_HELPER_S

TICKS = 11
VARIANTS = OURS | {"timer + track": variants.Timers, "count, axis and two rules": variants.OnAxis}


def _helpers() -> list[psutil.Process]:
    children = psutil.Process().children()
    living = (child for child in children if child.status() != psutil.STATUS_ZOMBIE)
    return [child for child in living if "asynclog.sinks.wandb" in " ".join(child.cmdline())]


class _Loop:
    def __init__(self, makers: dict, scratch: str, device: str, tick_s: float) -> None:
        self.made, self.threads = {}, {}
        for index, (name, make) in enumerate(makers.items()):
            others = threads_named("asynclog")
            self.made[name] = make(Path(scratch, str(index)))
            self.made[name].log({"loss": torch.zeros((), device=device)}, 0)
            self.made[name].drain()
            self.threads[name] = threads_named("asynclog") - others
        if WANDB in makers:
            self.threads[WANDB] |= threads_named("wandb")
        self.steps = self.values = 1
        self._tick_s = tick_s

    def run(self, workload: workloads.Workload, seconds: float) -> None:
        logs, until = [variant.log for variant in self.made.values()], time.monotonic() + seconds
        while time.monotonic() < until:
            metrics = workload.step()
            for log in logs:
                log(metrics, self.steps)
            self.steps += 1
            self.values += workload.count

    def set_ticks_apart(self, workload: workloads.Workload) -> None:
        """A worker's next tick counts from its flush. None is near a reading of the clocks."""
        for variant in self.made.values():
            variant.drain()
        for variant in self.made.values():
            variant.drain()
            self.run(workload, self._tick_s / (len(self.made) + 1))

    def measure(self, workload: workloads.Workload, ticks: int) -> Iterator[dict]:
        helpers, readings, began = _helpers(), [], time.monotonic()
        for tick in range(ticks + 2):
            self.run(workload, began + tick * self._tick_s - time.monotonic())
            helper = sum(sum(each.cpu_times()[:2]) for each in helpers)
            own = map(thread_seconds, self.threads.values())
            readings.append((time.monotonic(), self.steps, helper, *own))
        seconds, steps, helper, *own = np.diff(readings[1:], axis=0).T  # but for the first batch
        for name, spent in zip(self.threads, own, strict=True):
            if name not in OURS and workload.count > 1:
                continue
            tick_us, helper_us = (estimate(1e6 * each, np.mean) for each in (spent, helper))
            yield {
                "workload": f"{workload.name}, {workload.count}",
                "variant": name,
                "µs a tick": tick_us,
                "µs a step": tick_us.times(1 / steps.mean()),
                "% of the step": tick_us.times(1e-4 / seconds.mean()),
                "helper, µs a step": helper_us.times(1 / steps.mean()) if name == WANDB else None,
            }


def run(device: str, quick: bool) -> Iterator[dict]:
    one, many = (workloads.launch_bound(count, device) for count in (1, 32))
    with tempfile.TemporaryDirectory() as scratch:
        loop = _Loop(VARIANTS, scratch, device, TICK_S / 7 if quick else TICK_S)
        loop.run(one, 0 if quick else WANDB_HELPER_S)
        for workload in (one, many):
            loop.set_ticks_apart(workload)
            yield from loop.measure(workload, 2 if quick else TICKS)
        for name, variant in loop.made.items():
            variant.check(name, loop.values if name in OURS else loop.steps)


def steady_state(makers: dict, device: str, quick: bool) -> list[dict]:
    """A row for each of these variants, with one metric."""
    workload = workloads.launch_bound(1, device)
    with tempfile.TemporaryDirectory() as scratch:
        loop = _Loop(makers, scratch, device, TICK_S / 7 if quick else TICK_S)
        gc.collect()  # or the full collection that the imports have made due falls on one variant
        loop.run(workload, 0 if quick else TICK_S)  # until there are enough spare events
        loop.set_ticks_apart(workload)
        rows = list(loop.measure(workload, 2 if quick else TICKS))
        for name, variant in loop.made.items():
            variant.check(name, loop.steps)
        return rows
