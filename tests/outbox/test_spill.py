"""A backlog that outgrows its memory."""

import contextlib
import errno
import os
import shutil
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch

from asynclog import AsyncLogger, AsyncLogWarning, limits, read_jsonl
from asynclog.engine import barriers
from asynclog.engine.barriers import Ending
from asynclog.outbox import disk
from asynclog.runtime import sigterm
from asynclog.sinks import files
from support.faults import (
    Faulty,
    hung,
    identity,
    log_in_batches,
    replay_command,
    run_a_tick,
    spilled_files,
)
from support.waiting import eventually

pytestmark = pytest.mark.filterwarnings("ignore::asynclog.AsyncLogWarning")


def in_memory(logger):
    return logger._pipeline._outboxes[0].backlog.nbytes


def test_a_healthy_run_creates_nothing():
    with AsyncLogger(Faulty(), spill_dir="spill") as logger:
        log_in_batches(logger, range(20))
        logger.image("sample", torch.rand(3, 8, 8))
    assert os.listdir() == []


@pytest.mark.parametrize("strict", [False, True])
def test_all_comes_back_once_and_in_order(strict, memory):
    sink, healthy = hung(), Faulty()
    logger = AsyncLogger(sink, healthy, backlog_bytes=20_000, strict=strict)
    for step in range(100):
        logger.log({"loss": step / 7, "count": 2**70 + step}, step)
        if step % 3 == 0:
            logger.text("note", f"at {step}")
            logger.image("sample", torch.full((3, 8, 8), step, dtype=torch.uint8))
            logger.histogram("weights", torch.arange(step + 2))
            logger.config({f"key {step}": step})
        run_a_tick(logger)
    assert len(spilled_files()) > 10
    eventually(lambda: in_memory(logger) <= 20_000)
    sink.recover()
    assert logger.close()
    assert sink.arrived == healthy.arrived
    assert (sink.history, sink.config) == (healthy.history, healthy.config)
    assert sink.media["note"] == healthy.media["note"]
    assert all((image.pixels == step).all() for step, image in sink.media["sample"])
    assert all(histogram.counts.sum() == step + 2 for step, histogram in sink.media["weights"])
    assert os.listdir() == []


def test_a_sink_that_is_only_slow_is_named_once():
    logger = AsyncLogger(sink := hung(), backlog_bytes=5_000, spill_dir="my spill")
    with pytest.warns(AsyncLogWarning, match="Faulty is 5,000 bytes behind.*my spill") as caught:
        log_in_batches(logger, range(50))
        sink.recover()
        assert logger.close()
    assert len(caught) == 1


def test_the_directory_is_where_it_was_when_the_logger_was_made():
    logger = AsyncLogger(sink := hung(), backlog_bytes=5_000)
    os.mkdir("elsewhere")
    with contextlib.chdir("elsewhere"):
        log_in_batches(logger, range(20))
    assert spilled_files() and os.listdir("elsewhere") == []
    sink.recover()
    assert logger.close()


def fill_the_disk(monkeypatch):
    def append(path, data):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(files, "append", append)


@pytest.mark.parametrize("cause", ["spill_bytes is 3,000", "No space left", "Not a directory"])
def test_without_room_on_disk_the_oldest_are_dropped_and_counted(cause, monkeypatch):
    if cause == "No space left":
        fill_the_disk(monkeypatch)
    if cause == "Not a directory":
        Path("asynclog-spill").touch()
    logger = AsyncLogger(sink := Faulty(OSError()), backlog_bytes=10_000, spill_bytes=3_000)
    with pytest.warns(AsyncLogWarning) as caught:
        log_in_batches(logger, range(200))
        assert sum(path.stat().st_size for path in spilled_files()) <= 3_000
        eventually(lambda: in_memory(logger) <= 10_000)
        sink.recover()
        assert not logger.close()
    stats, curve = logger.stats()["Faulty"], sink.history["loss"]
    assert stats["written"] + stats["dropped"] == 200 and stats["written"] == len(curve) < 100
    assert curve == sorted(curve) and curve[-5:] == identity(200)[-5:]
    assert sum(cause in str(w.message) and "dropped" in str(w.message) for w in caught) == 1


def test_the_disk_is_used_again_once_it_has_room(monkeypatch):
    monkeypatch.setattr(disk, "_REST_S", 0)
    logger = AsyncLogger(sink := Faulty(OSError()), backlog_bytes=10_000)
    with monkeypatch.context() as patch:
        fill_the_disk(patch)
        log_in_batches(logger, range(50))
    log_in_batches(logger, range(50, 100))
    sink.recover()
    assert not logger.close()
    assert sink.history["loss"][-50:] == identity(100)[50:]


@pytest.mark.parametrize("spill_bytes", [0, 40_000])
def test_media_is_given_up_first(spill_bytes):
    backlog_bytes = 30_000 if spill_bytes else 150_000
    logger = AsyncLogger(sink := hung(), backlog_bytes=backlog_bytes, spill_bytes=spill_bytes)
    logger.config({"lr": 0.1})
    for step in range(100):
        logger.image("sample", torch.rand(3, 32, 32), step)
        log_in_batches(logger, [step])
    sink.recover()
    assert not logger.close()
    assert sink.history["loss"] == identity(100) and sink.config == {"lr": 0.1}
    assert len(sink.media["sample"]) == 100 - logger.stats()["Faulty"]["dropped"] < 50


