"""How MLflow runs end, and what outages, bad data and a lost store cost."""

import contextlib
import shutil
import signal
from itertools import count, permutations
from pathlib import Path

import pytest

from asynclog import AsyncLogger, AsyncLogWarning, cli, read_jsonl
from asynclog.core.state import CloseReason
from asynclog.errors import Gone
from asynclog.sinks import MLflow, Rejected
from asynclog.sinks.mlflow import failures
from support.faults import replay_command
from support.waiting import eventually, run_script

mlflow = pytest.importorskip("mlflow")

ENDINGS = {"FINISHED": None, "FAILED": ZeroDivisionError, "KILLED": KeyboardInterrupt}
quietly = pytest.mark.filterwarnings("ignore::asynclog.AsyncLogWarning")


def end(logger, status):
    with contextlib.suppress(ZeroDivisionError, KeyboardInterrupt), logger:
        if ENDINGS[status]:
            raise ENDINGS[status]


def status_of(store, sink):
    return store.get_run(sink.run_id).info.status


def last_error(logger):
    return logger.stats()["MLflow"]["last_error"]


@pytest.mark.parametrize("status", ENDINGS)
def test_a_started_run_and_a_resumed_one_end_with_the_outcome(store, status):
    end(AsyncLogger(sink := MLflow()), status)
    assert status_of(store, sink) == status
    for later in ENDINGS:
        logger = AsyncLogger(MLflow(sink.run_id))
        assert status_of(store, sink) == "RUNNING"
        end(logger, later)
        assert status_of(store, sink) == later


@pytest.mark.parametrize("by_id", [False, True])
def test_the_users_run_stays_theirs_unless_the_process_is_to_die(store, by_id):
    with mlflow.start_run() as run:
        end(AsyncLogger(sink := MLflow(run.info.run_id if by_id else None)), "FAILED")
        assert status_of(store, sink) == "RUNNING"
        assert AsyncLogger(sink)._pipeline.close(CloseReason.SIGNAL)
        assert status_of(store, sink) == "KILLED"


def test_a_signal_leaves_a_run_that_the_user_has_ended(store):
    with mlflow.start_run():
        logger = AsyncLogger(sink := MLflow())
    assert logger._pipeline.close(CloseReason.SIGNAL)
    assert status_of(store, sink) == "FINISHED"


@pytest.mark.parametrize("order", [list, reversed])
@pytest.mark.parametrize("form", ["one sink", "by its id", "both resume"])
def test_of_several_loggers_a_failure_wins(store, form, order):
    loggers = [AsyncLogger(sink := MLflow())]
    if form == "both resume":
        loggers.pop().close()
    while len(loggers) < 3:
        loggers.append(AsyncLogger(sink if form == "one sink" else MLflow(sink.run_id)))
    for logger, status in zip(loggers, order(["FAILED", "KILLED", "FINISHED"]), strict=True):
        assert status_of(store, sink) == "RUNNING"
        end(logger, status)
    assert status_of(store, sink) == "FAILED"


@pytest.mark.slow
def test_sigterm(server):
    source = """
        import signal, sys
        from asynclog import AsyncLogger
        from asynclog.sinks import MLflow

        logger = AsyncLogger(MLflow(sys.argv[1], tracking_uri=sys.argv[2]), catch_sigterm=True)
        logger.log(1, 0)
        signal.raise_signal(signal.SIGTERM)
    """
    run_script(source, server.run_id, server.uri, status=-signal.SIGTERM)
    assert (server.status, server.metrics) == ("KILLED", [("loss", 0, 1)])


@quietly  # a flush may reach its deadline before the first error
@pytest.mark.parametrize("status", [401, 429, 500, 503])
def test_an_outage_shows_at_once_and_loses_nothing(server, status):
    logger = AsyncLogger(MLflow(server.run_id, tracking_uri=server.uri))
    server.refuse = lambda *_: status
    with pytest.warns(AsyncLogWarning, match="the server's reason"):
        logger.log(1, 0)
        eventually(lambda: not logger.flush(0.05) and len(server.refusals) > 4)
    assert isinstance(last_error(logger), mlflow.MlflowException)
    server.refuse = lambda *_: None
    assert logger.close()
    assert server.metrics == [("loss", 0, 1)]


