"""`count` and `total`. The model tests have the arithmetic, with steps that are given."""

import math
import threading
import time

import numpy as np
import pytest
import torch

from asynclog import AsyncLogError, AsyncLogger, AsyncLogWarning, NonFiniteError
from asynclog.capture.step_clock import measurements
from support.interrupts import each_point
from support.waiting import eventually
from support.waits import no_syncs


def test_a_total_is_exact_whatever_the_dtype(device, logger, history):
    amounts = [2**62 + 1, 2**62 + 1, True, torch.tensor(2**24 + 1, dtype=torch.int32)]
    tensors = [torch.as_tensor(n).to(device) for n in amounts]
    with no_syncs(device):
        for step, n in enumerate(tensors):
            logger.count("tokens", n, step)
            n.zero_()
    logger.count("tokens", np.int8(5), 4)
    logger.count("tokens", step=4)
    assert logger.total("tokens") == (total := 2**63 + 2**24 + 10)
    assert history()["tokens"][::4] == [(0, 2**62 + 1), (4, total)]
    assert logger.latest["tokens"] == total


def test_fractions_add_up_in_float64(logger):
    for _ in range(1000):
        logger.count("hours", torch.tensor(0.25, dtype=torch.bfloat16), 0)
    assert logger.total("hours") == 250


def test_a_total_before_any_count_and_after_closing(memory):
    with AsyncLogger(memory, totals={"tokens": torch.tensor(5), "images": np.int64(7)}) as logger:
        assert (logger.total("tokens"), logger.total("other")) == (5, 0)
        logger.count("tokens", 2)
    assert (logger.total("tokens"), logger.total("images")) == (7, 7)
    assert memory.history == {"tokens": [(0, 7)]}
    with pytest.raises(AsyncLogError, match="closed"):
        logger.count("tokens")


def test_count_returns_and_total_waits_while_the_device_is_busy(fake_device, logger):
    logger.count("tokens", torch.tensor(3), 0)
    totals = []
    (thread := threading.Thread(target=lambda: totals.append(logger.total("tokens")))).start()
    thread.join(0.1)
    assert not totals
    fake_device.resume()
    thread.join()
    assert totals == [3]


# One letter for each call of a step: count, log the loss, log the learning rate, read the total.
LOOPS = ["lc", "cl", "rcl", "lcr", "clr", "cccl", "lclclc", "clclcl", "rcccl", "lct", "ctl"]


@pytest.mark.parametrize("evaluates_first", [False, True])
@pytest.mark.parametrize("first_step", [0, 1, 1000])
@pytest.mark.parametrize("loop", LOOPS)
def test_without_a_step_a_count_finds_that_of_its_loop(memory, loop, first_step, evaluates_first):
    steps = range(first_step, first_step + 6)
    with AsyncLogger(memory, resume_step=first_step) as logger:
        if evaluates_first:
            logger.log({"val": 0}, first_step)
        for step in steps:
            for call in loop:
                if call == "c":
                    logger.count("n")
                elif call == "t":
                    logger.total("n")
                else:
                    logger.log({call: 0}, step)
            if step == steps[3]:
                logger.log({"late": 0}, first_step)
                logger.log({"val": 0}, step)
    assert memory.history["n"] == [(s, (i + 1) * loop.count("c")) for i, s in enumerate(steps)]
    assert logger.step == steps[-1]


@pytest.mark.parametrize("counts_first", [False, True])
@pytest.mark.parametrize("is_given_steps", [False, True])
def test_the_total_is_right_at_each_step_of_a_loop_that_logs_seldom(
    logger, history, counts_first, is_given_steps
):
    for step in range(31):
        if counts_first:
            logger.count("n")
        if step % 10 == 0:
            logger.log(step + 1, step if is_given_steps else None)
        if not counts_first:
            logger.count("n")
    assert history()["n"] == history()["loss"]


def test_a_total_between_the_logs_of_such_a_loop_makes_up_no_point(logger, history):
    for step in range(31):
        if step % 10 == 0:
            logger.log(0, step)
        logger.count("n")
        if step == 25:
            assert logger.total("n") == 26
    assert all(total == step + 1 for step, total in history()["n"])


def test_counts_that_no_log_follows_are_not_held_for_ever(logger, memory, monkeypatch):
    monkeypatch.setattr(measurements, "MAX_WAITING", 10)
    for _ in range(30):
        logger.count("n")
    assert eventually(lambda: memory.history.get("n") == [(0, 30)])


