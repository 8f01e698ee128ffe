"""Ctrl-C, or a signal whose handler flushes, at each point in turn.

`log` and `close` are safe at any point. The other calls must cause no hang and no wrong value.
"""

import operator
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pytest
import torch

from asynclog import AsyncLogError, AsyncLogger, read_jsonl
from asynclog.capture import queue
from asynclog.engine import barriers
from asynclog.runtime.diagnostics import Diagnostics
from asynclog.sinks import Memory
from asynclog.sinks.binding import current_binding
from support.faults import Faulty, identity, rows_in, spilled_files
from support.interrupts import each_point
from support.waiting import DEADLINE_S


def log(logger):
    logger.log({"a": torch.tensor(1), "b": 2}, 5)


def log_without_step(logger):
    logger.log({"a": torch.tensor(1), "b": 2})


def epoch(logger):
    with logger.epoch(0, "inner") as inner:
        log(logger)
        inner.add(3, name="c")
    assert inner.summary() == {"a": 1, "b": 2, "c": 3}


def timer(logger):
    with logger.timer("block"):
        log(logger)


def track(logger):
    with logger.epoch(0, "inner") as inner:
        for _ in inner.track(range(1), quiet=True):
            log(logger)


def text(logger):
    logger.text("note", "hello")


def set_step(logger):
    logger.step = 5


def count(logger):
    logger.count("n", 2)
    logger.total("n")


ACTIONS = [log, log_without_step, epoch, timer, track, text, set_step, count]
ACTIONS += [AsyncLogger.flush, AsyncLogger.stats]


@pytest.fixture(scope="module")
def elsewhere():
    """Runs a function on another thread, which a lock that this one has leaked would stop."""
    pool = ThreadPoolExecutor(1)
    yield lambda *call: pool.submit(*call).result(DEADLINE_S / 6)
    pool.shutdown(wait=False)


@contextmanager
def naming(point):
    try:
        yield
        assert current_binding() is None  # or this thread passes for a sink's, which never waits
    except BaseException as error:
        error.add_note(f"after an interrupt at {point.where}")
        raise


def check_usable(logger, memory, elsewhere):
    assert torch.is_grad_enabled()
    with logger.epoch(1, "later") as later:
        elsewhere(logger.log, {"a": torch.tensor(10), "b": 20}, 6)
        logger.log({"a": torch.tensor(30), "b": 40}, 7)
    assert later.summary() == {"a": 20, "b": 30}
    assert elsewhere(logger.flush) and logger.close()
    a, b = memory.history["a"], memory.history["b"]
    assert memory.history["loss"] == identity(3)
    assert (a[-2:], b[-2:]) == ([(6, 10), (7, 30)], [(6, 20), (7, 40)])
    assert [(step, 1) for step, _ in b[:-2]] == a[:-2]  # a call is there wholly, or not at all
    assert all(value == 2 for _, value in b[:-2])


def started(sink, is_warm=False, **options):
    logger = AsyncLogger(sink, **options)
    for step in range(3):
        logger.log(step, step)
    if is_warm:
        logger.log({"a": torch.tensor(1), "b": 2}, 3)
    return logger


@pytest.mark.parametrize("is_warm", [False, True], ids=["first call", "known call"])
@pytest.mark.parametrize("action", ACTIONS)
def test_ctrl_c(action, is_warm, elsewhere):
    for point in each_point():
        logger = started(memory := Memory(), is_warm)
        with naming(point):
            point.run(lambda: action(logger))  # noqa: B023
            check_usable(logger, memory, elsewhere)


def test_ctrl_c_in_a_call_with_values_on_a_device(device, elsewhere):
    values = {"a": torch.tensor(1, device=device), "b": 2}
    for point in each_point():
        logger = started(memory := Memory(), is_warm=True)
        with naming(point):
            point.run(lambda: [logger.log(values, step) for step in (4, 5)])  # noqa: B023
            check_usable(logger, memory, elsewhere)


def test_ctrl_c_in_an_epochs_block_closes_it_and_leaves_the_outer_one_whole():
    for point in each_point():
        with naming(point), AsyncLogger(memory := Memory()) as logger:
            with logger.epoch(0) as outer:
                with suppress(KeyboardInterrupt), logger.epoch(0, "inner") as inner:
                    point.run(lambda: [log(logger) for _ in inner.track([0], quiet=True)])
                    raise KeyboardInterrupt
                logger.log(7, 6, name="after")
            assert outer["after"] == 7 and logger.flush()
            assert not any(name.startswith("inner/") for name in memory.history)


def test_ctrl_c_loses_no_deferred_error():
    for point in each_point():
        diagnostics, raised = Diagnostics(strict=True), []
        diagnostics.fail_once("first", "first")
        diagnostics.fail_once("second", "second")
        with naming(point):
            for run in point.run, operator.call, operator.call:
                try:
                    run(diagnostics.run_deferred)
                except AsyncLogError as error:
                    raised.append(str(error))
            assert raised == ["first", "second"]


def test_ctrl_c_in_close(elsewhere):
    class Closing(Memory):
        closes = 0

        def close(self):
            self.closes += 1

    for point in each_point():
        threads = set(threading.enumerate())
        logger = started(sink := Closing())
        with naming(point):
            point.run(logger.close)
            with suppress(AsyncLogError):  # unless it had not begun
                elsewhere(logger.log, 3, 3)
            assert elsewhere(logger.close) and logger.close()
            assert sink.history["loss"][:3] == identity(3) and sink.closes == 1
            for thread in set(threading.enumerate()) - threads:
                if thread.name.startswith("asynclog"):
                    thread.join(DEADLINE_S)
                    assert not thread.is_alive()


@pytest.mark.filterwarnings("ignore::asynclog.AsyncLogWarning")
def test_ctrl_c_in_a_close_that_has_values_to_save(monkeypatch):
    monkeypatch.setattr(barriers, "_GRACE_S", 0.001)
    for index, point in enumerate(each_point()):
        logger = started(Faulty(OSError()), spill_dir=str(index))
        with naming(point):
            point.run(lambda: logger.close(0))  # noqa: B023
            assert not logger.close(0)
            [path] = spilled_files(str(index))
            assert read_jsonl(path) == {"loss": identity(3)}
            assert len(rows_in(path)) == 3
            assert logger.stats()["Faulty"]["saved"] == 3


@pytest.mark.parametrize("action", [*ACTIONS, AsyncLogger.close])
def test_a_handler_that_flushes_never_waits_for_the_call_that_it_interrupted(action, monkeypatch):
    monkeypatch.setattr(barriers, "STALL_S", DEADLINE_S / 6)
    monkeypatch.setattr(queue, "_LOCK_PATIENCE_S", 0.01)

    def handler():
        assert logger.flush() and memory.history["loss"] == identity(3)

    for point in each_point(handler):
        logger = started(memory := Memory(), is_warm=True)
        with naming(point):
            point.run(lambda: action(logger))  # noqa: B023
            assert logger.close()
