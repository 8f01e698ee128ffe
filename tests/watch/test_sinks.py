"""What each kind of sink gets of a watch, read back with its own reader."""

import io
import math
import threading
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from torch import nn

from asynclog import AsyncLogger, AsyncLogWarning, read_jsonl
from asynclog.points import downsampling
from asynclog.sinks import Console, Jsonl, Memory, MLflow, TensorBoard, Tracker, Wandb
from support import tensorboard, wandb
from support.ranks import loggers_in_one_process
from support.waiting import eventually
from support.watching import Block, assert_curves, batches, make, train, watched


def run_watched(*sinks, steps=12, flush_at=(), **options):
    """Gives all the watch's curves."""
    model, optimizer = make()
    with AsyncLogger(memory := Memory(every=1), *sinks, **options) as logger:
        logger.watch(model, optimizer, outputs=Block)
        for step, x in enumerate(batches(steps)):
            train(logger, model, optimizer, [x], first=step)
            if step in flush_at:
                logger.flush()
    return watched(memory.history)


def maxima(curves, ends):
    windows = list(pairwise([-1, *ends]))
    return {
        name: [(end, max(x for step, x in points if last < step <= end)) for last, end in windows]
        for name, points in curves.items()
    }


def assert_thinned(found, curves):
    """Where the windows end depends on the clock."""
    ends = [step for step, _ in found["grad_norm/total"]]
    assert ends[-1] == curves["grad_norm/total"][-1][0] and len(ends) < 8
    assert_curves(found, maxima(curves, ends))


def test_files_get_everything_with_one_row_for_a_step():
    curves = run_watched("board", "log.jsonl")
    assert_curves(tensorboard.scalars("board"), curves)
    assert_curves(read_jsonl("log.jsonl"), curves, rel=0)
    with open("log.jsonl") as file:
        assert sum("grad_norm/" in line for line in file) == 12
    images = tensorboard.accumulate("board").Tags()["images"]
    assert sorted(images) == [f"heatmap/{x}" for x in ("grad_norm", "output_rms", "weight_norm")]


def test_a_window_of_every_keeps_its_maximum():
    windowed = Memory()
    windowed.layers = ["its own", "meaning"]
    curves = run_watched(windowed, every=5)
    assert_curves(windowed.history, maxima(curves, [4, 9, 11]))


def test_each_watch_and_the_logged_values_have_windows_of_their_own(memory):
    models = [nn.ParameterDict({"w": torch.ones(())}) for _ in range(2)]
    optimizers = [torch.optim.SGD(model.parameters(), lr=0) for model in models]
    with AsyncLogger(memory, every=2) as logger:
        for model, optimizer in zip(models, optimizers, strict=True):
            logger.watch(model, optimizer, stats="grad_norm")
        for logger.step in range(8):
            for stride, model, optimizer in zip((1, 2), models, optimizers, strict=True):
                if logger.step % stride == 0:
                    model["w"].grad = torch.tensor(8.0 - logger.step)
                    optimizer.step()
            if logger.step % 3 == 0:
                logger.log({"loss": logger.step})
    assert memory.history["grad_norm/w"] == [(1, 8), (3, 6), (5, 4), (7, 2)]
    assert memory.history["grad_norm/ParameterDict/w"] == [(2, 8), (6, 4)]
    assert memory.history["loss"] == [(3, 1.5), (6, 6)]


def test_the_console_the_bar_and_the_summaries_get_none_of_it():
    model, optimizer = make()
    plain, asked = io.StringIO(), io.StringIO()
    with AsyncLogger(Console(stream=plain), Console(stream=asked, only="*/total")) as logger:
        logger.watch(model, optimizer)
        with logger.epoch(0) as epoch:
            train(logger, model, optimizer, batches(3))
        assert list(epoch.summary()) == ["loss"]
    assert list(logger.latest) == ["loss", "epoch/loss"]
    assert "loss" in plain.getvalue() and "norm" not in plain.getvalue()
    assert "step 2: grad_norm/total=" in asked.getvalue()


