"""The benchmarks still run on a CPU, where they count every value. No time is looked at."""

import json
from pathlib import Path

import pytest

from support.waiting import run_python

PARTS = ["calls", "profile", "cpu", "scale", "idle", "loops", "frameworks", "torchrun", "ranks"]


@pytest.mark.slow
def test_the_parts_run():
    options = ["--cpu", "--quick", "--json=results.json", "--chart=chart.png"]
    run_python("-m", "benchmarks", *PARTS, *options)
    results = json.loads(Path("results.json").read_text())
    assert all(results[part] for part in PARTS)
    assert Path("chart.png").read_bytes().startswith(b"\x89PNG")
