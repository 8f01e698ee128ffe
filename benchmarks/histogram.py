"""The time of one histogram, in the call and on the device."""

import itertools
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack

import torch

from asynclog import AsyncLogger
from benchmarks.spread import estimate
from benchmarks.workloads import launch_bound


def run(device: str, quick: bool) -> Iterator[dict]:
    """Of 2**20 floats, between launch-bound steps."""
    values, train = torch.randn(2**20, device=device), launch_bound(1, device).step
    calls, rounds = (2, 1) if quick else (100, 15)
    with ExitStack() as stack:
        loggers = {}
        for transfer in ("auto", "events"):
            directory = stack.enter_context(tempfile.TemporaryDirectory())
            loggers[transfer] = stack.enter_context(AsyncLogger(directory, transfer=transfer))
        on_host, on_device = ({name: [] for name in loggers} for _ in range(2))
        steps = itertools.count()
        for _, (name, logger) in itertools.product(range(rounds), loggers.items()):
            spent = 0.0
            for step in itertools.islice(steps, calls):
                train()
                began = time.perf_counter()
                logger.histogram("x", values, step)
                spent += time.perf_counter() - began
            on_host[name].append(1e6 * spent / calls)
            if device == "cuda":
                on_device[name].append(_device_us(lambda x=logger: x.histogram("x", values)))
            assert logger.flush()
        for name, logger in loggers.items():
            assert logger.stats()["TensorBoard"]["written"] >= rounds * calls
            yield {
                "counted by": "our kernels" if logger.transfer == "kernel" else "torch ops",
                "µs in the call": estimate(on_host[name]),
                "µs on the device": estimate(on_device[name]) if on_device[name] else None,
            }


def _device_us(call) -> float:
    """The device is kept busy until all of the call's work is queued."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(10**7)
    start.record()
    call()
    end.record()
    end.synchronize()
    return 1e3 * start.elapsed_time(end)
