"""Watching every layer of real models at every step, beside what people do by hand."""

import gc
import itertools
import random
import sys
import time
import traceback
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from unittest.mock import patch

import numpy as np
import torch

import asynclog
from asynclog.limits import TICK_S
from asynclog.watch import optimizers
from benchmarks import report, watchers
from benchmarks.models import MODELS, build
from benchmarks.race import AGAIN, BASELINE, beside_baselines, for_seconds, mark, ms_between
from benchmarks.spread import Estimate, estimate, midmean
from benchmarks.stopwatch import host_ms
from benchmarks.threads import thread_seconds

WATCH, OUTPUTS = "watch", "watch, with the blocks' outputs"
RACED = {
    AGAIN: watchers.Plain,
    WATCH: watchers.Watch,
    OUTPUTS: watchers.WatchOutputs,
    "_foreach_norm and log": watchers.ForeachNorm,
    "watch, events": watchers.WatchEvents,
}
_NORM_ITEM = {".norm().item() and add_scalar": watchers.NormItem}
SLOW = {"gpt2": _NORM_ITEM | {"wandb.watch": watchers.WandbWatch}, "gpt2-compiled": _NORM_ITEM}
SECONDS = dict.fromkeys(MODELS, 50) | {"accumulation": 30, "experts": 30}
SECONDS |= dict.fromkeys(["resnet", *SLOW], 10)  # the GPU steadies their steps
_BLOCK_MS = 500  # a flush puts the worker's next tick 700 ms away
_TICKS = 8  # over which the background is measured


def run(
    device: str, quick: bool, models: Sequence[str] | None = None, seconds: float | None = None
) -> Iterator[dict]:
    """A model that fails does not stop the others."""
    if unknown := set(models or ()) - set(MODELS):
        raise ValueError(f"no such model: {', '.join(unknown)}. There are {', '.join(MODELS)}")
    print(f"  measuring {asynclog.__path__[0]}", file=sys.stderr)
    failed = {}
    for model in models or MODELS:
        duration = 0 if quick else SECONDS[model] if seconds is None else seconds
        try:
            # Or the model that has hooks would run the code that was compiled for the one without.
            with ExitStack() as stack, torch._dynamo.config.patch(skip_nnmodule_hook_guards=False):
                yield from _measure(model, device, quick, duration, stack)
        except Exception as error:
            traceback.print_exc()
            failed[model] = repr(error)
        gc.collect()
    if failed:
        raise RuntimeError(failed)


def _measure(
    model: str, device: str, quick: bool, seconds: float, stack: ExitStack
) -> Iterator[dict]:
    trainer = build(model, device, quick)
    plain = watchers.Plain(trainer, stack)
    plain.step(micro_batches=1)  # it loads kernels, or compiles
    steps = 1 if quick else max(int(_BLOCK_MS / _time_steps(plain, 1)) - 1, 1)
    variants = {BASELINE: plain}
    for name, kind in RACED.items():
        if name == OUTPUTS and trainer.is_compiled:
            variants[name] = watchers.CompiledOutputs(build(model, device, quick), stack)
        else:
            variants[name] = kind(trainer, stack)
    rows = _Race(variants, steps).measure(seconds / 2)
    if not trainer.is_compiled:
        samples = _under_stopwatches(model, device, quick, seconds / 2)
        for row in rows:
            if "background ms" in row:
                row |= _host_columns(row, samples, plain, rows[0]["step_ms"].value)
    if slow := {name: kind(trainer, stack) for name, kind in SLOW.get(model, {}).items()}:
        rows += _Race({BASELINE: plain, **slow}, steps=1).measure(min(seconds, 1))[1:]

    workload = f"{model}: {len(plain.parameters):,} tensors, {trainer.blocks} blocks"
    rows = [{"workload": workload, **row} for row in rows]
    yield from rows
    print("", *report.tables({"watch": rows}, "watch"), sep="\n", file=sys.stderr, flush=True)
    for name, variant in (variants | slow).items():
        variant.check(name)


def _time_steps(variant: watchers.Plain, steps: int) -> float:
    """Return a step's ms by the device's clock."""
    device = variant.trainer.device
    variant.step()  # this only fills the device's queue
    start = mark(device)
    for _ in range(steps):
        variant.step()
    return ms_between(start, mark(device)) / steps