def test_a_server_that_is_down_at_the_start_is_waited_for_aloud(server, monkeypatch):
    monkeypatch.setattr(failures, "_WARN_AFTER_S", 0.01)
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "3")
    server.retry_after = 1
    secret = server.uri.replace("//", "//me:secret@")
    with pytest.warns(AsyncLogWarning, match=f"still waiting for MLflow at {server.uri}") as caught:
        server.refuse = lambda *_: None if len(caught) and server.refusals else 503
        logger = AsyncLogger(MLflow(server.run_id, tracking_uri=secret))
    logger.log(1, 0)
    assert logger.close() and server.metrics == [("loss", 0, 1)]


def test_the_users_own_calls_keep_their_retries(server, monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR", "0")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_BACKOFF_JITTER", "0")
    server.retry_after = 0
    with AsyncLogger(MLflow(server.run_id, tracking_uri=server.uri)) as logger:
        logger.log(1, 0)
        assert logger.flush()
        server.refuse = lambda *_: 503 if len(server.refusals) < 4 else None
        assert mlflow.MlflowClient(server.uri).get_run(server.run_id).info.status == "RUNNING"


@quietly
@pytest.mark.parametrize(("status", "kind"), [(500, OSError), (413, Rejected)])
def test_an_unusable_artifact_store_fails_at_once(server, status, kind):
    with AsyncLogger(MLflow(server.run_id, tracking_uri=server.uri)) as logger:
        server.refuse = lambda path, _: status if "artifacts" in path else None
        logger.text("note", "hello", 0)
        assert isinstance(eventually(lambda: last_error(logger)), kind)
        server.refuse = lambda *_: None
    assert server.artifacts == ["note/0.txt"] * (kind is not Rejected)


@quietly
def test_a_refused_value_costs_no_other(server):
    server.refuse = lambda _, body: 400 if b'"bad"' in body else None
    with AsyncLogger(MLflow(server.run_id, tracking_uri=server.uri)) as logger:
        for step in range(20):
            logger.log({"a": step, **({"bad": 0} if step == 13 else {}), "b": step}, step)
    assert not logger.close()
    assert server.metrics == [(name, step, step) for step in range(20) for name in "ab"]


def test_a_request_that_is_too_large_is_split(server):
    server.refuse = lambda _, body: 413 if body.count(b'"key"') > 3 else None
    with AsyncLogger(MLflow(server.run_id, tracking_uri=server.uri)) as logger:
        for step in range(3):
            logger.log(dict.fromkeys("abcde", 1), step)
    assert logger.close()
    assert server.metrics == [(name, step, 1) for step in range(3) for name in "abcde"]


@quietly
def test_a_server_that_refuses_everything_is_an_outage(server):
    with AsyncLogger(MLflow(server.run_id, tracking_uri=server.uri)) as logger:
        server.refuse = lambda *_: 400
        logger.log(1, 0)
        eventually(lambda: not logger.flush(0.05) and last_error(logger))
        server.refuse = lambda *_: None
    assert server.metrics == [("loss", 0, 1)]


@quietly
@pytest.mark.parametrize("length", [1, 2, 3])
@pytest.mark.parametrize("start", range(9))
def test_refusals_that_end_at_any_request_cost_nothing(server, start, length):
    server.status = "FAILED"  # so that the logger is the one to end the run
    with AsyncLogger(MLflow(server.run_id, tracking_uri=server.uri)) as logger:
        requests = count()
        server.refuse = lambda *_: 400 if start <= next(requests) < start + length else None
        logger.log(1, 0)
        logger.config({"lr": 2})
        logger.text("note", "hello", 0)
    assert logger.close()
    assert (server.metrics, server.parameters) == ([("loss", 0, 1)], [("lr", "2")])
    assert (server.artifacts, server.status) == (["note/0.txt"], "FINISHED")


