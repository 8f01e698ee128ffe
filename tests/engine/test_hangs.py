"""The notice of a GPU that hangs. The fake device hangs until a test finishes its work."""

import re
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

from asynclog import AsyncLogger, AsyncLogWarning
from asynclog.capture import backpressure
from asynclog.engine import hangs, worker
from asynclog.integrations.relay import Relay
from asynclog.sinks import Memory, Tracker, Wandb
from asynclog.summary_writer import SummaryWriter
from support.gpu import slow_kernel
from support.ranks import loggers_in_one_process
from support.tensorboard import accumulate
from support.waiting import eventually
from support.wandb import curve, records, rows

HANG, RECOVERED = "asynclog/gpu_hang", "asynclog/gpu_recovered"
BOTH_TRANSFERS = pytest.mark.parametrize("fake_transfer", ["events", "kernel"])


class Clock:
    """It moves by 4 s at each of a worker's ticks, until it gets to `until`."""

    def __init__(self):
        self.now = self.until = 1000.0
        self.ticks = 0
        self._lock = threading.Lock()

    def __call__(self):
        with self._lock:
            self.now, self.ticks = max(min(self.now + 4, self.until), self.now), self.ticks + 1
            return self.now

    def settle(self):
        """Wait for a whole tick. A value must be waiting, or the worker sleeps."""
        ticks = self.ticks
        eventually(lambda: self.ticks > ticks + 2)

    def wait(self, seconds):
        self.settle()
        self.until = self.now + seconds
        eventually(lambda: self.now >= self.until)
        self.settle()

    def run_until(self, condition):
        self.until = float("inf")
        eventually(condition)
        self.until = 0.0


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(hangs, "monotonic", clock := Clock())
    monkeypatch.setattr(worker, "TICK_S", 0.001)
    return clock


@pytest.fixture
def warned():
    with warnings.catch_warnings():
        messages = []
        warnings.simplefilter("always", AsyncLogWarning)
        warnings.filterwarnings("ignore", "asynclog. wandb advises")
        warnings.showwarning = lambda message, *_: messages.append(str(message))
        yield messages


@contextmanager
def resuming(device):
    """A test that fails must not leave `close` to wait for the device."""
    try:
        yield
    finally:
        device.resume()


def finish_steps(logger, device, steps):
    for step in steps:
        logger.log(torch.ones(()), step)
    device.finish()
    eventually(lambda: logger._pipeline.highest_step == step)


def alerts(directory):
    return [(alert.title, alert.level) for alert in records(directory, "alert")]


@BOTH_TRANSFERS
def test_a_hang_and_its_end_are_each_said_once(fake_device, clock, warned):
    memory = Memory(only="loss")
    with AsyncLogger(memory, "run", strict=True) as logger, resuming(fake_device):
        finish_steps(logger, fake_device, range(5))
        logger.log(0.1, 5, name="lr")  # it arrives, but its step is not finished
        logger.log(torch.ones(()), 5)
        clock.wait(119)
        assert not warned
        clock.wait(1)
        ((_, text),) = eventually(lambda: memory.media.get(HANG))
        assert warned == [f"asynclog: {text.text}"]
        assert text.text == (
            "the GPU seems to hang: a logged value has waited for it for 120 s. "
            "The last step that it finished is 4"
        )
        clock.wait(200)
        fake_device.resume()
        assert logger.flush()
    assert warned[1:] == ["asynclog: the GPU has recovered: the value arrived after 320 s"]
    assert [len(memory.media[name]) for name in (HANG, RECOVERED)] == [1, 1]
    assert accumulate("run").Tags()["tensors"] == [HANG, RECOVERED]
    assert memory.history == {"loss": [(step, 1) for step in range(6)]}


def test_slow_steps_get_ten_times_as_long_each_time(fake_device, clock, warned, logger):
    with resuming(fake_device):
        for step, seconds in enumerate([20, 20, 20, 199, 200, 20, 200]):
            before = len(warned)
            logger.log(torch.ones(()), step)
            clock.wait(seconds)
            assert len(warned) - before == (seconds == 200)
            fake_device.finish()
            assert logger.flush()
    assert ["recovered" in message for message in warned] == [False, True, False, True]


def test_a_device_that_is_far_behind_but_moving_does_not_hang(fake_device, clock, warned, logger):
    with resuming(fake_device):
        for _ in range(3):
            logger.log(torch.ones(()), 0)
        for _ in range(3):
            clock.wait(100)
            fake_device.finish(1)
    assert logger.flush() and not warned


def test_neither_a_quiet_loop_nor_a_suspended_process_hangs(fake_device, clock, warned, logger):
    with resuming(fake_device):
        logger.log(torch.ones(()), 0)
        clock.settle()
        clock.now += 3600  # between two ticks
        clock.settle()
    for _ in range(50):
        clock.now += 4
        assert logger.flush()
    assert not warned


@pytest.mark.parametrize("call", ["flush", "close", "summary", "backpressure"])
def test_it_is_said_while_the_loop_is_blocked(call, fake_device, clock, warned, monkeypatch):
    monkeypatch.setattr(backpressure, "MAX_VALUES_IN_FLIGHT", 2)
    monkeypatch.setattr(backpressure, "_CHECK_EVERY_VALUES", 1)

    def loop():
        with logger.epoch(0) as epoch:
            for step in range(9 if call == "backpressure" else 1):
                logger.log(torch.ones(()), step)
        return epoch.summary() if call == "summary" else getattr(logger, call, logger.flush)()

    with AsyncLogger(memory := Memory()) as logger, ThreadPoolExecutor() as pool:
        with resuming(fake_device):
            result = pool.submit(loop)
            clock.run_until(lambda: warned and HANG in memory.media)
            assert not result.done()
        assert result.result()
    assert warned[0].endswith("It finished no step") and len(warned) == 2


