"""These jobs are large enough to have leaders. They run in one process, on a real TCPStore."""

import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta

import pytest
from PIL import Image
from torch.distributed import TCPStore

from asynclog import AsyncLogWarning
from asynclog.core.names import ID_COUNT
from asynclog.core.state import CloseReason
from asynclog.distributed import messages, transport
from asynclog.distributed.job import Job
from asynclog.engine.pipeline import Options, Pipeline
from support.clock import JobClock
from support.waiting import eventually

WORLD = 8
LEADER = 3


@pytest.fixture
def store(request):
    server = TCPStore("127.0.0.1", 0, is_master=True)
    if not getattr(request, "param", None):
        yield server
        return
    with socket.create_server(("127.0.0.1", 0)) as relay:
        threading.Thread(target=relay_in_pieces, args=(relay, server.port), daemon=True).start()
        yield TCPStore("127.0.0.1", relay.getsockname()[1], timeout=timedelta(seconds=30))
        relay.shutdown(socket.SHUT_RDWR)


def relay_in_pieces(relay, port):
    """Pass each request on to the store in several packets, as a busy network may."""

    def pump(source, target, pieces):
        with suppress(OSError), source:
            target.sendall(source.recv(2**16))  # the server hangs up on a greeting in pieces
            while data := source.recv(2**16):
                size = len(data) // pieces + 1
                for start in range(0, len(data), size):
                    target.sendall(data[start : start + size])
                    time.sleep(0.002)

    with suppress(OSError):
        while True:
            client, server = relay.accept()[0], socket.create_connection(("127.0.0.1", port))
            server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            for way in ((client, server, 8), (server, client, 1)):
                threading.Thread(target=pump, args=way, daemon=True).start()


@pytest.fixture
def clock(monkeypatch):
    JobClock.shorten_pauses(monkeypatch.setattr)
    return JobClock(WORLD)


@pytest.fixture
def ranks(store, memory, clock, monkeypatch):
    monkeypatch.setattr(messages, "_SMALLEST_GROUP", 3)
    jobs = [Job(store, "job", rank, range(WORLD), 4, 60, clock) for rank in range(WORLD)]
    pipelines = [Pipeline([memory], Options(every=1, reduce={"*": "sum"}, job=job)) for job in jobs]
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


@pytest.mark.filterwarnings("ignore:asynclog. rank 0, which writes, does not answer")
def test_a_frozen_leader_is_bypassed_and_costs_only_its_own_values(
    ranks, memory, clock, monkeypatch
):
    log(ranks, [0])
    at_once(Pipeline.flush, ranks)
    with monkeypatch.context() as patch, pytest.warns(AsyncLogWarning) as caught:
        patch.setattr(ranks[LEADER].ranks._transport, "round", lambda *_: [])
        others = ranks[:LEADER] + ranks[LEADER + 1 :]
        log(others, [1, 2])
        clock.run_until(lambda: any(f": rank {LEADER} did" in str(w.message) for w in caught))
        clock.run_until(lambda: len(memory.history["loss"]) == 3)
        assert ranks[0].stats()["Memory"]["incomplete"] == 2
    log([ranks[LEADER]], [3])
    eventually(lambda: ranks[0].ranks._table.watermarks[LEADER] == 6)
    log(others, [3])
    assert all(at_once(close, ranks))  # it had logged nothing at the steps that it missed
    assert memory.history["loss"] == [(0, WORLD), (1, WORLD - 1), (2, WORLD - 1), (3, WORLD)]
    assert ranks[0].stats()["Memory"]["incomplete"] == 0


@pytest.mark.parametrize("ahead", [1, WORLD], ids=["on one rank", "on all"])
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


@pytest.mark.slow
@pytest.mark.parametrize("store", ["in pieces"], indirect=True)
def test_requests_that_reach_the_store_in_pieces_count_once(ranks, memory):
    """Its server would apply the first keys of a `multi_set` again with each piece."""
    for step in range(8):
        log(ranks, [step])
        assert all(at_once(Pipeline.flush, ranks))
    assert all(at_once(close, ranks))
    assert memory.history["loss"] == [(step, WORLD) for step in range(8)]


@pytest.mark.parametrize("reader", [0, LEADER], ids=["the first rank", "a leader"])
def test_an_image_in_a_mapping_is_renamed_for_another_ranks_scalar(ranks, memory, reader):
    ranks[reader + 1].recorder.record({"sample": 1}, 0, None, 1)
    eventually(lambda: ranks[reader].names.find("sample") is not None)
    with pytest.warns(AsyncLogWarning, match="its image goes to 'sample/image'"):
        ranks[reader].recorder.record({"loss": 2, "sample": Image.new("L", (2, 2))}, 0, None, 1)
    assert all(at_once(close, ranks))
    assert memory.history == {"sample": [(0, 1)], "loss": [(0, 2)]}
    assert list(memory.media) == ["sample/image"] * (reader == 0)


@pytest.mark.parametrize("reader", [0, LEADER], ids=["the first rank", "a leader"])
@pytest.mark.parametrize("why", ["already logged as image", "past the limit"])
def test_a_name_that_cannot_be_taken_is_refused_alone(ranks, memory, reader, why):
    log(ranks, [0])
    if why == "past the limit":
        ranks[reader].names.ids([str(index) for index in range(ID_COUNT - 1)])
    else:
        ranks[reader].names.claim_for_media("sample", "image")
    sender = LEADER + 1
    with pytest.warns(AsyncLogWarning) as caught:
        log([ranks[sender]], [1, 2], {"sample": 1})
        log(ranks, [2])
        at_once(Pipeline.flush, ranks)  # or the leader may have left, and the values go around it
        closed = at_once(close, ranks)
    assert closed == [rank not in (0, sender) for rank in range(WORLD)]
    assert memory.history == {"loss": [(0, WORLD), (2, WORLD)]}
    assert ranks[0].stats()["Memory"]["incomplete"] == 2
    first, own = (str(each.message) for each in caught)
    assert f"of rank {sender} are not written: 'sample' is {why}" in first
    assert f"some values of rank {sender}" in own


@pytest.mark.slow
def test_names_too_long_for_one_value_of_the_store_go_in_parts(ranks, memory):
    values = {f"{index:01000}": 1 for index in range(9_000)}
    log([ranks[LEADER + 1]], [0], values)
    assert all(at_once(close, ranks))
    assert memory.history == {name: [(0, 1)] for name in values}
