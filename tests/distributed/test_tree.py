"""Jobs large enough to have leaders: loggers in one process, against a real TCPStore."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from torch.distributed import TCPStore

from asynclog import AsyncLogWarning
from asynclog.core.state import CloseReason
from asynclog.distributed import transport
from asynclog.distributed.job import Job
from asynclog.engine.pipeline import Pipeline
from support.clock import JobClock
from support.waiting import eventually

WORLD = 8
LEADER = 3


@pytest.fixture
def store():
    return TCPStore("127.0.0.1", 0, is_master=True)


@pytest.fixture
def clock(monkeypatch):
    JobClock.shorten_pauses(monkeypatch.setattr)
    return JobClock(WORLD)


@pytest.fixture
def ranks(store, memory, clock, monkeypatch):
    monkeypatch.setattr(transport, "_SMALLEST_GROUP", 3)
    jobs = [Job(store, "job", rank, range(WORLD), 4, 60, clock) for rank in range(WORLD)]
    pipelines = [Pipeline([memory], every=1, reduce={"*": "sum"}, job=job) for job in jobs]
    for pipeline in pipelines:
        clock.follow(pipeline)
    return pipelines


def log(ranks, steps, value=1):
    for step in steps:
        for rank in ranks:
            rank.recorder.record(value, step, None, 1)


def close(rank):
    return rank.close(CloseReason.REQUESTED)


def at_once(method, ranks):
    with ThreadPoolExecutor(len(ranks)) as pool:
        return list(pool.map(method, ranks))


def test_the_store_does_not_grow(store, ranks, memory):
    counts = set()
    for step in range(5):
        log(ranks, [step])
        assert all(at_once(Pipeline.flush, ranks))
        assert memory.history["loss"][-1] == (step, WORLD)
        counts.add(store.num_keys())
    assert all(at_once(close, ranks))
    assert counts == {store.num_keys() + WORLD}


def test_messages_too_large_for_one_value_go_in_parts(ranks, memory, monkeypatch):
    monkeypatch.setattr(transport, "_MAX_MESSAGE_ENTRIES", 50)
    log(ranks, range(100), dict.fromkeys("abc", 1))
    assert all(at_once(close, ranks))
    assert memory.history == {name: [(step, WORLD) for step in range(100)] for name in "abc"}


def test_a_leader_that_finishes_early_hands_its_group_over(ranks, memory):
    log(ranks, [0])
    assert close(ranks.pop(LEADER))
    log(ranks, [1])
    assert all(at_once(close, ranks))
    assert memory.history["loss"] == [(0, WORLD), (1, WORLD - 1)]


def test_a_frozen_leader_is_bypassed_and_costs_only_its_own_values(
    ranks, memory, clock, monkeypatch
):
    log(ranks, [0])
    at_once(Pipeline.flush, ranks)
    with (
        monkeypatch.context() as patch,
        pytest.warns(AsyncLogWarning, match=f": rank {LEADER} did"),
    ):
        patch.setattr(ranks[LEADER].ranks._transport, "round", lambda *_: ([], False))
        others = ranks[:LEADER] + ranks[LEADER + 1 :]
        log(others, [1, 2])
        clock.run_until(lambda: len(memory.history["loss"]) == 3)
    log([ranks[LEADER]], [3])
    eventually(lambda: ranks[0].ranks._steps.watermarks[LEADER] == 6)
    log(others, [3])
    assert all(at_once(close, ranks))
    assert memory.history["loss"] == [(0, WORLD), (1, WORLD - 1), (2, WORLD - 1), (3, WORLD)]


@pytest.mark.parametrize("ahead", [1, WORLD], ids=["on one rank", "on all"])
@pytest.mark.filterwarnings("ignore:asynclog. ranks .* did not report")
def test_names_on_different_axes_still_combine(ranks, memory, clock, ahead):
    log(ranks[:ahead], [1000], {"samples": 1})
    for step in range(4):
        log(ranks, [step, step])  # two micro-batches
        clock.run_until(lambda step=step: memory.history.get("loss", [0])[-1] == (step, 2 * WORLD))
    assert all(at_once(close, ranks))
    assert memory.history == {
        "samples": [(1000, ahead)],
        "loss": [(step, 2 * WORLD) for step in range(4)],
    }


def test_a_late_name_of_one_rank_waits_for_the_deadline_only_once(ranks, memory, clock):
    log(ranks, [100])
    log(ranks[5:6], [1], {"evaluation": 1})
    clock.run_until(lambda: "evaluation" in memory.history)
    log(ranks[5:6], [2], {"evaluation": 1})
    eventually(lambda: memory.history["evaluation"] == [(1, 1), (2, 1)])  # the clock stands
    assert all(at_once(close, ranks))


def test_a_message_that_the_store_delivers_twice_counts_once(store, ranks, memory, monkeypatch):
    """Its server applies the first keys of a `multi_set` again as more of the request arrives."""
    leader = ranks[LEADER].ranks._transport
    write = leader._write

    def write_in_two_pieces(key, value, emptied):
        store.set(key, value)
        eventually(lambda: store.get(key) != value)
        write(key, value, emptied)

    with monkeypatch.context() as patch:
        patch.setattr(leader, "_write", write_in_two_pieces)
        for step in range(3):
            log(ranks, [step])
            assert all(at_once(Pipeline.flush, ranks))
    assert all(at_once(close, ranks))
    assert memory.history["loss"] == [(step, WORLD) for step in range(3)]
