"""The wandb sink, against real runs."""

import math
import os
import shutil
import signal
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
import wandb

from asynclog import AsyncLogger, AsyncLogWarning, read_jsonl
from asynclog.sinks import Memory, Tracker, Wandb
from asynclog.sinks.wandb import hooks
from asynclog.sinks.wandb.rows import key_of
from support.destinations import OpenedTwice
from support.faults import replay_command, rows_in
from support.names import HARD_NAMES
from support.waiting import eventually, is_running, run_script, start_python, write_script
from support.wandb import axes, config, curve, online, rows

fast_loop = pytest.mark.filterwarnings("ignore:asynclog. wandb advises")


@pytest.fixture
def finished(run, tmp_path):
    def read():
        run.finish()
        return rows(tmp_path)

    return read


def identity(count):
    return [(step, step) for step in range(count)]


def test_one_row_a_step_on_the_global_step_axis(run, finished, tmp_path):
    with AsyncLogger(run, on_nonfinite="ignore") as logger:
        for step in (0, 50):
            logger.log(torch.tensor(0.5), step)
            logger.log({"count": 2**60 + 1, "bad": math.inf}, step)
        logger.log(0.9, 20, name="late")
    run.log({"own": 1})
    read = finished()
    assert [row.get("global_step") for row in read] == [0, 50, 20, 50]
    assert curve(read, "count") == [(0, 2**60 + 1), (50, 2**60 + 1)]
    assert curve(read, "bad") == [(0, math.inf), (50, math.inf)]
    on_axis = dict.fromkeys(["loss", "count", "bad", "late", "own"], "global_step")
    assert axes(tmp_path) == {"global_step": "", **on_axis}


def test_hard_names_stay_apart(run, finished):
    with AsyncLogger(run) as logger:
        logger.log({name: index for index, name in enumerate(HARD_NAMES)}, 77)
    (row,) = finished()
    assert [row[key_of(name)] for name in HARD_NAMES] == list(range(len(HARD_NAMES)))
    assert row["global_step"] == 77 and row["val/AR@100"] == 0


def test_a_run_of_its_own_is_finished(tmp_path):
    with AsyncLogger(Wandb(project="tests", dir=str(tmp_path))) as logger:
        logger.log(1, 3)
    assert wandb.run is None
    assert curve(rows(tmp_path), "loss") == [(3, 1)]


def test_the_native_step_rejects_late_points_aloud(run, finished):
    logger = AsyncLogger(Wandb(run, native_step=True))
    with pytest.warns(AsyncLogWarning) as caught:
        with logger.epoch(0):
            logger.log(1, 10)
            logger.log(3, 20)
        logger.log(5, 15, name="late")
        logger.log(7, 30)
        assert not logger.close()
    assert "behind wandb's own step" in str(caught[0].message)
    assert logger.stats()["Wandb"]["dropped"] == 1
    read = finished()
    assert curve(read, "loss", "_step") == [(10, 1), (20, 3), (30, 7)]
    assert curve(read, "epoch/loss", "_step") == [(20, 2)]


def test_the_users_own_steps_are_safe_beside_ours(run, finished, tmp_path):
    with AsyncLogger(run) as logger:
        for step in range(20):
            logger.log(step, step)
            logger.flush()
            wandb.log({"own": step, "nested": {"inner": step}}, step=step)
    wandb.log({"own": 20}, step=20)
    read = finished()
    assert curve(read, "loss") == curve(read, "nested.inner") == identity(20)
    assert curve(read, "own") == identity(21)
    assert axes(tmp_path)["own"] == "global_step"


def test_our_rows_do_not_commit_the_users_open_row(run, finished):
    with AsyncLogger(run) as logger:
        run.log({"first": 1}, commit=False)
        logger.log(5, 0)
        logger.flush()
        run.log({"second": 2})
        run.log({"left open": 3}, commit=False)
    keys = [
        {key for key in row if not key.endswith(("_step", "time", "stamp"))} for row in finished()
    ]
    assert keys == [{"loss"}, {"first", "second"}, {"left open"}]


