"""A tracker behind the relay gets the calls that it would have got."""

import copy
import gc
import io
import pickle
import sqlite3
import threading
import weakref
from contextlib import closing
from urllib.error import HTTPError

import numpy as np
import pytest
import torch

from asynclog import AsyncLogWarning, read_jsonl
from asynclog.integrations.relay import Relay
from asynclog.outbox.backlog import Backlog
from support.faults import identity, replay_command
from support.interrupts import each_point
from support.waiting import eventually, run_script


class Tracker:
    def __init__(self):
        self.calls = []

    def log(self, values, step=None):
        if isinstance(error := values.get("raise"), str):
            raise KeyError(error)
        self.calls.append((values, step))
        self.count()  # its own calls do not wait for themselves

    def count(self):
        return len(self.calls)


@pytest.fixture
def tracker():
    relay = Relay(tracker := Tracker(), later="log")
    yield tracker
    relay.close()
    assert vars(tracker).keys() == {"calls"}


def test_calls_keep_their_order_and_their_types(device, tracker):
    value, array = torch.zeros((), device=device), np.zeros(2)
    for step in (5, 5, None, 2):
        values = {"loss": value, "n": value.long(), "big": value > 1, "in": [{"a": value.half()}]}
        tracker.log(values | {"text": "a", "none": None, "array": array}, step=step)
        tracker.log({}, step)
        value += 1
        array += 1
    assert tracker.count() == 8
    for n, (values, step) in enumerate(tracker.calls[::2]):
        assert step == (5, 5, None, 2)[n]
        assert values.pop("array").tolist() == [n, n]
        numbers = {"loss": float(n), "n": n, "big": n > 1, "in": [{"a": float(n)}]}
        assert repr(values) == repr(numbers | {"text": "a", "none": None})


def test_a_call_does_not_wait_and_holds_no_graph(fake_device, tracker):
    loss = torch.ones((), requires_grad=True) * 2
    tracker.log({"loss": loss, "vector": loss * torch.ones(2)}, loss.long())
    loss, alive = None, weakref.ref(loss)
    gc.collect()
    assert not tracker.calls and alive() is None
    fake_device.resume()
    assert tracker.count() == 1
    ((values, step),) = tracker.calls
    assert (values["loss"], values["vector"].tolist(), step) == (2, [2, 2], 2)


def test_a_call_with_an_object_is_made_at_once_and_in_its_turn(tracker):
    tracker.log({"first": torch.ones(())})
    tracker.log({"image": (image := object()), "loss": torch.ones(())})
    assert tracker.calls == [({"first": 1}, None), ({"image": image, "loss": 1}, None)]


def test_large_integers_stay_exact(device, tracker):
    values = {"host": torch.tensor(-(2**60) - 1), "device": torch.tensor(2**60 + 1, device=device)}
    tracker.log(values)
    assert tracker.count() == 1
    assert tracker.calls[0][0] == {"host": -(2**60) - 1, "device": 2**60 + 1}


def test_nan_passes_in_silence(tracker):
    tracker.log({"loss": torch.tensor(float("nan"))})
    assert tracker.count() == 1 and np.isnan(tracker.calls[0][0]["loss"])


def test_an_error_is_raised_in_the_loop_and_costs_no_other_call(fake_device):
    relay = Relay(tracker := Tracker(), later="log")
    for values in ({"a": torch.ones(())}, {"raise": "refused", "c": 3}, {"b": 2}):
        tracker.log(values, 7)
    with pytest.warns(AsyncLogWarning, match="Tracker raised KeyError"), pytest.raises(KeyError):
        fake_device.resume()
        tracker.count()
    assert tracker.count() == 2
    with pytest.warns(AsyncLogWarning) as caught:
        relay.close()
    assert read_jsonl(replay_command(caught)[2]) == {"c": [(7, 3)]}


class Broken:
    def log(self, values, step):
        raise KeyError("for good")


@pytest.mark.parametrize("logs_again", [False, True])
def test_calls_that_can_never_be_made_are_saved(fake_device, logs_again):
    relay = Relay(tracker := Broken(), later="log")
    for step in range(5):
        tracker.log({"loss": torch.tensor(step)}, step)
    with pytest.warns(AsyncLogWarning, match="Broken") as caught:
        fake_device.resume()
        if logs_again:
            with pytest.raises(KeyError, match="for good"):
                relay.wait()
            with pytest.raises(KeyError, match="for good"):  # an earlier call's, not its own
                tracker.log({"loss": 5}, 5)
        with pytest.raises(KeyError, match="for good"):
            relay.close()
    assert read_jsonl(replay_command(caught)[2]) == {"loss": identity(5 + logs_again)}
    assert not vars(tracker)


@pytest.mark.parametrize(
    "cause",
    [ConnectionRefusedError(), TimeoutError(), HTTPError("", 503, "", None, io.BytesIO())],
    ids=lambda cause: type(cause).__name__,
)
def test_an_outage_is_retried_whatever_its_class(cause):
    class Flaky(Tracker):
        failures = 6  # more than bad data gets

        def log(self, values, step=None):
            self.failures -= 1
            if self.failures >= 0:
                raise ValueError("the library's own") from cause
            super().log(values, step)

    relay = Relay(tracker := Flaky(), later="log")
    with pytest.warns(AsyncLogWarning, match="Flaky failed .* retried"):
        tracker.log({"loss": torch.ones(())}, 3)
        relay.close()
    assert tracker.calls == [({"loss": 1}, 3)]


