"""Choosing how values leave the device."""

import itertools
from collections import defaultdict, deque
from contextlib import nullcontext

import pytest
import torch
from torch._subclasses import FakeTensorMode

from asynclog import AsyncLogError, AsyncLogger, AsyncLogWarning
from asynclog.capture.measures import Measures
from asynclog.device import driver, kernel, pinned, transfers
from asynclog.sinks import Memory
from support.device import FakeSlot
from support.interrupts import ctrl_c, each_point

on_fake_kernel = pytest.mark.parametrize("fake_transfer", ["kernel"])


@on_fake_kernel
@pytest.mark.parametrize(
    ("choice", "variable", "expected"),
    [
        ("auto", "1", "kernel"),
        ("auto", "0", "events"),
        ("kernel", "0", "kernel"),
        ("events", "1", "events"),
    ],
)
def test_the_choice(fake_device, monkeypatch, memory, choice, variable, expected):
    monkeypatch.setenv("ASYNCLOG_KERNEL", variable)
    fake_device.kernel.status = int(expected == "events")  # using it would warn
    fake_device.resume()
    with AsyncLogger(memory, transfer=choice) as logger:
        assert logger.transfer == expected
        logger.log(torch.ones(()), 0)
        assert logger.transfer == expected
    assert memory.history["loss"] == [(0, 1)]


def test_a_choice_that_cannot_be_had_opens_nothing(fake_device, tmp_path):
    with pytest.raises(ValueError, match="transfer is 'event': use"):
        AsyncLogger("run", transfer="event")
    with pytest.raises(AsyncLogError, match=r"no NVIDIA GPU.*transfer='auto'"):
        AsyncLogger("run", transfer="kernel")
    assert not list(tmp_path.iterdir())
    with AsyncLogger(None) as logger:
        assert logger.transfer == "events"


@on_fake_kernel
def test_a_kernel_that_does_not_load(fake_device, monkeypatch, memory):
    def fail(index):
        raise driver.DriverError("too old")

    monkeypatch.setattr(kernel, "load", fail)
    fake_device.resume()
    with AsyncLogger(memory) as logger, AsyncLogger(None, transfer="kernel") as insisting:
        with pytest.warns(AsyncLogWarning, match="not usable.*too old"):
            logger.log(torch.ones(()), 0)
        assert logger.transfer == "events"
        with pytest.raises(AsyncLogError, match=r"not usable.*too old"):
            insisting.log(torch.ones(()), 0)
    assert memory.history["loss"] == [(0, 1)]


@on_fake_kernel
def test_launches_that_fail_in_mid_run_lose_nothing(fake_device, logger, history):
    fake_device.resume()
    with pytest.warns(AsyncLogWarning, match="not usable") as caught:
        for step in range(9):
            fake_device.kernel.status = int(3 <= step < 6)
            logger.log({"a": torch.tensor(step), "b": torch.tensor(0.5)}, step)
    assert len(caught) == 1
    assert history() == {"a": [(s, s) for s in range(9)], "b": [(s, 0.5) for s in range(9)]}


@on_fake_kernel
@pytest.mark.parametrize(("count", "launches"), [(1, 1), (64, 1), (65, 1), (500, 1), (1100, 2)])
def test_launches_are_prepared_once(fake_device, logger, history, monkeypatch, count, launches):
    prepared, prepare = [], kernel.Kernel._prepare
    monkeypatch.setattr(kernel.Kernel, "_prepare", lambda *a: prepared.append(1) or prepare(*a))
    fake_device.resume()
    for step in range(5):
        logger.log({str(index): torch.tensor(index + step) for index in range(count)}, step)
    assert history() == {str(index): [(s, index + s) for s in range(5)] for index in range(count)}
    assert len(prepared) == launches


def test_a_lone_tensor_that_changes_its_shape(device, logger, history):
    shapes = [(1,), (1,), (3,), (1,), (), (), (1,), (1, 1), (1, 1), (1, 2), (1, 1), ()]
    for step, shape in enumerate(shapes):
        logger.log({"a": torch.full(shape, step, device=device)}, step)
    assert history() == {
        "a": [(step, step) for step in range(len(shapes)) if step not in (2, 9)],
        "a/0": [(2, 2), (9, 9)],
        "a/1": [(2, 2), (9, 9)],
        "a/2": [(2, 2)],
    }


