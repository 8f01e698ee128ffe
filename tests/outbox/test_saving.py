"""What a sink still lacks at the end is saved."""

import errno
import io
import os
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from PIL import Image

from asynclog import AsyncLogError, AsyncLogger, AsyncLogWarning, SummaryWriter, read_jsonl
from asynclog.engine import barriers
from asynclog.errors import Gone
from asynclog.integrations.relay import Relay
from asynclog.replaying import replay
from asynclog.sinks import Memory, Rejected, files
from asynclog.sinks.base import BuiltInSink
from asynclog.sinks.guard import guarded
from support.faults import (
    Faulty,
    Tee,
    hung,
    identity,
    log_in_batches,
    replay_command,
    rows_in,
    spilled_files,
)
from support.tensorboard import accumulate
from support.waiting import eventually


def counts(logger):
    [stats] = logger.stats().values()
    return {key: stats[key] for key in ("written", "pending", "dropped", "saved") if stats[key]}


@pytest.mark.parametrize("backlog_bytes", [10**6, 5_000], ids=["in memory", "spilled"])
@pytest.mark.parametrize("sink", [hung, lambda: Faulty(OSError())], ids=["hung", "down"])
def test_at_the_deadline(sink, backlog_bytes):
    logger = AsyncLogger(sink := sink(), backlog_bytes=backlog_bytes, spill_dir="it's $HOME")
    with pytest.warns(AsyncLogWarning) as caught:
        logger.config({"lr": 0.1})
        log_in_batches(logger, range(50))
        logger.text("note", "last\nwords")
        logger.image("sample", torch.rand(3, 4, 4))
        assert not logger.close(0.2)
    sink.recover()
    _, _, path, target = replay_command(caught)
    assert spilled_files("it's $HOME") == [Path(path).relative_to(Path.cwd())]
    assert target == "TARGET" and "53 values are saved" in str(caught[-1].message)
    assert read_jsonl(path) == {"loss": identity(50)}
    extras = {key: value for row in rows_in(path) for key, value in row.items()}
    assert (extras["config"], extras["text"]) == ({"lr": 0.1}, {"note": "last\nwords"})
    assert extras["image"]["sample"]["shape"] == [4, 4, 3]
    assert counts(logger) == {"saved": 53} and not logger.close()


def test_only_the_rows_that_are_missing_are_saved():
    def sink(step, values):
        if step >= 3:
            raise ConnectionError

    logger = AsyncLogger(sink)
    with pytest.warns(AsyncLogWarning) as caught:
        for step in range(10):
            logger.log(step, step)
        logger.flush(0)
        eventually(lambda: logger.stats()["Callback"]["last_error"])
        logger.close(0.1)
    assert read_jsonl(replay_command(caught)[2]) == {"loss": identity(10)[3:]}
    assert counts(logger) == {"written": 3, "saved": 7}


def test_the_deadline_of_a_flush_saves_nothing():
    with AsyncLogger(sink := hung()) as logger:
        logger.log(1, 0)
        with pytest.warns(AsyncLogWarning, match="unwritten$"):
            assert not logger.flush(0.1)
        sink.recover()
    assert os.listdir() == [] and counts(logger) == {"written": 1}


def test_a_close_with_no_time_is_true_if_all_arrives_even_so(monkeypatch):
    monkeypatch.setattr(barriers, "_GRACE_S", 60)
    logger = AsyncLogger(sink := Memory())
    logger.log(1, 0)
    assert logger.close(0) and sink.history == {"loss": [(0, 1)]}