def _background_ms(variant: watchers.Plain, ticks: int) -> Estimate:
    """Return the CPU ms of the logger's threads for each step, in a steady loop with no flush."""
    with variant.turn():
        variant.drain()
        began, readings = time.monotonic(), []
        for tick in range(ticks + 1):  # halfway between the worker's ticks, from the first on
            variant.step()
            while ticks > 1 and time.monotonic() < began + (tick + 1.5) * TICK_S:
                variant.step()
            readings.append((thread_seconds(variant.threads), variant.steps))
    variant.drain()
    seconds, steps = np.diff(readings, axis=0).T
    return estimate(1e3 * seconds, np.mean).times(1 / steps.mean())


def _under_stopwatches(model: str, device: str, quick: bool, seconds: float) -> dict[str, list]:
    """Return each variant's `host_ms` in each round. The host drifts, so a turn is a single step.

    A watch cannot be closed and opened so often. So each variant has a model of its own, and each
    watch is kept from seeing the other models' backward passes.
    """
    with ExitStack() as stack:
        variants = {name: kind(build(model, device, quick), stack) for name, kind in RACED.items()}
        alone = {name: patch.object(optimizers, "_hooked", set()) for name in variants}
        for name, variant in variants.items():
            with alone[name]:
                variant.trainer.step(micro_batches=1)
                stack.enter_context(variant.turn())
        samples, shuffler = defaultdict(list), random.Random(0)
        for _ in itertools.takewhile(for_seconds(seconds), itertools.count()):
            for name, variant in shuffler.sample(list(variants.items()), len(variants)):
                with alone[name]:
                    samples[name].append(host_ms(variant.trainer, variant.finish_step))
        for name, variant in variants.items():
            variant.drain()
            variant.check(name)
        return samples


def _host_columns(row: dict, samples: dict, plain: watchers.Plain, step_ms: float) -> dict:
    def more_than(other: str, column: int = 0) -> Estimate:
        return estimate(np.subtract(samples[row["variant"]], samples[other])[:, column], midmean)

    host = more_than(AGAIN)
    both = host.plus(row["background ms"])
    columns = {"host ms": host, "both, % of the step": both.times(100 / step_ms)}
    if row["variant"] == OUTPUTS:
        scale = 1e3 / (plain.trainer.blocks * plain.trainer.micro_batches)
        columns["µs an output"] = more_than(WATCH).times(scale)
        columns["in its hook"] = more_than(WATCH, column=1).times(scale)
    else:
        columns["µs a parameter"] = host.times(1e3 / len(plain.parameters))
    return columns | {"rounds": len(samples[AGAIN])}


class _Race:
    """This gives each variant short turns. Between turns, no logger has work left."""

    def __init__(self, variants: dict[str, watchers.Plain], steps: int) -> None:
        self._variants, self._steps = variants, steps
        self._samples = {name: defaultdict(list) for name in variants}

    def measure(self, seconds: float) -> list[dict]:
        names = [name for name in self._variants if name != BASELINE]
        ratios = beside_baselines(names, self._turn, for_seconds(seconds), random.Random(0))
        ticks = _TICKS if seconds else 1
        return [self._row(name, ratios[name], ticks) for name in self._variants]

    def _turn(self, name: str) -> float:
        variant, samples = self._variants[name], self._samples[name]
        on_gpu = variant.trainer.device == "cuda"
        with variant.turn():
            variant.drain()
            if on_gpu:
                torch.cuda.synchronize()
                torch.cuda.reset_peak_memory_stats()
            step_ms = _time_steps(variant, self._steps)
            variant.drain()
            if on_gpu:  # what is allocated, and not only requested, depends on the free blocks
                samples["peak"].append(torch.cuda.memory_stats()["requested_bytes.all.peak"])
        variant.drain()  # a watch draws its heat maps when it closes
        samples["step"].append(step_ms)
        return step_ms

    def _row(self, name: str, ratios: list, ticks: int) -> dict:
        variant, samples = self._variants[name], self._samples[name]
        baseline = self._samples[BASELINE]
        row = {
            "variant": name,
            "blocks": len(samples["step"]),
            "step_ms": estimate(samples["step"]),
            "ratio": estimate(ratios, midmean) if ratios else None,
        }
        if not variant.threads:
            return row
        background = _background_ms(variant, ticks)
        share = background.times(1 / np.median(baseline["step"]))
        row["with background"] = row["ratio"].plus(share)
        row["background ms"] = background
        if samples["peak"]:
            more = np.median(samples["peak"]) - np.median(baseline["peak"])
            row["more MiB at the peak"] = float(more) / 2**20
        return row
