"""The time that one call takes on the calling thread, for each way of calling."""

import itertools
import random
import tempfile
import time
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks import background, variants, workloads
from benchmarks.race import for_seconds
from benchmarks.spread import estimate
from benchmarks.variants import Directory, NoLogging
from benchmarks.workloads import metric_names

BURST = 200  # calls; far more would fill the device's queue and measure the device
BLOCK = 10  # steps
NAMES = metric_names(32)
STEP = "the step itself, with no logging"
PYTHON = "Python path, "  # begins the names of its columns


@dataclass(frozen=True)
class Case:
    count: int  # of the values that a call logs
    make: Callable[[torch.Tensor], object]  # the call's argument, from the step's loss. Not timed
    variant: Callable[[Path], NoLogging] = Directory
    around: Callable[[], AbstractContextManager] = nullcontext  # not timed either
    has_paths: bool = True
    alone: bool = False  # whether it is timed without a step too


def _cases(device: str) -> dict[str, Case]:
    module = torch.get_device_module(device)
    side, factors = module.Stream(), torch.arange(1, 33, device=device)
    tokens, on_the_host = torch.tensor(256, device=device), torch.tensor(0.5)

    def bare(loss):
        return loss

    def vector(loss):
        return loss.detach() * factors

    def some(count, kind=dict):
        return lambda loss: kind(zip(NAMES, vector(loss)[:count].unbind(), strict=False))

    def one(loss):
        return {"loss": loss}

    def apart(loss):
        return {name: loss.detach().clone() for name in NAMES}

    def mixed(loss):
        values = loss, tokens, loss.detach().bfloat16(), on_the_host, 1e-4, 7
        return dict(zip(NAMES, values, strict=False))

    def nested(loss):
        return {"loss": loss, "metric": dict(zip("ab", vector(loss)[:2].unbind(), strict=True))}

    def on_the_side():
        side.wait_stream(module.current_stream())
        return module.stream(side)

    rival = partial(Case, has_paths=False)
    return {
        "1 scalar": Case(1, bare, alone=True),
        "32 scalars": Case(32, some(32), alone=True),
        "32 scalars, each in its own storage": Case(32, apart),
        "6 of mixed kinds": Case(6, mixed),
        "a nested dict of 3": Case(3, nested),
        "an OrderedDict of 3": Case(3, some(3, OrderedDict)),
        "a tensor weight": Case(1, bare, partial(variants.Keywords, weight=tokens)),
        "a vector of 32": Case(32, vector, partial(variants.Keywords, name=NAMES), alone=True),
        "on a side stream": Case(1, bare, around=on_the_side),
        "epoch.add": Case(1, lambda loss: loss * 0 + 1, variants.EpochSum),
        "drop-in add_scalar": Case(1, one, variants.DropIn),
        "drop-in add_scalar, 4 times": Case(4, some(4), variants.DropIn),
        "count": Case(1, lambda _: tokens, variants.Count, alone=True),
        "timer + track": Case(1, bare, variants.Timers, alone=True),
        "events, 1 scalar": Case(1, bare, variants.Events, alone=True),
        "events, 32 scalars": Case(32, some(32), variants.Events, alone=True),
        variants.ONE_OP: rival(1, one, lambda _: variants.OneOp(device)),
        ".item() + add_scalar, 1": rival(1, one, variants.ItemAddScalar),
        ".item() + add_scalar, 32": rival(32, some(32), variants.ItemAddScalar),
        "pinned copy, a step later, 1": rival(1, one, variants.PinnedCopy),
        "pinned copy, a step later, 32": rival(32, some(32), variants.PinnedCopy),
    }


def _time_block(case: Case, log: Callable, argument: Callable, steps: range) -> list[float]:
    """The µs in each call but the first, which finds its code cold and the worker asleep."""
    times = []
    for step in steps:
        value = argument()
        with case.around():
            began = time.perf_counter()
            log(value, step)
            times.append(1e6 * (time.perf_counter() - began))
    return times[1:]


