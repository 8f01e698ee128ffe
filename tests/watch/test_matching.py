"""Matching values by sequence number, when some ranks are late, absent or out of step."""

import numpy as np
import pytest

from asynclog.core.entries import ENTRY, NO_ENTRIES, join
from asynclog.core.names import Names
from asynclog.watch.matching import Matcher, Quorum, Signals


class Writer:
    def __init__(self, world):
        self.signals, self.losses = Signals.of("", Names()), []
        self.matcher = Matcher(self.signals, Quorum(world, 20, self.losses.append))

    def rank(self, number, value, step=None, is_guess=False):
        entry = np.zeros(1, ENTRY)
        entry["name"], entry["step"], entry["value"] = 9, number, value
        note = NO_ENTRIES if step is None else self.signals.step_is(number, step, is_guess)
        return join([entry, self.signals.all_is_sent(number), note])

    def push(self, now, *parts, flush=False, close=False):
        due = self.matcher.push(join(parts), now, flush, close)
        return [(step, value) for step, each in due for value in join(each)["value"].tolist()]


def test_a_measurement_waits_for_all_ranks_and_for_its_step():
    writer, step = Writer(2), 2**62 + 1
    assert writer.push(0, writer.rank(0, 1.0, 0, is_guess=True), writer.rank(1, 3.0)) == []
    assert writer.push(1, writer.rank(0, 2.0, 7), writer.rank(1, 4.0)) == [(7, 1), (7, 2)]
    assert writer.push(2, writer.signals.step_is(1, 1, True), flush=True) == []
    assert writer.push(3, writer.signals.step_is(1, step, False)) == [(step, 3), (step, 4)]
    assert writer.losses == []


@pytest.mark.parametrize(("waited", "flush"), [(20, False), (2, True)])
def test_ranks_that_do_not_watch_are_waited_for_once(waited, flush):
    writer = Writer(3)
    assert writer.push(0, writer.rank(0, 1.0, 5), flush=flush) == []
    assert writer.push(waited, flush=flush) == [(5, 1)]
    assert writer.push(21, writer.rank(1, 2.0, 6)) == ([] if flush else [(6, 2)])
    assert writer.losses == []


def test_a_rank_that_falls_silent_is_reported_and_may_come_back():
    writer = Writer(2)
    assert len(writer.push(0, writer.rank(0, 1.0, 0), writer.rank(0, 1.0, 0))) == 2
    assert writer.push(1, writer.rank(1, 2.0, 1)) == []
    assert writer.push(21) == [(1, 2)]
    assert writer.push(22, writer.rank(1, 9.0, 1), writer.rank(2, 3.0, 2)) == []
    assert writer.push(23, writer.rank(2, 4.0, 2)) == [(2, 3), (2, 4)]
    assert [loss[:12] for loss in writer.losses] == ["did not come", "came too lat"]


def test_ranks_that_disagree_on_a_step_are_reported():
    writer = Writer(2)
    writer.push(0, writer.rank(0, 1.0, 4), writer.rank(0, 1.0, 5))
    assert "at step 4 on one rank and at 5 on another" in writer.losses[0]


def test_a_close_keeps_what_has_no_step():
    writer = Writer(1)
    assert writer.push(0, writer.rank(0, 1.0, 4), writer.rank(1, 2.0)) == [(4, 1)]
    assert writer.push(1, close=True) == [(5, 2)]
