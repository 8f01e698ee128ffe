"""Sinks that are slow, hang, fail or fall behind."""

import io
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from asynclog import AsyncLogError, AsyncLogger, AsyncLogWarning, limits
from asynclog.aggregation import summaries
from asynclog.engine import barriers
from asynclog.sinks import Memory, Rejected
from support.faults import Faulty, identity, log_in_batches
from support.waiting import eventually


def test_a_hung_sink_holds_up_neither_training_nor_the_others(memory):
    hung = Faulty()
    hung.gate.clear()
    with AsyncLogger(hung, memory) as logger:
        for step in range(100):
            logger.log(step, step)
        with pytest.warns(AsyncLogWarning, match="Faulty has 100 values unwritten"):
            assert not logger.flush(timeout=0.5)
        eventually(lambda: logger.stats()["Memory"]["written"] == 100)
        assert logger.stats()["Faulty"] == {
            "written": 0,
            "pending": 100,
            "dropped": 0,
            "saved": 0,
            "incomplete": 0,
            "last_error": None,
        }
        hung.gate.set()
    assert hung.history == memory.history == {"loss": identity(100)}


def test_the_default_deadline_counts_from_the_last_progress(monkeypatch):
    monkeypatch.setattr(barriers, "STALL_S", 1.5)
    seen = []
    with AsyncLogger(lambda step, _: time.sleep(0.2) or seen.append(step)) as logger:
        for step in range(12):
            logger.log(step, step)
        assert logger.flush()
    assert seen == list(range(12))


def test_closing_gives_up_on_a_hung_sink_even_while_others_move(monkeypatch):
    monkeypatch.setattr(barriers, "STALL_S", 0.3)
    hung = Faulty()
    hung.gate.clear()
    logger = AsyncLogger(hung, Memory())
    logger.log(1, 0)
    with pytest.warns(AsyncLogWarning, match=r"close\(\) reached its deadline: Faulty has 1 "):
        assert not logger.close()
    assert not logger.close()
    hung.gate.set()


def test_a_failing_sink_warns_once_and_recovers_with_nothing_lost():
    failing = Faulty(ConnectionError("down"))
    with pytest.warns(AsyncLogWarning) as caught, AsyncLogger(failing) as logger:
        log_in_batches(logger, range(10))
        eventually(lambda: failing.tries > 3)
        assert logger.stats()["Faulty"]["last_error"] is failing.error
        failing.error = None
    assert len(caught) == 1 and "ConnectionError: down" in str(caught[0].message)
    assert failing.history["loss"] == identity(10)


def test_a_retry_resumes_at_the_row_that_failed():
    seen, failures = [], [5, 5, 2]

    def sink(step, values):
        if failures and step == failures[-1]:
            raise OSError(failures.pop())
        seen.append(step)

    with pytest.warns(AsyncLogWarning), AsyncLogger(sink) as logger:
        for step in range(8):
            logger.log(step, step)
    assert seen == list(range(8))


@pytest.mark.parametrize("error", [KeyError("loss"), Rejected("no")])
def test_a_row_that_can_never_be_written_does_not_block_the_rest(error):
    seen = []

    def sink(step, values):
        if step == 2:
            raise error
        seen.append(step)

    logger = AsyncLogger(sink)
    for step in range(5):
        logger.log(step, step)
    with pytest.warns(AsyncLogWarning) as caught:
        assert not logger.close()
    assert seen == [0, 1, 3, 4]
    assert "Callback lacks 1 values" in str(caught[-1].message)


def test_with_no_disk_a_full_backlog_drops_the_oldest_and_counts_them():
    down = Faulty(OSError())
    logger = AsyncLogger(down, backlog_bytes=10_000, spill_bytes=0)
    with pytest.warns(AsyncLogWarning) as caught:
        log_in_batches(logger, range(100))
        assert logger.stats()["Faulty"]["pending"] < 12
        down.error = None
        assert not logger.close()
    stats = logger.stats()["Faulty"]
    assert stats["written"] + stats["dropped"] == 100
    assert down.history["loss"][-5:] == identity(100)[-5:]
    assert sum("being dropped" in str(each.message) for each in caught) == 1


def test_the_default_backlog_covers_an_hour():
    hung = Faulty()
    hung.gate.clear()
    with AsyncLogger(hung) as logger:
        for step in range(70):  # one wake-up's worth, at 100 steps a second
            logger.log({str(index): 1.0 for index in range(32)}, step)
        with pytest.warns(AsyncLogWarning):
            logger.flush(timeout=0.2)
        one_tick = logger._pipeline._outboxes[0].backlog.nbytes
        hung.gate.set()
    assert 70 * 32 * 8 < one_tick < limits.DEFAULT_BACKLOG_BYTES * limits.TICK_S / 3600


