import pytest


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    """A real MLflow store, which is also the default one."""
    mlflow = pytest.importorskip("mlflow")
    directory = tmp_path_factory.mktemp("mlflow")
    uri = f"sqlite:///{directory}/store.db"
    mlflow.set_tracking_uri(uri)
    experiment = mlflow.create_experiment("tests", artifact_location=str(directory / "artifacts"))
    mlflow.set_experiment(experiment_id=experiment)
    return mlflow.MlflowClient(uri)
