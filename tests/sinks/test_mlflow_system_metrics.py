"""A run that the sink starts is like one from `mlflow.start_run()`."""

import sys
import threading

import pytest

from asynclog import AsyncLogger, AsyncLogWarning, replay
from asynclog.sinks import MLflow
from support.saved_logs import curve_rows, write_log
from support.waiting import eventually

mlflow = pytest.importorskip("mlflow")
CPU = "system/cpu_utilization_percentage"


@pytest.fixture(autouse=True)
def turned_on(monkeypatch):
    monkeypatch.setenv("MLFLOW_ENABLE_SYSTEM_METRICS_LOGGING", "true")
    monkeypatch.setenv("MLFLOW_SYSTEM_METRICS_SAMPLING_INTERVAL", "0.05")


def monitors():
    return sum(thread.name == "SystemMetricsMonitor" for thread in threading.enumerate())


@pytest.mark.parametrize("options", [{}, {"experiment": "tests"}])
def test_they_go_on_until_the_run_ends_and_again_when_it_resumes(store, options):
    with AsyncLogger(sink := MLflow(**options)):
        eventually(lambda: len(store.get_metric_history(sink.run_id, CPU)) > 1 or not monitors())
        info = store.get_run(sink.run_id).info
        assert (info.status, info.end_time, monitors()) == ("RUNNING", None, 1)
        assert mlflow.active_run() is None
    assert store.get_run(sink.run_id).info.end_time and not monitors()
    count = len(store.get_metric_history(sink.run_id, CPU))
    with AsyncLogger(MLflow(sink.run_id)):
        eventually(lambda: len(store.get_metric_history(sink.run_id, CPU)) > count)
    steps = sorted(point.step for point in store.get_metric_history(sink.run_id, CPU))
    assert steps == [*range(len(steps))] and not monitors()


@pytest.mark.skipif(mlflow.__version__.startswith("2."), reason="its monitor takes no store")
def test_in_another_store(store, server):
    server.status = "FAILED"
    with AsyncLogger(MLflow(server.run_id, tracking_uri=server.uri)):
        assert eventually(lambda: CPU in [key for key, *_ in server.metrics])
    assert (server.status, monitors()) == ("FINISHED", 0)


def test_loggers_that_share_a_run_share_one_monitor(store):
    with AsyncLogger(sink := MLflow()):
        with AsyncLogger(sink), AsyncLogger(MLflow(sink.run_id)):
            assert monitors() == 1
        assert monitors() == 1
    assert not monitors() and mlflow.last_active_run().info.run_id == sink.run_id


def test_the_users_run_keeps_its_own(store):
    with mlflow.start_run():
        AsyncLogger(MLflow()).close()
        assert monitors() == 1


def test_none_in_a_replay_or_when_turned_off(store, monkeypatch):
    class Looking(MLflow):
        def write(self, batch):
            seen.append(monitors())
            return super().write(batch)

    seen = []
    replay(write_log(curve_rows(2)), Looking(), progress=False)
    monkeypatch.delenv("MLFLOW_ENABLE_SYSTEM_METRICS_LOGGING")
    with AsyncLogger(sink := Looking()) as logger:
        logger.log(1, 0)
        assert store.get_run(sink.run_id).info.end_time is None
    assert seen == [0, 0]


def test_a_monitor_that_cannot_start_ends_no_training(store, monkeypatch):
    monkeypatch.setitem(sys.modules, "mlflow.system_metrics.system_metrics_monitor", None)
    with pytest.warns(AsyncLogWarning, match="cannot log system metrics"):
        assert AsyncLogger(MLflow()).close()
