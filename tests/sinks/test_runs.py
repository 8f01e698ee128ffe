"""`read_runs`: which runs it finds, what it calls them, and the columns of their settings."""

import math
import os
from pathlib import Path

import numpy as np
import pytest
from torch.utils.tensorboard import SummaryWriter

from asynclog import AsyncLogger, AsyncLogWarning, read_runs, read_table
from support.saved_logs import row, write_log


def train(*targets, **config):
    with AsyncLogger(*targets) as logger:
        logger.config(config)
        logger.log({"loss": 1, "val/loss": 2}, 0)
        logger.log({"loss": 0.5}, 1)


def save(path, **config):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    return write_log([row(0, {"loss": 1}, config=config)], path)


def names(paths):
    return list(dict.fromkeys(read_runs(paths)["run"]))


def test_a_sweep_of_both_formats():
    train("runs/a", model={"depth": 2, "width": 8}, seed=1)
    train("runs/b.jsonl", model={"depth": 3, "width": 8}, seed=1.0)
    table = read_runs("runs")
    assert list(table) == ["run", "name", "step", "time", "value", "model.depth"]
    assert table["run"].tolist() == ["a"] * 3 + ["b.jsonl"] * 3
    assert table["model.depth"].tolist() == [2] * 3 + [3] * 3
    for run in ("a", "b.jsonl"):
        for key, column in read_table(f"runs/{run}").items():
            np.testing.assert_array_equal(table[key][table["run"] == run], column, strict=True)
    assert read_runs("runs", only="val/*")["value"].tolist() == [2, 2]


