"""Ordering and waiting, on a device whose work finishes when the test says."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from asynclog import AsyncLogError, AsyncLogger, AsyncLogWarning, limits
from asynclog.capture import backpressure, queue
from asynclog.device import ring
from asynclog.engine import barriers
from support.waiting import eventually


@pytest.fixture(params=["kernel", "events"])
def fake_transfer(request):
    return request.param


def log_steps(logger, steps):
    for step in steps:
        logger.log({"loss": torch.tensor(float(step)), "lr": 0.5}, step)


def test_nothing_is_written_before_the_device_has_finished_it(fake_device, logger, memory):
    log_steps(logger, range(5))
    with pytest.warns(AsyncLogWarning, match="5 calls wait for the device"):
        assert not logger.flush(timeout=0.05)
    assert memory.history == logger.latest == {}
    fake_device.finish(copies=3)
    eventually(lambda: logger.latest.get("loss") == 2)
    fake_device.resume()
    assert logger.flush()
    assert memory.history["loss"] == [(step, step) for step in range(5)]


def test_a_later_stream_that_finishes_first_does_not_vouch_for_an_earlier(fake_device, logger):
    log_steps(logger, range(2))
    fake_device.copies[1].finish()
    with pytest.warns(AsyncLogWarning, match="2 calls wait"):
        logger.flush(timeout=0.05)
    assert logger.latest == {}
    fake_device.resume()
    eventually(lambda: logger.latest.get("loss") == 1)


def test_leaving_an_epoch_does_not_wait_but_reading_it_does(fake_device, logger):
    with logger.epoch(0) as epoch:
        log_steps(logger, range(3))
    with ThreadPoolExecutor() as pool:
        reading = pool.submit(lambda: epoch["loss"])
        fake_device.finish(copies=2)
        eventually(lambda: logger.latest.get("loss") == 1)
        assert not reading.done()
        fake_device.resume()
        assert reading.result() == 1


def test_a_summary_does_not_wait_for_sinks():
    release = threading.Event()
    with AsyncLogger(lambda *_: release.wait()) as logger:
        with logger.epoch(0) as epoch:
            log_steps(logger, range(3))
        assert epoch["loss"] == 1
        release.set()


def test_a_full_ring_makes_log_wait_and_overwrites_nothing(fake_device):
    names = [str(index) for index in range(limits.MAX_VALUES_PER_CALL)]
    steps = 3 * ring.LAP // len(names)
    logged, wrong = [], []

    class Checker:
        def write(self, batch):
            wrong.append((batch.values != batch.steps + batch.ids).sum())

    def train():
        for step in range(steps):
            logged.append(logger.log(torch.arange(len(names)) + step, step, name=names))

    with AsyncLogger(Checker()) as logger, ThreadPoolExecutor() as pool:
        training = pool.submit(train)
        # It stops past the limit, or exactly at it if the worker asks for a check just then.
        eventually(lambda: len(logged) * len(names) >= limits.MAX_VALUES_IN_FLIGHT)
        with pytest.warns(AsyncLogWarning, match="wait for the device"):
            logger.flush(timeout=0.3)
        in_flight = len(logged) * len(names)
        fake_device.resume()
        training.result()
    assert in_flight < ring.LAP
    assert logger.stats()["Checker"]["written"] == steps * len(names)
    assert not any(wrong)


def test_media_in_flight_is_bounded(fake_device, logger, monkeypatch):
    monkeypatch.setattr(backpressure, "MAX_MEDIA_BYTES_IN_FLIGHT", 250)
    logged = []

    def train():
        for step in range(5):
            logged.append(logger.image("sample", torch.zeros(10, 10), step))

    with ThreadPoolExecutor() as pool:
        training = pool.submit(train)
        eventually(lambda: len(logged) == 2)
        with pytest.warns(AsyncLogWarning, match="2 calls wait"):
            logger.flush(timeout=0.1)
        fake_device.resume()
        training.result()


def test_closing_with_a_hung_device_writes_what_finished(fake_device, memory):
    logger = AsyncLogger(memory)
    with logger.epoch(0):
        log_steps(logger, range(5))
    fake_device.finish(copies=3)
    with pytest.warns(AsyncLogWarning, match=r"close\(\) reached its deadline: 3 calls wait"):
        assert not logger.close(timeout=0.2)
    eventually(lambda: memory.history.get("loss") == [(0, 0), (1, 1), (2, 2)])


def test_closing_releases_a_call_that_waits_for_room(fake_device, monkeypatch):
    monkeypatch.setattr(backpressure, "MAX_VALUES_IN_FLIGHT", 9)
    monkeypatch.setattr(backpressure, "_CHECK_EVERY_VALUES", 1)
    logger = AsyncLogger(None)
    with ThreadPoolExecutor() as pool:
        training = pool.submit(log_steps, logger, range(100))
        eventually(lambda: len(fake_device.copies) >= 3)
        with pytest.warns(AsyncLogWarning, match="deadline"):
            logger.close(timeout=0.1)
        with pytest.raises(AsyncLogError, match="closed"):
            training.result()


@pytest.mark.parametrize("end", [AsyncLogger.flush, AsyncLogger.close])
def test_a_timer_is_written_though_another_call_has_the_lock(fake_device, memory, monkeypatch, end):
    def put_and_resume(*given, force):
        barrier = put(*given, force)
        fake_device.resume()
        return barrier

    waits, put = threading.Event(), queue.CallQueue.put_barrier
    monkeypatch.setattr(backpressure, "MAX_MEDIA_BYTES_IN_FLIGHT", 150)
    monkeypatch.setattr(queue, "_LOCK_PATIENCE_S", 0.01)
    with AsyncLogger(memory) as logger, ThreadPoolExecutor() as pool:
        with logger.timer("eval"):
            pass
        logger.image("sample", torch.zeros(10, 10), 0)
        monkeypatch.setattr(logger._pipeline.recorder._backpressure, "_wake_worker", waits.set)
        monkeypatch.setattr(queue.CallQueue, "put_barrier", put_and_resume)
        pool.submit(logger.image, "sample", torch.zeros(10, 10), 1)
        eventually(waits.is_set)
        assert end(logger) and len(memory.history) == 1


@pytest.mark.parametrize("end", [AsyncLogger.flush, AsyncLogger.close])
def test_a_call_that_keeps_the_lock_is_reported(memory, monkeypatch, end):
    monkeypatch.setattr(queue, "_LOCK_PATIENCE_S", 0.01)
    with AsyncLogger(memory, every=10) as logger, ThreadPoolExecutor() as pool:
        logger.log(1, 0)
        with logger._pipeline._queue.lock:
            with pytest.warns(AsyncLogWarning, match="a call on another thread has not returned"):
                assert not pool.submit(end, logger, 0.05).result()
            eventually(lambda: memory.history.get("loss") == [(0, 1)])


def test_after_a_device_failure_all_finished_steps_are_written(fake_device, memory):
    logger = AsyncLogger(memory)
    log_steps(logger, range(1))
    with logger.epoch(0) as epoch, logger.timer("never"):
        log_steps(logger, range(1, 10))
    with pytest.warns(AsyncLogWarning, match="device has failed.*assert"):
        fake_device.finish(copies=6)
        fake_device.fail()
        assert not logger.close()
    assert memory.history == {
        "loss": [(step, step) for step in range(6)],
        "lr": [(step, 0.5) for step in range(6)],
    }
    with pytest.raises(AsyncLogError, match="lacks values"):
        epoch["loss"]


def test_many_threads(device, logger, history):
    def train(name):
        for step in range(300):
            logger.log(torch.full((), step, device=device), step, name=name)

    with ThreadPoolExecutor() as pool:
        list(pool.map(train, "abcd"))
    assert history() == {name: [(step, step) for step in range(300)] for name in "abcd"}


def test_from_a_backward_hook(device, logger, history):
    weight = torch.ones((), device=device, requires_grad=True)
    weight.register_hook(lambda gradient: logger.log(gradient, name="gradient"))
    for factor in range(3):
        (weight * factor).backward()
    assert history()["gradient"] == [(0, 0), (1, 1), (2, 2)]


def test_a_forgotten_logger_closes_even_if_the_device_hangs(fake_device, monkeypatch):
    monkeypatch.setattr(barriers, "STALL_S", 0.2)
    closed = threading.Event()
    sink = SimpleNamespace(write=lambda batch: None, close=closed.set)
    with pytest.warns(AsyncLogWarning, match="deadline") as caught:
        log_steps(AsyncLogger(sink), range(1))
        assert closed.wait(60)
        eventually(lambda: caught.list)
