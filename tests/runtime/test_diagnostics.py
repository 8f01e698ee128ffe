"""Warnings point at a line of the user's."""

import inspect
import pickle
import threading

import pytest

from asynclog import AsyncLogger, AsyncLogWarning


def this_line():
    return __file__, inspect.currentframe().f_back.f_lineno


def places(caught):
    return [(warning.filename, warning.lineno) for warning in caught]


def test_a_warning_at_a_call_points_at_that_call():
    hung = threading.Event()
    with pytest.warns(AsyncLogWarning) as caught, AsyncLogger(lambda *_: hung.wait()) as logger:
        logger.log(1, 0)
        _, flushed = logger.flush(timeout=0), this_line()
        hung.set()
    assert places(caught) == [flushed]


def test_a_warning_as_a_sink_opens_points_at_the_logger():
    with pytest.warns(AsyncLogWarning) as caught:
        _, made = AsyncLogger("metrics.csv").close(), this_line()
    assert places(caught) == [made]


def test_a_warning_from_a_copy_points_at_its_log():
    with AsyncLogger(None) as logger:
        saved = pickle.dumps(logger)
    del logger
    copy = pickle.loads(saved)
    with pytest.warns(AsyncLogWarning) as caught:
        _, logged = copy.log(1), this_line()
    assert places(caught) == [logged]


def test_a_warning_from_the_background_points_at_the_line_that_made_the_logger():
    logger, made = AsyncLogger(None), this_line()
    with pytest.warns(AsyncLogWarning) as caught:
        logger.log(float("nan"), 0)
        logger.close()
    assert places(caught) == [made]
