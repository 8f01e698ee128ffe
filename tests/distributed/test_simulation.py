"""These tests run a small part of `scripts/simulate-ranks`, and prove that it can fail."""

import math
from collections import Counter

import pytest
from rank_simulation import simulate

from asynclog.distributed import coordinator, transport
from asynclog.distributed.late_steps import LateBuffer
from asynclog.distributed.point_buffer import PointBuffer
from asynclog.distributed.rank import Rank
from asynclog.distributed.transport import CoordinatorTransport, PeerTransport
from asynclog.distributed.waiting import IncompletePoints, RankTable

SEEDS = range(400)


@pytest.mark.slow
def test_the_invariant_holds_through_every_kind_of_problem():
    totals = Counter()
    for seed in SEEDS:
        try:
            totals.update(simulate(seed))
        except AssertionError as error:
            error.add_note(f"scripts/simulate-ranks --first-seed {seed} --count 1")
            raise
    assert len(totals) > 20 and min(totals.values()) >= 3, totals


def test_a_seed_always_gives_the_same_run():
    assert [simulate(seed) for seed in range(5)] == [simulate(seed) for seed in range(5)]


def after(change):
    """Make a fault that calls the right method, and then changes its object."""

    def plant(method):
        def faulty(self, *arguments):
            result = method(self, *arguments)
            change(self)
            return result

        return faulty

    return plant


def erase_messages(round_):
    def faulty(self, queue, leaving, refusals):
        if self._job.index > transport.leaders(self._job.world).start and self._number > 1:
            self._message.entries = self._message.entries[:0]
            self._send(self._run_id, False, [])
        return round_(self, queue, leaving, refusals)

    return faulty


FAULTS = {
    "a rank that missed one deadline is not waited for": (
        (PointBuffer, "_due_watermark"),
        lambda right: lambda self, flushing: right(self, True),
        "was on time",
    ),
    "the deadline comes early": (
        (RankTable, "has_expired"),
        lambda right: lambda self, since, *timeout: right(self, since - 8, *timeout),
        "was on time",
    ),
    "a wait ends while one rank is still missing": (
        (RankTable, "is_due"),
        lambda right: lambda self, missing, *rest: right(self, missing & missing - 1, *rest),
        "was on time|is blamed",
    ),
    "a rank is not told that its values were discarded": (
        (RankTable, "note_too_late"),
        after(lambda self: setattr(self, "left_out", 0)),
        "said True",
    ),
    "only the first missing rank is named": (
        (RankTable, "note_missing"),
        lambda right: lambda self, ranks, reason: self._noted or right(self, ranks, reason),
        "are named",
    ),
    "a late value is not counted": (
        (IncompletePoints, "add_certain"),
        lambda _: lambda self, keys: None,
        "close.. is True|are counted",
    ),
    "a dead rank's points are not counted": (
        (IncompletePoints, "add_suspects"),
        lambda _: lambda *_: None,
        "are counted",
    ),
    "a message can be taken twice": (
        (transport, "_is_next"),
        lambda _: lambda headers, taken: any(headers[r][0] == taken[r] + 1 for r in headers),
        "twice",
    ),
    "a follower's message is erased before it has arrived": (
        (PeerTransport, "round"),
        erase_messages,
        "was on time|are named",
    ),
    "a silent leader is not bypassed": (
        (CoordinatorTransport, "__init__"),
        after(lambda self: setattr(self, "_silence_s", math.inf)),
        "was on time|is blamed",
    ),
    "deadlines run on while the job is frozen": (
        (Rank, "__init__"),
        after(lambda self: setattr(self, "_longest_tick_s", math.inf)),
        "was on time|is blamed|said False",
    ),
    "an early write of a late point shuts out further ranks": (
        (LateBuffer, "release"),
        after(lambda self: self._written_arrival.fill(-math.inf)),
        "was on time",
    ),
    "the wrong rank is named": (
        (coordinator, "senders"),
        lambda _: lambda entries, world: 1 << int(entries["rank"][0]),
        "are named|said True",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_it_finds_a_planted_fault(fault, monkeypatch):
    place, plant, symptom = FAULTS[fault]
    monkeypatch.setattr(*place, plant(getattr(*place)))
    with pytest.raises(AssertionError, match=symptom):
        for seed in SEEDS:
            simulate(seed)
