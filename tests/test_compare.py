"""`asynclog compare`: the table, the JSON and the picture."""

import json
import math
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

from asynclog import AsyncLogger
from asynclog.cli import main
from support.saved_logs import row, write_log
from support.waiting import run_script

AWKWARD = "_$x^$ \x1b[2J\n"
SPELLED = r"_$x^$ \x1b[2J\n"


def save(name, values, metric="loss", /, **config):
    Path("runs").mkdir(exist_ok=True)
    rows = [row(10 * step, {metric: value}) for step, value in enumerate(values)]
    write_log([row(0, config=config), *rows], f"runs/{name}.jsonl")


@pytest.fixture
def compare(capsys):
    def compare(*options, metric="loss", status=0):
        assert main(["compare", "runs", "--metric", metric, *options]) == status
        return capsys.readouterr()

    return compare


def texts_in(path):
    """matplotlib draws each text as shapes, after a comment that holds it."""
    parser = ElementTree.XMLParser(target=ElementTree.TreeBuilder(insert_comments=True))
    return [x.text.strip() for x in ElementTree.parse(path, parser).iter(ElementTree.Comment)]


def test_the_table(compare):
    save("a", [3, 1, 2], optimizer={"lr": 0.1}, seed=1, min="長")
    save("b", [1 / 3], optimizer={"lr": 1e-5}, seed=1)
    save("c", [1], "other", seed=1)
    assert compare().out.splitlines() == [
        "run      optimizer.lr  config.min  last      last_step  min       min_step  max       max_step",  # noqa: E501
        "a.jsonl  0.1           長          2         20         1         10        3         0",
        "b.jsonl  1e-05         -           0.333333  0          0.333333  0         0.333333  0",
        "c.jsonl  -             -           -         -          -         -         -         -",
    ]


def test_a_long_setting_is_shortened_only_if_the_runs_still_differ(compare):
    for name in "ab":
        save(name, [1], end="x" * 80 + name, middle="y" * 40 + name + "y" * 40)
    _, end, middle, *_ = compare().out.splitlines()[2].split()
    assert (len(end), end[-1], middle) == (40, "b", "y" * 40 + "b" + "y" * 40)


@pytest.mark.filterwarnings("always::asynclog.AsyncLogWarning")
def test_a_second_run_in_one_log_and_a_run_that_diverged_are_pointed_out(compare):
    save("diverged", [1, 0.5, math.nan])
    write_log([row(step, {"loss": 1}) for step in (0, 1, 2, 0, 1)], "runs/twice.jsonl")
    assert "go back in 'twice.jsonl', so" in compare("--plot=curves.svg").err
    assert "diverged.jsonl (ends in nan)" in texts_in("curves.svg")


def test_the_json_is_strict_and_has_whole_values(compare):
    save("a", [2, math.nan, 1, 1, math.inf, math.nan], sizes=[1, 2], note="x" * 100)
    save("b", [math.nan])
    assert json.loads(compare("--json").out, parse_constant=pytest.fail) == [
        {"run": "a.jsonl", "settings": {"sizes": [1, 2], "note": "x" * 100}}
        | {"last": "NaN", "last_step": 50, "min": 1, "min_step": 20}
        | {"max": "Infinity", "max_step": 40},
        {"run": "b.jsonl", "settings": {"sizes": None, "note": None}}
        | {"last": "NaN", "last_step": 0}
        | dict.fromkeys(["min", "min_step", "max", "max_step"]),
    ]


@pytest.mark.parametrize(
    ("metric", "hint"),
    [
        ("Loss", "the nearest are 'validation/loss'"),
        ("acuracy[1]", "the nearest are 'accuracy[1]'"),
        ("*", "the metrics are 'accuracy[1]', 'validation/loss'"),
    ],
)
def test_an_unknown_metric(compare, metric, hint):
    save("a", [1], "validation/loss")
    save("b", [1], "accuracy[1]")
    error = f"asynclog: no run has the metric {metric!r}: {hint}\n"
    assert compare(metric=metric, status=1) == ("", error)
    assert json.loads(compare("--json", metric="accuracy[1]").out)[1]["last"] == 1


@pytest.mark.filterwarnings("always::asynclog.AsyncLogWarning")
def test_errors_and_warnings_go_to_standard_error(compare):
    assert "No such file or directory: 'runs'" in compare(status=1).err
    save("a", [1])
    write_log([{"prompt": "hi"}], "runs/data.jsonl")
    out, err = compare("--json")
    assert len(json.loads(out)) == 1
    assert err.startswith("asynclog: not read: ") and "data.jsonl" in err


def test_the_users_text_stays_text(compare):
    save(AWKWARD, [1, 2], AWKWARD, **{AWKWARD: AWKWARD})
    save("plain", [3], AWKWARD)
    out = compare("--plot", "curves.svg", metric=AWKWARD).out
    assert out.count(SPELLED) == 3 and out.count("\n") == 3 and "\x1b" not in out
    labels = {SPELLED, f"{SPELLED}.jsonl: {SPELLED}={SPELLED}", "plain.jsonl"}
    assert labels <= set(texts_in("curves.svg"))


@pytest.mark.parametrize("values", [[0] * 7777 + [1] + [0] * 2222, [0, 0, math.nan, 1, math.nan]])
def test_the_picture_shows_a_single_high_point(compare, values):
    save("a", values)
    compare("--plot", "curves.png")
    pixels = np.asarray(Image.open("curves.png").convert("RGB")).astype(int)
    height, width, _ = pixels.shape
    top_left = pixels[: height // 4, : width * 7 // 8]  # without the legend
    assert (top_left[..., 2] - top_left[..., 0] > 80).any()  # the curve is blue


def test_the_legend_of_very_many_runs_says_what_it_leaves_out(compare):
    for seed in range(110):
        save(seed, [seed], seed=seed)
    compare("--plot", "curves.svg")
    assert {"the first 100 of 110 runs", "99.jsonl: seed=99"} <= set(texts_in("curves.svg"))


def test_a_picture_that_cannot_be_made(compare, monkeypatch):
    save("a", [1])
    for path, cause in (("gone/curves.png", "No such file"), ("curves.doc", "png")):
        out, err = compare("--plot", path, status=1)
        assert "a.jsonl" in out and cause in err
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert "pip install matplotlib" in compare("--plot", "curves.png", status=1).err


@pytest.mark.slow
def test_the_table_needs_neither_torch_nor_matplotlib():
    with AsyncLogger("runs/a") as logger:
        logger.config({"lr": 0.1})
        logger.log(1, 0)
    script = """
        import sys
        import asynclog
        from asynclog.cli import main

        assert main(["compare", "runs", "--metric", "loss"]) == 0
        assert len(asynclog.read_runs("runs")["run"]) == 1
        assert not {"torch", "matplotlib", "pandas"} & set(sys.modules)
    """
    assert "min_step" in run_script(script)[0]
