"""Charts against a counter, read back with each destination's own reader."""

import json
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.tensorboard import SummaryWriter

from asynclog import AsyncLogger, AsyncLogWarning, read_jsonl, replay
from asynclog.cli import main
from asynclog.engine import worker
from asynclog.points import assembler, axes, windows
from asynclog.sinks import MLflow, TensorBoard, Tracker, Wandb
from support import wandb
from support.faults import Tee, replay_command
from support.ranks import loggers_in_one_process
from support.tensorboard import accumulate, scalars, serve
from support.waiting import eventually

TOTALS = [10, 30, 60, 100, 150, 210]
CURVES = {
    "loss": list(zip(TOTALS, range(6), strict=True)),
    "val": [(30, 0.5)],
    "epoch/loss": [(210, 2.5)],
}


def train(logger, steps=range(6)):
    for step in steps:
        logger.log(step, step)
        logger.count("tokens", torch.tensor(10 * (step + 1)))


def script(logger):
    with logger.epoch(0):
        train(logger, range(5))
        logger.flush()
        train(logger, [5])
    logger.log({"val": 0.5}, 1)
    logger.histogram("weights", torch.rand(9), 2)


def wanted(curves):
    return {name: curves[name] for name in CURVES}


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(worker, "TICK_S", 0.01)
    for module in (axes, windows):
        monkeypatch.setattr(module, "HOLD_S", 0.05)


@pytest.mark.slow
@pytest.mark.parametrize("fast", [True, False], ids=["Rust loader", "Python loader"])
def test_in_the_tensorboard_server_also_after_a_restart(fast):
    with AsyncLogger("runs/whole", axis="tokens") as logger:
        script(logger)
    with AsyncLogger("runs/resumed", axis="tokens") as logger:
        train(logger, range(3))
        total = logger.total("tokens")
        for step in range(3, 9):  # the restart discards these
            logger.log(-1, step)
            logger.count("tokens", 45)
    options = {"resume_step": 3, "totals": {"tokens": total}}
    with AsyncLogger(TensorBoard("runs/resumed", axis="tokens"), **options) as logger:
        train(logger, range(3, 6))
    with serve("runs", fast) as server:
        assert server.shows(CURVES, "whole")
        assert server.shows({"loss": CURVES["loss"]}, "resumed")
    assert [each.step for each in accumulate("runs/whole").Histograms("weights")] == [60]


@pytest.mark.slow
@pytest.mark.parametrize("native_step", [False, True])
def test_in_wandbs_records(run, tmp_path, native_step):
    run.define_metric("mine", step_metric="my_axis")
    sink = Wandb(run, native_step=native_step, only=["loss", "val", "epoch/*", "weights", "mine"])
    with AsyncLogger(sink, axis="tokens") as logger:
        train(logger) if native_step else script(logger)
    run.finish()
    rows, defined = wandb.rows(tmp_path), wandb.axes(tmp_path)
    for name in ["loss"] if native_step else CURVES:
        assert wandb.curve(rows, name, "tokens") == CURVES[name] and defined[name] == "tokens"
    step = "_step" if native_step else "global_step"
    assert wandb.curve(rows, "loss", step) == [(at, at) for at in range(6)]
    assert defined.get("tokens", "_step") == step and defined["mine"] == "my_axis"
    assert [row["tokens"] for row in rows if any("weights" in key for key in row)] == [60] * (
        not native_step
    )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:asynclog. wandb advises")
def test_through_wandbs_helper(run, tmp_path):
    steps = iter(range(10**6))

    def log_until_it_helps():
        train(logger, [next(steps) for _ in range(30)])
        return logger.flush() and sink._open_run._helping

    with AsyncLogger(sink := Wandb(run, axis="tokens", only="loss")) as logger:
        eventually(log_until_it_helps)
        log_until_it_helps()
    run.finish()
    expected = [(5 * (step + 1) * (step + 2), step) for step in range(next(steps))]
    assert wandb.curve(wandb.rows(tmp_path), "loss", "tokens") == expected


