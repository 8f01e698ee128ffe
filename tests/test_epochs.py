"""Which epoch a value feeds, when there are several threads, and reading one without a wait."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import torch

from support.ranks import loggers_in_one_process
from support.waiting import eventually


@pytest.fixture
def thread():
    """Makes a thread, as a function that runs a call there and waits for it."""
    with ExitStack() as stack:

        def make():
            pool = stack.enter_context(ThreadPoolExecutor(1))
            return lambda *call, **options: pool.submit(*call, **options).result()

        yield make


def here(function, *arguments, **options):
    return function(*arguments, **options)


def leave(epoch):
    epoch.__exit__(None, None, None)


@pytest.mark.parametrize("evaluation_first", [False, True])
@pytest.mark.parametrize(
    ("trains_here", "names"),
    [
        (True, ("epoch", "val")),
        (True, ("fit", "val")),
        (True, ("epoch", "epoch")),
        (False, ("train", "val")),
    ],
)
def test_training_and_evaluation_side_by_side(logger, thread, trains_here, names, evaluation_first):
    trainer, evaluator = (here, thread()) if trains_here else (thread(), here)
    train, val = logger.epoch(0, names[0]), logger.epoch(0, names[1])
    entries = [(trainer, train), (evaluator, val)]
    for run, epoch in reversed(entries) if evaluation_first else entries:
        run(epoch.__enter__)
    trainer(logger.log, 2, 0)
    evaluator(logger.log, 100, 0, name="accuracy")
    thread()(logger.log, 7, 0, name="hook")
    evaluator(leave, val)
    trainer(logger.log, 4, 1)
    trainer(leave, train)
    assert train.summary() == {"loss": 3, "hook": 7}
    assert val.summary() == {"accuracy": 100}


@pytest.mark.parametrize("had_an_epoch", [False, True])
def test_training_outside_an_epoch_stays_out_of_an_evaluation(logger, thread, had_an_epoch):
    evaluator = thread()
    with logger.epoch(0) if had_an_epoch else ExitStack():
        logger.log(1, 0)
    val = evaluator(logger.epoch(0, "val").__enter__)
    thread()(logger.log, 7, 1, name="hook")
    logger.log(2, 1)
    evaluator(val.add, 100)
    evaluator(leave, val)
    assert val.summary() == {"loss": 100}


def test_hooks_feed_the_oldest_epoch_if_the_loggers_maker_takes_no_part(logger, thread):
    trainer, evaluator = thread(), thread()
    train = trainer(logger.epoch(0, "fit").__enter__)
    val = evaluator(logger.epoch(0, "val").__enter__)
    thread()(logger.log, 7, 0, name="hook")
    assert (train.summary(), val.summary()) == ({"hook": 7}, {})


def test_each_thread_nests_its_own_epochs(logger, thread):
    evaluator, hook = thread(), thread()
    with logger.epoch(0) as outer:
        val = evaluator(logger.epoch(0, "val").__enter__)
        with logger.epoch(0, "inner") as inner:
            part = evaluator(logger.epoch(0, "part").__enter__)
            evaluator(logger.log, {"a": 1}, 0)
            hook(logger.log, {"b": 2}, 0)
            evaluator(leave, part)
        evaluator(logger.log, {"c": 3}, 0)
        hook(logger.log, {"d": 4}, 0)
    summaries = [epoch.summary() for epoch in (part, inner, val, outer)]
    assert summaries == [{"a": 1}, {"b": 2}, {"c": 3}, {"d": 4}]


def test_a_timer_feeds_its_threads_epoch(logger, thread):
    def time(name):
        with logger.timer(name):
            pass

    evaluator = thread()
    with logger.epoch(0) as train:
        val = evaluator(logger.epoch(0, "val").__enter__)
        time("step")
        evaluator(time, "evaluation")
        evaluator(leave, val)
    assert (list(train.summary()), list(val.summary())) == (["time/step"], ["time/evaluation"])


def test_an_epoch_may_be_left_on_another_thread(logger, thread):
    evaluator = thread()
    with logger.epoch(0) as train:
        val = evaluator(logger.epoch(0, "val").__enter__)
        evaluator(logger.log, {"a": 1}, 0)
        leave(val)
        evaluator(logger.log, {"b": 2}, 0)
    assert (val.summary(), train.summary()) == ({"a": 1}, {"b": 2})


def test_an_epoch_outlives_its_thread_and_no_later_thread_inherits_it(logger):
    def on_a_short_thread(*call):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(*call).result()

    logger.log(0, 0)
    val = on_a_short_thread(logger.epoch(0, "val").__enter__)
    logger.log({"a": 1}, 0)
    with logger.epoch(0) as train:
        on_a_short_thread(logger.log, {"b": 2}, 0)
    leave(val)
    assert (val.summary(), train.summary()) == ({"a": 1}, {"b": 2})


def test_epochs_in_generators_may_end_in_any_order(logger):
    def work(name):
        with logger.epoch(0, name) as epoch:
            yield epoch

    first, second = work("first"), work("second")
    older, newer = next(first), next(second)
    next(first, None)
    logger.log({"a": 1}, 0)
    second.close()
    logger.log({"b": 2}, 0)
    assert (older.summary(), newer.summary()) == ({}, {"a": 1})


def test_looking_at_exit_does_not_end_an_epoch(logger, history):
    epoch = logger.epoch(0)
    assert hasattr(epoch, "__exit__")
    with ExitStack() as stack:
        stack.enter_context(epoch)
        assert hasattr(epoch, "__exit__")
        epoch.add(1)
    assert history() == {"epoch/loss": [(0, 1)]}


def test_running_has_what_has_arrived_and_never_waits(fake_device, logger):
    with logger.epoch(0) as epoch:
        logger.log(torch.tensor(1.0), 0)
        epoch.add(torch.tensor(4.0), weight=2)
        logger.log(torch.tensor(9.0), 1)
        assert epoch.running == {}
        fake_device.finish(copies=2)
        eventually(lambda: epoch.running == {"loss": 3.0})
        fake_device.resume()
    assert epoch.summary() == epoch.running == {"loss": 4.5}


def test_latest_has_each_summary_under_the_name_that_it_is_written_with(logger, history):
    for index in range(2):
        with logger.epoch(index, "train"):
            logger.log({"train/loss": 1.0 + index}, 2 * index)
            logger.log({"train/loss": 3.0 + index}, 2 * index + 1)
        with logger.epoch(index, "val") as val:
            val.add({"loss": 5.0 + index})
    with pytest.raises(ZeroDivisionError), logger.epoch(2, "val") as val:
        val.add({"loss": 0.0})
        raise ZeroDivisionError
    written = {name: points[-1][1] for name, points in history().items()}
    assert logger.latest == written == {"train/loss": 4.0, "train/loss_epoch": 3.0, "val/loss": 6.0}


def test_every_rank_has_the_summary_of_all_in_latest_and_its_own_in_running(memory):
    with loggers_in_one_process(3, memory) as (loggers, _):
        epochs = [logger.epoch(0, "val") for logger in loggers]
        for rank, epoch in enumerate(epochs):
            with epoch:
                epoch.add(rank)
        eventually(lambda: all(logger.latest == {"val/loss": 1} for logger in loggers))
        assert [epoch.running for epoch in epochs] == [{"loss": rank} for rank in range(3)]
