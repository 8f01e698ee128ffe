"""Telling an outage from a bad item: the first loses nothing, and the second holds up nothing."""

import errno
import itertools
import json
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from asynclog import AsyncLogger, AsyncLogWarning, outbox, read_jsonl, replay
from asynclog.engine import barriers
from asynclog.outbox import sender
from asynclog.sinks import Jsonl, binding, files
from asynclog.sinks.outages import Cause
from support.faults import Faulty, hung, identity, log_in_batches, replay_command, spilled_files
from support.waiting import DEADLINE_S, eventually

pytestmark = pytest.mark.filterwarnings("ignore::asynclog.AsyncLogWarning")


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(sender, "_FIRST_PAUSE_S", 0.001)
    monkeypatch.setattr(sender, "_LONGEST_PAUSE_S", 0.01)
    monkeypatch.setattr(sender, "_AWAITED_PAUSE_S", 0.01)


class HttpError(OSError):
    def __init__(self, status):
        self.response = SimpleNamespace(status_code=status)


def caused_by(cause, error):
    error.__cause__ = cause
    return error


def log_and_close(sink, count):
    logger = AsyncLogger(sink)
    for step in range(count):
        logger.log(step, step)
    return logger.close(), next(iter(logger.stats().values()))


@pytest.mark.parametrize("bad", [{3}, {0}, set(range(5, 60)), set(range(0, 98, 2))], ids=len)
@pytest.mark.parametrize(
    "error",
    [
        ValueError("cannot convert float NaN to integer"),
        AssertionError(),
        OSError(errno.ENAMETOOLONG, "File name too long"),
        FileNotFoundError(),
        RuntimeError(),
        HttpError(400),
        SystemExit(),
    ],
    ids=repr,
)
def test_bad_rows_never_hold_up_the_rest(error, bad):
    seen = []

    def sink(step, values):
        if step in bad:
            raise error.with_traceback(None)
        seen.append(step)

    complete, stats = log_and_close(sink, 100)
    assert seen == sorted(set(range(100)) - bad)
    assert (complete, stats["written"], stats["dropped"]) == (False, len(seen), len(bad))


def test_a_bad_batch_never_holds_up_the_rest():
    seen = []

    def write(batch):
        if 2 in batch.steps:
            raise RuntimeError
        seen.extend(batch.steps.tolist())

    logger = AsyncLogger(SimpleNamespace(write=write))
    log_in_batches(logger, range(6))
    assert not logger.close() and seen == [0, 1, 3, 4, 5]


@pytest.mark.parametrize(
    "errors",
    [
        [ConnectionError()] * 3 + [KeyError()],
        [KeyError(), KeyError(), KeyError(), TimeoutError()] * 5,
        [caused_by(ConnectionResetError(), ValueError())] * 30,
        [HttpError(503)] * 30,
        [json.JSONDecodeError("", "", 0)] * 7,
    ],
    ids=["then a bug", "among bugs", "as a cause", "http", "not json"],
)
def test_outages_use_up_no_tries(errors):
    seen, errors = [], list(errors)

    def sink(step, values):
        if errors:
            raise errors.pop(0)
        seen.append(step)

    assert log_and_close(sink, 5)[0] and seen == [0, 1, 2, 3, 4]


def test_an_outage_of_unknown_cause_leaves_a_few_rows_in_the_refused_file():
    seen, calls = [], itertools.count()

    def sink(step, values):
        if next(calls) < 20:
            raise RuntimeError("down")
        seen.append(step)

    complete, stats = log_and_close(sink, 50)
    assert (complete, stats["dropped"], seen) == (False, 2, list(range(2, 50)))
    [refused] = spilled_files()
    replay(refused, sink, progress=False)
    assert sorted(seen) == list(range(50))


def test_refusing_one_row_after_another_for_no_known_cause_is_no_progress(monkeypatch):
    monkeypatch.setattr(barriers, "STALL_S", 0.3)

    def sink(step, values):
        raise RuntimeError("down")

    complete, stats = log_and_close(sink, 1_000)
    assert not complete and stats["saved"] > 900
    points = [point for path in spilled_files() for point in read_jsonl(path)["loss"]]
    assert sorted(set(points)) == identity(1_000)


def test_only_bad_rows_in_quick_succession_are_tried_without_pauses(monkeypatch):
    def fail(times):
        return [retries.note_failure(RuntimeError(), Cause.UNKNOWN) for _ in range(times)][-1]

    monkeypatch.setattr(sender, "time", clock := SimpleNamespace(monotonic=lambda: 100))
    retries = sender.Retries()
    assert fail(8) and not fail(1) and retries.due_at() > 100  # it may be an outage
    assert fail(7)
    retries.note_success()
    assert not fail(1) and retries.due_at() == 100
    assert fail(7)
    retries.note_success()
    clock.monotonic = lambda: 200
    assert not fail(1) and retries.due_at() > 200


def test_a_restart_is_never_refused():
    class Locked(Faulty):
        errors = 0

        def restart(self, context):
            if self.errors:
                self.errors -= 1
                raise PermissionError
            super().restart(context)

    logger = AsyncLogger(sink := Locked())
    logger.log(0, 0)
    state = logger.state_dict()
    logger.log(1, 1)
    sink.errors = 20
    logger.load_state_dict(state)
    assert logger.close() and sink.history["loss"] == identity(1)


def test_a_built_in_sinks_unknown_error_is_an_outage(monkeypatch):
    errors, append = [PermissionError()] * 20, files.append

    def fail_at_first(path, data):
        if data and errors:
            raise errors.pop()
        append(path, data)

    monkeypatch.setattr(files, "append", fail_at_first)
    assert log_and_close(Jsonl("run.jsonl"), 5)[0]
    assert read_jsonl("run.jsonl") == {"loss": identity(5)}


