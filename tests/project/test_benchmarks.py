"""The benchmarks still run on a CPU, where they count every value. No time is looked at."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks import models, report, stopwatch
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
    assert "| Trainer, GPT-2" in shown and "| Small GAN" in shown and "| Ignite" in shown
    assert all(f"| {model}: " in shown for model in models.MODELS)
    assert "| µs a parameter " in shown and "| µs an output " in shown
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


@pytest.mark.slow
def test_a_run_that_is_killed_keeps_the_models_that_have_ended():
    script = """
        import os
        from benchmarks import __main__, models

        models.MODELS["llama"] = lambda is_full: 1 / 0
        models.MODELS["vit"] = lambda is_full: os._exit(9)
        __main__.main()
    """
    chosen = "--models", "llama", "gpt2-compiled", "vit"
    _, err = run_script(script, "watch", "--cpu", "--quick", "--json=out.json", *chosen, status=9)
    assert "ZeroDivisionError" in err and "| gpt2-compiled: " in err
    [table] = report.tables(report.load(Path("out.json")), "watch")
    assert table in err


def test_saved_results_print_as_they_did_in_the_run(tmp_path):
    results = {"cpu": [{"case": "near a tie", "ratio": 1.23549}]}
    report.save(results, tmp_path / "results.json")
    saved = report.load(tmp_path / "results.json")
    assert list(report.tables(saved, "cpu")) == list(report.tables(results, "cpu"))


def test_the_stopwatch_counts_hooks_and_wrappers_but_not_the_passes(monkeypatch):
    now = [0.0]

    def spend(ms):
        now[0] += ms / 1e3

    def backward(*args, inner=torch.autograd.backward, **kwargs):
        spend(1)
        inner(*args, **kwargs)
        spend(2)

    trainer = models.build("gpt2", "cpu", quick=True)
    [block] = trainer.model.blocks
    monkeypatch.setattr(stopwatch, "perf_counter", lambda: now[0])
    monkeypatch.setattr(torch.autograd, "backward", backward)
    block.register_forward_hook(lambda *_: spend(4))
    trainer.optimizer.register_step_pre_hook(lambda *_: spend(8))
    trainer.optimizer.register_step_post_hook(lambda *_: spend(16))
    # These stand for the work of the forward pass, the backward pass and the update, which counts.
    block.up.register_forward_hook(lambda *_: spend(100))
    block.up.weight.register_hook(lambda _: spend(200))
    monkeypatch.setattr("torch._fused_adamw_", lambda *args, **kwargs: spend(400))
    assert stopwatch.host_ms(trainer, lambda loss: spend(32)) == pytest.approx((463, 4))
    assert now == pytest.approx([0.763])


def test_other_experts_lack_a_gradient_in_each_step():
    torch.manual_seed(0)
    layer, idle = models.Experts(8, 8), set()
    for _ in range(5):
        layer.zero_grad()
        layer(torch.randn(4, 16, 8)).sum().backward()
        idle.add(tuple(at for at, x in enumerate(layer.experts) if x[0].weight.grad is None))
    assert len(idle) > 1 and set(map(len, idle)) == {2}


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