def test_strict_raises_a_failure_at_the_next_call_and_still_retries():
    failing = Faulty(OSError("down"))
    with AsyncLogger(failing, strict=True) as logger:
        log_in_batches(logger, range(2))
        eventually(lambda: failing.tries > 1)
        with pytest.raises(AsyncLogError, match="Faulty failed") as caught:
            logger.log(2, 2)
        assert caught.value.__cause__ is failing.error
        with pytest.raises(AsyncLogError, match="deadline"):
            logger.flush(timeout=0.1)
        failing.error = None
    assert failing.history["loss"] == identity(3)


def test_strict_waits_instead_of_dropping():
    hung = Faulty()
    hung.gate.clear()
    with AsyncLogger(hung, strict=True, backlog_bytes=5_000, spill_bytes=0) as logger:
        with ThreadPoolExecutor() as pool:
            training = pool.submit(log_in_batches, logger, range(100))
            eventually(lambda: logger._pipeline._outboxes[0].backlog.full)
            with pytest.raises(TimeoutError):
                training.result(timeout=0.5)
            assert logger.stats()["Faulty"]["pending"] < 20
            hung.gate.set()
        training.result()
    assert hung.history["loss"] == identity(100)


def test_strict_leaves_the_users_exception_alone():
    logger = AsyncLogger(Faulty(Rejected("no")), strict=True)
    with pytest.warns(AsyncLogWarning), pytest.raises(ZeroDivisionError), logger:
        logger.log(1, 0)
        raise ZeroDivisionError


def test_a_failing_worker_tells_the_user_and_goes_on(memory, monkeypatch):
    logger = AsyncLogger(memory)
    with monkeypatch.context() as patch, pytest.warns(AsyncLogWarning, match="ZeroDivisionError"):
        patch.setattr(summaries.Summaries, "add", lambda *_: 1 / 0)
        logger.log(0, 0)
        assert not logger.flush()
    logger.log(1, 1)
    assert not logger.close()
    assert memory.history["loss"] == [(1, 1)]


def test_a_summary_that_a_failure_spoiled_is_not_given(monkeypatch):
    logger = AsyncLogger(None, strict=True)
    with logger.epoch(0) as epoch:
        with monkeypatch.context() as patch, pytest.raises(AsyncLogError, match="worker failed"):
            patch.setattr(summaries.Summaries, "add", lambda *_: 1 / 0)
            logger.log(0, 0)
            logger.flush()
        logger.log(1, 1)
    with pytest.raises(AsyncLogError, match="worker failed"):
        epoch["loss"]
    assert not logger.close()


def test_the_life_of_a_sink():
    calls = []

    class Recording:
        def __getattr__(self, method):
            if method not in ("open", "write_media", "flush", "close"):
                raise AttributeError(method)
            return lambda *_: calls.append((method, threading.current_thread().name))

        def write(self, batch):
            calls.append(("write", threading.current_thread().name))

    with AsyncLogger(Recording()) as logger:
        logger.log(1, 0)
        logger.text("note", "hello", 1)
    on_its_thread = [(m, "asynclog-Recording") for m in ("write", "write_media", "flush", "close")]
    assert calls == [("open", threading.current_thread().name), *on_its_thread]


def test_a_sink_that_cannot_open_closes_the_earlier_ones(tmp_path):
    closed = []

    class Closing(Memory):
        def close(self):
            closed.append(True)

    (tmp_path / "file").touch()
    with pytest.raises(OSError):
        AsyncLogger(Closing(), tmp_path / "file" / "run")
    assert closed == [True]


def test_a_sink_cannot_wait_for_itself():
    errors = []

    def sink(step, values):
        with pytest.raises(AsyncLogError, match="wait for itself") as caught:
            logger.flush()
        errors.append(caught.value)

    with AsyncLogger(sink) as logger:
        logger.log(1, 0)
    assert len(errors) == 1


@pytest.mark.parametrize("target", [42, Memory, io.StringIO()], ids=["int", "class", "file"])
def test_what_is_no_target(target):
    with pytest.raises(TypeError, match=r"a target is|an instance"):
        AsyncLogger(target)


def test_strict_lets_an_exception_out_of_an_epoch_while_a_sink_is_full():
    hung = Faulty()
    hung.gate.clear()
    with AsyncLogger(hung, strict=True, backlog_bytes=1, spill_bytes=0) as logger:
        with pytest.raises(KeyError), logger.epoch(0):
            logger.log(1, 0)
            eventually(lambda: hung.tries)
            raise KeyError
        hung.gate.set()


def test_a_sink_that_fails_after_its_last_row_keeps_its_thread():
    class Ungrateful(Memory):
        def write(self, batch):
            super().write(batch)
            yield len(list(batch.rows()))
            raise Rejected("no thanks")

    with (
        pytest.warns(AsyncLogWarning, match="no thanks"),
        AsyncLogger(sink := Ungrateful()) as logger,
    ):
        for step in range(3):
            logger.log(step, step)
            assert logger.flush()
    assert sink.history["loss"] == identity(3)
