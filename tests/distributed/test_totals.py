"""These tests count on several ranks. The model test covers a total that all ranks ask for."""

import threading

import pytest

from asynclog import AsyncLogError, AsyncLogWarning
from asynclog.distributed import total_buffer
from support.ranks import loggers_in_one_process
from support.waiting import eventually


@pytest.fixture(autouse=True)
def short_grace(monkeypatch):
    monkeypatch.setattr(total_buffer, "_GRACE_S", 0.05)


def train(logger, steps, n=10):
    for step in steps:
        logger.log(0, step)
        logger.count("tokens", n)


@pytest.mark.parametrize("asker", [0, 2])
def test_one_rank_alone_gets_the_total_up_to_its_step(memory, asker):
    with loggers_in_one_process(3, memory) as (loggers, on_all):
        for rank, logger in enumerate(loggers):
            train(logger, range(8 if rank == 1 else 5))  # one runs on, and one stands still
        assert loggers[asker].total("tokens") == 150
        for rank in (0, 2):
            train(loggers[rank], range(5, 8))
        assert on_all(lambda logger: logger.total("tokens")) == [240] * 3
    assert loggers[0].total("tokens") == 240
    with pytest.raises(AsyncLogError, match="closed before this total"):
        loggers[1].total("tokens")


@pytest.mark.parametrize("step", [0, 3])
def test_a_checkpoint_after_an_evaluation_lacks_the_step_that_the_others_have_begun(memory, step):
    with loggers_in_one_process(2, memory) as ((first, second), _):
        train(second, range(step + 1))
        train(first, range(step))
        first.log({"val": 0}, step)
        assert first.total("tokens") == 20 * step


@pytest.mark.parametrize("asker", [0, 1])
def test_a_rank_that_leaves_the_counting_to_another_is_not_waited_for(memory, asker):
    with loggers_in_one_process(2, memory) as (loggers, _):
        train(loggers[0], range(3))
        for step in range(3):
            loggers[1].log(0, step)
        assert loggers[asker].total("tokens") == 30


def test_old_counts_stay_in_the_total(memory, monkeypatch):
    monkeypatch.setattr(total_buffer, "_KEPT_ENTRIES", 2)
    with loggers_in_one_process(2, memory) as ((first, second), on_all):
        train(first, range(2))
        train(second, range(20))
        with pytest.warns(AsyncLogWarning, match="too far past step 1"):
            first.total("tokens")
        train(first, range(2, 20))
        assert on_all(lambda logger: logger.total("tokens")) == [400, 400]
        assert first.total("tokens") == 400


def test_a_rank_that_never_logs_has_a_step_for_each_count(memory):
    with (
        pytest.warns(AsyncLogWarning, match="logs nothing.*set logger.step"),
        loggers_in_one_process(2, memory) as ((first, second), _),
    ):
        train(first, range(3))
        for _ in range(3):
            second.count("tokens", 10)
    assert memory.history["tokens"] == [(0, 20), (1, 40), (2, 60)]


def test_an_epochs_rate_is_over_the_longest_time_of_any_rank(memory, fake_device):
    fake_device.resume()
    with loggers_in_one_process(2, memory) as (loggers, on_all):
        epochs = [logger.epoch(0).__enter__() for logger in loggers]
        for step in range(11):
            fake_device.work(100)
            for logger in loggers[step > 1 :]:
                logger.count("tokens", 10, step)
        on_all(lambda epoch: epoch.__exit__(None, None, None), epochs)
    assert epochs[0]["tokens_per_second"] == pytest.approx(110)


def test_a_total_waits_for_a_rank_that_has_yet_to_count_at_that_step(memory):
    with loggers_in_one_process(2, memory) as ((first, second), _):
        for logger, micro_batches in ((first, 2), (second, 1)):
            train(logger, [0] * micro_batches)
        totals = []
        (thread := threading.Thread(target=lambda: totals.append(first.total("tokens")))).start()
        thread.join(0.4)
        assert not totals
        train(second, [0])
        thread.join()
    assert totals == [40]


def test_a_rank_that_stays_behind_is_named(memory):
    with loggers_in_one_process(2, memory, rank_timeout=1) as ((first, second), _):
        train(first, range(5))
        train(second, range(3))
        with pytest.warns(AsyncLogWarning, match="rank 1 had not reached step 4"):
            assert first.total("tokens") == 80


def test_counts_that_come_after_their_points_still_join_the_total(memory):
    with (
        pytest.warns(AsyncLogWarning),
        loggers_in_one_process(2, memory, rank_timeout=1) as ((first, second), _),
    ):
        train(first, range(5))
        eventually(lambda: len(memory.history.get("tokens", ())) >= 4)
        train(second, range(5), n=1)
        for logger in (first, second):
            train(logger, [5])
    assert memory.history["tokens"] == [(0, 10), (1, 20), (2, 30), (3, 40), (4, 55), (5, 75)]


@pytest.mark.parametrize("every", [1, 2])
@pytest.mark.parametrize("counting", [[0, 1, 2], [1, 2]], ids=["all count", "some count"])
def test_the_rate_is_that_of_all_ranks_together(memory, fake_device, counting, every):
    fake_device.resume()
    with loggers_in_one_process(3, memory, every=every) as (loggers, on_all):
        epochs = [logger.epoch(0).__enter__() for logger in loggers]
        for step in range(4):
            for _ in range(2):
                fake_device.work(10)
                for rank in counting:
                    loggers[rank].count("tokens", 100 * (rank + 1), step)
        on_all(lambda epoch: epoch.__exit__(None, None, None), epochs)
    rate = pytest.approx(sum(100 * (rank + 1) for rank in counting) / 0.010)
    assert memory.history["tokens_per_second"] == [(step, rate) for step in range(1, 4, every)]
    assert [epoch["tokens_per_second"] for epoch in epochs] == [rate] * 3
