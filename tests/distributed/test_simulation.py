"""A quick share of `scripts/simulate-ranks`, and proof that it can fail."""

import math
from collections import Counter

import pytest
from rank_simulation import simulate

from asynclog.distributed import coordinator, transport
from asynclog.distributed.gaps import Gaps
from asynclog.distributed.missing import MissingRanks
from asynclog.distributed.quorum_buffer import QuorumBuffer
from asynclog.distributed.rank import Rank
from asynclog.distributed.step_buffer import StepBuffer
from asynclog.distributed.transport import CoordinatorTransport, PeerTransport

SEEDS = range(400)


@pytest.mark.slow
def test_the_invariant_holds_through_every_kind_of_trouble():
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
    """A fault that is the right method, and then a change to its object."""

    def plant(method):
        def faulty(self, *arguments):
            result = method(self, *arguments)
            change(self)
            return result

        return faulty

    return plant


def erase_messages(round_):
    def faulty(self, outbox, leaving, refusals):
        if self._job.index > transport.leaders(self._job.world).start and self._serial > 1:
            self._message.entries = self._message.entries[:0]
            self._send(self._run, False, [])
        return round_(self, outbox, leaving, refusals)

    return faulty


FAULTS = {
    "a rank that missed one deadline is not waited for": (
        (StepBuffer, "_threshold"),
        lambda right: lambda self, now, flush: right(self, now, True),
        "was on time",
    ),
    "only the first missing rank is named": (
        (MissingRanks, "note"),
        lambda right: lambda self, ranks, why: self._noted or right(self, ranks, why),
        "are named",
    ),
    "a late share is not counted": (
        (Gaps, "add"),
        lambda _: lambda self, keys: None,
        "close.. is True|are counted",
    ),
    "a dead rank's points are not counted": (
        (Gaps, "doubt"),
        lambda _: lambda *_: None,
        "are counted",
    ),
    "a message can be taken twice": (
        (transport, "_is_next"),
        lambda _: lambda labels, taken: any(labels[r][0] == taken[r] + 1 for r in labels),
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
    "a quorum shuts out the ranks that join it": (
        (QuorumBuffer, "release"),
        after(lambda self: self._open_until_ms.fill(0)),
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
