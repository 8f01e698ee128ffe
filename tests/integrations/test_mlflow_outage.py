"""MLflow goes down behind a framework's own tracker, which raises `MlflowException`."""

import pytest
import torch

from asynclog import AsyncLogger, AsyncLogWarning
from asynclog.cli import main
from asynclog.engine import barriers
from asynclog.integrations.relay import Relay
from asynclog.sinks import Tracker
from support.faults import replay_command

mlflow = pytest.importorskip("mlflow")
pytestmark = pytest.mark.slow


@pytest.fixture(params=["lightning", "accelerate"])
def tracker(request, server, monkeypatch):
    """With the name of its method that logs."""
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    monkeypatch.setattr(barriers, "STALL_S", 0.5)
    # Both trackers go by MLflow's global choices, and Lightning's changes them.
    monkeypatch.setattr("mlflow.tracking._tracking_service.utils._tracking_uri", server.uri)
    monkeypatch.setattr("mlflow.tracking.fluent._active_experiment_id", None)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server.uri)
    monkeypatch.delenv("MLFLOW_EXPERIMENT_ID", raising=False)
    if request.param == "lightning":
        loggers = pytest.importorskip("lightning.pytorch.loggers")
        yield loggers.MLFlowLogger(tracking_uri=server.uri, run_id=server.run_id), "log_metrics"
        return
    accelerate = pytest.importorskip("accelerate")
    accelerate.PartialState(cpu=True)
    # Its own start needs experiments, which this server lacks.
    tracker = object.__new__(accelerate.tracking.MLflowTracker)
    with mlflow.start_run(server.run_id) as tracker.active_run:
        yield tracker, "log"
    accelerate.PartialState._reset_state()


@pytest.mark.parametrize("through", ["relay", "sink"])
def test_what_it_lacks_is_saved_and_replayed_to_its_run(server, tracker, through):
    tracker, method = tracker
    ours = Relay(tracker, method) if through == "relay" else AsyncLogger(Tracker(tracker))
    log = getattr(tracker, method) if through == "relay" else ours.log
    server.refuse = lambda path, body: 503
    with pytest.warns(AsyncLogWarning) as caught:
        for step in range(5):
            log({"loss": torch.tensor(float(step))}, step=step)
        ours.close()
    server.refuse = lambda path, body: None
    assert main(replay_command(caught)[1:]) == 0
    assert server.metrics == [("loss", step, step) for step in range(5)]