def test_too_many_that_wait_leave_a_few_at_a_time(logger):
    queue, sizes = logger._recorder.queue, []
    logger.log(0, 0, name="score")
    for _ in range(5_000):
        before = queue.position
        logger.count("n")
        sizes.append(queue.position - before)
    assert 100 < max(sizes) < 200 and logger.total("n") == 5_000


def test_counters_in_one_tick_keep_their_own_steps_and_amounts(logger, history):
    with pytest.warns(AsyncLogWarning, match="'b' was given the count -1"):
        for step in range(3):
            logger.count("a", [1, 0.5, 2][step], step)
            logger.count("b", torch.tensor([-1, 2, 3][step]), 10 + step)
        curves = history()
    assert (curves["a"], curves["b"]) == ([(0, 1), (1, 1.5), (2, 3.5)], [(11, 2), (12, 5)])
    assert [[step for step, _ in curves[f"{x}_per_second"]] for x in "ab"] == [[1, 2], [12]]
    assert [type(logger.latest[name]) for name in "ab"] == [float, int]


def test_an_epoch_sums_up_its_own_counts(logger, history):
    logger.log(0, 5)
    with logger.epoch(0, "train"):
        logger.count("n", 100)
    with logger.epoch(0, "val") as val:
        for _ in range(3):
            logger.count("n", 2)
    assert val["n"] == 6
    assert (history()["n"], history()["val/n"]) == ([(5, 106)], [(5, 6)])


@pytest.mark.parametrize("every", [1, 3])
def test_the_rate_is_the_work_over_the_devices_time(fake_device, memory, every):
    work = [(100, 5), (100, 10), (300, 10), (0, 20), (200, 40), (50, 5)]  # n and ms, twice a step
    with AsyncLogger(memory, every=every) as logger, logger.epoch(0) as epoch:
        for step, (n, ms) in enumerate(work):
            for _ in range(2):
                fake_device.work(ms)
                logger.count("tokens", torch.tensor(n), step)
        fake_device.resume()
    rates = {1: dict(enumerate([1e4, 3e4, 0, 5e3, 1e4], 1)), 3: {2: 2e4, 5: 250 / 0.065}}[every]
    assert dict(memory.history["tokens_per_second"]) == pytest.approx(rates)
    assert epoch["tokens_per_second"] == pytest.approx(650 / 0.085)


@pytest.mark.cuda
@pytest.mark.parametrize("transfer", ["kernel", "events"])
def test_on_a_gpu_it_does_not_wait_and_the_rate_is_the_true_one(memory, transfer):
    matrix, labels = torch.randn(4096, 4096, device="cuda"), torch.arange(4096, device="cuda")

    def train(steps):
        for step in steps:
            for _ in range(4):
                matrix @ matrix
            logger.count("tokens", (labels >= step).sum(), step)

    with AsyncLogger(memory, transfer=transfer) as logger:
        train(range(10))
        torch.cuda.synchronize()
        began = time.perf_counter()
        train([10])
        with logger.epoch(0) as epoch, no_syncs():
            train(range(11, 70))
            (done := torch.cuda.Event()).record()
            assert not done.query(), "the host has not run ahead of the device"
        torch.cuda.synchronize()
        true_rate = sum(4096 - step for step in range(10, 70)) / (time.perf_counter() - began)
    rates = [rate for step, rate in memory.history["tokens_per_second"] if step > 10]
    print(f"over the synchronised rate: {epoch['tokens_per_second'] / true_rate:.4f}")
    assert epoch["tokens_per_second"] == pytest.approx(true_rate, rel=0.02)
    assert np.median(rates) == pytest.approx(true_rate, rel=0.02)
    assert logger.total("tokens") == sum(4096 - step for step in range(70))


@pytest.mark.slow
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_in_compiled_code(logger, history, where):
    torch.compiler.reset()
    options = {"backend": "aot_eager"} if where == "cpu" else {"mode": "reduce-overhead"}

    @torch.compile(fullgraph=True, **options)
    def train(labels):
        logger.count("tokens", (labels != -100).sum())
        logger.count("batches")
        return labels * 2

    with torch._dynamo.config.patch(error_on_recompile=True):
        for step in range(5):
            logger.step = step
            train(torch.tensor([1] * step + [-100] * (5 - step), device=where))
    assert history()["tokens"] == list(enumerate([0, 1, 3, 6, 10]))
    assert history()["batches"] == list(enumerate([1, 2, 3, 4, 5]))


