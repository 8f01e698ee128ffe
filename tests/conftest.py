import gc
import os
import signal
import sys

import pytest
import torch
from hypothesis import settings
from tensorboard.summary.writer import event_file_writer

from asynclog import AsyncLogger
from asynclog.sinks import Memory
from support import contract, mlflow_server
from support.device import FakeDevice
from support.offline import OFFLINE

os.environ.update(OFFLINE, OMP_NUM_THREADS="1")
if sys.platform == "linux":
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
# A shell starts its background jobs with Ctrl-C ignored, which the tests' children would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)
torch.set_num_threads(1)  # the tensors are tiny, and tests run side by side
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# Stock writers' files of one second are read in the order of their serials, with "10" before "9".
event_file_writer._global_uid = event_file_writer.AtomicCounter(10**6)
gc.freeze()  # no collection of garbage need walk all of torch


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    for item in filter(contract.is_internal, items):
        item.add_marker("internal")


def pytest_collection_finish():
    gc.freeze()  # nor the frameworks that the tests have imported since


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers(config):
    """`-n auto` runs the tests in this process if they may time a GPU, or need the terminal."""
    may_time_gpu = "not cuda" not in config.option.markexpr and torch.cuda.is_available()
    if may_time_gpu or config.option.capture == "no" or config.option.trace:
        return 0
    return min(os.cpu_count(), 4)  # each worker and its children load torch


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(autouse=True)
def in_scratch_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def memory():
    return Memory()


@pytest.fixture
def logger(memory):
    with AsyncLogger(memory) as logger:
        yield logger


@pytest.fixture
def history(logger, memory):
    """Flushes, and gives all that the logger has written."""

    def read():
        assert logger.flush()
        return memory.history

    return read


@pytest.fixture
def fake_transfer():
    """A module overrides this to run on the fake kernel too."""
    return "events"


@pytest.fixture
def fake_device(monkeypatch, fake_transfer):
    device = FakeDevice(monkeypatch, fake_transfer)
    yield device
    device.finish()


@pytest.fixture
def run(tmp_path):
    """An offline wandb run."""
    import wandb

    run = wandb.init(dir=str(tmp_path))
    yield run
    run.finish()


@pytest.fixture
def object_store(tmp_path, monkeypatch):
    from support.object_store import ObjectStore

    return ObjectStore(tmp_path.name, monkeypatch)


@pytest.fixture
def server(monkeypatch):
    """A fake of MLflow's."""
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with mlflow_server.serve() as server:
        yield server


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


@pytest.fixture(
    params=["cpu", *(pytest.param(x, marks=pytest.mark.cuda) for x in ("kernel", "events"))]
)
def real_device(request, monkeypatch):
    """Each way that a watch or a histogram can be taken. Ask for it before `logger`."""
    monkeypatch.setenv("ASYNCLOG_KERNEL", str(int(request.param == "kernel")))
    return "cpu" if request.param == "cpu" else "cuda"


@pytest.fixture(
    params=[
        "cpu",
        "fake kernel",
        "fake events",
        pytest.param("kernel", marks=pytest.mark.cuda),
        pytest.param("events", marks=pytest.mark.cuda),
    ]
)
def device(request, monkeypatch):
    """Each way that a tensor can be captured. Ask for it before `logger`."""
    if request.param.startswith("fake"):
        FakeDevice(monkeypatch, request.param.removeprefix("fake ")).resume()
    if request.param == "events":
        monkeypatch.setenv("ASYNCLOG_KERNEL", "0")
    return "cuda" if request.param in ("kernel", "events") else "cpu"


@pytest.fixture
def deterministic(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(autouse=True)
def fresh_gradient_state():
    """A training that ends in an error leaves its loader in Accelerate's global state."""
    yield
    if (state := sys.modules.get("accelerate.state")) is not None:
        state.GradientState._reset_state()