def _measure(
    cases: dict[str, Case],
    argument_for: Callable[[Case], Callable[[], object]],
    length: int,
    goes_on: Callable[[int], bool],
) -> Iterator[dict[str, dict[str, list]]]:
    """Yields the blocks of times for each case and path, and then counts what has arrived."""
    with tempfile.TemporaryDirectory() as scratch:
        made = {}
        for index, (name, case) in enumerate(cases.items()):
            made[name, ""] = case.variant(Path(scratch, str(index)))
            if case.has_paths:
                made[name, PYTHON] = variants.in_python(case.variant, Path(scratch, f"{index}p"))
        blocks = {name: defaultdict(list) for name in cases}
        shuffler, steps = random.Random(0), range(0)
        for done in itertools.takewhile(goes_on, itertools.count(-1)):
            steps = range(steps.stop, steps.stop + (length + 1 if done >= 0 else 1))
            for name, path in shuffler.sample(list(made), len(made)):
                case, variant = cases[name], made[name, path]
                times = _time_block(case, variant.log, argument_for(case), steps)
                variant.drain()  # or all these loggers' ticks would fall into each other's calls
                if times:  # else it was the round that warms up
                    blocks[name][path].append(times)
        yield {name: dict(sorted(paths.items())) for name, paths in blocks.items()}
        for (name, path), variant in made.items():
            variant.check(path + name, steps.stop * cases[name].count)


def alone(device: str, quick: bool) -> Iterator[dict]:
    cases = {name: case for name, case in _cases(device).items() if case.alone}
    loss = torch.rand((), device=device)

    def argument_for(case: Case) -> Callable[[], object]:
        return itertools.repeat(case.make(loss)).__next__

    for blocks in _measure(cases, argument_for, BURST, lambda done: done < (2 if quick else 20)):
        for name, paths in blocks.items():
            yield {"call": name} | {f"{path}µs": estimate(each) for path, each in paths.items()}


def between_steps(device: str, quick: bool) -> Iterator[dict]:
    return _between_steps(_cases(device), device, 0 if quick else 28)


def beside_a_log(device: str, quick: bool) -> Iterator[dict]:
    """What a timer or a count costs a launch-bound step, with its `log` and the background."""
    makers = variants.beside_a_log(device)
    cases = {
        name: Case(1, lambda loss: {"loss": loss}, make, has_paths=False)
        for name, make in makers.items()
    }
    step, *in_calls = _between_steps(cases, device, 0 if quick else 6)
    for call, threads in zip(in_calls, background.steady_state(makers, device, quick), strict=True):
        # The loop that `threads` is from runs all variants, so scale its time to the bare step.
        own, theirs = call["% of the step"], threads["µs a step"].times(100 / step["µs"].value)
        yield {
            "call": call["call"],
            "step, µs": step["µs"],
            "in the calls, µs": call["µs"],
            "in the background, µs": threads["µs a step"],
            "% of the step": own.plus(theirs),
        }


def _between_steps(cases: dict[str, Case], device: str, seconds: float) -> Iterator[dict]:
    """In the launch-bound loop, whose steps push the calls' code out of the caches."""
    train = workloads.launch_bound(1, device).step

    class Step(NoLogging):
        def log(self, value: object, step: int) -> None:
            train()

    def argument_for(case: Case) -> Callable[[], object]:
        return (lambda: case.make(train()["loss"])) if case.count else lambda: None

    cases = {STEP: Case(0, lambda _: None, Step, has_paths=False), **cases}
    length = BLOCK if seconds else 1
    for blocks in _measure(cases, argument_for, length, for_seconds(seconds)):
        step_us = np.median(blocks[STEP][""])
        for name, paths in blocks.items():
            row = {"call": name}
            for path, each in paths.items():
                row[f"{path}µs"] = median = estimate(each)
                row[f"{path}% of the step"] = median.times(100 / step_us)
                row[f"{path}mean µs"] = estimate(each, np.mean)
            yield row