def test_without_the_hooks_it_works_and_names_the_fix(run, finished, monkeypatch):
    monkeypatch.setattr(hooks, "before_finish", lambda *_: None)
    with pytest.warns(AsyncLogWarning, match="close the logger before"):
        logger = AsyncLogger(run)
    logger.log(1, 0)
    assert logger.close()
    assert curve(finished(), "loss") == [(0, 1)]


def test_the_user_finishes_first(run, finished):
    logger = AsyncLogger(run)
    for step in range(30):
        logger.log(step, step)
    assert curve(finished(), "loss") == identity(30)
    with pytest.warns(AsyncLogWarning) as caught:
        logger.log(30, 30)
        assert not logger.close()
    assert "run is finished" in str(caught[0].message)


def test_media_and_wandbs_own_objects(run, finished, tmp_path):
    with AsyncLogger(run, "tensorboard") as logger:
        logger.histogram("weights", torch.tensor([0.0, 1, 1, 4]), 3, bins=2)
        logger.image("sample", torch.rand(3, 2, 5), 3)
        logger.text("note", "<b>", 3)
        logger.config({"optimizer": {"lr": 0.1}})
        logger.log({"loss": 1, "theirs": wandb.Image(np.zeros((4, 6), np.uint8))}, step=4)
    read = finished()
    assert curve(read, "weights.values") == [(3, [3, 1])]
    assert curve(read, "weights.bins") == [(3, [0, 2, 4])]
    assert curve(read, "sample.width") == [(3, 5)]
    assert curve(read, "theirs.width") == [(4, 6)]
    assert curve(read, "loss") == [(4, 1)]
    assert "&lt;b&gt;" in next(tmp_path.rglob("note_*.html")).read_text()
    assert config(tmp_path)["optimizer"] == {"lr": 0.1}


@pytest.mark.parametrize("sink", [Wandb, Tracker])
def test_media_arrive_under_names_that_no_file_can_have(run, finished, tmp_path, sink):
    long = ["損" * 90, "損" * 91, "a/" + "b" * 300 + "/c", "損/" * 499]
    names = [*long, "../../../up", f"{tmp_path}/absolute", "a//b", "a\0b"]
    with AsyncLogger(sink(run)) as logger:
        for name in names:
            logger.text(f"{name}t", "hello", 0)
            logger.image(f"{name}i", torch.zeros(3, 2, 2), 0)
            logger.histogram(f"{name}h", torch.ones(3), 0)
        logger.log({"像" * 90: [wandb.Image(np.zeros((4, 6), np.uint8))]}, 0)
        logger.log(1, 1)
        assert logger.flush()
    read = {key: value for row in finished() for key, value in row.items()}
    paths = {Path(run.dir, read[f"{name}{kind}.path"]).resolve() for name in names for kind in "ti"}
    assert len(paths) == 2 * len(names)
    assert all(path.is_file() and path.is_relative_to(f"{run.dir}/media") for path in paths)
    assert all(read[f"{name}h._type"] == "histogram" for name in names)
    assert read[f"{'像' * 90}.count"] == read["loss"] == 1


def log_around_a_removal(sink):
    """Returns what `close` does."""
    logger = AsyncLogger(sink)
    for step in range(4):
        logger.log(step, step)
        logger.image("sample", torch.full((3, 2, 2), step / 4), step)
        logger.flush()
        if step in (1, 2):
            shutil.rmtree(Path(sink.run.settings.sync_dir).parent, ignore_errors=True)
    return logger.close()


