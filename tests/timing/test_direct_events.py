"""The extension records and reads the events of a clock, here with a driver written in Python."""

import ctypes
import itertools
from types import SimpleNamespace

import pytest
import torch

from asynclog.capture import extension
from asynclog.device import clocks, driver
from support.gpu import slow_kernel

pytestmark = pytest.mark.skipif(extension.module() is None, reason="needs the extension")

CONTEXT, NOT_READY, FAILED = 7, 600, 719
DLPACK_CPU = 1


class Driver:
    """An event that is recorded stands at the next millisecond."""

    def __init__(self):
        self.context, self.status = CONTEXT, 0
        self.recorded_at, self._now = {}, itertools.count()
        for name, count in [
            ("cuEventRecord", 2),
            ("cuEventElapsedTime", 3),
            ("cuStreamIsCapturing", 2),
            ("cuCtxGetCurrent", 1),
        ]:
            prototype = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * count)
            setattr(self, name, prototype(getattr(self, f"_{name.lower()}", lambda *_: 0)))

    def _cueventrecord(self, event, stream):
        self.recorded_at[event] = next(self._now)
        return self.status

    def _cueventelapsedtime(self, result, start, end):
        ctypes.c_float.from_address(result).value = self.recorded_at[end] - self.recorded_at[start]
        return self.status

    def _cuctxgetcurrent(self, result):
        ctypes.c_void_p.from_address(result).value = self.context
        return 0


@pytest.fixture
def nvidia(monkeypatch):
    library = Driver()
    monkeypatch.setattr(driver, "library", lambda keep_gil=False: library)
    monkeypatch.setattr(driver, "primary_context", lambda _: ctypes.c_void_p(CONTEXT))
    monkeypatch.setattr(extension, "_DLPACK_CUDA", DLPACK_CPU)
    return library


@pytest.fixture
def clock(nvidia, monkeypatch):
    """It has two spare events. Its slow way to read them gives -1."""
    plain = clocks.DeviceClock(torch.device("cuda", 0))
    plain.uses_driver, plain.milliseconds = True, lambda start, end: -1.0
    plain.recycle(SimpleNamespace(event_id=handle) for handle in (1, 2))
    monkeypatch.setattr(clocks, "current_clock", lambda: plain)
    return extension.current_clock()


def test_it_uses_each_spare_event_once_until_that_is_recycled(clock):
    start, end = clock.try_mark(), clock.try_mark()
    assert clock.milliseconds(start, end) == 1 and clock.try_mark() is None
    clock.recycle([start])
    assert clock.milliseconds(end, clock.try_mark()) == 1


@pytest.mark.parametrize(("context", "status"), [(None, 0), (CONTEXT + 1, 0), (CONTEXT, FAILED)])
def test_it_leaves_another_device_and_a_failure_to_python(clock, nvidia, context, status):
    nvidia.context, nvidia.status = context, status
    assert clock.try_mark() is None and len(clock.spare) == 2


@pytest.mark.parametrize(("status", "expected"), [(NOT_READY, None), (FAILED, -1)])
def test_it_reads_no_time_that_the_driver_lacks(clock, nvidia, status, expected):
    marks = clock.try_mark(), clock.try_mark()
    nvidia.status = status
    assert clock.milliseconds(*marks) == expected


def test_timers_and_counts_take_their_times_from_it(clock, logger, history, monkeypatch):
    monkeypatch.setattr(clock, "mark", clock.try_mark)
    monkeypatch.setattr(logger._recorder, "current_clock", lambda: clock)
    clock.recycle(SimpleNamespace(event_id=handle) for handle in range(3, 10))
    for step in range(3):
        with logger.timer("block"):
            logger.count("n", 6)
        logger.log(1, step)
    assert history()["time/block"] == [(0, 2), (1, 2), (2, 2)]
    assert history()["n_per_second"] == [(1, 2_000), (2, 2_000)]


@pytest.mark.cuda
def test_on_a_gpu_it_follows_the_stream_and_declines_under_a_capture():
    value = torch.ones((), device="cuda")
    clock = extension.current_clock()
    clock.recycle([clock.mark() for _ in range(4)])
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        start = clock.try_mark()
        slow_kernel(0.2)
        end = clock.try_mark()
    assert clock.milliseconds(start, end) is None
    torch.cuda.synchronize()
    assert clock.milliseconds(start, end) == start.elapsed_time(end) > 10
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        value.add(1)
        assert clock.try_mark() is None
