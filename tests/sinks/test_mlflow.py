"""The MLflow sink, against a real local store."""

import contextlib
import copy
import json
import math
import os
import pickle
import shutil
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from asynclog import AsyncLogger, AsyncLogWarning
from asynclog.sinks import MLflow, Wandb
from asynclog.sinks.mlflow.keys import _key_of
from support.destinations import OpenedTwice
from support.names import HARD_NAMES

mlflow = pytest.importorskip("mlflow")


def curve(store, run_id, key):
    return sorted((point.step, point.value) for point in store.get_metric_history(run_id, key))


def ours(caught):
    return [str(each.message) for each in caught if each.category is AsyncLogWarning]


def test_the_active_run_gets_everything_and_stays_open(store):
    with mlflow.start_run() as run:
        with (
            pytest.warns(AsyncLogWarning, match="'val/AR@100' is 'val/AR_x40_100'") as caught,
            AsyncLogger(MLflow(), on_nonfinite="ignore") as logger,
        ):
            for step in range(700):
                logger.log({"loss": torch.tensor(step), "lr": 0.5}, step)
            logger.log({name: index for index, name in enumerate(HARD_NAMES)}, 2**40)
            logger.log(math.nan, name="bad")
        assert store.get_run(run.info.run_id).info.status == "RUNNING"
    run_id = run.info.run_id
    assert len(ours(caught)) == 1
    assert curve(store, run_id, "loss") == [(step, step) for step in range(700)]
    for index, name in enumerate(HARD_NAMES):
        assert curve(store, run_id, _key_of(name)) == [(2**40, index)]
    assert math.isnan(curve(store, run_id, "bad")[0][1])


@pytest.mark.parametrize("options", [{}, {"experiment": "tests"}])
def test_a_run_of_its_own_with_media(store, options):
    sink = MLflow(**options)
    with pytest.warns(AsyncLogWarning) as caught, AsyncLogger(sink) as logger:
        logger.config({"optimizer": {"lr": 0.1}})
        logger.config({"optimizer": {"lr": 0.2}, "seed": 1})
        logger.text("../note", "hello", 3)
        logger.image("sample", torch.ones(2, 2), 3)
        logger.histogram("weights", [0, 1, 4], 3, bins=2)
    changed, respelled = ours(caught)
    assert "keeps the first" in changed and "artifact '../note' is" in respelled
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


def log_under(sink, names):
    with AsyncLogger(sink) as logger:
        logger.log(dict.fromkeys(names, 1), 0)
        logger.config(dict.fromkeys(names, 1))
        for name in names:
            logger.text(f"{name} note", "hello", 0)


def keys_of(store, run_id):
    data = store.get_run(run_id).data
    artifacts = [each.path.removesuffix(" note") for each in store.list_artifacts(run_id)]
    return set(data.metrics), set(data.params), set(artifacts)


def test_names_that_mlflow_takes_stay_as_they_are(store):
    names = {"a:b", ".hidden", "acc_x40_1", "size_x", "损失"}
    log_under(sink := MLflow(), names)
    assert keys_of(store, sink.run_id) == (names, names, names)


def test_a_resumed_run_keeps_the_spellings_that_it_has(store):
    with mlflow.start_run() as run:
        mlflow.log_metric("a_x3a_b", 0)
        mlflow.log_param("a_x3a_b", 1)
        mlflow.log_text("old", "a_x3a_b note/0.txt")
    with pytest.warns(AsyncLogWarning, match="'a:b.*' is 'a_x3a_b") as caught:
        log_under(MLflow(run.info.run_id), ["a:b", "c:d"])
    assert len(ours(caught)) == 3
    assert keys_of(store, run.info.run_id) == ({"a_x3a_b", "c:d"},) * 3


def test_an_escape_and_a_name_like_it_stay_apart_after_a_resume(store):
    values, run_id = {"acc_x40_1": 1, "acc@1": 2}, None
    for step, order in enumerate([list, reversed]):
        with pytest.warns(AsyncLogWarning), AsyncLogger(sink := MLflow(run_id)) as logger:
            for name in order(values):
                logger.log(values[name], step, name=name)
        run_id = sink.run_id
    curves = [curve(store, run_id, key) for key in sorted(keys_of(store, run_id)[0])]
    assert curves == [[(0, 1), (1, 1)], [(0, 2), (1, 2)]]