def test_folders_globs_and_lists(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    for path in ("x/10/log.jsonl", "x/2/log.jsonl", "y[1]/2/log.jsonl", "x/2/log.txt"):
        save(path)
    Path("x/notes.md").write_text("no run")
    both = ["2/log.jsonl", "10/log.jsonl"]
    for paths in ("x", "x/", Path("x"), "~/x", "x/*", "x/**", "x/**/*.jsonl", ["x", "x/2"]):
        assert names(paths) == both
    assert names(f"file://{tmp_path}/x/*") == both
    assert names(Path(x) for x in ("y[1]/2", "x/2")) == ["y[1]/2/log.jsonl", "x/2/log.jsonl"]
    assert names("x/2/log.txt") == names("x/*/*.txt") == ["log.txt"]


def test_one_run_is_named_by_its_folder():
    train("runs/a")
    assert names("runs/a") == names("runs") == names("runs/**") == ["a"]


def test_remote_runs(object_store):
    for name in "ab":
        train(f"{object_store.url}/sweep/{name}", seed=name)
    for path in ("sweep", "sweep/", "sweep/*"):
        assert names(f"{object_store.url}/{path}") == ["a", "b"]
    assert names([f"{object_store.url}/sweep/a", save("c.jsonl")])[0].startswith("memory://")


def test_a_lone_jsonl_file_beside_event_files_is_the_same_run():
    train("runs/a", "runs/a/copy.jsonl")
    train("runs/b")
    write_log([{"step": 1, "bleu": 30}], "runs/b/eval.jsonl")
    table = read_runs("runs")
    assert table["run"].tolist() == ["a"] * 3 + ["b"] * 4
    assert table["name"][-1] == "bleu"
    save("runs/a/other.jsonl")
    assert names("runs/a") == ["a", "a/copy.jsonl", "a/other.jsonl"]


def test_such_a_file_keeps_its_further_steps_and_is_another_run_if_its_settings_differ():
    train("runs/a", "runs/a/copy.jsonl", lr=1)
    with AsyncLogger("runs/a/copy.jsonl", resume_step=2) as logger:
        logger.log(0.25, 2)
    train("runs/b", lr=2)
    save("runs/b/other.jsonl", lr=3)
    table = read_runs("runs", only="loss")
    assert table["run"].tolist() == ["a"] * 3 + ["b"] * 2 + ["b/other.jsonl"]
    assert table["lr"].tolist() == [1, 1, 1, 2, 2, 3]


def test_the_subdirectories_of_add_scalars_and_add_hparams():
    for lr in (1, 2):
        with SummaryWriter(f"runs/{lr}") as writer:
            writer.add_scalar("acc", 0.25, 0)
            writer.add_scalars("loss", {"val": 0.5}, 0)
            writer.add_hparams({"lr": lr}, {"acc": 0.75})
    table = read_runs("runs")
    rows = list(zip(*(table[key].tolist() for key in ("run", "name", "value", "lr")), strict=True))
    assert len(rows) == 6
    assert rows[3:] == [
        ("2", "acc", 0.25, 2),
        ("2", "hparams/acc", 0.75, 2),
        ("2/loss_val", "loss", 0.5, 2),
    ]


def test_a_glob_may_match_event_files():
    train("runs/a")
    [name] = names("runs/*/events*")
    assert name.startswith("events.out.tfevents")


def test_hidden_files_saved_values_and_second_links_are_no_runs():
    for path in ("runs/z/a", "runs/.cache/a", "runs/._a", "runs/asynclog-spill/a", "far/a"):
        save(f"{path}.jsonl")
    for target, link in (("z", "latest"), ("../far", "baseline"), (".", "loop"), ("no", "broken")):
        os.symlink(target, f"runs/{link}")
    assert names("runs") == ["z/a.jsonl", "baseline/a.jsonl"]


def test_runs_that_are_still_going():
    with AsyncLogger("runs/a", "runs/b.jsonl") as logger:
        assert logger.flush()
        assert len(read_runs("runs")["run"]) == 0
        logger.log(1, 0)
        assert logger.flush()
        Path("runs/c.jsonl").write_text('{"loss": 1, "step": 0}\n{"loss": 0.')
        assert names("runs") == ["a", "b.jsonl", "c.jsonl"]


def test_what_cannot_be_read_is_named_and_the_others_are_returned():
    save("runs/good.jsonl")
    write_log([{"prompt": "hi"}], "runs/data.jsonl")
    Path("runs/bad\x1b.jsonl").write_text("step,loss\n")
    Path("runs/noise").mkdir()
    Path("runs/noise/events.out.tfevents.1").write_text("no events at all")
    with pytest.warns(AsyncLogWarning) as caught:
        assert names(["runs", "gone"]) == ["good.jsonl"]
    causes = [
        "gone: No such",
        r"bad\x1b.jsonl, line 1",
        "keys are 'prompt'",
        "noise holds no valid",
    ]
    for cause, warning in zip(causes, caught, strict=True):
        assert cause in str(warning.message)


def test_no_runs_at_all():
    for path in ("runs", "runs/*"):
        with pytest.raises(FileNotFoundError, match="runs"):
            read_runs(path)
    with pytest.raises(ValueError, match="empty"):
        read_runs([])
    Path("runs").mkdir()
    with pytest.raises(ValueError, match=r"no event files and no \.jsonl files in runs"):
        read_runs("runs")
    write_log([[1]], "runs/list.jsonl")
    with pytest.raises(ValueError, match="no run can be read"), pytest.warns(AsyncLogWarning):
        read_runs("runs")


def test_settings_that_are_named_like_a_column():
    for run in (1, 2):
        save(f"runs/{run}.jsonl", run=run, name=2 * run, config={"name": 3 * run})
    table = {key: column.tolist() for key, column in read_runs("runs").items()}
    assert (table["run"], table["name"]) == (["1.jsonl", "2.jsonl"], ["loss"] * 2)
    assert list(table.items())[5:] == [
        ("config.run", [1, 2]),
        ("config.config.name", [2, 4]),
        ("config.name", [3, 6]),
    ]


def test_a_column_holds_numbers_or_text_and_a_gap_where_a_run_lacks_the_setting():
    pd, pl = pytest.importorskip("pandas"), pytest.importorskip("polars")
    same = {"nan": math.nan, "empty": {}}
    train("runs/a", amp=True, clip=math.inf, sizes=[1, 2], warmup="auto", seed=2**70, **same)
    train("runs/b.jsonl", amp=False, clip=1, warmup=5, seed=1, lr=0.5, unset=None, **same)
    table = read_runs("runs", only="val/loss")
    expected = {
        "amp": [True, False],
        "clip": [math.inf, 1],
        "sizes": ["[1, 2]", None],
        "warmup": ["auto", "5"],
        "seed": [str(2**70), "1"],
        "lr": [math.nan, 0.5],
    }
    np.testing.assert_equal({key: table[key].tolist() for key in list(table)[5:]}, expected)
    assert pl.DataFrame(table).dtypes[5:] == [pl.Boolean, pl.Float64, *[pl.String] * 3, pl.Float64]
    assert pd.DataFrame(table).groupby(list(expected), dropna=False).ngroups == 2
    with pytest.warns(AsyncLogWarning, match="'none' of only=: the runs have 'loss', 'val/loss'"):
        assert pl.DataFrame(read_runs("runs", only="none")).schema["run"] == pl.String
