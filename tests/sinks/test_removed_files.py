"""A file is removed in mid-run. Ours is made again, and what another library's lacks is saved."""

import shutil
from pathlib import Path

import fsspec
import pytest
import tensorboardX
from torch.utils import tensorboard

import asynclog
from asynclog import AsyncLogger, AsyncLogWarning, cli, read_jsonl
from support.faults import replay_command
from support.tensorboard import scalars
from support.waiting import eventually


def overriding(base):
    class Writer(base):
        def add_scalar(self, *args, **kwargs):
            super().add_scalar(*args, **kwargs)

    return Writer


WRITERS = {
    "torch": tensorboard.SummaryWriter,
    "X": tensorboardX.SummaryWriter,
    "overriding torch": overriding(tensorboard.SummaryWriter),
    "overriding X": overriding(tensorboardX.SummaryWriter),
}


@pytest.fixture(params=["files", "directory", "parent"])
def remove(request):
    def remove():
        if request.param == "files":
            for path in Path("runs/a").iterdir():
                path.unlink()
        else:
            shutil.rmtree("runs/a" if request.param == "directory" else "runs")

    return remove


def log_around(remove, target):
    with AsyncLogger(target) as logger:
        for step in range(3):
            if step:
                remove()
            logger.log(step, step)
            assert logger.flush()
        logger.log(3, 3)


def test_json_lines(remove):
    log_around(remove, "runs/a/log.jsonl")
    assert read_jsonl("runs/a/log.jsonl") == {"loss": [(2, 2), (3, 3)]}


def test_a_directory(remove):
    log_around(remove, "runs/a")
    assert scalars("runs/a") == {"loss": [(2, 2), (3, 3)]}


def test_an_object_store(object_store):
    object_store.set_interval(0)
    log_around(lambda: fsspec.filesystem("memory").rm(object_store.url, True), object_store.url)
    assert object_store.steps()[-2:] == [2, 3]


@pytest.mark.parametrize("kind", [asynclog.SummaryWriter, overriding(asynclog.SummaryWriter)])
def test_a_given_drop_in_and_its_owner_carry_on(remove, kind):
    with kind("runs/a") as writer:
        log_around(remove, writer)
        writer.add_scalar("own", 4, 4)
    assert scalars("runs/a") == {"loss": [(2, 2), (3, 3)], "own": [(4, 4)]}


@pytest.mark.parametrize("kind", WRITERS)
def test_what_another_librarys_writer_lacks_is_saved(remove, kind):
    with WRITERS[kind]("runs/a") as writer:
        logger = AsyncLogger(writer)
        logger.log(0, 0)
        assert logger.flush()
        remove()
        with pytest.warns(AsyncLogWarning) as caught:
            logger.log(1, 1)
            assert not logger.close()
    assert "was removed" in str(caught[0].message)
    assert not list(Path().rglob("*tfevents*"))
    assert cli.main(replay_command(caught)[1:]) == 0
    assert scalars("runs/a") == {"loss": [(1, 1)]}


def test_a_writer_whose_directory_is_removed_before_the_logger_is_made():
    with tensorboard.SummaryWriter("run") as writer:
        shutil.rmtree("run")
        logger = AsyncLogger(writer, resume_step=1)
        with pytest.warns(AsyncLogWarning) as caught:
            logger.log(1, 1)
            assert not logger.close()
    assert "was removed" in str(caught[0].message)
    assert read_jsonl(replay_command(caught)[2]) == {"loss": [(1, 1)]}


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_given_writer_that_has_died_of_it():
    writer = tensorboard.SummaryWriter("run")
    thread = writer.file_writer.event_writer._async_writer._worker
    logger = AsyncLogger(writer)
    shutil.rmtree("run")
    writer.file_writer.event_writer._async_writer._byte_queue.put(b"the user's own event")
    eventually(lambda: not thread.is_alive())
    with pytest.warns(AsyncLogWarning) as caught:
        logger.log(0, 0)
        assert not logger.close()
    assert "was removed" in str(caught[0].message)
    assert read_jsonl(replay_command(caught)[2]) == {"loss": [(0, 0)]}
