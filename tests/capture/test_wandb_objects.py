"""wandb's objects arrive as they were at the call, and as `run.log` itself would write them."""

import json
import threading
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import wandb

from asynclog import AsyncLogger
from asynclog.sinks import Wandb
from support.wandb import rows

LOG_MODES = ("MUTABLE", "INCREMENTAL") if hasattr(wandb.Table(), "log_mode") else ()


def script(log, directory):
    """Changes each object after it is logged."""
    picture = wandb.Image(np.zeros((2, 3), np.uint8))
    tables = {mode: wandb.Table(["step", "picture"], log_mode=mode) for mode in LOG_MODES}
    pictures, counts = [picture], [1, 2]
    for step in range(3):
        for table in tables.values():
            table.add_data(step, picture)
        once = wandb.Table(["x", "y"], [[step, 1]])
        PIL.Image.new("L", (2, 2), step).save(directory / "reused.png")
        (directory / "reused.gif").write_bytes(b"GIF89a%d" % step)
        values = {
            "same": picture,
            "list": pictures,
            "file": wandb.Image(str(directory / "reused.png")),
            "video": wandb.Video(str(directory / "reused.gif"), format="gif"),
            "histogram": wandb.Histogram(np_histogram=(counts, [0, 1, 2])),
            "chart": wandb.plot.line(once, "x", "y"),
        }
        log({**tables, **values}, step)
        once.data[0][1] = "changed"
        once.add_column("z", [0])
        pictures.append(wandb.Image(np.full((2, 3), step + 1, np.uint8)))
        counts[0] += 1
    for path in directory.glob("reused.*"):
        path.unlink()


def read_back(directory, run):
    """By step and key, with each file's content in place of its name."""
    files = Path(run.dir)
    run.finish()
    read = {}
    for row in rows(directory):
        for key, value in row.items():
            if key.endswith(".path"):
                value = (files / value).read_bytes()
            elif key.endswith(".filenames"):
                value = [(files / path).read_bytes() for path in value]
            elif key.endswith("increments_paths"):
                value = len(value)
            if not key.startswith("_") and "artifact_path" not in key:
                read[row["global_step"], key] = value
    return read


@pytest.mark.slow
def test_as_with_run_log(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_DATA_DIR", str(tmp_path))
    monkeypatch.setenv("WANDB_CACHE_DIR", str(tmp_path))
    for directory in ("stock", "ours"):
        (tmp_path / directory).mkdir()
    with wandb.init(dir=str(tmp_path / "stock")) as run:
        script(lambda values, step: run.log({**values, "global_step": step}), tmp_path)
        expected = read_back(tmp_path / "stock", run)

    script_is_over = threading.Event()

    class Late(Wandb):
        def write_media(self, media):
            script_is_over.wait()
            super().write_media(media)

    with wandb.init(dir=str(tmp_path / "ours")) as run:
        with AsyncLogger(Late(run)) as logger:
            try:
                script(logger.log, tmp_path)
            finally:
                script_is_over.set()
        read = read_back(tmp_path / "ours", run)

    assert read == expected
    assert [len(read[step, "list.filenames"]) for step in range(3)] == [1, 2, 3]
    if LOG_MODES:
        assert [read[step, "MUTABLE.nrows"] for step in range(3)] == [1, 2, 3]
        assert [row[0] for row in json.loads(read[2, "INCREMENTAL.path"])["data"]] == [2]


def test_a_table_that_grows_after_the_call(memory):
    table = wandb.Table(["guess"])
    with AsyncLogger(memory, None) as logger:
        for step in range(2):
            table.add_data(np.array([step]))
            logger.log(table, step, name="table")
        table.data[0][0][0] = 9
    assert [np.ravel(each.data).tolist() for _, each in memory.media["table"]] == [[0], [0, 1]]
