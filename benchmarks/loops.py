"""Step time with each way to log, over that with none."""

import gc
import itertools
import random
import statistics
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch

from asynclog.limits import TICK_S
from benchmarks import variants, workloads
from benchmarks.variants import NoLogging
from benchmarks.workloads import Workload

BASELINE = "no logging"
VARIANTS: dict[str, Callable[[Path], NoLogging]] = {
    BASELINE: lambda _: NoLogging(),
    "no logging, again": lambda _: NoLogging(),
    "asynclog, directory": variants.Directory,
    "asynclog, SummaryWriter": variants.Writer,
    "asynclog, wandb": variants.Wandb,
    ".item() + add_scalar": variants.ItemAddScalar,
    ".item() + wandb.log": variants.ItemWandb,
    "obvious thread": variants.ObviousThread,
    "by hand, every 50": variants.ByHand,
}
ROUND_S = 1.1 * TICK_S  # so that each round has a wake-up of the worker, with a full batch
LEAST_ROUNDS = 3


class Race:
    """Runs the variants in turn, and keeps count of what each was given to log."""

    def __init__(self, entrants: dict[str, NoLogging], device: str) -> None:
        self.entrants = entrants
        self.device = device
        self.before_each: Callable[[], object] = lambda: None
        self._steps = defaultdict(itertools.count)
        self._values: Counter[str] = Counter()
        self._random = random.Random(0)

    def measure(
        self, workload: Workload, count: int, steps: int, goes_on: Callable[[int], bool]
    ) -> list[dict]:
        """Run a round to warm up, and then more while `goes_on(rounds so far)`."""
        timings = defaultdict(list)
        self._round(workload, count, lambda variant: 2 if variant.slow else steps // 2 + 1)
        for done in itertools.takewhile(goes_on, itertools.count()):

            def length(variant: NoLogging, done: int = done) -> int:
                if variant.rounds is not None and done >= variant.rounds:
                    return 0
                return max(workload.slow_steps, variant.least_steps) if variant.slow else steps

            times = self._round(workload, count, length)
            for name, (step_s, drain_s) in times.items():
                timings[name].append((step_s, step_s / times[BASELINE][0], drain_s))
        return [_row(workload, count, name, timings[name]) for name in self.entrants]

    def run_alone(self, name: str, workload: Workload, count: int, steps: int) -> None:
        self._round(workload, count, lambda variant: steps * (variant is self.entrants[name]))

    def calibrate(self, workload: Workload) -> int:
        """How many steps fill a round."""
        self._time(BASELINE, workload, 5)
        step_s, _ = self._time(BASELINE, workload, workload.slow_steps)
        return round(ROUND_S / step_s) + 1

    def check_arrivals(self) -> None:
        for name, variant in self.entrants.items():
            arrived = variant.close()
            assert arrived == self._values[name], f"{name}: {arrived} of {self._values[name]}"

    def _round(self, workload: Workload, count: int, length: Callable[[NoLogging], int]) -> dict:
        times = {}
        for name in self._random.sample(list(self.entrants), len(self.entrants)):
            if steps := length(self.entrants[name]):
                times[name] = self._time(name, workload, steps)
                self._values[name] += count * (steps + 1) * self.entrants[name].logs
        return times

    def _time(self, name: str, workload: Workload, length: int) -> tuple[float, float]:
        """Seconds a step, by the device's clock, and then seconds until all is written."""
        marks = []

        def steps() -> Iterator[int]:
            for index in range(length + 1):
                if index == 1:  # the first step only fills the pipeline
                    marks.append(self._mark())
                yield next(self._steps[name])
            marks.append(self._mark())

        self.before_each()
        self.entrants[name].run(workload.step, steps())
        if self.device == "cuda":
            torch.cuda.synchronize()
        finished = time.perf_counter()
        self.entrants[name].drain()
        start, end = marks
        seconds = start.elapsed_time(end) / 1e3 if self.device == "cuda" else end - start
        return seconds / length, time.perf_counter() - finished

    def _mark(self):
        if self.device != "cuda":
            return time.perf_counter()
        return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))


def _row(workload: Workload, count: int, name: str, timings: Sequence[tuple]) -> dict:
    step_s, ratios, drain_s = zip(*timings, strict=True)
    return {
        "workload": f"{workload.name}, {count}",
        "variant": name,
        "ratio": statistics.median(ratios),
        "step_ms": statistics.median(step_s) * 1e3,
        "drain_ms": statistics.median(drain_s) * 1e3,
        "ratios": [round(ratio, 4) for ratio in ratios],
    }


def run(device: str, quick: bool) -> list[dict]:
    makers = [workloads.loading, workloads.launch_bound]
    makers += [workloads.graphed] if device == "cuda" else []
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        made = {
            name: make(Path(scratch, str(i))) for i, (name, make) in enumerate(VARIANTS.items())
        }
        race = Race(made, device)
        for make, count in itertools.product(makers, (1, 32)):
            workload = make(count, device)
            gc.collect()
            steps = 2 if quick else race.calibrate(workload)
            if (make, count) == (workloads.launch_bound, 1):  # long enough for the helper to start
                race.run_alone("asynclog, wandb", workload, count, 8 * steps)
            rows += race.measure(
                workload, count, steps, _for_seconds(0 if quick else workload.seconds)
            )
            ratios = " ".join(f"{row['ratio']:.3f}" for row in rows[-len(made) :])
            print(f"  {rows[-1]['workload']}: {ratios}", file=sys.stderr, flush=True)
        race.check_arrivals()
    return rows


def _for_seconds(seconds: float) -> Callable[[int], bool]:
    deadline = time.monotonic() + seconds
    return lambda rounds: rounds < (LEAST_ROUNDS if seconds else 1) or time.monotonic() < deadline