@pytest.fixture
def file_store(monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    return mlflow.MlflowClient(Path("place/mlruns").resolve().as_uri())


@quietly
def test_names_that_a_file_store_has_no_room_for(file_store):
    names = ["損" * 90, "loss", "loss/aux", "loss/aux/x", "val/a", "val"]
    with AsyncLogger(sink := MLflow(tracking_uri=file_store.tracking_uri, experiment="e")) as log:
        log.log({name: index for index, name in enumerate(names)}, 0)
        log.config({"損" * 90: 1, "lr": 2})
        log.text("損" * 89, "hello")
        assert log.flush(30)
    data = file_store.get_run(sink.run_id).data
    assert sorted(data.metrics.values()) == [*range(len(names))] and data.metrics["loss"] == 1
    assert sorted(data.params.values()) == ["1", "2"]
    assert len(file_store.list_artifacts(sink.run_id)) == 1


@quietly
@pytest.mark.parametrize("order", [list, reversed])
def test_what_a_file_store_took_before_a_name_that_it_refused_is_not_sent_again(file_store, order):
    names = list(order(["loss", "loss/aux", "損" * 90, "loss/aux/x", "val/a", "val"]))
    with AsyncLogger(sink := MLflow(tracking_uri=file_store.tracking_uri, experiment="e")) as log:
        for step in range(3):
            log.log({name: index for index, name in enumerate(names[: 2 * step + 2])}, step)
    points = [
        (point.value, point.step)
        for key in file_store.get_run(sink.run_id).data.metrics
        for point in file_store.get_metric_history(sink.run_id, key)
    ]
    assert sorted(points) == [(index, step) for index in range(6) for step in range(index // 2, 3)]


@quietly
@pytest.mark.parametrize("names", [*permutations(["a", "a/b", "a/b/c"], 2)], ids=" ".join)
def test_the_name_that_a_file_store_had_first_keeps_its_curve(file_store, names):
    with AsyncLogger(sink := MLflow(tracking_uri=file_store.tracking_uri, experiment="e")) as log:
        for step in range(3):
            log.log(dict.fromkeys(names, 1), step)
            assert log.flush(30)
    keys = file_store.get_run(sink.run_id).data.metrics
    curves = [[each.step for each in file_store.get_metric_history(sink.run_id, k)] for k in keys]
    assert names[0] in keys and curves == [[0, 1, 2]] * 2


@pytest.mark.slow
@pytest.mark.parametrize("lost", ["run", "directory", "database"])
def test_what_a_removed_run_or_store_lacks_is_saved(store, file_store, lost):
    client = file_store
    if lost == "database":
        shutil.copy(store.tracking_uri.removeprefix("sqlite:///"), "place/store.db")
        client = mlflow.MlflowClient(f"sqlite:///{Path('place/store.db').resolve()}")
    logger = AsyncLogger(sink := MLflow(tracking_uri=client.tracking_uri, experiment="e"))
    logger.log(0, 0)
    assert logger.flush()
    shutil.rmtree(next(Path().rglob(sink.run_id)) if lost == "run" else "place")
    with pytest.warns(AsyncLogWarning) as caught:
        logger.log(1, 1)
        assert not logger.flush()
        logger.text("note", "hello", 1)
        assert not logger.close(outcome="failed")
    assert f"no longer has the run {sink.run_id}" in str([x.message for x in caught])
    command = replay_command(caught)
    assert read_jsonl(command[2]) == {"loss": [(1, 1)]}
    assert Path("place").exists() == (lost == "run")
    if lost == "run":
        assert cli.main(command[1:]) == 0
    else:  # MLflow makes a store only once in a process
        Path("place").mkdir()  # MLflow 2 does not make a database's directory
        run_script("import sys, asynclog.cli as c; sys.exit(c.main(sys.argv[1:]))", *command[1:])
    if lost == "database":
        client._tracking_client.store.engine.dispose()  # its connections are to the old file
    (run,) = client.search_runs([client.get_experiment_by_name("e").experiment_id])
    assert (run.info.status, run.data.metrics) == ("FAILED", {"loss": 1})
    assert [each.path for each in client.list_artifacts(run.info.run_id)] == ["note"]


@quietly
def test_a_deleted_run_is_not_taken_for_bad_data(store):
    logger = AsyncLogger(sink := MLflow())
    store.delete_run(sink.run_id)
    logger.log(1, 0)
    assert type(eventually(lambda: not logger.flush(0.05) and last_error(logger))) is Gone
    assert not logger.close(0.1)
