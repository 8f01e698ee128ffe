"""What a replay sends, and how it ends when the file or the target is at fault."""

import json
import math
import os
import re
import signal
import threading
import time
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from asynclog import AsyncLogError, AsyncLogWarning, read_jsonl, replay
from asynclog.errors import Gone
from asynclog.outbox import sender
from asynclog.replaying import saved_log, sending
from asynclog.sinks import Jsonl, Memory, Rejected
from support.saved_logs import EVERYTHING, IN_EVERYTHING, PIXELS, curve_rows, row, write_log
from support.waiting import eventually

quietly = pytest.mark.filterwarnings("ignore::asynclog.AsyncLogWarning")


class Appending:
    """Cannot replace a point. `before(step)` may raise."""

    def __init__(self, before=lambda step: None):
        self.before, self.history, self.times, self.media, self.outcome = before, {}, [], [], None

    def open(self, context):
        self.context = context

    def write(self, batch):
        for step, when, values in batch.rows():
            self.before(step)
            self.times.append(when)
            for name, value in values.items():
                self.history.setdefault(name, []).append((step, value))
            yield 1

    def write_media(self, media):
        self.media.append(media)

    def close(self):
        self.outcome = self.context.outcome


def failing(error, steps):
    def before(step):
        if step in steps:
            raise error

    return before


def position_in(error):
    text = "\n".join([str(error), *getattr(error, "__notes__", ())])
    return tuple(map(int, re.search(r"skip=\((\d+), (\d+)\)", text).groups()))


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(sending, "STALL_S", 0.1)


def test_only_final_points_are_sent_with_all_media(capsys):
    report = replay(write_log(EVERYTHING), sink := Appending())
    assert (sink.history, sink.outcome) == (IN_EVERYTHING, "finished")
    assert sink.times == [1000.5, 1002.5, 1007.5]
    config, text, histogram, image = sink.media
    assert (config.content.values, text.content.text) == ({"lr": 0.1}, "hello")
    assert (text.step, text.time, histogram.content.counts.tolist()) == (2, 1008.5, [2, 1])
    assert np.array_equal(image.content.pixels, PIXELS)
    assert (report.sent, str(report)) == (9, "Sent 9 values to Appending")
    assert "100%" in capsys.readouterr().err


ROWS = st.tuples(st.integers(0, 4), st.sets(st.sampled_from("abc")), st.integers(0, 5))


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(ROWS, max_size=30), st.integers(0, 30))
def test_it_agrees_with_the_reader(monkeypatch, shapes, cut):
    monkeypatch.setattr(saved_log, "_VALUES_PER_BATCH", 3)
    rows = [
        row(step, dict.fromkeys(sorted(names), index), resume=not die)
        for index, (step, names, die) in enumerate(shapes)
    ]
    paths = write_log(rows[:cut], "a.jsonl"), write_log(rows[cut:], "b.jsonl")
    report = replay(paths, sink := Appending(), progress=False)
    assert sink.history == read_jsonl(write_log(rows))
    assert (report.sent, report.unsent) == (sum(map(len, sink.history.values())), 0)


@pytest.mark.parametrize(
    "bad",
    [
        row(-1),
        row(2**63),
        row(0, time="noon"),
        row(0, time=1798189619000),
        row(0, time=math.nan),
        row(0, {"": 1}),
        row(0, {"\ud800": 1}),
        row(0, {"a": [1]}),
        row(0, config=[1]),
        row(0, config={"a": "\ud800"}),
        row(0, text={"note": 1}),
        row(0, text="hello"),
        row(0, histogram={"h": {"edges": [0, 1], "counts": [1]}}),
        row(0, histogram={"h": EVERYTHING[-2]["histogram"]["weights"] | {"counts": [1]}}),
        row(0, histogram={"h": EVERYTHING[-2]["histogram"]["weights"] | {"counts": [0.5, 1]}}),
        row(0, image={"i": {"shape": [1, 1, 2], "pixels": "AAA="}}),
        row(0, image={"i": {"shape": [2, 2, 1], "pixels": "AAA="}}),
        row(0, image={"i": {"shape": [1, 1, 1], "pixels": "é"}}),
        row(0, image={"i": None}),
    ],
)
def test_a_bad_line_is_named_and_nothing_is_sent(bad):
    paths = write_log(EVERYTHING), write_log([row(0, {"a": 1}), bad], "bad.jsonl")
    with pytest.raises(ValueError, match=r"bad\.jsonl, line 2: "):
        replay(paths, "run")
    assert not Path("run").exists()


def test_a_log_that_pandas_has_written_back():
    pandas = pytest.importorskip("pandas")
    table = pandas.read_json(write_log(EVERYTHING), lines=True)
    table.to_json("again.jsonl", orient="records", lines=True)
    assert replay("again.jsonl", sink := Appending()).sent == 9
    assert sink.history["loss"] == IN_EVERYTHING["loss"]


def test_a_torn_row_and_what_the_target_does_not_take_are_told():
    path = Path(write_log([*EVERYTHING, {"step": 3, "values": {"loss": 1}}]))
    path.write_text(path.read_text() + '{"step": 4, "ti')
    report = replay(path, Jsonl("copy.jsonl", only=["loss", "sample"]))
    assert read_jsonl("copy.jsonl") == {"loss": [*IN_EVERYTHING["loss"], (3, 1)]}
    assert json.loads(Path("copy.jsonl").read_text().splitlines()[-1])["time"] == 1010.5
    assert (report.sent, report.left_out, report.unsent) == (5, 5, 0)
    assert "Left out 5" in str(report) and f"log.jsonl, line {len(EVERYTHING) + 2}" in str(report)