def test_a_server_that_is_stricter_than_its_client(store, monkeypatch):
    def log_batch(client, run_id, metrics, **others):
        for key in (metric.key for metric in metrics if ":" in metric.key):
            message = mlflow.utils.validation.invalid_value("name", key)
            raise mlflow.MlflowException.invalid_parameter_value(message)
        real(client, run_id, metrics, **others)

    real = type(store).log_batch
    monkeypatch.setattr(type(store), "log_batch", log_batch)
    with pytest.warns(AsyncLogWarning, match="'a_x3a_b'"), AsyncLogger(sink := MLflow()) as logger:
        logger.log({"a:b": 1, ".c": 2}, 0)
    assert store.get_run(sink.run_id).data.metrics == {"a_x3a_b": 1, ".c": 2}


def test_what_is_cut_warns(store):
    with pytest.warns(AsyncLogWarning) as caught, AsyncLogger(sink := MLflow()) as logger:
        logger.config({"a/b": 1, "a": {"b": 2}, "long": "x" * 7_000, "": 3, "_": 4})
        logger.text("损" * 100, "too many bytes for a file's name", 0)
    expected = ["only the later", "'long' is cut", "parameter '' is '_'", "the artifact"]
    assert all(part in text for part, text in zip(expected, ours(caught), strict=True))
    assert sorted(store.get_run(sink.run_id).data.params.values()) == ["2", "3", "4", "x" * 6_000]
    assert len(store.list_artifacts(sink.run_id)) == 1


@pytest.fixture(scope="module")
def other_store(store, tmp_path_factory):
    """A copy of the default store, as a new one takes seconds to make."""
    path = tmp_path_factory.mktemp("other") / "store.db"
    shutil.copy(store.tracking_uri.removeprefix("sqlite:///"), path)
    other = mlflow.MlflowClient(f"sqlite:///{path}")
    other.rename_experiment(other.get_experiment_by_name("tests").experiment_id, "unrelated")
    return other


@pytest.fixture(params=["default store", "default store by URI", "another store"])
def place(request, store, other_store):
    """A client, and the arguments that make a sink use its store."""
    client = other_store if request.param == "another store" else store
    return client, {} if request.param == "default store" else {"tracking_uri": client.tracking_uri}


@pytest.mark.parametrize("chosen_by", ["set_experiment", "NAME", "ID", "nothing"])
def test_the_experiment_is_chosen_as_mlflow_does(place, chosen_by, monkeypatch, request):
    client, options = place
    expected = {"set_experiment": "tests", "nothing": "Default"}.get(chosen_by, request.node.name)
    if chosen_by != "set_experiment":
        monkeypatch.setattr(mlflow.tracking.fluent, "_active_experiment_id", None)
        monkeypatch.delenv("MLFLOW_EXPERIMENT_ID", raising=False)
    if chosen_by in ("NAME", "ID"):
        value = expected if chosen_by == "NAME" else client.create_experiment(expected)
        monkeypatch.setenv(f"MLFLOW_EXPERIMENT_{chosen_by}", value)
    AsyncLogger(sink := MLflow(**options)).close()
    run = client.get_run(sink.run_id)
    assert client.get_experiment(run.info.experiment_id).name == expected
    assert "mlflow.source.name" in run.data.tags


def test_the_environments_run_is_resumed_once(place, monkeypatch):
    client, options = place
    AsyncLogger(first := MLflow(**options)).close()
    monkeypatch.setenv("MLFLOW_RUN_ID", first.run_id)
    with AsyncLogger(resumed := MLflow(**options)):
        assert client.get_run(first.run_id).info.status == "RUNNING"
    AsyncLogger(third := MLflow(**options)).close()
    assert first.run_id == resumed.run_id != third.run_id


def test_the_environments_run_is_left_if_it_is_elsewhere(store, other_store, monkeypatch):
    AsyncLogger(first := MLflow()).close()
    monkeypatch.setenv("MLFLOW_RUN_ID", first.run_id)
    for sink in MLflow(tracking_uri=other_store.tracking_uri), MLflow(experiment="elsewhere"):
        AsyncLogger(sink).close()
        assert sink.run_id != first.run_id == os.environ["MLFLOW_RUN_ID"]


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
