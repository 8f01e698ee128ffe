"""The TensorBoard sink, read back with TensorBoard's own loaders and server."""

import io
import math
import threading
from pathlib import Path
from types import SimpleNamespace

import fsspec
import PIL.Image
import pytest
import tensorboardX
import torch
from torch.utils.tensorboard import SummaryWriter

from asynclog import AsyncLogger, AsyncLogWarning
from asynclog.sinks.tensorboard import given
from support.names import HARD_NAMES
from support.tensorboard import accumulate, scalars, serve
from support.waiting import eventually

BOTH_LOADERS = pytest.mark.parametrize("fast", [True, False], ids=["rust", "python"])


def log_range(target, steps, offset=0, **options):
    with AsyncLogger(target, **options) as logger:
        for step in steps:
            logger.log(step + offset, step)


def curve(steps, offset=0):
    return [(step, step + offset) for step in steps]


@pytest.mark.slow
@BOTH_LOADERS
def test_the_server_shows_names_steps_late_points_and_restarts(fast):
    log_range("run", range(151))
    with AsyncLogger("run", resume_step=100) as logger:
        for step in range(100, 120):
            logger.log(step + 1000, step)
        logger.log(0.5, 20, name="late")
        logger.log(dict.fromkeys(HARD_NAMES, 2), 2**40)
    with serve("run", fast) as server:
        expected = {name: [(2**40, 2)] for name in HARD_NAMES}
        loss = curve(range(100)) + curve(range(100, 120), 1000)
        assert server.shows({"loss": loss, "late": [(20, 0.5)], **expected})


def test_scalars_are_float32():
    with AsyncLogger("run", on_nonfinite="ignore") as logger:
        logger.log({"huge": 1e39, "third": 1 / 3, "nan": math.nan, "flag": True}, 2**63 - 1)
    read = {tag: points[0] for tag, points in scalars("run").items()}
    assert read["huge"] == (2**63 - 1, math.inf)
    assert read["third"][1] == torch.tensor(1 / 3).item()
    assert math.isnan(read["nan"][1]) and read["flag"][1] == 1


@pytest.mark.parametrize("rows", [["ab"], ["ab", "ba"], ["a", "ba", "b", "ab"], ["abc", "c"]])
def test_events_of_any_names_at_steps_of_any_length(rows):
    expected = {}
    with AsyncLogger("run") as logger:
        for bits in range(64):
            row = {name * 100: bits + ord(name) for name in rows[bits % len(rows)]}
            logger.log(row, 2**bits - 1)
            for name, value in row.items():
                expected.setdefault(name, []).append((2**bits - 1, value))
    assert scalars("run") == expected


def test_no_target_means_a_new_directory_under_runs():
    for _ in range(2):
        with AsyncLogger() as logger:
            logger.log(1, 0)
    assert [scalars(run) for run in Path("runs").iterdir()] == [{"loss": [(0, 1)]}] * 2


def test_none_is_no_target(tmp_path):
    log_range(None, range(3))
    assert not list(tmp_path.iterdir())


def test_a_second_run_overwrites_nothing_and_warns_once():
    log_range("run", range(3))
    with pytest.warns(AsyncLogWarning, match="already holds a run.*resume_step") as caught:
        log_range("run", range(3), 10)
    assert len(caught) == 1
    assert scalars("run")["loss"] == curve(range(3)) + curve(range(3), 10)


def test_a_remote_directory(tmp_path):
    remote = f"memory://{tmp_path.name}"
    with AsyncLogger(remote) as logger:
        for step in range(12_000):
            logger.log(step, step)
            if step % 3_000 == 0:
                logger.flush()
    fsspec.filesystem("memory").get(remote, "copy", recursive=True)
    assert len(list(Path("copy").iterdir())) > 1
    assert scalars("copy")["loss"] == curve(range(12_000))


def test_a_file_that_was_tampered_with_is_left_for_a_new_one():
    with AsyncLogger("run") as logger:
        logger.log(0, 0)
        logger.flush()
        (path,) = Path("run").iterdir()
        path.write_bytes(path.read_bytes() + b"torn")
        logger.log(1, 1)
    assert scalars("run")["loss"] == curve(range(2))


def test_changing_the_working_directory_does_not_move_the_run(tmp_path, monkeypatch):
    with AsyncLogger("run") as logger:
        monkeypatch.chdir(tmp_path.parent)
        logger.log(0, 0)
    assert scalars(tmp_path / "run") == {"loss": [(0, 0)]}


@pytest.mark.slow
@BOTH_LOADERS
@pytest.mark.parametrize("kind", [SummaryWriter, tensorboardX.SummaryWriter], ids=["torch", "X"])
def test_a_live_server_follows_a_given_writer_and_us(fast, kind):
    with kind("run", flush_secs=1) as writer, AsyncLogger(writer) as logger:
        with serve("run", fast) as server:
            for end in (200, 400):
                for step in range(end - 200, end):
                    writer.add_scalar("own", step, step)
                    logger.log(step, step)
                    if step % 20 == 19:
                        logger.flush()
                assert server.shows({"own": curve(range(end)), "loss": curve(range(end))})
        assert len(list(Path("run").iterdir())) == 1


