"""What a long watch of GPT-2 leaves on disk, and how long the files take to read back.

Nothing is trained. Random statistics go through the real dispatcher and the real sinks.
"""

import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import numpy as np
import torch

from asynclog.core.batch import batch_of
from asynclog.core.entries import ENTRY, NO_ENTRIES, Entries
from asynclog.core.metrics import Kind, Metric, watch_total
from asynclog.core.names import Names
from asynclog.core.tasks import Barrier
from asynclog.limits import DEFAULT_BACKLOG_BYTES, STALL_S, TICK_S
from asynclog.outbox import Outbox
from asynclog.outbox.disk import Disk
from asynclog.points.dispatcher import Dispatcher
from asynclog.runtime.diagnostics import Diagnostics
from asynclog.sinks import Jsonl, Sink, SinkContext, TensorBoard
from asynclog.sinks.binding import Binding
from asynclog.watch.statistics import DEFAULT_STATISTICS, RULES
from benchmarks import gpt, reading

STEPS = 100_000
STEPS_PER_TICK = 10


def run(device: str, quick: bool) -> Iterator[dict]:
    steps = 20 if quick else STEPS
    for kind, layers in product((TensorBoard, Jsonl), ("peaks", "all")):
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch, "run.jsonl" if kind is Jsonl else "run")
            write(kind(path, layers=layers), gpt2_layers(), steps)
            size = sum(file.stat().st_size for file in Path(scratch).rglob("*") if file.is_file())
            seconds, peak, count, _ = reading.measure_in_child("read_table", path)
            row = {"sink": f"{kind.__name__}, {layers}", "MB": size / 1e6, "values": f"{count:,}"}
            row |= {"read_table, CPU s": seconds, "read_table, peak MB": peak}
            if kind is TensorBoard and not quick:
                row["server, s"] = load_in_server(path, steps, "--load_fast=true")
                if layers == "peaks":  # all points would take it over a quarter of an hour
                    row["Python server, s"] = load_in_server(path, steps, "--load_fast=false")
        yield row


def gpt2_layers() -> list[str]:
    with torch.device("meta"):
        return [name for name, _ in gpt.GPT(gpt.GPT2).named_parameters()]


def write(sink: Sink, layers: list[str], steps: int) -> None:
    """Give the sink the loss and a watch's default statistics, as the worker would."""
    names, diagnostics, now = Names(), Diagnostics(strict=True), 0.0
    metrics = [
        Metric(Kind.STATISTIC, x, RULES[of], of) for of in DEFAULT_STATISTICS for x in layers
    ]
    watched_ids, loss_ids = names.register([watch_total(""), *metrics]), names.ids(["loss"])
    binding = Binding(sink, SinkContext(None, diagnostics.warn_once, lambda: True))
    binding.open()
    outbox = Outbox("sink", binding, DEFAULT_BACKLOG_BYTES, Disk(".", 0), diagnostics, False)
    dispatcher = Dispatcher([outbox], 1, names, diagnostics, lambda: now)
    for first in range(0, steps, STEPS_PER_TICK):
        ticked, now = np.arange(first, first + STEPS_PER_TICK), now + TICK_S
        watched = batch_of(random_entries(watched_ids, ticked), names.table)
        dispatcher.push(random_entries(loss_ids, ticked), [], [("", watched)], [])
        outbox.command("flush").wait(STALL_S)  # so that no backlog builds up
    dispatcher.push(NO_ENTRIES, [], [], [Barrier()])
    outbox.command("close").wait(STALL_S)
    outbox.sender.stop()


def random_entries(ids: list[int], steps: np.ndarray) -> Entries:
    entries = np.zeros((len(steps), len(ids)), ENTRY)
    entries["name"], entries["step"], entries["order"] = ids, steps[:, None], steps[:, None]
    entries["value"] = np.random.default_rng(steps[0]).random(entries.shape)
    entries["time"], entries["weight"], entries["rest"] = time.time(), 1, np.nan
    return entries.ravel()


def load_in_server(directory: Path, steps: int, loader: str) -> float:
    """Return the time from starting TensorBoard until it shows the last point of the loss."""
    command = [sys.executable, "-m", "tensorboard.main", f"--logdir={directory}", loader]
    command += ["--host=127.0.0.1", "--port=0"]
    began = time.monotonic()
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            found = (re.search(r"http://127\.0\.0\.1:\d+/", line) for line in server.stderr)
            url = next(filter(None, found))[0] + "data/plugin/scalars/scalars?run=.&tag=loss"
            while last_step(url) < steps - 1:
                time.sleep(0.25)
            return time.monotonic() - began
        finally:
            server.kill()  # its data server follows by itself


def last_step(url: str) -> int:
    try:
        with build_opener(ProxyHandler({})).open(url) as reply:
            return max((step for _, step, _ in json.load(reply)), default=-1)
    except HTTPError:  # it has not come to the curve yet
        return -1