@pytest.mark.slow
@pytest.mark.parametrize("native", [False, True])
def test_wandb_gets_each_windows_maximum(run, tmp_path, native):
    curves = run_watched(Wandb(run, native_step=native), flush_at=[4])
    run.finish()
    rows, axis = wandb.rows(tmp_path), "_step" if native else "global_step"
    assert_thinned({name: wandb.curve(rows, name, axis) for name in curves}, curves)
    assert [step for step, _ in wandb.curve(rows, "loss", axis)] == list(range(12))
    assert any(key.startswith("heatmap/grad_norm") for row in rows for key in row)


@pytest.mark.slow
def test_mlflow_gets_each_windows_maximum_or_everything(store):
    thinned, whole = MLflow(), MLflow(layers="all", only="grad_norm/total")
    curves = run_watched(thinned, whole, flush_at=[4])

    def read(sink):
        names = watched(store.get_run(sink.run_id).data.metrics)
        found = {name: store.get_metric_history(sink.run_id, name) for name in names}
        return {name: sorted((x.step, x.value) for x in points) for name, points in found.items()}

    assert_thinned(read(thinned), curves)
    assert_curves(read(whole), {"grad_norm/total": curves["grad_norm/total"]})


class Strict:
    """Refuses a step that goes back, as wandb's own step does."""

    def __init__(self):
        self.rows = []

    def log(self, values, step):
        assert not self.rows or step >= self.rows[-1][0]
        self.rows.append((step, values))


def test_a_tracker_never_gets_an_earlier_step(monkeypatch):
    monkeypatch.setattr("asynclog.engine.worker.TICK_S", 0.002)
    monkeypatch.setattr(downsampling, "DOWNSAMPLING_WINDOW_S", 0.005)
    curves = run_watched(Tracker(tracker := Strict()), steps=60)
    totals = [
        values["grad_norm/total"] for _, values in tracker.rows if "grad_norm/total" in values
    ]
    assert max(totals) == max(value for _, value in curves["grad_norm/total"])


def test_a_loop_that_stalls_still_shows_its_last_step(monkeypatch):
    monkeypatch.setattr("asynclog.watch.observer.HOLD_S", 0.01)
    monkeypatch.setattr("asynclog.engine.worker.TICK_S", 0.01)
    model, optimizer = make()
    thinned = Memory()
    thinned.layers = "thinned"
    with AsyncLogger(thinned) as logger:
        logger.watch(model, optimizer)
        for logger.step in (0, 1):
            train(logger, model, optimizer, batches(1), first=logger.step)
            eventually(lambda: logger.step in dict(thinned.history.get("grad_norm/total", ())))


def test_too_many_names_are_folded_into_their_modules(monkeypatch):
    monkeypatch.setattr(downsampling, "MAX_DOWNSAMPLED_NAMES", 30)
    folded, chosen = Memory(), Memory(only="grad_*.weight")
    folded.layers = chosen.layers = "thinned"
    curves = run_watched(folded, chosen, steps=1)
    assert len(curves) > 30 >= len(watched(folded.history))
    members = [x for name, x in curves.items() if name.startswith("grad_max/blocks.1.")]
    assert folded.history["grad_max/blocks.1.largest"] == max(members)
    assert {"grad_norm/total", "grad_norm/head.bias", "output_rms/blocks.0"} < set(folded.history)
    assert len(chosen.history) == 14


def test_a_wrapper_gets_what_its_sinks_take():
    class Wrapper:
        def __init__(self, inner):
            self.open, self.write = inner.open, inner.write

    thinned = Memory()
    thinned.layers = "thinned"
    curves = run_watched(Wrapper(thinned))
    assert_thinned(thinned.history, curves)


