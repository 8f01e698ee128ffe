"""When wandb's service dies, each row is in the run's file or is saved, or both."""

import signal
import warnings
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch
import wandb

from asynclog import AsyncLogger, AsyncLogWarning, cli, read_jsonl
from asynclog.sinks import Tracker, Wandb
from asynclog.sinks.wandb import service, unconfirmed
from sinks.test_wandb import UNTIL_HELPED, fast_loop, identity, log_until_helped
from sinks.test_wandb_endings import sync
from support.saved_logs import curve_rows, write_log
from support.waiting import eventually, is_running, start_python, wait_for, write_script
from support.wandb import Backend, curve, online, rows

pytestmark = [pytest.mark.slow, fast_loop]


@pytest.fixture
def doomed(tmp_path):
    """A run with a service of its own."""
    wandb.teardown()
    yield wandb.init(dir=str(tmp_path))
    with suppress(Exception, SystemExit):
        wandb.teardown()
    wandb.run = None


def find_service():
    children = psutil.Process().children()
    return max((x for x in children if x.name() == "wandb-core"), key=psutil.Process.create_time)


def kill_service(number=signal.SIGKILL):
    (process := find_service()).send_signal(number)
    return process.pid


def in_file(axis="global_step"):
    return curve(rows(".", has_ended=False), "loss", axis)


def saved():
    paths = Path("asynclog-spill").rglob("*.jsonl")
    return [point for path in paths for point in read_jsonl(path).get("loss", [])]


def assert_none_is_lost(arrived, count):
    """The saved points are the last ones, and begin no later than the arrived ones end."""
    first_saved = count - len(saved())
    assert arrived == identity(len(arrived)) and saved() == identity(count)[first_saved:]
    assert first_saved <= len(arrived)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
@pytest.mark.parametrize("kind", ["axis", "native", "tracker"])
def test_it_dies_in_mid_run(doomed, monkeypatch, kind, number):
    monkeypatch.setattr(unconfirmed, "_BYTES_BETWEEN_CONFIRMATIONS", 2**15)
    sink = Tracker(doomed) if kind == "tracker" else Wandb(doomed, native_step=kind == "native")
    logger = AsyncLogger(sink)
    with pytest.warns(AsyncLogWarning) as caught:
        for step in range(190):
            logger.log({"loss": step, "more": [0] * 20}, step)
            if step in (60, 100):  # the first gets confirmed, and the second fills part of a block
                assert logger.flush()
            if step == 100:
                pid = kill_service(number)
        logger.flush()  # on SIGTERM, it may still take some
        eventually(lambda: not is_running(pid))
        assert not logger.close()
    arrived = in_file("global_step" if kind == "axis" else "_step")
    assert_none_is_lost(arrived, 190)
    assert len(saved()) <= 130  # what was confirmed is not saved again
    said = "\n".join(str(each.message) for each in caught)
    assert "service has died" in said and "helper process" not in said
    assert not saved() or f"wandb:uncategorized/{doomed.id} --offline" in said


@pytest.mark.parametrize("call", ["flush", "close"])
def test_what_it_swallowed_is_not_called_written(doomed, call):
    logger = AsyncLogger(doomed)
    logger.config({"lr": 0.1})
    logger.text("note", "hello", 0)
    logger.log(0, 0)
    assert logger.flush()
    pid = kill_service()
    eventually(lambda: not is_running(pid))
    with pytest.warns(AsyncLogWarning):
        assert not getattr(logger, call)()
        logger.close()
    stats = logger.stats()["Wandb"]
    assert stats["written"] + stats["saved"] == 3 and saved() == identity(1)


def test_what_close_calls_written_outlives_it(doomed):
    with AsyncLogger(doomed) as logger:
        logger.log(0, 0)
    kill_service()
    assert in_file() == identity(1)


def test_an_offline_run_on_a_full_disk(doomed, monkeypatch):
    monkeypatch.setattr(service, "_WRITE_TIMEOUT_S", 0.5)
    logger = AsyncLogger(doomed)
    find_service().rlimit(psutil.RLIMIT_FSIZE, (1_000, 1_000))
    for step in range(20):
        logger.log(step, step)
    with pytest.warns(AsyncLogWarning) as caught:
        assert not logger.close()
    assert saved() == identity(20) and "stopped growing" in str(caught[0].message)