@pytest.mark.slow
@pytest.mark.parametrize("is_ours", [False, True])
def test_the_rows_of_an_offline_run_whose_directory_is_removed_are_saved(tmp_path, is_ours):
    sink = Wandb(dir=str(tmp_path)) if is_ours else Wandb(wandb.init(dir=str(tmp_path)))
    with pytest.warns(AsyncLogWarning) as caught:
        assert not log_around_a_removal(sink)
    assert "directory was removed" in str([each.message for each in caught])
    assert hooks.is_finished(sink.run) == is_ours
    wandb.finish()
    wandb.teardown()
    path = replay_command(caught)[2]
    assert read_jsonl(path) == {"loss": identity(4)}
    assert [row["step"] for row in rows_in(path) if "image" in row] == [0, 1, 2, 3]


@pytest.mark.slow
def test_an_online_run_whose_directory_is_removed_carries_on():
    with online() as backend:
        assert log_around_a_removal(Wandb(project="tests"))
        assert backend.charts()["loss"] == identity(4)
        assert backend.charts()["sample"][-1][1]["path"] in backend.shown()["files"]


@pytest.mark.parametrize("native", [False, True])
def test_the_replay_command_names_an_offline_run(tmp_path, native):
    sink = Wandb(project="my tests", id="run1", dir=str(tmp_path), native_step=native)
    assert sink._replay_arguments() == []
    AsyncLogger(sink).close()
    options = ["--offline", "--native-step"] if native else ["--offline"]
    assert sink._replay_arguments() == ["wandb:my tests/run1", *options]


def test_a_wandb_object_with_no_wandb_sink_is_refused(logger):
    with pytest.raises(TypeError, match="'table' is a wandb object"):
        logger.log({"table": wandb.Table(columns=["a"])})


def log_until_helped(logger, sink):
    """How many steps it took."""
    for step in range(300):
        logger.log(step, step)
    eventually(lambda: logger.log(logger.step + 1) or (logger.flush() and sink._open_run._helping))
    return logger.step + 1


@pytest.mark.slow
@fast_loop
@pytest.mark.parametrize("native", [False, True])
def test_a_fast_loop_goes_through_a_helper_without_torch(run, finished, native):
    logger = AsyncLogger(sink := Wandb(run, native_step=native))
    first = log_until_helped(logger, sink)
    pid = sink._open_run._helper._process.pid
    if sys.platform == "linux":
        assert "libtorch" not in Path(f"/proc/{pid}/maps").read_text()
    for step in range(first, first + 500):
        logger.log(step, step)
    read = finished()  # with the logger still open
    assert curve(read, "loss", "_step" if native else "global_step") == identity(first + 500)
    assert not is_running(pid)
    assert logger.close()


@pytest.mark.slow
@fast_loop
def test_nothing_is_lost_when_the_helper_dies(run, finished):
    with AsyncLogger(sink := Wandb(run)) as logger:
        first = log_until_helped(logger, sink)
        with pytest.warns(AsyncLogWarning, match="helper process for wandb died"):
            for step in range(first, first + 3000):
                logger.log(step, step)
            eventually(lambda: sink._open_run._helper._rows_done[0] > 100)
            os.kill(sink._open_run._helper._process.pid, signal.SIGKILL)
            assert logger.flush()
    points = curve(finished(), "loss")
    assert sorted(set(points)) == identity(first + 3000)
    assert len(points) <= first + 3001  # the row that it died in may be there twice


@fast_loop
@pytest.mark.parametrize("python", ["/no/such/python", "/bin/false"])
def test_nothing_is_lost_when_the_helper_cannot_start(run, finished, monkeypatch, python):
    monkeypatch.setattr(sys, "executable", python)
    with pytest.warns(AsyncLogWarning, match="helper process"), AsyncLogger(run) as logger:
        for step in range(900):
            logger.log(step, step)
    assert curve(finished(), "loss") == identity(900)


def test_a_slow_loop_starts_no_helper_and_every_is_per_sink(run):
    memory, sink = Memory(), Wandb(run, every=100)
    with AsyncLogger(sink, memory) as logger:
        for step in range(5000):
            logger.log(step, step)
        logger.flush()
        assert sink._open_run._helper is None
    assert [each["written"] for each in logger.stats().values()] == [50, 5000]


