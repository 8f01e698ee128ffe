"""What it costs to read a large file or a folder of runs back."""

import io
import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np

import asynclog
from asynclog.cli import main
from asynclog.sinks.jsonl_rows import line

FILE_BYTES = 100_000_000
WIDTHS = (1, 4, 32, 300)
READERS = ("read_table", "read_jsonl")
# Runs, steps and metrics.
SWEEPS = ((5, 100, 3), (5, 1000, 10), (4, 10_000, 1), (4, 10_000, 2), (10, 10_000, 10))
ROUNDS = 3


def run(device: str, quick: bool) -> Iterator[dict]:
    for width in WIDTHS[-1:] if quick else WIDTHS:
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch, "run.jsonl")
            count, total = write(path, width, FILE_BYTES // (1000 if quick else 1))
            row = {"values a row": width, "values": f"{count:,}"}
            for reader in READERS:
                seconds, peak, *read = measure_in_child(reader, path)
                assert read == [count, total], f"{reader} gave other values than were written"
                row |= {f"{reader}, CPU s": seconds, f"{reader}, peak MB": peak}
        yield row


def write(path: Path, width: int, size: int) -> tuple[int, float]:
    """Rows of float32 values, as the sink writes them. Returns the values' count and sum."""
    names, random = [f"train/m{index}" for index in range(width)], np.random.default_rng(0)
    steps, total = 0, 0.0
    with path.open("w") as file:
        while size > 0:
            # These are multiples of 2**-24, so their sum is exact in any order.
            values = random.random(width, np.float32).tolist()
            size -= file.write(line(steps, time.time(), dict(zip(names, values, strict=True))))
            steps, total = steps + 1, total + sum(values)
    return steps * width, total


def sweeps(device: str, quick: bool) -> Iterator[dict]:
    """The readers take turns in one process. Each figure is the least CPU time of the rounds."""
    readers = {"read_runs": _read_runs, "EventAccumulator": _accumulate, "tbparse": _tbparse}
    for runs, steps, metrics in [(2, 10, 2)] if quick else SWEEPS:
        for writer in ("asynclog", "torch"):
            seconds = {name: [] for name in readers}
            with tempfile.TemporaryDirectory() as folder:
                total = write_sweep(folder, writer, runs, steps, metrics)
                for _ in range(1 if quick else ROUNDS):
                    for name, read in readers.items():
                        began = time.process_time()
                        values = read(folder)
                        seconds[name].append(time.process_time() - began)
                        assert (len(values), np.sum(values)) == (runs * steps * metrics, total), (
                            name
                        )
            ours, *others = least = [min(each) for each in seconds.values()]
            row = {"runs, steps, metrics": f"{runs}, {steps:,}, {metrics}", "written by": writer}
            row |= {f"{name}, CPU s": x for name, x in zip(readers, least, strict=True)}
            yield row | {"times as fast": min(others) / ours}


def _read_runs(folder: str) -> np.ndarray:
    return asynclog.read_runs(folder)["value"]


def _accumulate(folder: str) -> list[float]:
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    values = []
    for run in Path(folder).iterdir():
        events = EventAccumulator(str(run), size_guidance={"scalars": 0}).Reload()  # 0 keeps all
        values += [x.value for tag in events.Tags()["scalars"] for x in events.Scalars(tag)]
    return values


def _tbparse(folder: str) -> np.ndarray:
    from tbparse import SummaryReader

    reader = SummaryReader(folder, extra_columns={"dir_name"}, event_types={"scalars"})
    return reader.scalars["value"].to_numpy()


def compare(device: str, quick: bool) -> Iterator[dict]:
    runs, steps, metrics = (2, 10, 2) if quick else (100, 100_000, 10)
    for writer in ("asynclog", "JSON Lines")[: 1 if quick else None]:
        with tempfile.TemporaryDirectory() as folder:
            write_sweep(folder, writer, runs, steps, metrics)
            seconds, peak, count, last_steps = measure_in_child("compare", Path(folder))
        assert (count, last_steps) == (runs, runs * (steps - 1))
        kind = "event files" if writer == "asynclog" else writer
        yield {"logs": kind, "CPU s": seconds, "peak MB": peak}


def write_sweep(folder: str, writer: str, runs: int, steps: int, metrics: int) -> float:
    """Write one run, and link its files into the others. Returns the sum of all their values."""
    from torch.utils.tensorboard import SummaryWriter

    names, first = [f"train/m{index}" for index in range(metrics)], Path(folder, "run0")
    values = np.random.default_rng(0).random((steps, metrics), np.float32)
    rows = (dict(zip(names, row, strict=True)) for row in values.tolist())
    if writer == "torch":
        with SummaryWriter(first) as events:
            for step, row in enumerate(rows):
                for name, value in row.items():
                    events.add_scalar(name, value, step)
    else:
        with asynclog.AsyncLogger(first if writer == "asynclog" else first / "log.jsonl") as logger:
            logger.config({"lr": 0.1})
            for step, row in enumerate(rows):
                logger.log(row, step)
    for index in range(1, runs):
        shutil.copytree(first, Path(folder, f"run{index}"), copy_function=os.link)
    return runs * values.sum(dtype=np.float64).item()


def measure_in_child(reader: str, path: Path) -> list:
    return json.loads(subprocess.check_output([sys.executable, "-m", __name__, reader, path]))


def measure(reader: str, path: str) -> tuple[float, float, int, float]:
    """The CPU time, the process's peak memory, and the values' count and sum."""
    read = getattr(asynclog, reader)
    began = time.process_time()
    result = read(path)
    seconds, peak = time.process_time() - began, peak_mb()
    if reader == "read_table":
        return seconds, peak, len(result["value"]), result["value"].sum().item()
    values = [value for points in result.values() for _, value in points]
    return seconds, peak, len(values), sum(values)


def measure_compare(folder: str) -> tuple[float, float, int, int]:
    """The CPU time, the peak memory, the count of runs and the sum of their last steps."""
    began = time.process_time()
    with redirect_stdout(io.StringIO()) as out:
        main(["compare", folder, "--metric=train/m0", "--json", f"--plot={folder}/curves.png"])
    seconds, rows = time.process_time() - began, json.loads(out.getvalue())
    return seconds, peak_mb(), len(rows), sum(row["last_step"] for row in rows)


def peak_mb() -> float:
    status = Path("/proc/self/status")
    if status.exists():  # on Linux, getrusage would include the peak of the parent, with its torch
        return int(status.read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6  # macOS counts bytes


if __name__ == "__main__":
    reader, path = sys.argv[1:]
    print(json.dumps(measure_compare(path) if reader == "compare" else measure(reader, path)))