def test_a_retry_gets_the_values_that_a_failed_try_has_removed():
    class Popping(Tracker):
        failures = 1

        def log(self, values, step=None):
            loss, self.failures = values.pop("loss"), self.failures - 1
            if self.failures >= 0:
                raise ConnectionError
            super().log({"loss": loss}, step)

    relay = Relay(tracker := Popping(), later="log")
    with pytest.warns(AsyncLogWarning, match="retried"):
        tracker.log({"loss": torch.ones(())}, 3)
        relay.close()
    assert tracker.calls == [({"loss": 1}, 3)]


def test_a_call_whose_numbers_never_arrive_costs_no_other_call(fake_device):
    relay = Relay(tracker := Tracker(), later="log")
    tracker.log({"loss": torch.ones(())}, 0)
    tracker.log({"lr": 0.5}, 1)
    with pytest.warns(AsyncLogWarning, match="wait for the device") as caught:
        assert not relay.close(timeout=0.1)
    assert len(caught) == 1
    assert tracker.calls == [({"lr": 0.5}, 1)]


def test_a_tracker_that_is_bound_to_its_thread_loses_nothing():
    class InSqlite:
        def log(self, value):
            database.execute("INSERT INTO points VALUES (?)", [value])

    with closing(sqlite3.connect(":memory:")) as database:
        database.execute("CREATE TABLE points (value)")
        relay = Relay(tracker := InSqlite(), later="log")
        with pytest.warns(AsyncLogWarning, match="the loop calls it itself"):
            for step in range(6):
                tracker.log(torch.tensor(step))
                if step == 2:
                    relay.wait()
        assert database.execute("SELECT * FROM points").fetchall() == [(x,) for x in range(6)]
        relay.close()


def test_a_slow_tracker_holds_up_the_loop_before_anything_is_dropped(tracker, monkeypatch):
    monkeypatch.setattr(Backlog, "full", property(lambda backlog: backlog.nbytes > 5_000))
    for step in range(200):
        tracker.log({"loss": torch.tensor(step)})
    assert tracker.count() == 200


@pytest.mark.filterwarnings("ignore::asynclog.AsyncLogWarning")
def test_a_long_outage_costs_only_the_oldest_calls(monkeypatch):
    class Down(Tracker):
        is_down = True

        def log(self, values, step=None):
            if self.is_down:
                raise ConnectionError
            super().log(values, step)

    monkeypatch.setattr(Backlog, "full", property(lambda backlog: backlog.nbytes > 50_000))
    relay = Relay(tracker := Down(), later="log")
    [outbox] = relay._pipeline._outboxes
    tracker.log({"loss": torch.tensor(0)}, 0)
    relay._pipeline.flush(0)
    eventually(lambda: outbox.sender.is_failing)
    for step in range(1, 100):
        tracker.log({"loss": torch.tensor(step)}, step)
    relay._pipeline.flush(0)
    eventually(lambda: sum(outbox.backlog.counts) == 100 and not outbox.backlog.full)
    tracker.is_down = False
    assert not relay.close()
    assert tracker.calls[-15:] == [({"loss": step}, step) for step in range(85, 100)]


def test_several_threads_lose_nothing(tracker):
    def log(name):
        for step in range(300):
            tracker.log({name: torch.tensor(step)}, step)

    threads = [threading.Thread(target=log, args=(name,)) for name in "abc"]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert tracker.count() == 900
    for name in "abc":
        points = [(values[name], step) for values, step in tracker.calls if name in values]
        assert points == [(step, step) for step in range(300)]


def test_a_signal_handler_that_logs_at_any_point_of_a_call(tracker):
    def log(name):
        tracker.log({name: torch.tensor(ord(name))})

    log("a")
    for point in each_point(lambda: log("b"), stride=3):
        assert tracker.count()
        tracker.calls.clear()
        point.run(lambda: log("a"))
        assert tracker.count() == 1 + bool(point.where), point.where
        assert all(values in ({"a": 97}, {"b": 98}) for values, _ in tracker.calls), point.where


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_the_tracker_is_a_plain_one(tracker, clone):
    (other := clone(tracker)).log({"a": 1})
    assert (len(other.calls), tracker.count()) == (1, 0)


@pytest.mark.slow
def test_a_script_that_just_ends_loses_nothing():
    out, _ = run_script("""
        import threading, torch
        from asynclog.integrations.relay import Relay

        class Tracker:
            def log(self, value):
                assert value < 50 or threading.current_thread() is threading.main_thread()
                print(value)

        Relay(tracker := Tracker(), later="log")
        for step in range(100):
            tracker.log(torch.tensor(step))
    """)
    assert out.split() == list(map(str, range(100)))


@pytest.mark.slow
def test_a_script_that_just_ends_saves_what_a_tracker_refuses():
    _, err = run_script("""
        import torch
        from asynclog.integrations.relay import Relay

        class Broken:
            def log(self, values, step):
                raise KeyError("for good")

        Relay(tracker := Broken(), later="log")
        tracker.log({"loss": torch.tensor(0)}, 0)
    """)
    assert read_jsonl(replay_command(err)[2]) == {"loss": identity(1)}
    assert "for good" in err and "Traceback" not in err
