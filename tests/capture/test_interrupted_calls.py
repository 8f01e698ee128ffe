"""Ctrl-C at each place in turn, in the calls that keep state of their own on the caller's side."""

import gc
import io
import sys
import threading
from itertools import count
from weakref import WeakSet

import pytest
from tqdm import tqdm

from asynclog import AsyncLogger
from asynclog.sinks import Memory

# Python prints an interrupt that comes in a finalizer, and goes on.
pytestmark = pytest.mark.filterwarnings(
    "ignore::asynclog.AsyncLogWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)


def is_interrupted(action, place, only_in=""):
    """Raises at the `place`th entry to a function, or return from a built-in one."""
    places = count()

    def profile(frame, event, _):
        file = frame.f_code.co_filename
        is_place = event in ("call", "c_return") and file != __file__ and only_in in file
        if is_place and next(places) == place:
            raise KeyboardInterrupt

    try:
        sys.setprofile(profile)
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


def each_place(check):
    """`check` takes a new logger, its memory and a place, and tells whether it was interrupted."""
    for place in count():
        with AsyncLogger(memory := Memory()) as logger:
            if not check(logger, memory, place):
                assert place > 5
                return


def test_a_call_is_whole_or_absent_and_leaves_no_trace_in_the_steps():
    def check(logger, memory, place):
        def log():
            logger.log({"loss": 2, "note": "text", "other": "text"})

        logger.log(1)
        with logger.timer("block"):
            pass
        interrupted = is_interrupted(log, place)
        logger.log(3)
        assert logger.flush()
        assert (memory.history["loss"], len(memory.media)) in [
            ([(0, 1), (1, 2), (2, 3)], 2),
            ([(0, 1), (1, 3)], 0),
        ]
        assert len(memory.history["time/block"]) == 1
        return interrupted

    each_place(check)


@pytest.mark.parametrize("users_first", [False, True])
def test_a_timer_still_makes_way_for_the_users_name(users_first):
    def check(logger, memory, place):
        def time():
            with logger.timer("block", 0):
                pass

        def log():
            logger.log(-1, 0, name="time/block")

        first, second = (log, time) if users_first else (time, log)
        first()
        logger.flush()
        interrupted = is_interrupted(second, place)
        logger.log(-1, 1, name="time/block")
        with logger.timer("block", 1):
            pass
        assert logger.flush()
        assert memory.history.keys() == {"time/block", "time/block_measured"}
        assert memory.history["time/block"][-1] == (1, -1)
        return interrupted

    each_place(check)


def test_no_epoch_stays_open():
    def check(logger, memory, place):
        kept = []

        def evaluate():
            kept.append(logger.epoch(0, "val"))
            with kept[0] as val:
                for _ in val.track([0], quiet=True):
                    with logger.timer("block"):
                        val.add({"a": 1, "b": 2})

        with logger.epoch(0) as train:
            logger.log(1, 0)
            interrupted = is_interrupted(evaluate, place)
            logger.log(3, 1)
        assert train.summary() == {"loss": 2} and logger.flush()
        summary = [memory.history.get(name) for name in ("val/a", "val/b")]
        assert summary in ([None, None], [[(0, 1)], [(0, 2)]])
        assert not logger._pipeline.summaries._spans
        return interrupted

    each_place(check)


@pytest.mark.slow
def test_a_progress_bar_keeps_no_lock(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    def check(logger, memory, place):
        monkeypatch.setattr(tqdm, "_instances", WeakSet())  # or each half-made bar adds places
        with logger.epoch(0) as epoch:
            interrupted = is_interrupted(lambda: list(epoch.track([0])), place, only_in="tqdm")
        writer = threading.Thread(target=tqdm.write, args=["", sys.stderr], daemon=True)
        writer.start()
        writer.join(20)
        assert not writer.is_alive()
        return interrupted

    monkeypatch.setattr(sys, "stderr", Terminal())
    monkeypatch.setattr(tqdm, "monitor_interval", 0)
    with AsyncLogger(None) as logger:
        check(logger, None, -1)  # for the imports
    each_place(check)
    gc.collect()