@pytest.mark.parametrize("route", ["shared file", "public"])
def test_a_given_writer_is_flushed_and_stays_open(route, monkeypatch):
    if route == "public":
        monkeypatch.setattr(given, "_path_open_to_appends", lambda _: None)
    with SummaryWriter("run") as writer:
        assert route == "public" or given._path_open_to_appends(writer.file_writer)
        writer.add_scalar("own", 1, 0)
        log_range(writer, range(50))
        assert writer.file_writer is not None
        assert scalars("run") == {"own": [(0, 1)], "loss": curve(range(50))}


@pytest.mark.parametrize("kind", [SummaryWriter, tensorboardX.SummaryWriter], ids=["torch", "X"])
def test_the_user_closes_the_writer_first(kind):
    writer = kind("run")
    with AsyncLogger(writer) as logger:
        writer.add_scalar("own", 1, 0)
        for step in range(5):
            logger.log(step, step)
        writer.close()
    assert scalars("run") == {"own": [(0, 1)], "loss": curve(range(5))}
    assert writer.file_writer is None


def test_an_overriding_add_scalar_is_called_once_for_each_value():
    calls, failed = [], threading.Event()

    class Doubling(SummaryWriter):
        def add_scalar(self, tag, value, step, **options):
            if tag == "b" and not failed.is_set():
                failed.set()
                raise OSError("not now")
            calls.append(tag)
            super().add_scalar(tag, 2 * value, step, **options)

    with pytest.warns(AsyncLogWarning, match="not now"), Doubling("run") as writer:
        with AsyncLogger(writer) as logger:
            logger.log({"a": 1, "b": 2}, 7)
        assert scalars("run") == {"a": [(7, 2)], "b": [(7, 4)]}
    assert calls == ["a", "b"]


def test_the_config_is_renamed_for_a_name_of_the_users():
    with pytest.warns(AsyncLogWarning, match="as 'config/text_config'") as caught:
        with AsyncLogger("run") as logger:
            logger.log(1, 0, name="config/text")
            logger.flush()
            logger.config({"lr": 0.1})
            logger.config({"seed": 1})
        assert scalars("run") == {"config/text": [(0, 1)]}
    assert len(caught) == 1 and accumulate("run").Tags()["tensors"] == ["config/text_config"]


def test_a_name_that_the_config_already_has_warns():
    with pytest.warns(AsyncLogWarning, match="already holds the config"), AsyncLogger("run") as log:
        log.config({"lr": 0.1})
        log.text("config/text", "mine")
    assert len(accumulate("run").Tensors("config/text")) == 2


@pytest.mark.slow
@BOTH_LOADERS
def test_the_server_shows_media(fast):
    with AsyncLogger("run") as logger:
        logger.histogram("weights", torch.tensor([0.0, 1, 1, 4]), 3, bins=2)
        logger.image("sample", torch.ones(3, 2, 5), 3)
        logger.text("note", "a <eos> *b*\n\n# c", 3)
        logger.config({"lr": 0.1})
    with serve("run", fast) as server:
        eventually(lambda: len(server.get("data/plugin/text/tags").get(".", ())) == 2)

        def shown(path, tag):
            return server.get(f"data/plugin/{path}", run=".", tag=tag, sample=0)[0]

        assert shown("histograms/histograms", "weights")[1:] == [3, [[0, 2, 3], [2, 4, 1]]]
        assert shown("images/images", "sample")["step"] == 3
        assert "a &lt;eos&gt; *b*\n\n# c" in shown("text/text", "note")["text"]
        assert '"lr": 0.1' in shown("text/text", "config/text")["text"]
    encoded = accumulate("run").Images("sample")[0].encoded_image_string
    assert PIL.Image.open(io.BytesIO(encoded)).getcolors() == [(10, (255, 255, 255))]


def test_flush_does_not_rely_on_tensorboardxs_thread_which_its_own_flush_never_waits_for():
    class Doubling(tensorboardX.SummaryWriter):
        def add_scalar(self, tag, value, *args, **kwargs):
            super().add_scalar(tag, 2 * value, *args, **kwargs)

    with Doubling("run") as writer, AsyncLogger(writer) as logger:
        thread, may_write = writer.file_writer.event_writer._worker, threading.Event()
        events = thread._record_writer
        thread._record_writer = SimpleNamespace(
            write_event=lambda event: may_write.wait() and events.write_event(event),
            flush=events.flush,
        )
        try:
            logger.log(1, 0)
            assert logger.flush()
            assert scalars("run") == {"loss": [(0, 2)]}
        finally:
            may_write.set()
        writer.add_scalar("own", 2, 0)
    assert scalars("run") == {"loss": [(0, 2)], "own": [(0, 4)]}