@pytest.mark.parametrize("ending", ["failure", "deadline"])
def test_a_value_that_is_given_up_is_no_recovery(ending, fake_device, clock, warned, memory):
    for _ in range(2):  # the second logger's hang is new
        warned.clear()
        logger = AsyncLogger(memory)
        logger.log(torch.ones(()), 0)
        clock.run_until(lambda: warned)
        if ending == "failure":
            fake_device.fail()
        assert not logger.close(0.01)
        assert "seems to hang" in warned[0] and not any("recovered" in x for x in warned)
        fake_device._failed = False
    assert list(memory.media) == [HANG]


def test_a_sink_whose_steps_only_rise_gets_it_at_once_and_in_order(fake_device, clock, warned):
    calls = []
    tracker = SimpleNamespace(log=lambda values, step: calls.append((step, *values)))
    with AsyncLogger(Tracker(tracker), axis="tokens") as logger, resuming(fake_device):
        for step in range(6):
            logger.count("tokens", 10, step)
            logger.log(torch.ones(()), step)
            if step < 5:
                fake_device.finish()
        clock.run_until(lambda: any(HANG in call for call in calls))
    steps = [call[0] for call in calls]
    assert steps == sorted(steps) and steps[-1] == 60


@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_names_itself_and_waits_for_no_other(rank, fake_device, clock, warned, memory):
    job = loggers_in_one_process(2, memory, global_ranks=[4, 5])
    with job as (loggers, _), resuming(fake_device):
        finish_steps(loggers[rank], fake_device, range(3))
        loggers[rank].log(torch.ones(()), 3)
        clock.run_until(lambda: warned and (rank or HANG in memory.media))
    assert re.fullmatch(f"asynclog: the GPU of rank {4 + rank} seems to hang.* is 2", warned[0])


def test_the_pipelines_of_a_process_give_one_warning(fake_device, clock, warned, memory):
    steps = []
    tracker = type("Own", (), {"log": lambda _, values, step: steps.append(step)})()
    relay = Relay(tracker, later="log")
    with AsyncLogger(memory) as logger, SummaryWriter("run") as writer, resuming(fake_device):
        for step in (7, 8):
            fake_device.finish()
            logger.log(torch.ones(()), step)
            writer.add_scalar("loss", torch.ones(()), step)
            tracker.log({"loss": torch.ones(())}, step)
        eventually(lambda: steps)
        clock.run_until(lambda: len(hangs._hung) == 3)
        assert eventually(lambda: accumulate("run").Tags()["tensors"]) == [HANG]
    assert relay.close() and steps == [7, 8]
    assert len(warned) == 2 and warned[0].endswith("is 7") and "recovered" in warned[1]


@pytest.mark.slow
@pytest.mark.parametrize("way", ["helper", "native", "tracker", "relay"])
def test_wandb_gets_alerts(way, run, tmp_path, fake_device, clock, warned):
    if way == "relay":
        tracker = type("Own", (), {"tracker": run, "log": lambda _, x, step: run.log(x, step)})()
        logger = Relay(tracker, later="log")
    else:
        sink = Tracker(run) if way == "tracker" else Wandb(run, native_step=way == "native")
        tracker = logger = AsyncLogger(sink)
    steps = iter(range(10**6))
    for _ in range(300 if way == "helper" else 3):
        tracker.log({"loss": 1.0}, next(steps))
    while way == "helper" and logger.flush() and not sink._open_run._helping:
        tracker.log({"loss": 1.0}, next(steps))
    with resuming(fake_device):
        tracker.log({"loss": torch.ones(())}, last := next(steps))
        clock.run_until(lambda: warned)
    assert logger.close()
    run.finish()
    assert alerts(tmp_path) == [("GPU hang", "ERROR"), ("GPU recovered", "INFO")]
    assert next(records(tmp_path, "alert")).text.endswith(f"is {last - 1}")
    read, axis = rows(tmp_path), "global_step" if way == "helper" else "_step"
    assert curve(read, "loss", axis) == [(step, 1) for step in range(last + 1)]
    assert any(key.startswith(HANG) for row in read for key in row) == (way != "relay")


@pytest.mark.cuda
@pytest.mark.parametrize("blocked_in", ["a sync", "a launch"])
@pytest.mark.parametrize("kernel", ["1", "0"], ids=["kernel", "events"])
def test_a_real_gpu_that_sleeps(kernel, blocked_in, warned, memory, monkeypatch):
    monkeypatch.setenv("ASYNCLOG_KERNEL", kernel)
    monkeypatch.setattr(hangs, "GPU_HANG_S", 1.0)
    monkeypatch.setattr(hangs, "GPU_HANG_STEPS", 0)
    loss = torch.ones((), device="cuda")
    with AsyncLogger(memory) as logger:
        for step in range(3):
            logger.log(loss.mul_(1), step)  # a kernel's first launch would wait
        assert logger.flush()
        slow_kernel(5)
        logger.log(loss, 3)
        for _ in range(20_000 if blocked_in == "a launch" else 0):  # more than CUDA queues
            loss.mul_(1)
        loss.item()
    assert len(warned) == 2 and warned[0].endswith("is 2") and "recovered" in warned[1]
    assert list(memory.media) == [HANG, RECOVERED]
    assert memory.history == {"loss": [(step, 1) for step in range(4)]}
