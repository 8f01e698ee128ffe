"""`asynclog replay` to each destination, read back with its own library."""

import os
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path

import pytest

from asynclog import AsyncLogger, AsyncLogWarning, read_jsonl
from asynclog.cli import main
from asynclog.replaying import sending
from asynclog.sinks import Jsonl, MLflow, TensorBoard, Wandb
from asynclog.sinks.paths import without_passwords
from support import tensorboard, wandb
from support.saved_logs import EVERYTHING, IN_EVERYTHING, curve_rows, row, write_log
from support.waiting import run_script

LOSS = IN_EVERYTHING["loss"]
pytestmark = pytest.mark.filterwarnings("default::asynclog.AsyncLogWarning")


def replay(*arguments, status=0):
    assert main(["replay", *arguments]) == status


def run_command_in(text):
    (command,) = re.findall(r"^ +asynclog replay (.*)", text, re.M)
    replay(*shlex.split(command))


@pytest.mark.slow
def test_to_a_directory_without_torch():
    source = """
        import sys
        from asynclog.cli import main

        assert main(sys.argv[1:]) == 0 and "torch" not in sys.modules
    """
    out, err = run_script(source, "replay", write_log(EVERYTHING), "run")
    assert out == f"Sent 9 values to {Path('run').resolve()}\n" and "100%" in err
    events = tensorboard.accumulate("run")
    assert [(each.step, each.value) for each in events.Scalars("loss")] == LOSS
    assert [each.wall_time for each in events.Scalars("loss")] == [1000.5, 1002.5, 1007.5]
    assert sorted(events.Tags()["tensors"]) == ["config/text", "note"]
    assert len(events.Histograms("weights")) == len(events.Images("sample")) == 1


@pytest.mark.parametrize("target", ["run", "run.jsonl"])
def test_adding_to_a_run_is_no_second_run(target, capsys):
    with AsyncLogger(target) as logger:
        logger.log(1, 0, name="earlier")
    replay(write_log(curve_rows(2)), target)
    read = tensorboard.scalars if target == "run" else read_jsonl
    assert read(target) == {"earlier": [(0, 1)], "loss": [(0, 0), (1, 1)]}
    assert "asynclog:" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.jsonl", "run"], "there is no file 'missing.jsonl'"),
        ([".", "run"], "is a directory"),
        (["log.jsonl", "./log.jsonl", "run"], "given twice"),
        (["log.jsonl", "wandb"], "write wandb:"),
        (["log.jsonl", "TARGET"], "replace TARGET"),
        (["log.jsonl", "wandb:"], "is none of"),
        (["log.jsonl", "wandb:a/b/c/d"], "is none of"),
        (["log.jsonl", "run", "--offline"], "--offline is only for"),
        (["log.jsonl", "wandb:a", "--tracking-uri", "x"], "--tracking-uri is only for"),
        (["log.jsonl", "mlflow:a", "--experiment", "x"], "for a new run"),
        (["log.jsonl", "run", "--skip", "3"], "has only 2"),
        (["log.jsonl", "log.jsonl/run"], "nothing was sent"),
        (["log.jsonl", ""], "is empty"),
    ],
)
def test_mistakes(arguments, message, capsys):
    write_log(curve_rows(2))
    replay(*arguments, status=1)
    assert message in capsys.readouterr().err
    assert [path.name for path in Path().iterdir()] == ["log.jsonl"]


def test_what_an_object_store_never_got_is_sent_again(object_store, monkeypatch, capsys):
    monkeypatch.setattr(sending, "STALL_S", 0)
    object_store.set_interval(3600)
    flush = TensorBoard.flush

    def failing(sink):
        object_store.set_interval(0)
        object_store.failure = "refuse"
        flush(sink)

    with monkeypatch.context() as patch:
        patch.setattr(TensorBoard, "flush", failing)
        replay(write_log(curve_rows(3)), object_store.url, status=1)
    object_store.failure = None
    run_command_in(capsys.readouterr().err)
    assert object_store.steps() == [0, 1, 2]