def test_a_function_and_a_built_in_sink_are_targets():
    rows = []
    replay(write_log(EVERYTHING), lambda step, values: rows.append(step))
    replay("log.jsonl", memory := Memory())
    assert (rows, memory.history, memory.config) == ([0, 1, 2], IN_EVERYTHING, {"lr": 0.1})


def test_a_log_that_grows_meanwhile(monkeypatch):
    monkeypatch.setattr(saved_log, "_VALUES_PER_BATCH", 1)

    class Wrapper:
        write = Jsonl(write_log(curve_rows(3))).write

    assert replay("log.jsonl", Wrapper()).sent == 3


@pytest.mark.slow
def test_memory_is_flat(monkeypatch):
    monkeypatch.setattr(saved_log, "_VALUES_PER_BATCH", 100)

    def peak(steps):
        path = write_log([each for each in curve_rows(steps) for _ in range(2)])
        tracemalloc.start()
        try:
            assert replay(path, lambda step, values: None, progress=False).sent == steps
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(5_000) < peak(500) + 30_000


def test_a_short_outage_is_ridden_out():
    errors = [ConnectionError("down")] * 2

    def before(step):
        if step == 3 and errors:
            raise errors.pop()

    with pytest.warns(AsyncLogWarning, match="down; trying again"):
        replay(write_log(curve_rows(6)), sink := Appending(before))
    assert sink.history == read_jsonl("log.jsonl")


@quietly
@pytest.mark.parametrize("error", [ConnectionError("down"), Gone("for good")])
def test_after_a_long_outage_it_goes_on_where_it_stopped(impatient, error):
    sink = Appending(failing(error, {4}))
    with pytest.raises(AsyncLogError, match=r"(?s)Sent 4 values.*still lacks 6 values") as caught:
        replay(write_log(curve_rows(10)), sink)
    assert sink.outcome == "failed"
    sink.before = lambda step: None
    assert replay("log.jsonl", sink, skip=position_in(caught.value)).sent == 6
    assert sink.history == read_jsonl("log.jsonl")


@quietly
def test_failing_media_keep_no_scalar_back(impatient):
    sink = Appending()
    sink.write_media = lambda media: failing(OSError("no store"), {1})(media.step)
    rows = [each | {"text": {"note": "hello"}} for each in curve_rows(3)]
    with pytest.raises(AsyncLogError, match=r"(?s)no store.*still lacks 2 values") as caught:
        replay(write_log(rows), sink)
    del sink.write_media
    replay("log.jsonl", sink, skip=position_in(caught.value))
    assert sink.history == read_jsonl("log.jsonl")
    assert [media.step for media in sink.media] == [1, 2]


def test_a_refused_row_is_told_and_costs_no_other():
    sink = Appending(failing(Rejected("never"), {1}))
    with pytest.raises(AsyncLogError, match=r"(?s)never.*Sent 2 values.*refused 1 value$"):
        replay(write_log(curve_rows(3)), sink)
    assert sink.history == {"loss": [(0, 0), (2, 2)]}


@quietly
def test_what_a_failed_flush_may_have_lost_is_not_counted(impatient):
    sink = Appending()
    sink.flush = lambda: failing(OSError("full"), {0})(0)
    with pytest.raises(AsyncLogError, match=r"(?s)Sent 0 values.*may have arrived") as caught:
        replay(write_log(curve_rows(3)), sink)
    assert position_in(caught.value) == (0, 0)


def interrupt_main_thread():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


def test_ctrl_c_stops_between_two_rows(monkeypatch):
    stops = []
    cancel = sending.Sending.cancel
    monkeypatch.setattr(sending.Sending, "cancel", lambda self: stops.append(cancel(self)))

    def before(step):
        if step == 4:
            interrupt_main_thread()
            eventually(lambda: stops)

    with pytest.raises(KeyboardInterrupt) as caught:
        replay(write_log(curve_rows(10)), sink := Appending(before))
    assert (position_in(caught.value), sink.outcome) == ((5, 0), "killed")
    assert len(sink.history["loss"]) == 5


def test_a_target_that_hangs_is_left(monkeypatch):
    monkeypatch.setattr(sending, "_HUNG_S", 0.2)
    release = threading.Event()
    with pytest.raises(AsyncLogError, match="did not answer"):
        replay(write_log(curve_rows(3)), Appending(lambda step: release.wait()))
    release.set()


def test_time_spent_reading_the_log_is_not_held_against_the_target(monkeypatch):
    hours, items = [], saved_log.SavedLog.items

    def monotonic():
        return time.monotonic() + 3600 * len(hours)

    def slow_items(*arguments, **options):
        hours.append(1)
        time.sleep(3 * sending._POLL_S)
        yield from items(*arguments, **options)

    monkeypatch.setattr(saved_log.SavedLog, "items", slow_items)
    for module in sender, sending:
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=monotonic))
    assert replay(write_log(curve_rows(3)), Appending()).sent == 3


@pytest.mark.parametrize("target", ["log.jsonl", "link.jsonl", "jsonl:./log.jsonl"])
def test_a_file_is_not_sent_to_itself(target):
    os.symlink(write_log(EVERYTHING), "link.jsonl")
    with pytest.raises(ValueError, match="both a file to send and the target"):
        replay("log.jsonl", target)
    assert len(Path("log.jsonl").read_text().splitlines()) == len(EVERYTHING)
