"""Step time with each of several variants, over that of the neighbouring steps with no logging."""

import itertools
import random
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

import torch

from benchmarks.spread import estimate, midmean
from benchmarks.variants import NoLogging
from benchmarks.workloads import Workload

BASELINE = "no logging"
AGAIN = "no logging, again"
BETWEEN_BASELINES = 3  # blocks
LEAST_ROUNDS = 3


def for_seconds(seconds: float) -> Callable[[int], bool]:
    """Tells from the number of rounds so far whether to run another. No seconds: one round."""
    deadline = time.monotonic() + seconds
    return lambda rounds: rounds < (LEAST_ROUNDS if seconds else 1) or time.monotonic() < deadline


def beside_baselines(
    names: Sequence[str],
    block: Callable[[str], float],
    goes_on: Callable[[int], bool],
    shuffler: random.Random,
) -> dict[str, list[tuple[float, float]]]:
    """Time shuffled rounds of blocks. Return each one's ratios to the baselines around it."""
    ratios = defaultdict(list)
    before = block(BASELINE)
    for _ in itertools.takewhile(goes_on, itertools.count()):
        order = shuffler.sample(names, len(names))
        for at in range(0, len(order), BETWEEN_BASELINES):
            times = {name: block(name) for name in order[at : at + BETWEEN_BASELINES]}
            after = block(BASELINE)
            # Not one ratio to their mean, which stalls would hit twice as often as the block.
            for name, own in times.items():
                ratios[name].append((own / before, own / after))
            before = after
    return ratios


def mark(device: str) -> float | torch.cuda.Event:
    if device != "cuda":
        return time.perf_counter()
    return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))


def ms_between(start: float | torch.cuda.Event, end: float | torch.cuda.Event) -> float:
    """Take two marks. On a GPU, this leaves the device idle."""
    if isinstance(start, float):
        return 1e3 * (end - start)
    torch.cuda.synchronize()
    return start.elapsed_time(end)


class Race:
    """Runs the variants in short blocks, and keeps count of what each was given to log."""

    def __init__(self, entrants: dict[str, NoLogging], device: str) -> None:
        self.entrants = {BASELINE: NoLogging(), AGAIN: NoLogging(), **entrants}
        self.device = device
        self.before_each: Callable[[], object] = lambda: None
        self._steps = defaultdict(itertools.count)
        self._values: Counter[str] = Counter()
        self._random = random.Random(0)

    def measure(
        self,
        names: Sequence[str],
        workload: Workload,
        steps: int,
        goes_on: Callable[[int], bool],
        drains: bool = False,
    ) -> list[dict]:
        """A row for the baseline and for each name. With `drains`, no block leaves a backlog."""
        step_ms, drain_us = defaultdict(list), defaultdict(list)

        def block(name: str) -> float:
            length = max(steps, self.entrants[name].least_steps)
            step_ms[name].append(self.time_block(name, workload, length))
            if drains and name in self._values:
                began = time.perf_counter()
                self.entrants[name].drain()
                drain_us[name].append(1e6 * (time.perf_counter() - began) / length)
            return step_ms[name][-1]

        for name in names:  # to warm up
            self.time_block(name, workload, 1)
            self.entrants[name].drain()
        ratios = beside_baselines(names, block, goes_on, self._random)
        for name in names:
            self.entrants[name].drain()
        return [
            {
                "workload": f"{workload.name}, {workload.count}",
                "variant": name,
                "ratio": estimate(ratios[name], midmean) if ratios[name] else None,
                "step_ms": estimate(step_ms[name]),
                "drain_us": estimate(drain_us[name]) if drain_us[name] else None,
                "blocks": len(step_ms[name]),
            }
            for name in (BASELINE, *names)
        ]

    def time_block(self, name: str, workload: Workload, steps: int) -> float:
        """The ms of a step, by the device's clock.

        A block begins on an idle device. So the host is only as far ahead as this variant lets
        it get, and no cost can hide in a lead from the block before, or move into the next.
        """
        variant, train, numbers = self.entrants[name], workload.step, self._steps[name]
        log, marks, lead = variant.log, [], max(steps // 10, 1)
        self.before_each()
        for length in (lead, steps):  # the first few only fill the pipeline
            for step in itertools.islice(numbers, length):
                log(train(), step)
            marks.append(mark(self.device))
        if variant.logs:
            self._values[name] += workload.count * (lead + steps)
        return ms_between(*marks) / steps

    def check_arrivals(self) -> None:
        for name, variant in self.entrants.items():
            variant.check(name, self._values[name])
