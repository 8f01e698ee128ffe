"""What single calls cost: on the calling thread, and to the whole process."""

import itertools
import math
import statistics
import tempfile
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch.utils.tensorboard import SummaryWriter

import asynclog
from asynclog import AsyncLogger
from benchmarks import workloads
from benchmarks.variants import count_events

BURST = 200  # calls; far more would fill the device's queue and measure the device
TIMED = "timer + track"


def metrics(count: int, device: str) -> dict[str, torch.Tensor]:
    return {f"metric/{index}": torch.rand((), device=device) for index in range(count)}


def _time_logs(logger: AsyncLogger, train: Callable, steps: range, name=None) -> list[float]:
    """For each step, the seconds that `log` took."""
    times = []
    for step in steps:
        value = train()
        began = time.perf_counter()
        logger.log(value, step, name=name)
        times.append(time.perf_counter() - began)
    return times


def _time_timers(logger: AsyncLogger, train: Callable, steps: range) -> list[float]:
    """For each step of a tracked epoch with a timer, the seconds that were not training."""
    times, ended = [], time.perf_counter()
    with logger.epoch(0, step=steps[0]) as epoch:
        for _ in epoch.track(steps, quiet=True):
            with logger.timer("step"):
                times.append(time.perf_counter() - ended)
                train()
                ended = time.perf_counter()
    return times[1:]


def _background_seconds() -> float:
    ours = [thread for thread in threading.enumerate() if thread.name.startswith("asynclog")]
    if not hasattr(time, "pthread_getcpuclockid"):
        return math.nan
    return sum(time.clock_gettime(time.pthread_getcpuclockid(thread.ident)) for thread in ours)


def _measure(cases: dict[str, Callable], bursts: int, length: int) -> list[dict]:
    """The median call, and the mean CPU time that it costs the logger's own threads."""
    calls, background = defaultdict(list), Counter()
    with tempfile.TemporaryDirectory() as scratch, AsyncLogger(scratch) as logger:
        for burst, (case, time_calls) in itertools.product(range(bursts), cases.items()):
            before, first = _background_seconds(), logger.step + 1
            logger.log(burst, first, name="burst")
            calls[case] += time_calls(logger, steps=range(first, first + length))
            logger.flush()
            background[case] += _background_seconds() - before
    return [
        {
            "call": case,
            "µs in the call": statistics.median(calls[case]) * 1e6,
            "µs of CPU on other threads": background[case] / bursts / length * 1e6,
        }
        for case in cases
    ]


def alone(device: str, quick: bool) -> list[dict]:
    one, many = torch.rand((), device=device), metrics(32, device)
    vector = torch.rand(32, device=device)
    cases = {
        "log, 1 scalar": partial(_time_logs, train=lambda: one),
        "log, 32 scalars": partial(_time_logs, train=lambda: many),
        "log, a vector of 32": partial(_time_logs, train=lambda: vector, name=list(many)),
        TIMED: partial(_time_timers, train=lambda: None),
    }
    return _measure(cases, 2 if quick else 40, BURST)


def between_steps(device: str, quick: bool) -> list[dict]:
    """The same calls in the launch-bound loop, whose steps push their code out of the caches."""
    one, many = (workloads.launch_bound(count, device).step for count in (1, 32))
    cases = {
        "log, 1 scalar": partial(_time_logs, train=one),
        "log, 32 scalars": partial(_time_logs, train=many),
        TIMED: partial(_time_timers, train=one),
    }
    return _measure(cases, 1 if quick else 3, 3 if quick else 250 if device == "cuda" else 25)


def timers_on_the_device(device: str, quick: bool) -> list[dict]:
    """What a timer and `track` add to a step that the device bounds: the graphed one."""
    if device != "cuda":
        return [{"call": TIMED, "µs added to a graphed step": None}]
    train, steps = workloads.graphed(1, device).step, 20 if quick else 6_000

    def seconds(loop: Callable[[], object]) -> float:
        torch.cuda.synchronize()
        began = time.perf_counter()
        loop()
        torch.cuda.synchronize()
        return time.perf_counter() - began

    added = []
    with tempfile.TemporaryDirectory() as scratch, AsyncLogger(scratch) as logger:
        for first in range(0, 3 * steps, steps):
            bare = seconds(lambda: [train() for _ in range(steps)])
            timed = seconds(partial(_time_timers, logger, train, range(first, first + steps)))
            added.append((timed - bare) / steps * 1e6)
            logger.flush()
    return [{"call": TIMED, "µs added to a graphed step": statistics.median(added)}]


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