@pytest.mark.parametrize("failing", ["error", "media_error"])
def test_media_and_scalars_fail_apart(failing):
    logger = AsyncLogger(sink := Faulty())
    setattr(sink, failing, ConnectionError())
    for step in range(10):
        logger.text("note", "hello", step)
        log_in_batches(logger, [step])
    logger.flush(0)
    eventually(lambda: len(sink.arrived) == 10)
    assert {name for name, _ in sink.arrived} == {"note" if failing == "error" else "loss"}
    sink.recover()
    assert logger.close()
    assert sink.history["loss"] == identity(10) and len(sink.media["note"]) == 10


def test_what_is_logged_after_a_flush_does_not_put_off_its_deadline(monkeypatch):
    monkeypatch.setattr(barriers, "STALL_S", 0.3)
    logger = AsyncLogger(sink := Faulty())
    sink.media_error = ConnectionError()
    logger.text("note", "hello", 0)
    with ThreadPoolExecutor() as pool:
        flushing, steps = pool.submit(logger.flush), itertools.count()
        eventually(lambda: log_in_batches(logger, [next(steps)]) or flushing.done())
    assert not flushing.result()
    monkeypatch.setattr(barriers, "STALL_S", DEADLINE_S)
    sink.recover()
    assert logger.close()


def test_a_config_does_not_wait_for_an_artifact_store():
    class NoStore(Faulty):
        def write_media(self, media):
            if media.name != "config":
                raise ConnectionError
            super().write_media(media)

    logger = AsyncLogger(sink := NoStore())
    logger.image("sample", torch.rand(3, 4, 4))
    logger.config({"lr": 0.1})
    eventually(lambda: sink.config)
    assert not logger.close(0) and logger.stats()["NoStore"]["saved"] == 1


def test_one_bad_name_does_not_hold_up_other_media():
    class Picky(Faulty):
        def write_media(self, media):
            if media.name == "bad":
                raise RuntimeError
            super().write_media(media)

    logger = AsyncLogger(sink := Picky())
    for step, name in enumerate(["bad", "good", "bad", "good"]):
        logger.text(name, "hello", step)
    assert not logger.close() and sink.arrived == [("good", 1), ("good", 3)]


def test_a_flush_that_fails_does_not_hold_up_later_values():
    class Unflushable(Faulty):
        def flush(self):
            raise OSError

    logger = AsyncLogger(sink := Unflushable())
    logger.flush(0)
    log_in_batches(logger, range(3))
    eventually(lambda: sink.history.get("loss") == identity(3))
    assert not logger.close(0)


def test_a_sink_that_hangs_gets_a_warning_while_the_loop_is_quiet(monkeypatch):
    monkeypatch.setattr(outbox, "HANG_S", 1.5)
    with AsyncLogger(sink := hung()) as logger:
        with pytest.warns(AsyncLogWarning, match="Faulty has not answered") as caught:
            logger.log(0, 0)
            logger.log(1, 1)
            eventually(lambda: caught.list)
        sink.recover()
    assert sink.history["loss"] == identity(2)


def test_a_last_upload_is_waited_for_unless_there_is_a_deadline(monkeypatch):
    class Uploading(Faulty):
        def close(self):
            with binding.uploading("run `sync`"):
                time.sleep(1.5)

    monkeypatch.setattr(barriers, "STALL_S", 0.5)
    assert AsyncLogger(Uploading()).close()
    with pytest.warns(AsyncLogWarning, match="Uploading is still uploading: run `sync`"):
        assert not AsyncLogger(Uploading()).close(0.5)


def test_a_sink_that_is_shaky_after_an_outage_loses_nothing():
    seen, calls = [], itertools.count()

    def sink(step, values):
        if (call := next(calls)) < 15 or call % 3:
            raise ConnectionError if call < 15 else RuntimeError
        seen.append(step)

    assert log_and_close(sink, 40)[0] and seen == list(range(40))


def test_nothing_overtakes_a_restart():
    logger = AsyncLogger(sink := Faulty())
    log_in_batches(logger, range(3))
    state = logger.state_dict()
    sink.media_error = ConnectionError()
    logger.text("note", "abandoned", 3)
    log_in_batches(logger, range(3, 9))
    logger.load_state_dict(state)
    for step in (3, 4):
        logger.log(-step, step)
    logger.flush(0)
    eventually(lambda: sink.history["loss"][3:] == [(3, -3), (4, -4)])
    sink.recover()
    assert logger.close() and sink.history["loss"] == [*identity(3), (3, -3), (4, -4)]


@pytest.mark.parametrize("backlog_bytes", [10**6, 3_000], ids=["in memory", "spilled"])
def test_a_restart_is_saved_with_the_backlog(backlog_bytes):
    logger = AsyncLogger(Faulty(ConnectionError()), backlog_bytes=backlog_bytes)
    log_in_batches(logger, range(3))
    state = logger.state_dict()
    log_in_batches(logger, range(3, 9))
    logger.load_state_dict(state)
    log_in_batches(logger, range(3, 5))
    with pytest.warns(AsyncLogWarning) as caught:
        assert not logger.close(0.2)
    assert read_jsonl(replay_command(caught)[2]) == {"loss": identity(5)}


def test_an_error_that_cannot_be_printed():
    class Mute(ConnectionError):
        __str__ = None

    logger = AsyncLogger(sink := Faulty(Mute()))
    log_in_batches(logger, range(3))
    eventually(lambda: sink.tries > 1)
    sink.recover()
    assert logger.close()