def test_to_a_new_mlflow_run(store, capsys):
    options = "--tracking-uri", store.tracking_uri, "--experiment", "tests"
    replay(write_log(EVERYTHING), "mlflow:", *options)
    run = store.get_run(re.search(r"Sent 9 values to mlflow:(\w+)", capsys.readouterr().out)[1])
    points = store.get_metric_history(run.info.run_id, "loss")
    assert [(each.step, each.value) for each in points] == LOSS
    assert [each.timestamp for each in points] == [1000500, 1002500, 1007500]
    assert (run.info.status, run.data.params) == ("FINISHED", {"lr": "0.1"})
    artifacts = store.list_artifacts(run.info.run_id)
    assert sorted(each.path for each in artifacts) == ["note", "sample", "weights"]


@pytest.mark.parametrize("by_environment", [False, True])
@pytest.mark.parametrize("status", ["RUNNING", "FINISHED", "FAILED", "KILLED"])
def test_an_mlflow_run_keeps_its_status(store, status, by_environment, monkeypatch):
    run_id = store.create_run("0").info.run_id
    store.set_terminated(run_id, status, end_time=5)
    if by_environment:
        monkeypatch.setenv("MLFLOW_RUN_ID", run_id)
    replay(write_log(curve_rows(2)), "mlflow:" if by_environment else f"mlflow:{run_id}")
    run = store.get_run(run_id)
    assert (run.info.status, run.info.end_time, run.data.metrics) == (status, 5, {"loss": 1})


def test_the_environments_mlflow_run_is_left_if_it_is_in_another_experiment(store, monkeypatch):
    run_id = store.create_run("0").info.run_id
    monkeypatch.setenv("MLFLOW_RUN_ID", run_id)
    replay(write_log(curve_rows(2)), "mlflow:", "--experiment", "replayed")
    (run,) = store.search_runs([store.get_experiment_by_name("replayed").experiment_id])
    assert (run.data.metrics, store.get_run(run_id).data.metrics) == ({"loss": 1}, {})


def test_an_mlflow_run_that_does_not_exist(store, capsys):
    replay(write_log(curve_rows(2)), "mlflow:nothing", status=1)
    assert "trying again" not in (err := capsys.readouterr().err) and "nothing was sent" in err