def test_what_a_failed_device_had_counted_is_written(fake_device, memory):
    logger = AsyncLogger(memory)
    with pytest.warns(AsyncLogWarning, match="the device has failed"):
        for step in range(4):
            logger.count("n", torch.tensor(10), step)
        fake_device.finish(3)
        fake_device.fail()
        with pytest.raises(AsyncLogError, match="this total lacks values"):
            logger.total("n")
        assert not logger.close()
    assert memory.history["n"] == [(0, 10), (1, 20), (2, 30)]


def test_a_sink_may_read_the_total_while_the_logger_closes():
    totals = []
    with AsyncLogger(lambda step, values: totals.append(logger.total("n"))) as logger:
        logger.count("n", 5, 0)
    assert totals == [5] and logger.close()


def test_a_signal_handler_may_count_and_read_the_total_in_any_count():
    def handler():
        logger.count("n", 100)
        logger.log(0, 1)
        logger.total("n")

    for point in each_point(handler):
        with AsyncLogger(None) as logger:
            logger.log(0, 0)
            logger.count("n")
            point.run(lambda: logger.count("n"))
            assert logger.total("n") == (102 if point.where else 2)


def test_threads_lose_no_count(logger):
    def work():
        for step in range(300):
            logger.count("n", 2)
            logger.log(0, step, name=threading.current_thread().name)

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert logger.total("n") == 2400


def test_an_earlier_calls_error_does_not_cost_the_count(memory):
    with AsyncLogger(memory, on_nonfinite="raise") as logger:
        logger.log(math.nan, 0)
        eventually(lambda: logger._pipeline.diagnostics.deferred)
        with pytest.raises(NonFiniteError):
            logger.count("n", 5)
        assert logger.total("n") == 5


def test_the_users_values_keep_their_names(logger, history):
    with pytest.warns(AsyncLogWarning, match="is now written as 'tokens.*_measured'"):
        for step in range(2):
            logger.count("tokens", 5, step)
            logger.log({"tokens": 5, "tokens_per_second": 1}, step)
        curves = history()
    assert curves["tokens"] == [(0, 5), (1, 5)]
    assert curves["tokens_measured"] == [(0, 5), (1, 10)] and logger.total("tokens") == 10
    assert curves["tokens_per_second"] == [(0, 1), (1, 1)]
    assert len(curves["tokens_per_second_measured"]) == 1


def test_a_count_at_an_earlier_step_joins_the_newest(logger, history):
    with pytest.warns(AsyncLogWarning, match="'n' was counted at step 3 after step 5"):
        logger.count("n", 1, 5)
        logger.count("n", 2, 3)
        assert history() == {"n": [(5, 3)]}


@pytest.mark.parametrize("bad", [-1, math.nan, math.inf])
def test_a_bad_amount_stays_out_of_the_total(logger, bad):
    with pytest.raises(ValueError, match="the count of 'n' must be finite and not negative"):
        logger.count("n", bad, 0)
    with pytest.warns(AsyncLogWarning, match="'n' was given the count .* left out"):
        for n in (2, bad, 3):
            logger.count("n", torch.tensor(n), 0)
        assert logger.total("n") == 5


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        (("n", torch.ones(2, 3)), r"shape \(2, 3\): count its .sum\(\)"),
        (("n", {"a": 1}), "the count of 'n' is of type dict"),
        (("n", "7"), "the count of 'n' is of type str"),
        (("n", torch.tensor(1j)), r"'count\(n\)' is complex"),
        (("n", 1, -1), "the step of 'n'"),
        (({"n": 1},), "count takes a name and then an amount"),
    ],
)
def test_mistakes_raise_and_count_nothing(logger, history, arguments, error):
    with pytest.raises((TypeError, ValueError), match=error):
        logger.count(*arguments)
    assert history() == {}


@pytest.mark.parametrize("totals", [5, {"n": "5"}, {"n": -1}, {"n": math.nan}, {5: 5}])
def test_bad_totals(totals):
    with pytest.raises((TypeError, ValueError), match=r"totals|a name must be"):
        AsyncLogger(None, totals=totals)