@pytest.mark.slow
def test_in_an_mlflow_store(store):
    with AsyncLogger(sink := MLflow(), axis="tokens") as logger:
        script(logger)
        logger.log(6, 6)  # at the same total as the step before

    def curve(name):
        return sorted((x.step, x.value) for x in store.get_metric_history(sink.run_id, name))

    assert {name: curve(name) for name in CURVES} == CURVES | {"loss": [*CURVES["loss"], (210, 6)]}


def test_a_given_writer_a_tracker_and_a_wrapper_follow_it_and_the_rest_keep_the_step(memory):
    class Plain:
        rows = ()

        def log(self, values, step):
            self.rows += ((step, values),)

    class Own:
        points = ()

        def write(self, batch):
            is_loss = np.array(batch.names)[batch.ids] == "loss"
            self.points += tuple(zip(batch.totals[is_loss], batch.steps[is_loss], strict=True))

    targets = Tracker(plain := Plain()), Tee(TensorBoard("wrapped")), (own := Own()), memory
    with SummaryWriter("given") as writer:
        with AsyncLogger(writer, "log.jsonl", *targets, axis="tokens") as logger:
            script(logger)
        assert wanted(scalars("given")) == wanted(scalars("wrapped")) == CURVES
    assert [(step, row["loss"]) for step, row in plain.rows if "loss" in row] == CURVES["loss"]
    assert list(own.points) == CURVES["loss"]
    assert memory.history == read_jsonl("log.jsonl") and memory.history["val"] == [(1, 0.5)]
    assert "axis" not in Path("log.jsonl").read_text()


def test_each_sink_may_have_its_own_and_windows_go_by_the_step():
    sinks = TensorBoard("a", axis="tokens", every=3), TensorBoard("b", axis="batches"), "c"
    with AsyncLogger(*sinks) as logger:
        for step in range(6):
            logger.step = step
            logger.count("batches")
            train(logger, [step])
    assert scalars("a")["loss"] == [(60, 1), (210, 4)]
    assert scalars("b")["loss"] == [(step + 1, step) for step in range(6)]
    assert scalars("c")["loss"] == [(step, step) for step in range(6)]


def test_a_watch_stands_on_it_too():
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with AsyncLogger("run", axis="tokens") as logger:
        logger.watch(model, optimizer)
        for step in range(6):
            model(torch.ones(2)).backward()
            optimizer.step()
            train(logger, [step])
    assert [total for total, _ in scalars("run")["grad_norm/total"]] == TOTALS


def test_a_point_waits_for_a_slow_steps_counts_and_then_goes_without_a_flush(quick):
    with AsyncLogger("run", axis="tokens") as logger:
        for step in range(2):
            logger.step = step
            logger.log(step)
            for _ in range(2):
                time.sleep(0.15)
                logger.count("tokens", 5)
        logger.log(2, 2)
        assert eventually(lambda: scalars("run").get("loss") == [(10, 0), (20, 1)])
        logger.count("tokens", 10, 2)


def test_neither_wandbs_summary_nor_later_media_hurry_a_point_past_its_count(run, quick):
    with AsyncLogger("run", run, axis="tokens") as logger:
        for step in range(3):
            logger.log(step, step)
            run.summary.get("loss")
            time.sleep(0.1)
            logger.count("tokens", 10 * (step + 1))
            logger.text("note", "for the end", 99)
    assert scalars("run")["loss"] == CURVES["loss"][:3]


def test_a_loop_that_hangs_still_shows_its_last_point(quick, monkeypatch):
    monkeypatch.setattr(assembler, "QUIET_S", 0.1)
    with AsyncLogger("run", axis="tokens") as logger:
        train(logger)
        assert eventually(lambda: scalars("run").get("loss") == CURVES["loss"])


def test_it_is_the_total_of_all_ranks(quick):
    with loggers_in_one_process(2, "run", axis="tokens") as (loggers, _):
        train(loggers[0])
        loggers[0].text("note", "ahead of the other rank", 4)
        time.sleep(0.2)
        train(loggers[1])
    assert scalars("run")["loss"] == [(2 * total, step) for total, step in CURVES["loss"]]
    assert [each.step for each in accumulate("run").Tensors("note")] == [300]


