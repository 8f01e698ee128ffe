"""A password in a destination's URL is in no warning, printed command or saved file."""

import os
import stat
from pathlib import Path

import pytest
from fsspec.implementations.memory import MemoryFileSystem
from torch.utils.tensorboard import SummaryWriter

from asynclog import AsyncLogger, AsyncLogWarning
from asynclog.cli import main
from asynclog.replaying import sending
from asynclog.sinks import MLflow, TensorBoard, Tracker
from asynclog.sinks.paths import without_passwords
from support.faults import replay_command, spilled_files
from support.saved_logs import curve_rows, write_log
from support.waiting import eventually

SECRET = "s3cr3t"


@pytest.mark.parametrize(
    ("url", "public"),
    [
        (f"https://{SECRET}@host/a", "https://host/a"),
        (f"postgresql://me:{SECRET}/@x@host/db", "postgresql://me@host/db"),
        (f"abfs://box@host/a?sv=1&sig={SECRET}", "abfs://box@host/a?sv=1"),
        (f"https://host/a?auth={SECRET}&X-Amz-Credential={SECRET}&a=1", "https://host/a?a=1"),
        (f"zip://a::sftp://me:{SECRET}@host/a", "zip://a::sftp://me@host/a"),
        ("https://host:80/a@b?author=me", "https://host:80/a@b?author=me"),
    ],
)
def test_what_is_left_of_a_url(url, public):
    assert without_passwords(url) == public


def assert_saved_without_it(caught):
    files = spilled_files()
    assert replay_command(caught) and files
    assert SECRET not in str([*(x.message for x in caught), *files, *map(Path.read_text, files)])
    assert os.name != "posix" or {stat.S_IMODE(path.stat().st_mode) for path in files} == {0o600}


def log_and_give_up(logger):
    logger.log(1, 0)
    eventually(lambda: not logger.flush(0.05) and logger._pipeline._outboxes[0]._last_error)
    assert not logger.close(0.1)


@pytest.mark.parametrize("status", [401, 429, 500])
def test_of_a_tracking_uri(server, status):
    uri = server.uri.replace("//", f"//me:{SECRET}@")
    logger = AsyncLogger(MLflow(server.run_id, tracking_uri=uri))
    server.refuse = lambda *_: status
    with pytest.warns(AsyncLogWarning) as caught:
        log_and_give_up(logger)
    assert_saved_without_it(caught)


@pytest.fixture
def url(object_store):
    return object_store.url.replace("//", f"//me:{SECRET}@") + ".csv"


def break_store(monkeypatch, url):
    def refuse(*_, **__):
        raise ConnectionError(f"cannot reach {url}")

    monkeypatch.setattr(MemoryFileSystem, "pipe_file", refuse)


def test_of_a_storage_url(url, object_store, monkeypatch):
    object_store.set_interval(0)
    with pytest.warns(AsyncLogWarning) as caught:
        AsyncLogger(TensorBoard(url)).close()
        logger = AsyncLogger(TensorBoard(url))
        break_store(monkeypatch, url)
        log_and_give_up(logger)
    assert_saved_without_it(caught)
    assert any("already holds a run" in str(each.message) for each in caught)
    with pytest.raises(ValueError, match="cannot append to 'memory://me@"):
        AsyncLogger(f"{url}.jsonl")


def test_of_a_writer_inside_a_tracker(url):
    class Down:
        experiment = SummaryWriter(url)

        def log(self, values, step):
            raise ConnectionError(f"cannot reach {url}")

    with pytest.warns(AsyncLogWarning) as caught, Down.experiment:
        log_and_give_up(AsyncLogger(Tracker(Down())))
    assert_saved_without_it(caught)


@pytest.mark.filterwarnings("default::asynclog.AsyncLogWarning")
def test_in_a_replay(url, monkeypatch, capsys):
    monkeypatch.setattr(sending, "STALL_S", 0.1)
    break_store(monkeypatch, url)
    assert main(["replay", write_log(curve_rows(2)), url]) == 1
    out, err = capsys.readouterr()
    assert "cannot reach" in err and SECRET not in out + err
