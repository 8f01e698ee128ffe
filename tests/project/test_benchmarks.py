"""The benchmarks still run on a CPU, where they count every value. No time is looked at."""

import json
from pathlib import Path

import pytest

from support.waiting import ROOT, run_python

PARTS = ["calls", "profile", "cpu", "scale", "idle", "loops", "frameworks", "torchrun", "ranks"]


@pytest.mark.slow
def test_the_parts_run():
    pytest.importorskip("wandb", "0.20", reason="they keep several wandb runs open at once")
    options = ["--cpu", "--quick", "--json=results.json", "--chart=chart.png"]
    run_python("-m", "benchmarks", *PARTS, *options, PYTHONPATH=str(ROOT))  # as in scripts/
    results = json.loads(Path("results.json").read_text())
    assert all(results[part] for part in PARTS)
    assert Path("chart.png").read_bytes().startswith(b"\x89PNG")
