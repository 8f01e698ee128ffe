"""The Tracker sink, against real trackers that run locally. test_contract.py has the rest."""

import csv
import json
import shutil
from pathlib import Path

import pytest
import torch
import wandb

from asynclog import AsyncLogger, AsyncLogWarning, read_jsonl
from asynclog.sinks import Tracker
from asynclog.sinks.tracker import replay_arguments
from support.faults import replay_command
from support.tensorboard import accumulate, scalars
from support.waiting import eventually, run_script
from support.wandb import config, curve, rows

pytestmark = pytest.mark.slow

LOSSES = [(0, 1.0), (5, 0.5), (10, 0.25), (20, 0.125)]


def train(target):
    with AsyncLogger(target) as logger:
        logger.config({"lr": 0.1})
        for step, loss in LOSSES:
            logger.log({"loss": torch.tensor(loss), "other": 1}, step)
        return logger


def table(path, **options):
    with open(path) as file:
        return list(csv.DictReader(file, **options))


def test_lightnings_csv_logger():
    loggers = pytest.importorskip("lightning.pytorch.loggers")
    train(Tracker(loggers.CSVLogger("csv", name="", version=""), only="loss"))
    assert table("csv/metrics.csv") == [{"loss": str(x), "step": str(step)} for step, x in LOSSES]
    assert Path("csv/hparams.yaml").read_text() == "lr: 0.1\n"


@pytest.mark.parametrize(("module", "kind"), [("", "Live"), (".lightning", "DVCLiveLogger")])
def test_dvclive(module, kind):
    tracker = getattr(pytest.importorskip(f"dvclive{module}"), kind)(save_dvc_exp=False)
    train(tracker)  # a bare tracker is a target too
    points = table("dvclive/plots/metrics/loss.tsv", delimiter="\t")
    assert [(int(point["step"]), float(point["loss"])) for point in points] == LOSSES
    assert Path("dvclive/params.yaml").read_text() == "lr: 0.1\n"
    summary = json.loads(Path("dvclive/metrics.json").read_text())
    assert summary == {"loss": 0.125, "other": 1, "step": 20}


def test_a_name_that_no_file_can_have_holds_up_no_other():
    logger = AsyncLogger(pytest.importorskip("dvclive").Live(save_dvc_exp=False))
    with pytest.warns(AsyncLogWarning) as caught:
        for step, name in enumerate(["loss", "損" * 90, "loss"]):
            logger.log(1, step, name=name)
        assert not logger.close()
    assert "File name too long" in str(caught[0].message)
    points = table("dvclive/plots/metrics/loss.tsv", delimiter="\t")
    assert [point["step"] for point in points] == ["0", "2"]


def test_a_tracker_that_makes_its_removed_directory_again_carries_on():
    with AsyncLogger(pytest.importorskip("dvclive").Live(save_dvc_exp=False)) as logger:
        logger.config({"lr": 0.1})
        logger.log(1, 1)
        assert logger.flush()
        shutil.rmtree("dvclive")
        logger.log(2, 2)
        assert logger.close()
    assert table("dvclive/plots/metrics/loss.tsv", delimiter="\t") == [{"loss": "2", "step": "2"}]


class InFiles:
    def __init__(self):
        Path("files").mkdir()

    def log(self, values, step):
        Path(f"files/{step}.json").write_text(json.dumps(values))


@pytest.mark.parametrize("kind", ["csv", "files"])
def test_what_a_tracker_whose_directory_is_removed_lacks_is_saved(kind):
    if kind == "csv":
        tracker = pytest.importorskip("lightning.pytorch.loggers").CSVLogger("csv", "", "")
    else:
        tracker = InFiles()
    logger = AsyncLogger(tracker)
    logger.log(1, 1)
    assert logger.flush()
    shutil.rmtree(kind)
    with pytest.warns(AsyncLogWarning) as caught:
        logger.log(2, 2)
        assert not logger.close()
    assert f"{kind} was removed" in str(caught[0].message) and not Path(kind).exists()
    assert read_jsonl(replay_command(caught)[2]) == {"loss": [(2, 2)]}


def test_rows_that_a_tracker_fails_to_save_are_saved_for_replay():
    class Unsaved(Plain):
        log_hyperparams = None

        def save(self):
            raise OSError("the disk is full")

    logger = AsyncLogger(Unsaved())
    with pytest.warns(AsyncLogWarning) as caught:
        logger.log(1, 0)
        eventually(lambda: not logger.flush(0.05) and logger.stats()["Tracker"]["last_error"])
        assert not logger.close(0.1)
    assert read_jsonl(replay_command(caught)[2]) == {"loss": [(0, 1)]}


def test_trackio_as_a_module_and_as_a_run(tmp_path):
    pytest.importorskip("trackio")
    source = """
        import json, torch, trackio
        from trackio.sqlite_storage import SQLiteStorage
        from asynclog import AsyncLogger
        from asynclog.sinks import Tracker

        for name in ("module", "run"):
            run = trackio.init(project="tests", name=name)
            with AsyncLogger(Tracker(trackio if name == "module" else run)) as logger:
                for step in (0, 10, 20):
                    logger.log(torch.tensor(step / 4), step)
            trackio.finish()
        print(json.dumps([SQLiteStorage.get_logs("tests", name) for name in ("module", "run")]))
    """
    out, err = run_script(source, TRACKIO_DIR=str(tmp_path))
    assert "asynclog:" not in err
    for logs in json.loads(out.splitlines()[-1]):
        assert curve(logs, "loss", "step") == [(0, 0), (10, 2.5), (20, 5)]