def test_an_evaluation_before_the_first_count_is_logged_at_zero():
    with AsyncLogger("run", axis="tokens") as logger:
        logger.log({"val": 9}, 0)
        logger.flush()
        logger.step = 1
        train(logger, [1])
    assert (scalars("run")["val"], scalars("run")["loss"]) == ([(0, 9)], [(20, 1)])


@pytest.mark.slow
@pytest.mark.parametrize("start", [0, 500])
def test_one_that_is_never_counted_warns_and_loses_nothing(run, tmp_path, quick, start):
    totals = {"tokns": start} if start else None
    with (
        pytest.warns(AsyncLogWarning, match="the axis 'tokns' has not been counted") as caught,
        AsyncLogger("run", run, axis="tokns", totals=totals) as logger,
    ):
        train(logger, [0])
        logger.flush()
        train(logger, range(1, 6))
        eventually(lambda: len(scalars("run")["loss"]) == 5)
    run.finish()
    expected = [(start + step, step) for step in range(6)]
    assert len(caught) == 1 and scalars("run")["loss"] == expected
    assert wandb.curve(wandb.rows(tmp_path), "loss", wandb.axes(tmp_path)["loss"]) == expected


def test_a_restart_without_its_total_warns_and_discards_nothing():
    with AsyncLogger("run", axis="tokens") as logger:
        train(logger)
    with pytest.warns(AsyncLogWarning, match=r"starts from 0 again: pass totals=\{'tokens'"):
        logger = AsyncLogger("run", axis="tokens", resume_step=6)
    with logger:
        logger.count("tokens", 1)
    assert scalars("run")["loss"] == CURVES["loss"]


@pytest.mark.parametrize(("n", "fix"), [(0, "count at least 1"), (10**19, "larger units")])
@pytest.mark.parametrize("flushes", [False, True])
def test_steps_that_tensorboard_cannot_tell_apart_warn(n, fix, flushes):
    with pytest.warns(AsyncLogWarning, match=fix), AsyncLogger("run", axis="flops") as logger:
        for step in range(2):
            logger.log(step, step)
            logger.count("flops", n)
            assert not flushes or logger.flush()
    assert [value for _, value in scalars("run")["loss"]] == [0, 1]


@pytest.mark.parametrize("backlog_bytes", [10**6, 3_000], ids=["in memory", "spilled"])
def test_what_is_saved_in_an_outage_keeps_its_place(backlog_bytes):
    class Down(TensorBoard):
        def _append(self, data, item=None):
            raise OSError

    logger = AsyncLogger(Down("run"), axis="tokens", backlog_bytes=backlog_bytes)
    with pytest.warns(AsyncLogWarning) as caught:
        for step in range(6):
            train(logger, [step])
            logger.text("note", "words", step)
            logger.flush(0.05)
        logger.close(0.1)
    _, _, *arguments = replay_command(caught)
    assert replay(*arguments, progress=False).sent
    assert not replay(*arguments, progress=False).sent
    assert scalars("run")["loss"] == CURVES["loss"]
    assert [each.step for each in accumulate("run").Tensors("note")] == TOTALS


def test_a_log_is_replayed_against_its_counter(capsys):
    with AsyncLogger("log.jsonl") as logger:
        script(logger)
    assert main(["replay", "log.jsonl", "run", "--axis", "tokens"]) == 0
    assert wanted(scalars("run")) == CURVES
    assert main(["replay", "log.jsonl", "other", "--axis", "tokns"]) == 1
    assert "the log has no counter 'tokns'" in capsys.readouterr().err
    with AsyncLogger("thinned.jsonl", every=3) as logger:
        script(logger)
    with pytest.warns(AsyncLogWarning, match="no total of 'tokens' at 1 of its steps, such as 1"):
        replay("thinned.jsonl", TensorBoard("thinned", axis="tokens"), progress=False)
    Path("bad.jsonl").write_text(json.dumps({"step": 0, "values": {"a": 1}, "axis": {"n": "1"}}))
    with pytest.raises(ValueError, match=r'line 1: "axis" is'):
        replay("bad.jsonl", "other")


def test_it_must_be_a_name():
    for make in (AsyncLogger, TensorBoard, Wandb, MLflow):
        with pytest.raises(TypeError, match="axis is the name of a counter"):
            make(axis=0)