def test_nothing_is_saved_if_a_subclass_leaves_the_run_open(run):
    class LeftOpen(Wandb):
        def close(self):
            pass

    logger = AsyncLogger(LeftOpen(run))
    logger.log(0, 0)
    assert logger.close() and not saved()


def test_it_dies_under_the_helper(doomed):
    logger = AsyncLogger(sink := Wandb(doomed))
    first = log_until_helped(logger, sink)
    helper = sink._open_run._helper
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", AsyncLogWarning)
        before = helper._rows_done[0]
        for step in range(first, first + 3000):
            logger.log(step, step)
        eventually(lambda: helper._rows_done[0] > before + 100)
        kill_service()
        assert not logger.close()
    assert_none_is_lost(in_file(), first + 3000)
    assert not any("helper process" in str(each.message) for each in caught)
    assert not is_running(helper._process.pid)


@pytest.mark.parametrize("has_file", [True, False])
def test_little_is_held_for_it(tmp_path, monkeypatch, has_file):
    if not has_file:
        monkeypatch.setattr(unconfirmed.Unconfirmed, "_open_file", lambda self: None)
    with AsyncLogger(sink := Wandb(dir=str(tmp_path), native_step=True)) as logger:
        for step in range(24):
            logger.image("sample", torch.zeros(3, 300, 300), step)
            assert logger.flush()
            held = sink._open_run.unconfirmed._kept()
            assert sum(each.nbytes for each in held) < (1.5 if has_file else 5.5) * 2**20
            assert held[-1].step == step and (has_file or len(held) >= min(step + 1, 15))
    assert not sink._unconfirmed()


def test_rows_are_held_before_they_count_as_written(run, monkeypatch):
    """A deadline may come while the service hangs in the middle of a batch."""
    held, log = [], run.log

    def note_held(*arguments, **options):
        held.append(sum(map(len, sink._unconfirmed())))
        log(*arguments, **options)

    monkeypatch.setattr(run, "log", note_held)
    with AsyncLogger(sink := Wandb(run)) as logger:
        for step in range(5):
            logger.log(step, step)
    assert held == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("is_online", [False, True])
def test_sigterm_to_every_process_of_the_job(is_online):
    """Offline with the helper, and online with a backend that is down."""
    start = UNTIL_HELPED.replace("init()))", "init()), catch_sigterm=True)")
    if is_online:
        start = start.replace("not sink._open_run._helping", "step < 20")
    ending = """
    logger.flush()
    for step in range(step, step + 100):
        logger.log(step, step)
    print(step + 1, flush=True)
    time.sleep(600)
    """
    with Backend() as down, Backend() as other:
        down.stream_status = 500
        job = start_python(write_script(start + ending), **down.environment() if is_online else {})
        job.stdout.readline()
        count = int(job.stdout.readline())
        children = psutil.Process(job.pid).children(recursive=True)
        for process in [*children, job]:
            process.terminate()
        eventually(lambda: job.poll() is not None)
        for process in children:  # the service may stay on, to upload, and holds the job's pipes
            with suppress(psutil.NoSuchProcess):
                process.kill()
        _, err = wait_for(job, -signal.SIGTERM)
        assert "deadline" not in err and "helper process" not in err
        assert_none_is_lost(in_file(), count)
        if is_online and in_file():
            sync(err, other)
            assert_none_is_lost(other.charts()["loss"], count)


@pytest.mark.parametrize("options", [[], ["--native-step"]])
def test_a_replay_that_repeats_rows_delivers_the_others(options):
    with online() as backend:
        with AsyncLogger(Wandb(project="tests", id="abc", native_step=bool(options))) as logger:
            for step in range(3):
                logger.log(step, step)
        status = cli.main(["replay", write_log(curve_rows(5)), "wandb:team/tests/abc", *options])
        assert status == 0 or options  # with wandb 0.19, repeats at its own step count as refused
        points = curve(backend.rows(), "loss", "_step" if options else "global_step")
        first = 2 if options and wandb.__version__ == "0.19.0" else 0  # its resume overwrites rows
        assert sorted(set(points)) == identity(5)[first:]
