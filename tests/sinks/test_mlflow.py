"""The MLflow sink, against a real local store."""

import json
import math
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from asynclog import AsyncLogError, AsyncLogger, AsyncLogWarning
from asynclog.sinks import MLflow, Wandb
from asynclog.sinks.mlflow import _key_of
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


def test_a_sink_that_is_open_on_a_running_run_refuses_another(store):
    sink = MLflow()
    with mlflow.start_run() as parent, AsyncLogger(sink) as logger:
        with mlflow.start_run(nested=True), pytest.raises(AsyncLogError, match="two runs"):
            AsyncLogger(sink)
        logger.log(1, 0)
    assert curve(store, parent.info.run_id, "loss") == [(0, 1)]


def test_one_sink_serves_a_sweep_whose_loggers_are_never_closed(store):
    sink, runs, loggers = MLflow(), [], []
    for value in range(2):
        with mlflow.start_run() as run:
            runs.append(run.info.run_id)
            loggers.append(AsyncLogger(sink))
            loggers[-1].log(value, 0)
    assert all(logger.close() for logger in loggers)
    assert [curve(store, run_id, "loss") for run_id in runs] == [[(0, 0)], [(0, 1)]]


def test_a_wrapper_that_hides_the_active_run_is_told(store):
    class Wrapper:
        inner = MLflow()

        def write(self, batch):
            self.inner.write(batch)

    with pytest.warns(AsyncLogWarning, match=r"pass on open\(\)"), AsyncLogger(Wrapper()) as logger:
        logger.log(1, 0)
    assert curve(store, Wrapper.inner.run_id, "loss") == [(0, 1)]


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
