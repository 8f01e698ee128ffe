"""What single calls cost: on the calling thread, and to the whole process."""

import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch.utils.tensorboard import SummaryWriter

import asynclog
from asynclog import AsyncLogger
from benchmarks.variants import count_events

BURST = 200  # calls; far more would fill the device's queue and measure the device


def metrics(count: int, device: str) -> dict[str, torch.Tensor]:
    return {f"metric/{index}": torch.rand((), device=device) for index in range(count)}


def call_times(device: str, quick: bool) -> list[dict]:
    """The median over bursts of calls, with the device idle."""
    one, many = torch.rand((), device=device), metrics(32, device)
    vector, names = torch.rand(32, device=device), list(many)
    with tempfile.TemporaryDirectory() as scratch, AsyncLogger(scratch) as logger:

        def repeat(value: object, name: object = None) -> Callable[[range], None]:
            def calls(steps: range) -> None:
                for step in steps:
                    logger.log(value, step, name=name)

            return calls

        def timed(steps: range) -> None:
            with logger.epoch(0, step=steps[0]) as epoch:
                for _ in epoch.track(steps, quiet=True):
                    with logger.timer("step"):
                        pass

        cases = {
            "log, 1 scalar": repeat(one),
            "log, 32 scalars": repeat(many),
            "log, a vector of 32": repeat(vector, names),
            "timer + track, a step": timed,
        }
        times: dict[str, list[tuple[float, float]]] = {case: [] for case in cases}
        for burst in range(5 if quick else 100):
            for case, calls in cases.items():
                first = logger.step + 1
                logger.log(0, first, name="burst")
                began = time.perf_counter()
                calls(range(first, first + BURST))
                called = time.perf_counter()
                logger.flush()
                if burst:
                    times[case].append((called - began, time.perf_counter() - began))
    return [
        {
            "call": case,
            "µs": statistics.median(call for call, _ in each) / BURST * 1e6,
            "µs, flush included": statistics.median(both for _, both in each) / BURST * 1e6,
        }
        for case, each in times.items()
    ]


def _add_scalars(kind: type) -> Callable[[Path, dict, int], None]:
    def log(directory: Path, values: dict, steps: int) -> None:
        with kind(directory) as writer:
            for step in range(steps):
                for name, value in values.items():
                    writer.add_scalar(name, value, step)

    return log


def _plain(target: object, values: dict, steps: int) -> None:
    with AsyncLogger(target) as logger:
        for step in range(steps):
            logger.log(values, step)


def _given_writer(directory: Path, values: dict, steps: int) -> None:
    with SummaryWriter(directory) as writer:
        _plain(writer, values, steps)


def _in_epoch(directory: Path, values: dict, steps: int) -> None:
    (name, first), *others = values.items()
    rest = dict(others)
    with AsyncLogger(directory) as logger, logger.epoch(0):
        for step in range(steps):
            logger.log(first, step, name=name)
            logger.log(rest, step)


def cpu_times(device: str, quick: bool) -> list[dict]:
    """CPU time of all threads, from opening to closing, with CPU tensors."""
    ours = {
        "directory": _plain,
        "given SummaryWriter": _given_writer,
        "in an epoch, two calls a step": _in_epoch,
        "drop-in add_scalar": _add_scalars(asynclog.SummaryWriter),
    }

    def per_value(log: Callable, values: dict, total: int) -> float:
        steps = total // len(values) // (20 if quick else 1)
        with tempfile.TemporaryDirectory() as scratch:
            began = time.process_time()
            log(Path(scratch), values, steps)
            spent = time.process_time() - began
            assert count_events(Path(scratch)) == steps * len(values)
        return spent / (steps * len(values))

    rows = []
    for count in (1, 32):
        values = metrics(count, "cpu")
        cases = {case: log for case, log in ours.items() if count > 1 or log is not _in_epoch}
        times: dict[str, list[tuple[float, float]]] = {case: [] for case in cases}
        for _ in range(1 if quick else 5):
            stock = per_value(_add_scalars(SummaryWriter), values, 2_000)
            for case, log in cases.items():
                total = 20_000 if count == 1 or case.startswith("drop-in") else 200_000
                times[case].append((per_value(log, values, total), stock))
        rows += [
            {
                "case": f"{case}, {count}",
                "µs a value": statistics.median(own for own, _ in each) * 1e6,
                "add_scalar's": statistics.median(stock for _, stock in each) * 1e6,
                "times less": statistics.median(stock / own for own, stock in each),
            }
            for case, each in times.items()
        ]
    return rows
