"""The examples of the four slow spots run, and show what they say that they show."""

import re
import sys

import pytest

from support.waiting import ROOT, run_python


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def example(request):
    """Runs one at its small size, and gives all its output."""
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if request.param == "cpu" else {}

    def run(name):
        out, err = run_python(ROOT / "examples" / f"{name}.py", "--small", **hidden)
        assert out.startswith(f"On {request.param}:"), out
        assert "AsyncLogWarning" not in err, err
        return out + err

    return run


@pytest.mark.slow
def test_wrong_timing_times_the_step_in_three_ways(example):
    output = example("wrong_timing")
    assert len(re.findall(r"took [\d.]+ s, and says: train_step +[\d.]+ ms", output)) == 3, output


@pytest.mark.slow
def test_data_wait_reports_on_each_way_to_load(example):
    output = example("data_wait")
    for way in ("row_by_row", "whole_pinned_batches", "kept_on_the_device"):
        assert f"{way} took" in output, output
        assert re.search(f"{way} 0: loss=.*; 5 steps", output), output


@pytest.mark.slow
def test_hidden_syncs_names_four_lines_and_then_none(example):
    output = example("hidden_syncs")
    before, after = output.split("cured took")
    for line in ("pageable.to(device)", "errors[x[:, 0] > 0]", "if not loss.isf", "set_postfix"):
        assert line in before, output
    assert "no line" in after, output


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the memory in use from /proc")
def test_growing_memory_stops_growing(example):
    output = example("growing_memory")
    kept, cured = map(int, re.findall(r"grew by (\d+) MB", output))
    assert kept > 2 * cured + 20, output
