"""A query of an event that fails for a while, as on ROCm during another thread's graph capture."""

import itertools
import threading

import pytest
import torch

from asynclog import AsyncLogger, AsyncLogWarning
from asynclog.capture import reader
from asynclog.device import driver
from support.device import FakeEvent
from support.waiting import DEADLINE_S, eventually

CAPTURING = "HIP error: operation not permitted when stream is capturing"


@pytest.fixture(params=["events", "kernel"])
def fake_transfer(request):
    return request.param


def fail_queries(monkeypatch, fails, message="CUDA error: unknown error"):
    """Gives a list that has an entry for each query."""
    real, queries = FakeEvent.query, []

    def query(event):
        queries.append(event)
        if fails(len(queries)):
            raise RuntimeError(message)
        return real(event)

    monkeypatch.setattr(FakeEvent, "query", query)
    return queries


def train(logger, device, steps=range(3)):
    for step in steps:
        with logger.timer("t", step):
            logger.log(torch.tensor(step), step)
        logger.count("n", torch.tensor(1), step)
        logger.image("i", torch.zeros(2, 2), step)
        device.work(1)


def has_all(memory):
    history = memory.history
    sizes = [len(history[name]) for name in ("time/t", "n", "n_per_second")]
    return history["loss"] == [(0, 0), (1, 1), (2, 2)] and sizes == [3, 3, 2] and memory.media["i"]


def test_any_one_query_may_fail(fake_device, memory):
    fake_device.resume()
    for failing in itertools.count(1):
        with pytest.MonkeyPatch.context() as patch:
            queries = fail_queries(patch, failing.__eq__)
            train(logger := AsyncLogger(memory := type(memory)()), fake_device)
            assert logger.close() and has_all(memory)
        if len(queries) < failing:
            break
    assert failing > 5


def test_a_capture_may_last_for_any_time(fake_device, logger, memory, monkeypatch):
    monkeypatch.setattr(reader, "_PATIENCE_S", 0)
    queries = fail_queries(monkeypatch, lambda number: number < 10, CAPTURING)
    train(logger, fake_device)
    eventually(lambda: logger._pipeline._wake_worker() or len(queries) > 10)
    fake_device.resume()
    assert logger.flush() and has_all(memory)


def test_a_device_that_keeps_failing_is_given_up_until_it_answers(fake_device, memory, monkeypatch):
    monkeypatch.setattr(reader, "_PATIENCE_S", 0.05)
    logger, is_failing = AsyncLogger(memory), [True]
    logger.log(torch.tensor(0), 0), fake_device.finish(), logger.log(torch.tensor(1), 1)
    with pytest.warns(AsyncLogWarning, match="device has failed.*unknown error"):
        fail_queries(monkeypatch, lambda _: is_failing)
        assert not logger.flush()
    is_failing.clear()
    queries = fail_queries(monkeypatch, lambda _: False)
    logger.log(torch.tensor(2), 2)
    eventually(lambda: logger._pipeline._wake_worker() or len(queries) > 10)
    fake_device.resume()
    assert not logger.close()
    assert memory.history == {"loss": [(0, 0), (2, 2)]}


def test_an_assert_is_told_at_once(fake_device, memory, monkeypatch):
    monkeypatch.setattr(reader, "_PATIENCE_S", 600)
    logger = AsyncLogger(memory)
    logger.log(torch.tensor(0), 0), fake_device.finish(), logger.log(torch.tensor(1), 1)
    with pytest.warns(AsyncLogWarning, match="device has failed.*assert"):
        fake_device.fail()
        assert not logger.close()
    assert memory.history == {"loss": [(0, 0)]}


@pytest.fixture
def rocm_graph(monkeypatch):
    class Graph:
        is_capturing = False

        def capture_begin(self, pool=None):
            self.is_capturing = True

        def capture_end(self):
            self.is_capturing = False

    assert {"capture_begin", "capture_end"} <= set(vars(torch.cuda.CUDAGraph))
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    driver.track_graph_captures()
    return Graph()


def test_on_rocm_nothing_is_queried_in_a_capture(fake_device, memory, rocm_graph, monkeypatch):
    spoiled = []
    fail_queries(monkeypatch, lambda _: rocm_graph.is_capturing and spoiled.append(True))
    with AsyncLogger(memory) as logger:
        train(logger, fake_device)
        rocm_graph.capture_begin(pool=1)
        with pytest.warns(AsyncLogWarning, match="deadline"):
            logger.flush(0.1)
        rocm_graph.capture_end()
        fake_device.resume()
    assert has_all(memory) and not spoiled


def test_on_rocm_a_capture_waits_for_the_queries_under_way(rocm_graph):
    with driver.capture_safe_queries() as may_query:
        (thread := threading.Thread(target=rocm_graph.capture_begin)).start()
        thread.join(0.05)
        assert may_query and not rocm_graph.is_capturing
    thread.join(DEADLINE_S)
    assert rocm_graph.is_capturing
    rocm_graph.capture_end()
