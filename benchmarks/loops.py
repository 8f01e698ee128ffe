"""Step time with each way to log, over that with none."""

import gc
import itertools
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks import variants, workloads
from benchmarks.race import AGAIN, BASELINE, Race, for_seconds
from benchmarks.spread import Estimate, estimate, midmean
from benchmarks.variants import ONE_OP, OURS, RIVALS, WANDB, WANDB_HELPER_S

# For asynclog's variants and then for the rivals: the steps in a block, and the seconds in all.
SCHEDULE = {
    workloads.loading: ((3, 18), (4, 8)),
    workloads.launch_bound: ((5, 60), (25, 6)),
    workloads.graphed: ((300, 4), (100, 2)),
}


def run(device: str, quick: bool) -> Iterator[dict]:
    makers = [make for make in SCHEDULE if device == "cuda" or make is not workloads.graphed]
    with tempfile.TemporaryDirectory() as scratch:
        entrants = enumerate((OURS | RIVALS).items())
        made = {name: make(Path(scratch, str(i))) for i, (name, make) in entrants}
        race = Race({ONE_OP: variants.OneOp(device), **made}, device)
        for make, count in itertools.product(makers, (1, 32)):
            workload = make(count, device)
            gc.collect()
            if (make, count) == (workloads.launch_bound, 1):  # as fast a loop would start it
                deadline = time.monotonic() + (0 if quick else WANDB_HELPER_S)
                while time.monotonic() < deadline:
                    race.time_block(WANDB, workload, 20)
            (steps, seconds), (rivals_steps, rivals_s) = [(1, 0)] * 2 if quick else SCHEDULE[make]
            outruns_wandb = make is workloads.graphed
            rows = race.measure(
                [AGAIN, ONE_OP, *OURS], workload, steps, for_seconds(seconds), drains=outruns_wandb
            )
            yield from rows
            print(f"  {rows[0]['workload']}: {rows[1]['blocks']} rounds", file=sys.stderr)
            yield from race.measure(
                list(RIVALS), workload, rivals_steps, for_seconds(rivals_s), drains=True
            )[1:]
        race.check_arrivals()


def on_the_device(device: str, quick: bool) -> Iterator[dict]:
    yield from _timers(device, quick)
    if device == "cuda":
        yield from _captures(2 if quick else 8)


def _captures(count: int) -> Iterator[dict]:
    """Equal graphs differ by 1% with the addresses of their tensors, so this makes several."""
    with tempfile.TemporaryDirectory() as scratch:
        entrants = {str(at): variants.Captured(Path(scratch, str(at))) for at in range(count)}
        race, ratios = Race(entrants, "cuda"), []
        for name, variant in entrants.items():
            turns = [(name, variant.workload), (BASELINE, workloads.graphed(1, "cuda"))]
            times = [[race.time_block(*turn, 300) for turn in turns] for _ in range(3)]
            ratios.append([own / plain for own, plain in times])
        yield {"call": "log under capture()", "over a graph without it": estimate(ratios, midmean)}
        race.check_arrivals()


def _timers(device: str, quick: bool) -> Iterator[dict]:
    """What a timer and `track` add to a step that the device bounds."""
    workload, steps = workloads.shortest(1, device)
    with tempfile.TemporaryDirectory() as scratch:
        race = Race({"timer + track": variants.Timers(Path(scratch))}, device)
        goes_on = for_seconds(0 if quick else 2)
        baseline, timed = race.measure(["timer + track"], workload, steps, goes_on, drains=True)
        ratio, step_us = timed["ratio"], 1e3 * baseline["step_ms"].value
        added = Estimate(ratio.value - 1, ratio.spread).times(step_us)
        yield {"call": timed["variant"], f"µs added to a {workload.name} step": added}
        race.check_arrivals()
