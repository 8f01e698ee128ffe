"""The MLflow sink, against a real local store."""

import contextlib
import copy
import json
import math
import pickle
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from asynclog import AsyncLogger, AsyncLogWarning
from asynclog.sinks import MLflow, Wandb
from asynclog.sinks.mlflow import _key_of
from support.destinations import OpenedTwice
from support.names import HARD_NAMES

mlflow = pytest.importorskip("mlflow")


def curve(store, run_id, key):
    return sorted((point.step, point.value) for point in store.get_metric_history(run_id, key))


def test_the_active_run_gets_everything_and_stays_open(store):
    with mlflow.start_run() as run:
        with AsyncLogger(MLflow(), on_nonfinite="ignore") as logger:
            for step in range(700):
                logger.log({"loss": torch.tensor(step), "lr": 0.5}, step)
            logger.log({name: index for index, name in enumerate(HARD_NAMES)}, 2**40)
            logger.log(math.nan, name="bad")
        assert store.get_run(run.info.run_id).info.status == "RUNNING"
    run_id = run.info.run_id
    assert curve(store, run_id, "loss") == [(step, step) for step in range(700)]
    for index, name in enumerate(HARD_NAMES):
        assert curve(store, run_id, _key_of(name)) == [(2**40, index)]
    assert math.isnan(curve(store, run_id, "bad")[0][1])


@pytest.mark.parametrize("options", [{}, {"experiment": "tests"}])
def test_a_run_of_its_own_with_media(store, options):
    sink = MLflow(**options)
    with pytest.warns(AsyncLogWarning, match="keeps the first"), AsyncLogger(sink) as logger:
        logger.config({"optimizer": {"lr": 0.1}})
        logger.config({"optimizer": {"lr": 0.2}, "seed": 1})
        logger.text("../note", "hello", 3)
        logger.image("sample", torch.ones(2, 2), 3)
        logger.histogram("weights", [0, 1, 4], 3, bins=2)
    assert mlflow.active_run() is None
    run = store.get_run(sink.run_id)
    assert store.get_experiment(run.info.experiment_id).name == "tests"
    assert (run.info.status, run.data.params) == ("FINISHED", {"optimizer/lr": "0.1", "seed": "1"})
    artifacts = Path(store.download_artifacts(sink.run_id, ""))
    assert (artifacts / _key_of("../note") / "3.txt").read_text() == "hello"
    assert (artifacts / "sample/3.png").read_bytes().startswith(b"\x89PNG")
    assert json.loads((artifacts / "weights/3.json").read_text())["counts"] == [2, 1]


def test_one_sink_serves_a_run_and_a_nested_run(store):
    sink = MLflow()
    with mlflow.start_run() as parent, AsyncLogger(sink) as outer:
        with mlflow.start_run(nested=True) as child, AsyncLogger(sink) as inner:
            outer.log(1, 0)
            inner.log(2, 0)
        outer.log(1, 1)
    assert curve(store, parent.info.run_id, "loss") == [(0, 1), (1, 1)]
    assert curve(store, child.info.run_id, "loss") == [(0, 2)]


def test_loggers_that_start_together_share_the_sinks_own_run(store):
    sink = MLflow(experiment="tests")
    with AsyncLogger(sink) as train:
        run_id = sink.run_id
        with AsyncLogger(sink) as val:
            val.log(2, 0, name="accuracy")
        assert store.get_run(run_id).info.status == "RUNNING"
        train.log(1, 0)
    run = store.get_run(run_id)
    assert (run.info.status, run.data.metrics) == ("FINISHED", {"loss": 1, "accuracy": 2})


@pytest.mark.parametrize("active", [False, True])
def test_one_sink_serves_a_sweep_whose_loggers_are_never_closed(store, active):
    sink, runs, loggers = MLflow(), [], []
    for value in range(2):
        with mlflow.start_run() if active else contextlib.nullcontext():
            loggers.append(AsyncLogger(sink))
            loggers[-1].log(value, 0)
            runs.append(sink.run_id)
    assert all(logger.close() for logger in loggers)
    assert [curve(store, run_id, "loss") for run_id in runs] == [[(0, 0)], [(0, 1)]]
    assert {store.get_run(run_id).info.status for run_id in runs} == {"FINISHED"}


def test_a_sink_that_is_opened_and_closed_twice_ends_its_one_run(store):
    sink = MLflow(experiment="tests")
    with AsyncLogger(OpenedTwice(sink)) as logger:
        logger.log(0, 0)
    assert curve(store, sink.run_id, "loss") == [(0, 0)]
    assert store.get_run(sink.run_id).info.status == "FINISHED"


def test_an_open_sink_can_be_copied_and_pickled(store):
    with AsyncLogger(sink := MLflow(experiment="tests")):
        copies = [copy.copy(sink), pickle.loads(pickle.dumps(sink))]
        for each in copies:
            assert AsyncLogger(each).close()
    assert len({each.run_id for each in (sink, *copies)}) == 3


def test_a_wrapper_that_hides_the_active_run_is_told(store):
    class Wrapper:
        inner = MLflow()

        def write(self, batch):
            self.inner.write(batch)

    with pytest.warns(AsyncLogWarning, match=r"pass on open\(\)"), AsyncLogger(Wrapper()) as logger:
        logger.log(1, 0)
    assert curve(store, Wrapper.inner.run_id, "loss") == [(0, 1)]
    assert store.get_run(Wrapper.inner.run_id).info.status == "FINISHED"


@given(st.lists(st.text("_x40@/.a", min_size=1, max_size=7), unique=True, max_size=30))
def test_escaped_names_are_valid_and_distinct(names):
    keys = {_key_of(name) for name in names}
    assert len(keys) == len(names)
    for key in keys:
        mlflow.utils.validation._validate_metric_name(key)


@pytest.mark.parametrize(("sink", "extra"), [(MLflow, "mlflow"), (Wandb, "wandb")])
def test_a_missing_library_names_what_to_install(monkeypatch, sink, extra):
    monkeypatch.setitem(sys.modules, extra, None)
    with pytest.raises(ModuleNotFoundError, match=f"'{extra}' extra of torch-asynclog"):
        AsyncLogger(sink())
