import pytest

from support import mlflow_server
from support.object_store import ObjectStore


@pytest.fixture
def object_store(tmp_path, monkeypatch):
    return ObjectStore(tmp_path.name, monkeypatch)


@pytest.fixture
def server(monkeypatch):
    """A stand-in for MLflow's."""
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with mlflow_server.serve() as server:
        yield server