def test_an_accelerate_tracker_with_a_writer_gets_media():
    accelerate = pytest.importorskip("accelerate")
    accelerator = accelerate.Accelerator(log_with="tensorboard", project_dir=".")
    accelerator.init_trackers("run")
    with AsyncLogger(accelerator.get_tracker("tensorboard")) as logger:
        logger.log(0.5, 3)
        logger.image("sample", torch.zeros(3, 2, 4), 3)
    assert scalars("run") == {"loss": [(3, 0.5)]}
    assert [(each.step, each.width) for each in accumulate("run").Images("sample")] == [(3, 4)]
    accelerator.end_training()


def test_a_wandb_logger_gets_media_and_may_be_finished_first(run, tmp_path):
    loggers = pytest.importorskip("lightning.pytorch.loggers")
    with AsyncLogger(loggers.WandbLogger(experiment=run)) as logger:
        logger.config({"lr": 0.1})
        logger.log(0.5, 3)
        logger.image("sample", torch.zeros(3, 2, 4), 4)
        run.finish()
    assert curve(rows(tmp_path), "loss", "trainer/global_step") == [(3, 0.5)]
    assert curve(rows(tmp_path), "sample.width", "trainer/global_step") == [(4, 4)]
    assert config(tmp_path)["lr"] == 0.1


def test_a_wandb_run_may_be_torn_down_first(tmp_path):
    logger = AsyncLogger(Tracker(wandb.init(dir=str(tmp_path))))
    for step, loss in LOSSES:
        logger.log(loss, step)
    wandb.teardown()
    wandb.run = None  # wandb 0.19 would give the next test this run
    assert logger.close()
    assert curve(rows(tmp_path), "loss", "_step") == LOSSES


def test_the_replay_command_names_what_is_inside(run, tmp_path):
    loggers = pytest.importorskip("lightning.pytorch.loggers")

    def arguments(tracker):
        AsyncLogger(sink := Tracker(tracker)).close()
        return sink._replay_arguments()

    offline = [f"wandb:uncategorized/{run.id}", "--offline"]
    assert arguments(loggers.WandbLogger(experiment=run)) == offline
    assert arguments(run) == [*offline, "--native-step"]
    board = loggers.TensorBoardLogger("a", "b", "c")
    assert arguments(board) == [str(tmp_path / "a/b/c")]
    assert arguments(Plain()) == []
    board.finalize("success")


def test_the_replay_command_names_the_run_of_lightnings_mlflow_logger(server):
    loggers = pytest.importorskip("lightning.pytorch.loggers")
    server.refuse = lambda *_: 400
    assert replay_arguments(loggers.MLFlowLogger(tracking_uri=server.uri)) == []
    secret = server.uri.replace("//", "//me:secret@")
    tracker = loggers.MLFlowLogger(tracking_uri=secret, run_id="abc")
    assert replay_arguments(tracker) == ["mlflow:abc", "--tracking-uri", server.uri]
    assert server.refusals == []


def test_the_replay_command_names_the_run_of_accelerates_mlflow_tracker(store):
    accelerate = pytest.importorskip("accelerate")
    accelerator = accelerate.Accelerator(log_with="mlflow", cpu=True)
    accelerator.init_trackers("tests")
    try:
        tracker = accelerator.get_tracker("mlflow")
        run_id = tracker.tracker.info.run_id
        expected = [f"mlflow:{run_id}", "--tracking-uri", store.tracking_uri]
        assert replay_arguments(tracker) == expected
    finally:
        accelerator.end_training()
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def test_a_tracker_that_fails_has_no_replay_command():
    class Broken:
        experiment = property(lambda self: 1 / 0)

    assert replay_arguments(Broken()) == []


def test_the_mlflow_module_logs_to_the_run_of_the_users_thread(store):
    import mlflow

    with mlflow.start_run() as run:
        train(Tracker(mlflow))
    points = store.get_metric_history(run.info.run_id, "loss")
    assert [(point.step, point.value) for point in points] == LOSSES
    assert store.get_run(run.info.run_id).data.params == {"lr": "0.1"}


class Plain:
    def __init__(self):
        self.calls = []

    def log(self, values, step=None):
        if "bad" in values:
            raise KeyError("bad")
        self.calls.append((step, values))


def test_what_a_tracker_cannot_take_is_named():
    with pytest.warns(AsyncLogWarning) as caught, AsyncLogger(tracker := Plain()) as logger:
        logger.config({"lr": 0.1})
        logger.histogram("weights", torch.ones(3), 0)
        logger.text("note", "hello", 1)
    assert "a config" in str(caught[0].message) and "'weights'" in str(caught[1].message)
    assert tracker.calls == [(1, {"note": "hello"})]


def test_a_row_that_the_tracker_refuses_costs_no_other():
    logger = AsyncLogger(tracker := Plain())
    with pytest.warns(AsyncLogWarning) as caught:
        for step, name in enumerate(["loss", "bad", "loss"]):
            logger.log(1, step, name=name)
        assert not logger.close()
    assert "KeyError('bad')" in str(caught[0].message)
    assert tracker.calls == [(0, {"loss": 1}), (2, {"loss": 1})]


def test_other_objects_are_refused():
    import logging

    with pytest.raises(TypeError, match="log_metrics"):
        Tracker(logging.getLogger())
