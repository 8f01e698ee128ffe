"""The benchmarks still run on a CPU, where they count every value. No time is looked at."""

import json
from pathlib import Path

import numpy as np
import pytest

from benchmarks import report
from benchmarks.__main__ import PARTS
from benchmarks.spread import estimate, midmean
from support.waiting import run_python, run_script

pytestmark = pytest.mark.internal  # some benchmarks use private names


@pytest.mark.slow
def test_the_parts_run_and_their_file_shows_the_same():
    pytest.importorskip("wandb", "0.20", reason="they keep several wandb runs open at once")
    run_python("-m", "benchmarks", *PARTS, "--cpu", "--quick", "--json=results.json")
    results = json.loads(Path("results.json").read_text())
    assert all(results[part] for part in PARTS)
    shown, _ = run_python("-m", "benchmarks", "--show=results.json", "--chart=chart.png")
    assert all(title in shown for _, title in PARTS.values())
    assert "| with background " in shown
    assert "| Trainer, GPT-2" in shown and "| Small GAN" in shown
    assert Path("chart.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_a_part_that_fails_loses_no_results():
    script = """
        import sys
        from benchmarks import __main__, scale

        def growth(device, quick):
            yield {"case": "the first"}
            raise RuntimeError("out of order")

        scale.growth = growth
        sys.exit(__main__.main())
    """
    _, err = run_script(script, "scale", "idle", "--cpu", "--quick", "--json=out.json", status=1)
    results = json.loads(Path("out.json").read_text())
    assert "out of order" in err
    assert list(results["failed"]) == ["scale"]
    assert results["scale"] == [{"case": "the first"}]
    assert len(results["idle"]) == 2


@pytest.mark.parametrize(("blocks", "statistic"), [(3, np.mean), (8, np.median), (40, midmean)])
def test_a_spread_covers_the_truth_about_19_times_in_20(blocks, statistic, monkeypatch):
    monkeypatch.setattr("benchmarks.spread.RESAMPLES", 60)
    random = np.random.default_rng(1)
    # The two samples of a block share most of their noise.
    runs = random.normal(size=(200, blocks, 1)) + random.normal(0, 0.3, (200, blocks, 2))
    figures = [estimate(run, statistic) for run in runs]
    assert 0.9 <= np.mean([abs(value) <= spread for value, spread in figures]) <= 0.99


def test_a_saved_ratio_gets_the_background_added(tmp_path):
    row = {"workload": "launch-bound, 1", "variant": "asynclog"}
    results = {
        "loops": [{**row, "ratio": (1.0123456789, 0.003)}],
        "background": [{**row, "% of the step": (0.5, 0.4)}],
    }
    report.save(results, tmp_path / "results.json")
    alone, with_background = report.tables(report.load(tmp_path / "results.json"), "loops")
    assert "| 1.012 ± 0.003 " in alone
    assert "| 1.017 ± 0.005 " in with_background