def test_slots_are_used_again(fake_device, logger, history, monkeypatch):
    made, new_slot = [], transfers.EventTransfer.new_slot
    monkeypatch.setattr(
        transfers.EventTransfer, "new_slot", lambda *a: made.append(1) or new_slot(*a)
    )
    fake_device.resume()
    for step in range(30):
        with torch.inference_mode(step == 0):
            logger.log({"a": torch.tensor(step), "b": torch.tensor([0.5, step])}, step)
            logger.log(torch.tensor(step), step)
        assert history()["b/1"][-1] == history()["loss"][-1] == (step, step)
    assert len(made) == 2


def test_a_slot_that_is_used_again_invents_no_value_after_a_failure(fake_device, memory):
    logger = AsyncLogger(memory)
    logger.log(torch.tensor(1.0), 0)
    fake_device.finish()
    assert logger.flush()
    logger.log(torch.tensor(2.0), 1)
    with pytest.warns(AsyncLogWarning, match="device has failed"):
        fake_device.fail()
        assert not logger.close()
    assert memory.history["loss"] == [(0, 1)]


@pytest.mark.parametrize("fake_transfer", ["kernel", "events"])
@pytest.mark.parametrize("is_known", [False, True])
def test_a_signal_handler_that_logs_at_any_point_of_a_copy(fake_device, is_known):
    def log(prefix, step):
        logger.log({"a": torch.tensor(step), "b": torch.tensor(-step)}, step, name=prefix)

    fake_device.resume()
    for point in each_point(lambda: log("handler", 100)):
        with AsyncLogger(memory := Memory(), reduce={"*": "last"}) as logger:
            log("handler", 100)
            if is_known:
                log("loop", 1)
            point.run(lambda: log("loop", 2))
            assert logger.flush()
            for step in (3, 4, 5):  # in the slots that those have left
                log("loop", step)
        assert memory.history["loop/b"] == [(s, -s) for s in range(2 - is_known, 6)], point.where
        assert memory.history["handler/b"] == [(100, -100)], point.where


@pytest.fixture
def spare_memory(monkeypatch):
    """Gives the addresses of the pinned buffers that a later logger could borrow."""
    monkeypatch.setattr(pinned, "_free", free := defaultdict(deque))
    return lambda: [buffer.data_ptr() for pool in free.values() for buffer in pool]


def test_ctrl_c_gives_no_memory_back_twice(fake_device, spare_memory):
    fake_device.resume()
    for point in each_point():
        with AsyncLogger(None) as logger:
            logger.log(torch.ones(()), 0)
            assert logger.flush()
            point.run(logger._pipeline._ring.release)
        assert len(spare_memory()) == len(set(spare_memory())), point.where


@on_fake_kernel
def test_a_ring_with_a_write_pending_is_not_used_again(fake_device, spare_memory, monkeypatch):
    monkeypatch.setattr(Measures, "note_user_names", lambda *_: ctrl_c())  # right after the launch
    with AsyncLogger(None) as logger, pytest.raises(KeyboardInterrupt):
        logger.log(torch.ones(()), 0)
    assert fake_device.copies and not spare_memory()


def test_a_page_with_a_write_pending_is_not_used_again(fake_device, spare_memory, monkeypatch):
    monkeypatch.setattr(FakeSlot, "copy_", lambda *_: ctrl_c())
    with AsyncLogger(None) as logger, pytest.raises(KeyboardInterrupt):
        logger.log(torch.ones(()), 0)
    assert spare_memory() == [logger._pipeline._ring.address]


def test_a_dispatch_mode_does_not_get_in_the_way(device, logger, history):
    for step in range(4):
        values = {"a": torch.tensor(step, device=device), "b": torch.ones((), device=device)}
        with FakeTensorMode(allow_non_fake_inputs=True) if step == 2 else nullcontext():
            logger.log(values, step)
    assert history()["a"] == [(step, step) for step in range(4)]


@pytest.mark.parametrize("fake_transfer", ["kernel", "events"])
def test_a_signal_handler_that_makes_the_very_same_call(fake_device, logger, history):
    """The two calls share a plan, and so all that it keeps ready for a copy."""
    steps = itertools.count()

    def log():
        logger.log(torch.tensor(step := next(steps)), step)

    fake_device.resume()
    log()
    for point in each_point(log):
        point.run(log)
    assert sorted(history()["loss"]) == [(step, step) for step in range(next(steps))]
