"""Ctrl-C at each point in turn, in the calls that keep state of their own on the caller's side."""

import gc
import io
import sys
import threading
from weakref import WeakSet

import pytest
from tqdm import tqdm

from asynclog import AsyncLogger
from asynclog.runtime.diagnostics import Diagnostics
from asynclog.sinks import Memory
from support.interrupts import each_point

# Python prints an interrupt that comes in a finalizer, and goes on.
pytestmark = pytest.mark.filterwarnings(
    "ignore::asynclog.AsyncLogWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)


def at_each_point(check, stride=1):
    """`check` takes a new logger, its memory, and the point at which to interrupt."""
    for point in each_point(stride=stride):
        with AsyncLogger(memory := Memory()) as logger:
            check(logger, memory, point)


def test_a_call_is_whole_or_absent_and_leaves_no_trace_in_the_steps():
    def check(logger, memory, point):
        def log():
            logger.log({"loss": 2, "note": "text", "other": "text"})

        logger.log(1)
        with logger.timer("block"):
            pass
        point.run(log)
        logger.log(3)
        assert logger.flush()
        assert (memory.history["loss"], len(memory.media)) in [
            ([(0, 1), (1, 2), (2, 3)], 2),
            ([(0, 1), (1, 3)], 0),
        ]
        assert len(memory.history["time/block"]) == 1

    at_each_point(check)


@pytest.mark.slow
@pytest.mark.parametrize("users_first", [False, True])
def test_a_timer_is_still_renamed_for_the_users_name(users_first, monkeypatch):
    monkeypatch.setattr(Diagnostics, "warn", lambda *_: None)  # it has a point for each frame

    def check(logger, memory, point):
        def time():
            with logger.timer("block", 0):
                pass

        def log():
            logger.log(-1, 0, name="time/block")

        first, second = (log, time) if users_first else (time, log)
        first()
        logger.flush()
        point.run(second)
        logger.log(-1, 1, name="time/block")
        with logger.timer("block", 1):
            pass
        assert logger.flush()
        assert memory.history.keys() == {"time/block", "time/block_measured"}
        assert memory.history["time/block"][-1] == (1, -1)

    at_each_point(check)


@pytest.mark.slow
def test_an_epochs_summary_is_right_or_absent():
    def check(logger, memory, point):
        def evaluate():
            with logger.epoch(0, "val") as val:
                for _ in val.track([0], quiet=True):
                    with logger.timer("block"):
                        val.add({"a": 1, "b": 2})

        point.run(evaluate)
        with logger.epoch(0) as train:
            logger.log(1, 0)
            logger.log(3, 1)
        assert train.summary() == {"loss": 2} and logger.flush()
        summary = [memory.history.get(name) for name in ("val/a", "val/b")]
        assert summary in ([None, None], [[(0, 1)], [(0, 2)]])

    at_each_point(check)


@pytest.mark.slow
def test_a_progress_bar_keeps_no_lock(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    def check(logger, memory, point):
        monkeypatch.setattr(tqdm, "_instances", WeakSet())  # or each half-made bar adds points
        with logger.epoch(0) as epoch:
            point.run(lambda: list(epoch.track([0])))
        writer = threading.Thread(target=tqdm.write, args=["", sys.stderr], daemon=True)
        writer.start()
        writer.join(20)
        assert not writer.is_alive()

    monkeypatch.setattr(sys, "stderr", Terminal())
    monkeypatch.setattr(tqdm, "monitor_interval", 0)
    with AsyncLogger(None) as logger, logger.epoch(0) as epoch:
        list(epoch.track([0]))  # for the imports
    at_each_point(check, stride=3)
    gc.collect()