@pytest.mark.filterwarnings("ignore::asynclog.AsyncLogWarning")
def test_threads_that_close_and_flush_at_once_save_it_once_and_say_so(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    Path("asynclog-spill").touch()
    logger = AsyncLogger(Faulty(OSError()))
    for step in range(20_000):
        logger.log(step, step)
    with ThreadPoolExecutor(3) as pool:
        calls = pool.submit(logger.flush), *(pool.submit(logger.close, 0.2) for _ in range(2))
    assert not any(call.result() for call in calls)
    [path] = tmp_path.glob("*.jsonl")
    assert [row["step"] for row in rows_in(path)] == list(range(20_000))


def test_strict_has_the_command_in_its_error():
    logger = AsyncLogger(sink := hung(), strict=True)
    logger.log(1, 0)
    with pytest.raises(AsyncLogError) as caught:
        logger.close(0.1)
    sink.recover()
    assert read_jsonl(replay_command(str(caught.value))[2]) == {"loss": [(0, 1)]}


@pytest.mark.parametrize("everywhere", [False, True])
def test_a_full_disk(everywhere, monkeypatch, tmp_path):
    def append(path, data, append=files.append):
        if everywhere or "asynclog-spill" in path:
            raise OSError(errno.ENOSPC, "No space left on device")
        append(path, data)

    monkeypatch.setattr(files, "append", append)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    logger = AsyncLogger(Faulty(OSError()))
    with pytest.warns(AsyncLogWarning) as caught:
        log_in_batches(logger, range(5))
        assert not logger.close(0.1)
    if everywhere:
        assert counts(logger) == {"dropped": 5}
        assert "Not all could be saved: [Errno 28]" in str(caught[-1].message)
        assert os.listdir() == []
    else:
        path = replay_command(caught)[2]
        assert read_jsonl(path) == {"loss": identity(5)} and counts(logger) == {"saved": 5}
        assert stat.S_IMODE(os.stat(path).st_mode) == 0o600


def test_nobody_waits_for_a_destination_that_is_gone(monkeypatch):
    monkeypatch.setattr(barriers, "STALL_S", 1_000)

    class Dying(BuiltInSink):
        def __init__(self):
            self.batches, self.is_closed = [], False

        def write(self, batch):
            if batch.steps[0] >= 4:
                raise Gone("it has died")
            self.batches.append(batch)

        def _unconfirmed(self):
            return self.batches[2:]

        def close(self):
            self.is_closed = True

    logger = AsyncLogger(sink := Dying())
    with pytest.warns(AsyncLogWarning) as caught:
        for step in range(8):
            logger.log(step, step)
            assert logger.flush() == (step < 4)
        assert not logger.close()
    assert read_jsonl(replay_command(caught)[2]) == {"loss": identity(8)[2:]}
    assert counts(logger) == {"written": 2, "saved": 6} and sink.is_closed


def test_what_a_sink_refuses_is_kept_in_a_file():
    def sink(step, values):
        if step % 2:
            raise Rejected("odd")

    logger = AsyncLogger(sink)
    with pytest.warns(AsyncLogWarning) as caught:
        for step in range(6):
            logger.log(step, step)
        assert not logger.close()
    [path] = spilled_files()
    assert read_jsonl(path) == {"loss": identity(6)[1::2]} and str(path) in str(caught[-1].message)


def test_behind_a_wrapper_no_sink_is_left_without_rows():
    @guarded
    class Rows(BuiltInSink):
        def write(self, batch):
            for row in batch.rows():
                if row.step == 2:
                    raise OSError
                yield 1

    logger = AsyncLogger(Tee(Rows(), Memory()))
    with pytest.warns(AsyncLogWarning) as caught:
        for step in range(5):
            logger.log(step, step)
        logger.close(0.2)
    assert read_jsonl(replay_command(caught)[2]) == {"loss": identity(5)}


def test_the_drop_in(monkeypatch):
    def append(path, data):
        if "tfevents" in path:
            raise OSError(errno.EIO, "Input/output error")
        working(path, data)

    working = files.append
    monkeypatch.setattr(files, "append", append)
    monkeypatch.setattr(barriers, "STALL_S", 0.3)
    with pytest.warns(AsyncLogWarning) as caught, SummaryWriter("run") as writer:
        for step in range(5):
            writer.add_scalar("loss", torch.tensor(step), step)
        writer.add_scalar("lr", 0.5, 1, new_style=True)
        writer.add_scalars("top", {"1": 0.25}, 2)
        writer.add_text("note", "hello", 3)
        add_media(writer)
        writer.add_scalar("loss", 1.0, -1)  # no replay takes this step, and it must stop no other
    _, _, path, target = replay_command(caught)
    assert read_jsonl(path) == {"loss": identity(5), "lr": [(1, 0.5)], "top_1/top": [(2, 0.25)]}
    assert [row["text"] for row in rows_in(path) if "text" in row] == [{"note": "hello"}]
    assert target == os.path.abspath("run")

    monkeypatch.setattr(files, "append", working)
    replay(path, target + "-again", progress=False)
    with torch.utils.tensorboard.SummaryWriter(target + "-stock") as stock:
        add_media(stock)
    assert media_in(target + "-again") == media_in(target + "-stock")


def add_media(writer):
    writer.add_histogram("weights", torch.arange(-5.0, 20), 4)
    for channels in (1, 2, 3, 4):
        pixels = torch.arange(6 * channels, dtype=torch.uint8).reshape(channels, 2, 3)
        writer.add_image("sample", pixels, channels)


def media_in(directory):
    events = accumulate(directory)
    histograms = [(each.step, each.histogram_value) for each in events.Histograms("weights")]
    images = [
        (each.step, Image.open(io.BytesIO(each.encoded_image_string)).convert("RGBA").tobytes())
        for each in events.Images("sample")
    ]
    return histograms, images


def test_calls_that_a_framework_made_for_its_tracker(monkeypatch):
    class Tracker:
        def log(self, values, step=None):
            if values:
                raise ConnectionError

    monkeypatch.setattr(barriers, "STALL_S", 0.3)
    relay = Relay(tracker := Tracker(), later="log")
    with pytest.warns(AsyncLogWarning) as caught:
        tracker.log({}, 3)
        eventually(lambda: relay._sink.last_done)
        tracker.log({"lr": 0.5})
        tracker.log({"loss": torch.tensor(0.5), "top": {"1": 3}, "phase": "warm-up"}, 7)
        tracker.log({"loss": 0.25}, step=9.0)
        tracker.log({"loss": torch.tensor(0.125)})
        relay.close()
    path = replay_command(caught)[2]
    losses = [(7, 0.5), (9, 0.25), (10, 0.125)]
    assert read_jsonl(path) == {"lr": [(4, 0.5)], "loss": losses, "top/1": [(7, 3)]}
    assert [row["text"] for row in rows_in(path) if "text" in row] == [{"phase": "warm-up"}]