def test_the_users_own_names_are_kept(memory):
    model = nn.ParameterDict({"total": torch.ones(()), "w": torch.ones(())})
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    with pytest.warns(AsyncLogWarning, match="also names other"), AsyncLogger(memory) as logger:
        logger.watch(model, optimizer, stats="grad_norm")
        (3 * model["total"] + 4 * model["w"]).backward()
        optimizer.step()
        logger.log({"grad_norm/w": -1}, 0)
    assert memory.history == {
        "grad_norm/w": [(0, -1)],
        "grad_norm/total": [(0, 5)],
        "grad_norm/total_measured": [(0, 3)],
        "grad_norm/w_measured": [(0, 4)],
    }


def test_a_backlog_of_layers_comes_back_whole_from_the_disk():
    class Late(Memory):
        def write(self, batch):
            go.wait()
            super().write(batch)

    go, (model, optimizer) = threading.Event(), make()
    with (
        pytest.warns(AsyncLogWarning),
        AsyncLogger(late := Late(), memory := Memory(), backlog_bytes=8_000) as logger,
    ):
        logger.watch(model, optimizer)
        for step in range(0, 12, 3):
            train(logger, model, optimizer, batches(3), first=step)
            logger.flush(0.05)
        eventually(lambda: list(Path().glob("asynclog-spill/**/Late*")))
        go.set()
    assert late.history == memory.history and len(late.history["grad_norm/total"]) == 12


def test_bad_values_of_layers():
    with pytest.raises(ValueError, match="use 'all', 'peaks', 'thinned' or 'none'"):
        MLflow(layers=True)
    with pytest.raises(ValueError, match="needs native_step=False"):
        Wandb(native_step=True, layers="all")
    with pytest.raises(ValueError, match="layers='peaks' needs native_step=False"):
        Wandb(native_step=True, layers="peaks")
    for sink in (TensorBoard, Jsonl):
        with pytest.raises(ValueError, match="layers is 'some'"):
            sink("run", layers="some")


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_nan_and_inf_outlast_windows_thinning_and_folding(monkeypatch, bad):
    monkeypatch.setattr(downsampling, "MAX_DOWNSAMPLED_NAMES", 2)
    windowed, thinned = Memory(every=3), Memory(every=3)
    thinned.layers = "thinned"
    model = nn.ModuleDict({"a": nn.ParameterList([torch.ones(()), torch.ones(())])})
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    with AsyncLogger(windowed, thinned, "log.jsonl", on_nonfinite="ignore") as logger:
        logger.watch(model, optimizer, stats="grad_norm")
        for logger.step, gradient in enumerate([1.0, bad, 2.0]):
            model.a[0].grad, model.a[1].grad = torch.tensor(gradient), torch.tensor(5.0)
            optimizer.step()
    assert str(windowed.history) == str(
        {"grad_norm/total": [(2, bad)], "grad_norm/a.0": [(2, bad)], "grad_norm/a.1": [(2, 5.0)]}
    )
    assert str(thinned.history) == str(
        {"grad_norm/total": [(2, bad)], "grad_norm/a.largest": [(2, bad)]}
    )
    assert str(read_jsonl("log.jsonl")["grad_norm/a.0"]) == str([(0, 1.0), (1, bad), (2, 2.0)])


def test_nan_and_inf_outlast_the_ranks(memory):
    by_step = [(1, math.nan), (math.inf, 1), (math.inf, math.nan), (math.nan, math.inf), (2, 2)]
    with loggers_in_one_process(2, memory, distributed=True, on_nonfinite="ignore") as (loggers, _):
        for rank, logger in enumerate(loggers):
            model = nn.ParameterDict({"w": torch.ones(())})
            optimizer = torch.optim.SGD(model.parameters(), lr=0)
            logger.watch(model, optimizer)
            for logger.step, gradients in enumerate(by_step):
                model["w"].grad = torch.tensor(float(gradients[rank]))
                optimizer.step()
    expected = pytest.approx([math.nan, math.inf, math.nan, math.nan, 2], nan_ok=True)
    for name in ("grad_norm/w", "grad_max/w", "grad_norm/total"):
        assert [x for _, x in memory.history[name]] == expected