def test_a_directory_that_is_removed_costs_only_what_was_in_it():
    logger = AsyncLogger(sink := hung(), backlog_bytes=10_000)
    log_in_batches(logger, range(50))
    logger.flush(0.1)
    lost = {step for path in spilled_files() for step, _ in read_jsonl(path)["loss"]}
    shutil.rmtree("asynclog-spill")
    log_in_batches(logger, range(50, 100))
    sink.recover()
    with pytest.warns(AsyncLogWarning, match=f"lacks {len(lost)} values"):
        assert not logger.close()
    assert sink.history["loss"] == [point for point in identity(100) if point[0] not in lost]


def test_a_disk_that_hangs_holds_up_neither_the_loop_nor_the_saving(monkeypatch, memory, tmp_path):
    monkeypatch.setattr(disk, "_PATIENCE_S", 0.3)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    mounted, append = threading.Event(), files.append
    monkeypatch.setattr(
        files, "append", lambda path, data: ("nfs" in path and mounted.wait()) or append(path, data)
    )
    logger = AsyncLogger(sink := hung(), memory, backlog_bytes=10_000, spill_dir="nfs")
    with pytest.warns(AsyncLogWarning) as caught:
        log_in_batches(logger, range(50))
        assert not logger.close(0.2)
    mounted.set()
    sink.recover()
    assert memory.history["loss"][-1] == (49, 49)
    saved = read_jsonl(replay_command(caught)[2])["loss"]
    assert len(saved) == logger.stats()["Faulty"]["saved"] and saved[-1] == (49, 49)


def test_sigterm_sets_time_aside_for_copying_what_was_spilled(monkeypatch):
    def countdown(seconds, *progress):
        allowed.append(seconds)
        return lambda: 0

    logger, allowed = AsyncLogger(sink := hung(), backlog_bytes=10_000), []
    log_in_batches(logger, range(50))
    eventually(lambda: logger.stats()["Faulty"]["pending"] >= 49)
    with monkeypatch.context() as patch:
        patch.setattr(Ending, "is_terminating", True)
        patch.setattr(sigterm, "received_at", time.monotonic)
        patch.setattr(barriers, "_SAVED_BYTES_PER_S", 2_000)
        patch.setattr(barriers, "countdown", countdown)
        logger.flush()
    assert allowed[0] == limits.SIGTERM_LEAST_S
    sink.recover()
    assert logger.close() and logger._pipeline._outboxes[0].backlog.spilled_bytes == 0


def test_strict_waits_only_once_the_disk_is_full():
    logger = AsyncLogger(sink := hung(), strict=True, backlog_bytes=5_000, spill_bytes=5_000)
    training = threading.Thread(target=log_in_batches, args=(logger, range(200)))
    training.start()
    eventually(lambda: logger._pipeline._outboxes[0].backlog.disk_error)
    training.join(0.3)
    assert training.is_alive() and logger.stats()["Faulty"]["pending"] > 30
    sink.recover()
    training.join()
    assert logger.close() and sink.history["loss"] == identity(200)


def test_an_outage_that_comes_and_goes_while_the_disk_is_in_use():
    sink, random = Faulty(), np.random.default_rng(0)
    logger = AsyncLogger(sink, backlog_bytes=4_000)
    for step in range(600):
        if random.random() < 0.1:
            sink.gate.clear() if sink.gate.is_set() else sink.gate.set()
        log_in_batches(logger, [step])
    sink.recover()
    assert logger.close()
    assert sink.arrived == [("loss", step) for step in range(600)]


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"spill_bytes": -1}, ValueError),
        ({"spill_bytes": 1e9}, TypeError),
        ({"spill_dir": 3}, TypeError),
    ],
)
def test_bad_options_are_named_before_anything_is_opened(options, error):
    with pytest.raises(error, match=next(iter(options))):
        AsyncLogger("run", **options)
    assert os.listdir() == []


def test_a_write_that_lands_late_spoils_nothing(monkeypatch):
    monkeypatch.setattr(disk, "_PATIENCE_S", 0.2)
    monkeypatch.setattr(disk, "_REST_S", 0)
    mounted, append = threading.Event(), files.append
    monkeypatch.setattr(files, "append", lambda *call: mounted.wait() and append(*call))
    logger = AsyncLogger(sink := hung(), strict=True, backlog_bytes=5_000)
    training = threading.Thread(target=log_in_batches, args=(logger, range(50)))
    training.start()
    eventually(lambda: logger._pipeline._outboxes[0].backlog.disk_error)
    monkeypatch.setattr(disk, "_PATIENCE_S", 60)
    mounted.set()
    training.join()
    sink.recover()
    assert logger.close() and sink.history["loss"] == identity(50) and os.listdir() == []
