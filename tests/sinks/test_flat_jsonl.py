"""Other writers' JSON Lines, whose rows have the metrics beside the step."""

import json
import math
from pathlib import Path

import numpy as np
import pytest

from asynclog import AsyncLogger, AsyncLogWarning, read_config, read_jsonl, read_table, replay
from support.saved_logs import write_log


@pytest.mark.parametrize("key", ["step", "global_step", "_step"])
def test_every_reader_takes_them(key):
    path = write_log([{"loss": 0.5, key: 3, "phase": "train"}, {key: 4.0, "loss": 1}])
    assert read_jsonl(path) == {"loss": [(3, 0.5), (4, 1)]}
    assert read_config(path) == {}
    replay(path, "run", progress=False)
    for table in map(read_table, (path, "run")):
        assert [table[x].tolist() for x in ("name", "step", "value")] == [
            ["loss", "loss"],
            [3, 4],
            [0.5, 1],
        ]


def test_only_numbers_are_metrics_and_no_key_has_our_meaning():
    others = {"text": "a", "done": True, "lr": None, "values": [1], "axis": 2, "resume": 1}
    nested = {"val": {"loss": "Infinity", "top": {"1": math.inf}}}
    path = write_log([{"step": 9, "axis": 1}, {"step": None, "global_step": 0, **others, **nested}])
    assert read_jsonl(path) == {
        "axis": [(9, 1), (0, 2)],
        "resume": [(0, 1)],
        "val/loss": [(0, math.inf)],
        "val/top/1": [(0, math.inf)],
    }


def test_the_first_key_for_a_step_counts_and_the_others_are_metrics():
    assert read_jsonl(write_log([{"_step": 1, "global_step": 20}])) == {"_step": [(20, 1)]}


def test_no_row_corrects_another():
    rows = [{"step": 3, "loss": 0.5, "phase": "train"}, {"step": 3, "loss": 0.75, "phase": "val"}]
    assert read_jsonl(write_log(rows)) == {"loss": [(3, 0.5), (3, 0.75)]}


def test_a_time_since_1970_is_the_time_and_a_duration_is_a_metric():
    times = [{"_timestamp": 1.7e9}, {"time": 1.8e9}, {"time": "noon"}, {"time": 0.25}]
    table = read_table(write_log([{"step": 0, "loss": 1, **each} for each in times]))
    assert table["name"].tolist() == ["loss"] * 4 + ["time"]
    np.testing.assert_equal(table["time"], [1.7e9, 1.8e9] + [math.nan] * 3)


def test_a_config_needs_no_step():
    path = write_log([{"config": {"lr": 0.1}}, {"step": 1, "loss": 2, "config": {"seed": 3}}])
    assert read_config(path) == {"lr": 0.1, "seed": 3}
    assert read_jsonl(path) == {"loss": [(1, 2)]}


def test_rows_with_no_step_are_counted_in_a_warning():
    path = write_log([{"step": 1, "loss": 2}, {"event": "saved"}, {"test_loss": 3}])
    with pytest.warns(AsyncLogWarning, match="in 2 of its rows, first on line 2"):
        assert read_jsonl(path) == {"loss": [(1, 2)]}


@pytest.mark.parametrize("read", [read_table, read_config, read_jsonl, lambda x: replay(x, "run")])
def test_a_file_with_no_step_names_its_keys(read):
    path = Path(
        write_log([{"config": {}}, {"iter": 1, "loss": 2}] + [{"iter": 2, "\x1b": 3}] * 2000)
    )
    path.write_text(path.read_text() + "a data set is not read this far\n")
    with pytest.raises(ValueError, match=r"no \"step\", .* keys are 'iter', 'loss', '\\x1b'$"):
        read(path)


def test_a_step_that_is_no_integer():
    with pytest.raises(ValueError, match=r"line 2: the step is 0\.5"):
        read_table(write_log([{"step": 0}, {"step": 0.5}]))


def test_a_file_that_is_being_written():
    first, second = (json.dumps({"loss": -1e-9, "phase": "é", "_step": x}) for x in (0, 1))
    for cut in range(len(second)):
        Path("run.jsonl").write_text(f"{first}\n{second[:cut]}")
        assert read_jsonl("run.jsonl") == {"loss": [(0, -1e-9)]}


def test_a_logger_can_resume_one():
    path = write_log([{"step": step, "loss": 9} for step in range(3)])
    with AsyncLogger(path, resume_step=1) as logger:
        logger.log(2, 1)
    assert read_jsonl(path) == {"loss": [(0, 9), (1, 2)]}
