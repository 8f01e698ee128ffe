"""`read_table` and `read_config`, for JSON Lines and for event files of any writer."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensorboard.compat.proto.event_pb2 import Event
from torch.utils.tensorboard import SummaryWriter

from asynclog import AsyncLogger, AsyncLogWarning, read_config, read_jsonl, read_table
from asynclog.sinks.memory import add_row, forget_from
from asynclog.sinks.tensorboard import records
from support.tensorboard import serve
from support.waiting import run_script

SAMPLE = Path(__file__).parents[1] / "data" / "format-1.jsonl"
PATH = Path("run.jsonl")


@pytest.fixture(params=["run.jsonl", "run", "remote"])
def target(request):
    is_remote = request.param == "remote"
    return request.getfixturevalue("object_store").url if is_remote else request.param


def save(*rows):
    PATH.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return PATH


def curves(path):
    table, found = read_table(path), {}
    for name, step, value in zip(table["name"], table["step"], table["value"], strict=True):
        found.setdefault(name, []).append((step, value))
    return found


def test_the_released_format():
    assert {name: column.tolist() for name, column in read_table(SAMPLE).items()} == {
        "name": ["loss", "loss", "loss", "tokens", "val/AR@100"],
        "step": [0, 1, 2, 0, 1],
        "time": [1798189619.5, 1798189620.0, 1798189700.25, 1798189619.5, 1798189619.75],
        "value": [2.5, 1.25, 0.5, 2.0**60, -math.inf],
    }
    config = {"lr": 0.001, "shuffle": True, "layers": [1, None], "name": "é\n"}
    assert read_config(SAMPLE) == config


@pytest.mark.parametrize("count", [0, 2])
def test_pandas_and_polars_take_the_table_as_it_is(target, count):
    pd, pl = pytest.importorskip("pandas"), pytest.importorskip("polars")
    with AsyncLogger(target) as logger:
        for step in range(count):
            logger.log({"é": 1}, step)
    table = read_table(target)
    frame = pl.DataFrame(table)
    assert frame.dtypes == [pl.String, pl.Int64, pl.Float64, pl.Float64]
    assert frame["name"].to_list() == ["é"] * count
    frame = pd.DataFrame(table)
    assert list(frame.dtypes[1:]) == [np.int64, np.float64, np.float64]
    assert list(frame["name"].str.upper()) == ["É"] * count


def test_a_resumed_run_with_corrections_and_several_configs(target, memory):
    with AsyncLogger(target, memory) as logger:
        logger.config({"lr": 0.1, "model": {"depth": 2, "width": 8}})
        for step in range(4):
            logger.log({"loss": step, "old": step}, step)
            logger.flush()
            logger.log(0.5, step)
        logger.config({"stop": "<eos> &lt; & </pre> é"})
    with AsyncLogger(target, memory, resume_step=2) as logger:
        logger.config({"model": {"depth": 3}})
        logger.log(7, 2)
        logger.text("note", "no scalar")
        logger.histogram("weights", torch.ones(3))
    assert curves(target) == memory.history
    assert read_config(target) == memory.config
    assert list(memory.config) == ["lr", "model", "stop"]


def test_values_that_are_not_finite_and_no_config(target):
    with AsyncLogger(target, on_nonfinite="ignore") as logger:
        logger.log({"a": math.nan, "b": math.inf, "c": -math.inf}, 0)
    np.testing.assert_equal(read_table(target)["value"], [math.nan, math.inf, -math.inf])
    assert read_config(target) == {}


@given(st.lists(st.tuples(st.integers(0, 4), st.sets(st.sampled_from("ab")), st.booleans())))
def test_any_log_reads_as_the_memory_sink_would_hold_it(log):
    rows, history = [], {}
    for number, (step, names, resume) in enumerate(log):
        rows.append({"step": step, "values": dict.fromkeys(names, number), "resume": resume})
        if resume:
            forget_from(history, step)
        add_row(history, step, rows[-1]["values"])

    def corrected(points):  # a restart can make neighbours of two points at one step
        again = {}
        for step, value in points:
            add_row(again, step, {"": value})
        return again[""]

    expected = {name: corrected(points) for name, points in history.items()}
    assert curves(save(*rows)) == read_jsonl(PATH) == expected


def test_rows_of_other_writers():
    save(
        {"step": 0, "values": {"a": 2**53 + 1}, "axis": "epoch"},
        {"step": 1.0, "time": None, "values": {"a": -(10**400)}, "config": None, "resume": None},
        {"step": 2**63 - 1, "time": 5, "values": {"a": 1}},
    )
    assert curves(PATH) == {"a": [(0, 2.0**53), (1, -math.inf), (2**63 - 1, 1)]}
    np.testing.assert_equal(read_table(PATH)["time"], [math.nan, math.nan, 5])
    assert read_config(PATH) == {}


@pytest.mark.parametrize(
    ("read", "change", "cause"),
    [
        (read_table, {"step": 2**63}, "the step is 9223372036854775808"),
        (read_table, {"time": "2026-01-01"}, "the time is '2026-01-01'"),
        (read_table, {"time": 1798189619500}, "the time is 1798189619500, which is not in seconds"),
        (read_table, {"values": {"a": None}}, "'a' is None"),
        (read_config, {"config": []}, '"config" is'),
    ],
)
def test_a_bad_row_is_an_error_with_its_line(read, change, cause):
    row = {"step": 0, "values": {}}
    with pytest.raises(ValueError, match=rf"run\.jsonl, line 2: {cause}"):
        read(save(row, row | change))


@pytest.mark.parametrize("name", ["run.jsonl", "run"])
def test_ways_to_spell_a_path(name, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    with AsyncLogger(name) as logger:
        logger.log(1, 0)
    for path in (Path(name), f"~/{name}", Path("~", name), f"file://{tmp_path}/{name}"):
        assert curves(path) == {"loss": [(0, 1)]}


@pytest.mark.parametrize("read", [read_table, read_config])
def test_a_missing_path(read, target):
    with pytest.raises(FileNotFoundError, match=target):
        read(target)


def test_a_path_that_is_no_run_says_what_to_give(object_store):
    Path("empty").mkdir()
    with pytest.raises(ValueError, match=r"empty has no event files$"):
        read_table("empty")
    for root in ("runs", object_store.url):
        AsyncLogger(f"{root}/a", f"{root}/logs/version_0").close()
        with pytest.raises(ValueError, match=r"give a run in it \(a, logs/version_0\)"):
            read_config(root)
    for index in range(12):
        Path(f"runs/b{index:02}.jsonl").touch()
    with pytest.raises(ValueError, match=r"\(a, b00\.jsonl, .* and 4 more\)"):
        read_table("runs")
    with pytest.raises(ValueError, match="give its directory"):
        read_table(next(Path("runs/a").iterdir()))
    with pytest.raises(ValueError, match="need a local file"):
        read_table(f"{object_store.url}/run.jsonl")


def test_the_config_under_the_spare_tag_and_not_the_users_text():
    with pytest.warns(AsyncLogWarning, match="config/text_config"), AsyncLogger("run") as logger:
        for text in ("plain", '{"mine": 1}', "[]"):
            logger.text("config/text", text, 0)
        logger.config({"lr": 0.1})
    assert read_config("run") == {"lr": 0.1}


def test_torchs_writer():
    with SummaryWriter("run") as writer:
        for step in range(3):
            writer.add_scalar("old", step, step, walltime=10 + step)
        writer.add_text("note", "no scalar")
    with SummaryWriter("run", purge_step=2) as writer:
        writer.add_scalar("new", 0.5, 2, walltime=20, new_style=True)
        writer.add_scalar("double", 0.1, 2, walltime=30, new_style=True, double_precision=True)
        writer.add_tensor("tensor", torch.ones(1), 2)
    assert curves("run") == {"old": [(0, 0), (1, 1)], "new": [(2, 0.5)], "double": [(2, 0.1)]}
    assert read_table("run")["time"].tolist() == [10, 11, 20, 30]


@pytest.mark.slow
def test_tensorboardx_and_lightning():
    with pytest.importorskip("tensorboardX").SummaryWriter("run") as writer:
        writer.add_scalar("loss", 0.5, 3)
    assert curves("run") == {"loss": [(3, 0.5)]}
    tracker = pytest.importorskip("lightning.pytorch.loggers").TensorBoardLogger("logs")
    tracker.log_hyperparams({"lr": 0.1})
    tracker.log_metrics({"loss": 0.5, "epoch": 0}, 3)
    tracker.log_metrics({"epoch": 0}, 3)
    tracker.finalize("success")
    expected = {"hp_metric": [(0, -1)], "loss": [(3, 0.5)], "epoch": [(3, 0)]}
    assert curves(tracker.log_dir) == expected


def test_a_writer_that_names_the_plugin_only_once():
    tensor = {"dtype": "DT_FLOAT", "tensor_content": np.float32(0.5).tobytes()}
    first = {"tag": "a", "tensor": tensor, "metadata": {"plugin_data": {"plugin_name": "scalars"}}}
    values = enumerate([first, {"tag": "a", "tensor": tensor}])
    events = [Event(step=step, summary={"value": [x]}).SerializeToString() for step, x in values]
    Path("events.out.tfevents.1").write_bytes(records.frame(events))
    assert curves(".") == {"a": [(0, 0.5), (1, 0.5)]}


def test_an_event_file_torn_at_any_byte_of_its_last_record():
    with AsyncLogger("run") as logger:
        logger.log(1, 0)
        logger.flush()
        (path,) = Path("run").iterdir()
        start = path.stat().st_size
        logger.log(0.1, 1)
    with AsyncLogger("later") as logger:
        logger.log(3, 2)
    shutil.copy(next(Path("later").iterdir()), f"{path}.later")
    data = path.read_bytes()
    for cut in range(start, len(data.rstrip(b"\0"))):
        for zeros in (0, len(data) - cut):
            path.write_bytes(data[:cut] + bytes(zeros))
            assert curves("run") == {"loss": [(0, 1), (2, 3)]}, (cut, zeros)


@pytest.mark.slow
def test_resumed_runs_agree_with_the_server():
    for first, last in ((0, 9), (4, 7), (2, 5)):
        with (
            AsyncLogger("runs/ours", resume_step=first or None) as logger,
            SummaryWriter("runs/unmarked") as writer,
        ):
            for step in range(first, last):
                logger.log(first, step)
                writer.add_scalar("loss", first, step)
    expected = {"loss": [(0, 0), (1, 0), (2, 2), (3, 2), (4, 2)]}
    with serve("runs", fast=True) as server:
        for run in ("ours", "unmarked"):
            assert curves(f"runs/{run}") == expected
            assert server.shows(expected, run)


@pytest.mark.slow
def test_reading_imports_no_torch():
    with SummaryWriter("run") as writer:
        writer.add_scalar("loss", 1, 0, new_style=True, double_precision=True)
    script = """
        import sys
        import asynclog

        for path in sys.argv[1:]:
            assert len(asynclog.read_table(path)["value"])
            asynclog.read_config(path)
        assert not {"torch", "pandas", "polars"} & set(sys.modules)
    """
    run_script(script, "run", SAMPLE)
