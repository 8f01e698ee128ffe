"""Counts, timers, `track` and watches land on the step of their pass, with `logger.step` unset.

A pass is a string. F is the forward and backward pass, and O the optimizer's step. L logs the loss,
C counts, and T is a timer. The other letters are in `Loop`. The gradient is the step's own number.
"""

import math
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from asynclog import AsyncLogger, AsyncLogWarning
from asynclog.sinks import Memory
from support.interrupts import each_point
from support.ranks import loggers_in_one_process
from support.waiting import eventually


class Loop:
    def __init__(self, logger, watches=False, name="loss"):
        self.logger, self.name = logger, name
        self.model = nn.ParameterDict({"w": torch.ones(()), "v": torch.ones(())})
        self.optimizers = [torch.optim.SGD([p], lr=0) for p in (self.model["w"], self.model["v"])]
        self.val_step = 0
        if watches:
            logger.watch(self.model, self.optimizers[:watches], stats="grad_max")

    def run(self, letters, steps, log_every=1):
        for step in steps:
            for letter in letters:
                if letter != "L" or step % log_every == 0:
                    self.do(letter, step)

    def do(self, letter, step):
        logger = self.logger
        match letter:
            case "F" | "N":
                self.model.zero_grad()
                loss = self.model["w"] + self.model["v"]
                for _ in range(20):
                    loss = loss.clone()
                (loss * (step if letter == "F" else math.nan)).backward()
            case "O" | "P":
                self.optimizers[letter == "P"].step()
            case "L":
                logger.log(1.0, step, name=self.name)
            case "R":
                logger.log(0.1, step, name="lr")
            case "C":
                logger.count("n")
            case "T":
                with logger.timer("block"):
                    pass
            case "(":
                self.timer = logger.timer("block")
                self.timer.__enter__()
            case ")":
                self.timer.__exit__(None, None, None)
            case "V" if step % 5 == 4:
                self.validate()
            case "W" if step % 5 == 4:
                (thread := threading.Thread(target=self.validate)).start()
                thread.join()
            case "E" if step % 5 == 4:
                logger.log(0.5, step // 5, name="mean")

    def validate(self):
        for _ in range(8):
            self.logger.log(0.5, self.val_step, name="score")
            self.val_step += 1


def steps_of(points):
    return [step for step, _ in points]


def assert_placed(curves, letters, steps):
    """Each kind of measurement in the pass has one point at each of these steps."""
    steps = list(steps)
    if "C" in letters:
        assert curves["n"] == [(s, (i + 1) * letters.count("C")) for i, s in enumerate(steps)]
    if "T" in letters or "(" in letters:
        assert steps_of(curves["time/block"]) == steps
    if "O" in letters:
        assert curves["grad_max/w"] == [(step, step) for step in steps]
    if "P" in letters:
        assert curves["grad_max/v"] == [(step, step) for step in steps]


def run(logger, letters, steps, log_every=1, name="loss"):
    Loop(logger, ("O" in letters) + ("P" in letters), name).run(letters, steps, log_every)


@pytest.fixture
def stand_still(monkeypatch):
    """Lets 35 s pass for the step clock."""
    clock = SimpleNamespace(monotonic=time.monotonic)
    for module in ("clock", "measurements", "optimizers"):
        monkeypatch.setattr(f"asynclog.capture.step_clock.{module}.time", clock)
    monkeypatch.setattr("asynclog.engine.worker.TICK_S", 0.01)

    def stand_still():
        earlier = clock.monotonic
        clock.monotonic = lambda: earlier() + 35

    return stand_still


PASSES = """
    TCL LTC TLC CLT (L)C TCFL FTCL FLTC (F)LC TCFOL FOTCL FOLTC FLOTC TFLCO C(FOL) RTCFOL RFTCL
    RFLTCO CFCFCF(O)L FLCFLCOT TFOFPLC CFLOFPT
"""


@pytest.mark.parametrize("first", [0, 10])
@pytest.mark.parametrize("letters", PASSES.split())
def test_before_or_after_the_log(logger, history, letters, first):
    run(logger, letters, range(first, first + 5))
    assert_placed(history(), letters, range(first, first + 5))


@pytest.mark.parametrize("first", [0, 10])
@pytest.mark.parametrize("letters", ["FOL", "FLO", "TCFOL", "FLOTC", "LTC"])
def test_track_is_at_the_step_of_the_rest(logger, history, letters, first):
    loop = Loop(logger, "O" in letters)
    for index in range(3):
        with logger.epoch(index) as epoch:
            start = first + 4 * index
            loop.run(letters, epoch.track(range(start, start + 4), quiet=True))
        with logger.epoch(index, "val") as val:
            list(val.track(range(3), quiet=True))
    assert_placed(history(), letters, range(first, first + 12))
    assert steps_of(history()["time/data_wait"]) == list(range(first, first + 12))
    assert steps_of(history()["time/val/data_wait"]) == [first + 3, first + 7, first + 11]


@pytest.mark.parametrize("name", ["loss/dev_0", "val_head/loss", "epoch_test", "nll"])
@pytest.mark.parametrize("letters", ["TCFOL", "FLOTC"])
def test_the_name_of_the_loss_does_not_matter(logger, history, letters, name):
    run(logger, letters, range(1, 31), name=name)
    assert_placed(history(), letters, range(1, 31))


@pytest.mark.parametrize("first", [0, 1, 1_003])
@pytest.mark.parametrize("letters", ["TCFOL", "FOLTC", "TFLOC", "CFCFOTL", "TFOFPLC"])
def test_a_watch_numbers_the_passes_that_log_nothing(logger, history, letters, first):
    run(logger, letters, range(first, first + 35), log_every=10)
    assert_placed(history(), set(letters) & {*"OP"}, range(first, first + 35))


@pytest.mark.parametrize("letters", ["TCL", "LTC", "TCFL", "FLTC", "FTCL"])
def test_counts_and_timers_of_such_passes_join_the_next_log(logger, history, letters):
    run(logger, letters, range(201), log_every=100)
    assert history()["n"] == [(0, 1), (100, 101), (200, 201)]
    assert steps_of(history()["time/block"]) == [0, 100, 200]


@pytest.mark.parametrize("log_every", [1, 100])
@pytest.mark.parametrize(
    ("usual", "rare"), [("L", "LT"), ("L", "TL"), ("FL", "FLT"), ("FL", "FTL"), ("FOL", "FOLT")]
)
def test_a_timer_at_every_100th_step(logger, history, usual, rare, log_every):
    loop = Loop(logger, "O" in usual)
    for step in range(201):
        loop.run(usual if step % 100 else rare, [step], log_every)
    assert steps_of(history()["time/block"]) == [0, 100, 200]


@pytest.mark.parametrize("rare", ["FLT", "FTL", "(F)L", "(FL)", "FOLT", "FTOL", "FLTV", "FL(V)"])
def test_a_timer_that_first_comes_in_the_middle_of_the_run(logger, history, rare):
    loop = Loop(logger, "O" in rare)
    for step in range(32):
        loop.run(rare if step % 10 == 9 else "FOL" if "O" in rare else "FL", [step])
    assert steps_of(history()["time/block"]) == [9, 19, 29]


@pytest.mark.parametrize("first_epoch", [0, 1])
def test_a_loss_at_the_epochs_index_merges_no_optimizer_steps(logger, history, first_epoch):
    loop = Loop(logger, watches=True)
    with pytest.warns(AsyncLogWarning, match="watch numbers them itself"):
        for epoch in range(3):
            loop.run("FO", range(20 * epoch, 20 * epoch + 20))
            loop.run("L", [first_epoch + epoch])
    assert_placed(history(), "FO", range(60))


def test_nor_does_it_move_the_step_of_a_nan(logger):
    loop = Loop(logger, watches=True)
    with pytest.warns(AsyncLogWarning) as caught:
        for step in range(60):
            loop.run("NO" if step == 50 else "FO", [step])
            if step % 20 == 19:
                loop.run("L", [step // 20])
        logger.flush()
    assert "at step 50" in str(caught[-1].message)


@pytest.mark.parametrize("names", [["val/loss"], ["train/loss", "val/loss", "lr"]])
def test_a_loop_that_logs_only_at_evaluations_before_the_step(logger, history, names):
    loop = Loop(logger, watches=True)
    for step in range(50):
        if step % 20 == 0:
            logger.log(dict.fromkeys(names, 1.0), step)
        loop.run("FO", [step])
    assert_placed(history(), "FO", range(50))


@pytest.mark.parametrize("letters", ["FO", "FFO", "FOFP", "FOV", "FOW"])
def test_a_loop_that_never_logs_its_step(logger, history, letters):
    run(logger, letters, range(12))
    assert_placed(history(), letters, range(12))


@pytest.mark.parametrize("other", "VWE")
@pytest.mark.parametrize("first", [0, 100])
@pytest.mark.parametrize("letters", ["TCL_", "LTC_", "L_TC", "TC_L", "TCFOL_", "FLO_TC", "_TCFOL"])
def test_steps_of_another_kind_move_nothing(logger, history, letters, first, other):
    run(logger, letters.replace("_", other), range(first, first + 15))
    assert_placed(history(), letters, range(first, first + 15))


@pytest.mark.parametrize("letters", ["CFLV", "FLCV"])
def test_nor_do_they_cost_points_on_an_axis(memory, letters):
    with AsyncLogger("run.jsonl", memory, axis="n") as logger:
        run(logger, letters, range(15))
    assert memory.history["n"] == [(step, step + 1) for step in range(15)]
    assert len(memory.history["loss"]) == 15


@pytest.mark.parametrize("name", ["loss", "score"])
@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("letters", ["TCFL", "(F)L", "FTL", "TCFOL", "FLOTC"])
def test_an_evaluation_before_the_loop(logger, history, letters, first, name):
    logger.log(1.0, 0, name=name)
    run(logger, letters, range(first, 6))
    assert_placed(history(), letters, range(first, 6))


@pytest.mark.parametrize("letters", ["TCFOL", "FLOTC", "LTC", "FO"])
def test_a_resumed_run(memory, letters):
    with AsyncLogger(memory) as logger:
        run(logger, letters, range(4))
        state = logger.state_dict()
    with AsyncLogger(memory) as logger:
        logger.load_state_dict(state)
        run(logger, letters, range(4, 8))
    assert_placed(memory.history, letters, range(8))


@pytest.mark.parametrize("letters", ["TCFOL", "FLOTC"])
def test_a_loop_that_stands_still(stand_still, logger, memory, history, letters):
    loop = Loop(logger, watches=True)
    for steps in (range(14), range(14, 17)):
        loop.run(letters, steps, log_every=10)
        stand_still()
        for name in ("n", "time/block", "grad_max/w"):
            eventually(lambda: steps[-1] in dict(memory.history.get(name, ())))  # noqa: B023
    loop.run(letters, range(17, 22), log_every=10)
    assert_placed(history(), "O", range(22))
    assert all(total == step + 1 for step, total in history()["n"])


def test_the_nan_alarm_does_not_wait_for_it(stand_still):
    cases = []
    with AsyncLogger(None, on_nonfinite=lambda *case: cases.append(case)) as logger:
        loop = Loop(logger, watches=True)
        loop.run("FOL", range(3), log_every=10)
        loop.run("NO", [3])
        stand_still()
        eventually(lambda: logger._pipeline.diagnostics.deferred)
    assert cases[0][1] == 3


def test_nor_does_a_timer_that_is_all_there_is(stand_still, logger, memory):
    run(logger, "T", [0])
    stand_still()
    assert eventually(lambda: memory.history.get("time/block"))


def test_steps_that_take_over_30_s(stand_still, logger, memory, history):
    loop = Loop(logger)
    for step in range(3):
        loop.run("TCFCF", [step])
        stand_still()
        eventually(lambda: not logger._recorder.step_clock.is_waiting)
        loop.run("CFL", [step])
    assert_placed(history(), "TCCC", range(3))


@pytest.mark.parametrize(("letters", "log_every"), [("CFOL", 1), ("FLOC", 1), ("CFOL", 4)])
def test_ranks(memory, letters, log_every):
    with loggers_in_one_process(2, memory) as (_, on_all):
        on_all(lambda logger: run(logger, letters, range(1, 11), log_every))
    counted = [step for step in range(1, 11) if step % log_every == 0 or step > 8]
    assert memory.history["n"] == [(step, 2 * step) for step in counted]
    assert memory.history["grad_max/w"] == [(step, step) for step in range(1, 11)]


def test_log_stops_paying_for_a_timer_that_does_not_come_again(logger):
    run(logger, "T", [0])
    run(logger, "L", range(3_000))
    assert not logger._recorder.log_listeners


def test_a_thread_that_never_logs_follows_the_one_that_does(logger, history):
    loop = Loop(logger)
    with ThreadPoolExecutor(1) as pool:
        for step in range(10, 15):
            pool.submit(loop.run, "TC", [step]).result()
            loop.run("FL", [step])
    assert_placed(history(), "TC", range(10, 15))


@pytest.mark.parametrize("letters", ["TCL", "LTC"])
def test_ctrl_c_in_a_log_loses_and_moves_no_measurement(letters):
    for point in each_point():
        with AsyncLogger(memory := Memory()) as logger:
            loop = Loop(logger)
            loop.run(letters, range(3))
            before, after = letters.split("L")
            loop.run(before, [3])
            point.run(lambda: loop.run("L", [3]))  # noqa: B023
            loop.run("L" + after, [3])
            loop.run(letters, range(4, 6))
        assert_placed(memory.history, letters, range(6))


def test_a_timer_around_an_evaluation_takes_the_evaluations_step(logger, history):
    loop = Loop(logger)
    for step in range(300):
        loop.run("FL", [step], log_every=10)
        if step % 100 == 99:
            loop.run("T", [step])
            logger.log(0.5, step, name="score")
    assert steps_of(history()["time/block"]) == [99, 199, 299]


def test_an_evaluation_that_shares_a_name_with_the_loss_moves_no_watch(logger, history):
    loop = Loop(logger, watches=True)
    for step in range(40):
        if step % 15 == 0:
            logger.log({"val/loss": 1, "lr": 0.1}, step)
        loop.run("FO", [step])
        if step % 10 == 0:
            logger.log({"loss": 1, "lr": 0.1}, step)
    assert_placed(history(), "O", range(40))


def test_a_new_timer_follows_a_second_phase_that_counts_from_0_again(logger, history):
    run(logger, "FL", range(30))
    run(logger, "TFL", range(10), name="finetuning")
    assert_placed(history(), "T", range(10))


def test_a_loop_that_sets_its_step_leaves_no_logs_behind(logger):
    with logger.epoch(0) as epoch:
        for step in epoch.track(range(50), quiet=True):
            logger.step = step
            for name in ("loss", "lr", "norm"):
                logger.log(0, name=name)
        [source] = logger._recorder.step_clock._sources
        assert not source._others


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("logs_its_index", [True, False])
def test_a_long_epoch_without_logs_stays_at_its_index(logger, history, logs_its_index, first):
    loop, indices = Loop(logger), list(range(first, first + 3))
    for index in indices:
        with logger.epoch(index) as epoch:
            loop.run("TC", epoch.track(range(2_500), quiet=True))
            if logs_its_index:
                loop.run("L", [index])
    curves = history()
    assert steps_of(curves["time/block"]) == steps_of(curves["time/data_wait"]) == indices
    assert curves["n"] == list(zip(indices, [2_500, 5_000, 7_500], strict=True))


def test_so_does_one_that_the_logger_is_not_told_of(logger, history):
    loop = Loop(logger)
    with pytest.warns(AsyncLogWarning, match="counts of 'n' stay at one step, and have no rate"):
        for index in range(3):
            loop.run("TC", range(2_500))
            loop.run("L", [index])
    assert steps_of(history()["time/block"]) == [0, 1, 2]
    assert history()["n"] == [(0, 2_500), (1, 5_000), (2, 7_500)]


def test_and_so_does_a_slow_one(stand_still, logger, history):
    loop = Loop(logger)
    for index in (1, 2, 3):
        with logger.epoch(index):
            loop.run("TC", range(3))
            stand_still()
            eventually(lambda: not logger._recorder.step_clock.is_waiting)
            loop.run("TC", range(3))
    assert steps_of(history()["time/block"]) == [1, 2, 3]
    assert history()["n"] == [(1, 6), (2, 12), (3, 18)]


@pytest.mark.parametrize("rare", ["FTL", "TFL", "FLT"])
def test_a_rare_timer_that_also_comes_after_the_loop_stays_at_the_last_step(logger, history, rare):
    loop = Loop(logger)
    for step in range(25):
        loop.run("FL" if step % 10 else rare, [step])
    loop.run("T", [24])
    assert steps_of(history()["time/block"]) == [0, 10, 20, 24]


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("letters", ["TCFO", "FOTC", "TFOFPC"])
def test_beside_a_watch_counts_and_timers_follow_the_epochs_index(logger, history, letters, first):
    loop, indices = Loop(logger, 1 + ("P" in letters)), list(range(first, first + 3))
    with pytest.warns(AsyncLogWarning, match="watch numbers them itself"):
        for number, index in enumerate(indices):
            with logger.epoch(index):
                loop.run(letters, range(20 * number, 20 * number + 20))
                loop.run("L", [index])
    assert_placed(history(), set(letters) & {*"OP"}, range(60))
    assert history()["n"] == list(zip(indices, [20, 40, 60], strict=True))
    assert steps_of(history()["time/block"]) == indices


@pytest.mark.parametrize("letters", ["LFOTC", "TCFOL", "LFOFP"])
def test_a_loop_that_logs_only_evaluations_beside_counts(logger, history, letters):
    run(logger, letters, range(50), log_every=20, name="val/loss")
    assert_placed(history(), set(letters) & {*"OP"}, range(50))
    assert all(total == step + 1 for step, total in history().get("n", ()))


@pytest.mark.parametrize("letters", ["TCFOL", "FLOTC", "C(FO)L"])
def test_a_step_that_is_set_for_one_pass(logger, history, letters):
    loop = Loop(logger, watches=True)
    for step in range(10, 20):
        logger.step = step if step == 15 else None
        loop.run(letters, [step])
    assert_placed(history(), letters, range(10, 20))


@pytest.mark.parametrize("log_every", [1, 10, 100])
@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("rare", ["FLC", "FLTC", "FLRT"])
def test_a_count_or_a_timer_after_every_100th_log(logger, history, rare, first, log_every):
    loop = Loop(logger)
    for step in range(first, 301):
        loop.run("FL" if step % 100 else rare, [step], log_every)
    assert_placed(history(), rare, range(100 * first, 301, 100))


@pytest.mark.parametrize("at", range(5))
@pytest.mark.parametrize("letters", ["TCFOL", "FLOTC"])
def test_a_loop_that_stands_still_within_a_pass(stand_still, logger, history, letters, at):
    loop = Loop(logger, watches=True)
    loop.run(letters, range(6))
    loop.run(letters[:at], [6])
    stand_still()
    eventually(lambda: not logger._recorder.step_clock.is_waiting)
    loop.run(letters[at:], [6])
    loop.run(letters, range(7, 10))
    assert_placed(history(), letters, range(10))
