"""What it costs to read a large JSON Lines file back. Each reading has a process of its own."""

import json
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import asynclog
from asynclog.sinks.jsonl_rows import line

FILE_BYTES = 100_000_000
WIDTHS = (1, 4, 32, 300)
READERS = ("read_table", "read_jsonl")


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


def peak_mb() -> float:
    status = Path("/proc/self/status")
    if status.exists():  # on Linux, getrusage would include the peak of the parent, with its torch
        return int(status.read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6  # macOS counts bytes


if __name__ == "__main__":
    print(json.dumps(measure(*sys.argv[1:])))