def test_the_command_in_a_loggers_warning_delivers_and_ends_the_run(server):
    server.status = "FINISHED"
    logger = AsyncLogger(MLflow(server.run_id, tracking_uri=server.uri))
    server.refuse = lambda *_: 503
    with pytest.warns(AsyncLogWarning) as caught:
        for step in range(3):
            logger.log(step, step)
        logger._pipeline._loop.outcome = "failed"
        assert not logger.close(0.5)
    for thread in logger._pipeline.barriers._threads():
        thread.join(60)
    assert (server.status, server.metrics) == ("RUNNING", [])
    server.refuse = lambda *_: None
    run_command_in("\n".join(str(each.message) for each in caught))
    assert (server.status, server.metrics) == ("FAILED", [("loss", x, x) for x in range(3)])


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--native-step"]])
def test_to_an_offline_wandb_run(options, monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_DIR", str(tmp_path))
    wandb.wandb.teardown()
    replay(write_log(EVERYTHING), "wandb:tests", "--offline", *options)
    wandb.wandb.teardown()
    rows = wandb.rows(".")
    assert wandb.curve(rows, "loss", "_step" if options else "global_step") == LOSS
    assert rows[0]["_timestamp"] == 1000.5 and wandb.config(".")["lr"] == 0.1
    assert {"note", "weights", "sample"} <= {key.split(".")[0] for row in rows for key in row}


@pytest.mark.slow
@pytest.mark.parametrize("order", [list, reversed])
def test_kinds_that_were_spilled_apart_all_get_wandbs_own_step(order, monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_DIR", str(tmp_path))
    segments = [
        [row(3, config={"lr": 0.1})],
        [row(0, {"loss": 9}), *curve_rows(4)],
        [row(step, text={"note": "hello"}) for step in (1, 3)],
    ]
    paths = [write_log(rows, f"{index}.jsonl") for index, rows in enumerate(segments)]
    wandb.wandb.teardown()
    replay(*order(paths), "wandb:tests", "--offline", "--native-step")
    wandb.wandb.teardown()
    rows = wandb.rows(".")
    assert wandb.curve(rows, "loss", "_step") == [(step, step) for step in range(4)]
    assert [each["_step"] for each in rows if any(key.startswith("note") for key in each)] == [1, 3]


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--native-step"]])
def test_an_offline_replay_adds_to_its_run_once_both_are_synced(
    options, monkeypatch, tmp_path, capsys
):
    monkeypatch.setenv("WANDB_DIR", str(tmp_path))
    wandb.wandb.teardown()
    with AsyncLogger(sink := Wandb(project="tests", native_step=bool(options))) as logger:
        for step in range(2):
            logger.log(step, step)
    first = ["sync", sink.run.settings.sync_dir]
    wandb.wandb.teardown()
    time.sleep(1)  # directories are named by the second
    replay(write_log(curve_rows(5)[2:]), *sink._replay_arguments())
    wandb.wandb.teardown()
    (second,) = re.findall(r"^ +wandb (sync .*)", capsys.readouterr().out, re.M)
    with wandb.Backend() as backend:
        for arguments in first, shlex.split(second):
            command = [sys.executable, "-m", "wandb", *arguments]
            subprocess.run(command, env=os.environ | backend.environment(), check=True, timeout=100)
    axis = "_step" if options else "global_step"
    assert wandb.curve(backend.rows(), "loss", axis) == [(step, step) for step in range(5)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("state", "codes"), [("failed", [1]), ("killed", [255]), ("finished", [0]), ("running", [])]
)
def test_a_wandb_run_is_resumed_and_keeps_its_state(state, codes):
    with wandb.online() as backend:
        with wandb.wandb.init(entity="team", project="tests", id="abc") as run:
            run.log({"earlier": 1})
        answer, exits = backend.answer, []

        def with_state(path, request):
            if request.get("complete"):
                exits.append(request["exitcode"])
            if "GetDefaultEntity" in request.get("query", ""):
                return {"data": {"viewer": {"id": "1", "entity": "team"}}}
            if re.search(r"query Run\(", request.get("query", "")):
                run = {"id": "1", "name": "abc", "state": state, "config": "{}", "tags": []}
                run |= {"summaryMetrics": "{}", "systemMetrics": "{}", "sweepName": None}
                return {"data": {"project": {"run": run}}}
            return answer(path, request)

        backend.answer = with_state
        replay(write_log(curve_rows(2)), "wandb:team/tests/abc")
    assert wandb.curve(backend.rows(), "loss") == [(0, 0), (1, 1)]
    assert wandb.curve(backend.rows(), "loss", "_step") == [(1, 0), (2, 1)]  # after its own row
    assert exits == codes


def test_a_sinks_arguments_name_it_from_any_directory(tmp_path, monkeypatch):
    kinds = [(TensorBoard, "run"), (TensorBoard, "a.jsonl"), (Jsonl, "b.jsonl"), (Jsonl, "c.txt")]
    sinks = [kind(path) for kind, path in kinds]
    with pytest.warns(AsyncLogWarning, match="named like"):
        AsyncLogger(*sinks).close()
    path = str(tmp_path / write_log(curve_rows(1)))
    monkeypatch.chdir("run")
    for sink in sinks:
        replay(path, *sink._replay_arguments())
    for kind, name in kinds:
        read = read_jsonl if kind is Jsonl else tensorboard.scalars
        assert read(tmp_path / name) == {"loss": [(0, 0)]}


def test_mlflows_arguments(server, monkeypatch):
    sink = MLflow(server.run_id, tracking_uri=server.uri.replace("//", "//me:secret@"))
    expected = [f"mlflow:{server.run_id}", "--tracking-uri", server.uri]
    assert sink._replay_arguments() == expected
    with AsyncLogger(sink):
        assert sink._replay_arguments() == expected
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    with AsyncLogger(sink := MLflow(tracking_uri="mlruns", experiment="e")):
        assert sink._replay_arguments()[2] == Path("mlruns").resolve().as_uri()


@pytest.mark.parametrize(
    ("url", "public"),
    [
        ("https://token@host/a@b", "https://host/a@b"),
        ("http://host:5000/a@b", "http://host:5000/a@b"),
        ("postgresql+psycopg2://me:p@s/s:x@host:1/db", "postgresql+psycopg2://me@host:1/db"),
        ("mysql://host/db?a=1&Password=x&b=2&token=y", "mysql://host/db?a=1&b=2"),
        ("abfss://container@account/run", "abfss://container@account/run"),
        ("/runs/a&key=1?", "/runs/a&key=1?"),
    ],
)
def test_passwords_are_left_out(url, public):
    assert without_passwords(url) == public