def test_far_over_wandbs_guidance_is_said_once(run):
    with warnings.catch_warnings(record=True) as caught, AsyncLogger(run) as logger:
        warnings.simplefilter("always", AsyncLogWarning)
        for step in range(2500):
            logger.log(step, step)
    assert sum("every=N" in str(each.message) for each in caught) == 1


UNTIL_HELPED = """
    import os, sys, time, wandb
    from asynclog import AsyncLogger
    from asynclog.sinks import Wandb

    print("ran", flush=True)
    logger = AsyncLogger(sink := Wandb(wandb.init()))
    step = 0
    while not sink._open_run._helping:
        logger.log(step, step)
        step += 1
        time.sleep(0.005)
"""


@pytest.mark.slow
def test_the_helper_never_outlives_its_parent():
    ending = """
    if not os.fork():  # it keeps the helper's pipes open, as a DataLoader worker would
        sys.stdin.read()
        os._exit(0)
    print(sink._open_run._helper._process.pid, flush=True)
    time.sleep(600)
    """
    with start_python(write_script(UNTIL_HELPED + ending)) as parent:
        assert parent.stdout.readline() == "ran\n"
        helper = int(parent.stdout.readline())
        parent.kill()
        parent.wait()
        assert eventually(lambda: not is_running(helper))


@pytest.mark.slow
def test_a_script_that_closes_nothing_loses_nothing(tmp_path):
    ending = """
    for step in range(step, step + 200):
        logger.log(step, step)
    print(step + 1)
    """
    ran, count, *rest = run_script(UNTIL_HELPED + ending)[0].split()
    assert ran == "ran" and ran not in rest
    assert curve(rows(tmp_path), "loss") == identity(int(count))


@pytest.mark.slow
def test_a_run_of_its_own_at_exit(tmp_path):
    run_script("""
        from asynclog import AsyncLogger
        from asynclog.sinks import Wandb

        earlier = AsyncLogger("tensorboard")  # its exit handler is older than wandb's
        logger = AsyncLogger(Wandb())
        logger.log(0, 0)
    """)
    assert curve(rows(tmp_path), "loss") == identity(1)


def test_a_logger_that_replaces_another_keeps_the_run_alive(tmp_path):
    first, second = (AsyncLogger(Wandb(project="tests", dir=str(tmp_path))) for _ in range(2))
    first.close()
    second.log(0, 0)
    assert second.close() and wandb.run is None
    assert curve(rows(tmp_path), "loss") == identity(1)


def test_a_sink_that_is_opened_and_closed_twice_finishes_its_run(tmp_path):
    with AsyncLogger(OpenedTwice(Wandb(project="tests", dir=str(tmp_path)))) as logger:
        logger.log(0, 0)
    assert wandb.run is None
    assert curve(rows(tmp_path), "loss") == identity(1)


def test_finishing_the_run_drains_all_loggers_that_share_the_sink(run, finished):
    sink = Wandb(run)
    loggers = {name: AsyncLogger(sink) for name in "abc"}
    for name, logger in loggers.items():
        logger.log(1, 0, name=name)
    assert loggers["b"].close()
    read = finished()
    assert [curve(read, name) for name in loggers] == [[(0, 1)]] * 3
    assert all(logger.close() for logger in loggers.values())


def test_one_sink_serves_a_sweep_whose_loggers_are_closed_late(tmp_path):
    sink, loggers = Wandb(), []
    for value in range(2):
        (folder := tmp_path / str(value)).mkdir()
        with wandb.init(dir=str(folder)):
            loggers.append(AsyncLogger(sink))
            assert all(earlier.close() for earlier in loggers[:-1])
            loggers[-1].log(value, 0)
    assert loggers[-1].close()
    assert [curve(rows(tmp_path / run), "loss") for run in "01"] == [[(0, 0)], [(0, 1)]]
