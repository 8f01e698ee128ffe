"""A wandb run that the script uses too: the cases that have no stock run to compare with."""

import itertools
import os
from contextlib import nullcontext

import pytest
import torch
import wandb

from asynclog import AsyncLogger, AsyncLogWarning
from asynclog.sinks import Wandb
from asynclog.sinks.wandb import service, shared_run
from asynclog.sinks.wandb.user_rows import UserRows
from sinks.test_wandb import fast_loop, identity, log_until_helped
from support.interrupts import each_point
from support.waiting import run_script
from support.wandb import axes, curve, online, rows

pytestmark = pytest.mark.slow


def train(run, logger, steps, **watching):
    model = torch.nn.Linear(2, 1)
    run.watch(model, idx=0, **watching)
    for step in steps:
        (loss := model(torch.ones(2)).sum() * (step + 1)).backward()
        logger.log(loss, step)


@pytest.mark.parametrize("steps", [range(5), range(10, 60, 10)], ids=["from zero", "by tens"])
@pytest.mark.parametrize("log_freq", [1, 2])
def test_what_watch_logs_is_at_its_own_step(steps, log_freq):
    with online() as backend, wandb.init() as run, AsyncLogger(run) as logger:
        train(run, logger, steps, log_freq=log_freq)
    found = [(step, sum(bars["bins"]) / 2) for step, bars in backend.charts()["gradients/bias"]]
    assert found == [(step, step + 1) for step in steps[log_freq - 1 :: log_freq]]


def test_watch_with_the_native_step_warns(run):
    logger = AsyncLogger(Wandb(run, native_step=True))
    with pytest.warns(AsyncLogWarning, match="leave out native_step"), logger:
        train(run, logger, range(2), log_freq=1)


def test_a_metric_and_its_axis_that_come_by_different_ways_warn(run):
    run.define_metric("ppl", step_metric="tokens")
    with pytest.warns(AsyncLogWarning, match="log both in one call"), AsyncLogger(run) as logger:
        run.log({"tokens": 100})
        logger.log({"ppl": 3}, 0)


def test_earlier_definitions_are_found_behind_many_rows(run, tmp_path):
    for _ in range(20):
        run.log({"filler": "x" * 20_000})
    run.define_metric("ppl", step_metric="tokens")
    with AsyncLogger(run) as logger:
        logger.log({"ppl": 3, "tokens": 100}, 0)
    run.finish()
    assert axes(tmp_path)["ppl"] == "tokens"


def test_it_warns_if_it_cannot_read_earlier_definitions(run, tmp_path):
    os.rename(run.settings.sync_file, "moved.wandb")
    run.define_metric("ppl")
    with pytest.warns(AsyncLogWarning, match="make them after"), AsyncLogger(run) as logger:
        logger.log(1, 0)
    run.finish()
    assert curve(rows(tmp_path), "loss") == [(0, 1)]


def test_the_step_as_a_metric_is_the_axis_and_other_values_move_aside(run, tmp_path):
    with AsyncLogger(run) as logger:
        logger.log({"loss": 1, "global_step": 5}, 5)
        assert logger.flush()
        with pytest.warns(AsyncLogWarning, match="that of the axis"):
            logger.log({"loss": 1, "global_step": 70}, 6)
            assert logger.flush()
    run.finish()
    first, second = ({k: v for k, v in row.items() if "step" in k} for row in rows(tmp_path))
    assert first == {"_step": 0, "global_step": 5}
    assert sorted(second.values()) == [1, 6, 70]


@fast_loop
def test_the_summary_stands_against_rows_from_the_helper():
    with online() as backend, wandb.init() as run, AsyncLogger(sink := Wandb(run)) as logger:
        first = log_until_helped(logger, sink)
        for step in range(first, first + 300):
            logger.log({"loss": step, "acc": step}, step)
        run.summary["acc"] = -1
    assert (backend.summary["acc"], backend.summary["loss"]) == (-1, step)


@fast_loop
def test_the_helper_waits_only_for_what_this_process_has_sent(run, monkeypatch):
    waits, wait = [], service.wait_for_service

    def waits_of_a_batch(values):
        waits.clear()
        logger.log(values, next(steps))
        assert logger.flush()
        return len(waits) - 1  # that of the flush

    with AsyncLogger(sink := Wandb(run)) as logger:
        steps = itertools.count(log_until_helped(logger, sink))
        monkeypatch.setattr(service, "wait_for_service", lambda run: waits.append(wait(run)))
        waits_of_a_batch({"loss": 1})
        assert waits_of_a_batch({"loss": 1}) == 0
        assert waits_of_a_batch({"new": 1}) == 1
        for send in (run.log, run.summary.update):
            send({"own": 1})
            assert waits_of_a_batch({"loss": 1}) == 1
        run.define_metric("loss", summary="min")
        assert waits_of_a_batch({"loss": 1}) == 1
        assert waits_of_a_batch({"loss": 1}) == 0


@fast_loop
def test_shared_mode_works_with_the_helper_too():
    with online() as backend, wandb.init(settings={"mode": "shared"}) as run:
        with pytest.warns(AsyncLogWarning, match="native_step=True has no effect"):
            logger = AsyncLogger(sink := Wandb(run, native_step=True))
        with logger:
            first = log_until_helped(logger, sink)
            for step in range(first, first + 100):
                logger.log(step, step)
            assert logger.flush() and sink._open_run._helping
    assert curve(backend.rows(), "loss") == identity(first + 100)


@pytest.mark.parametrize("ending", ["", "wandb.teardown()"])
def test_a_script_that_never_finishes_its_run_loses_nothing(tmp_path, ending):
    run_script(f"""
        import wandb
        from asynclog import AsyncLogger

        (logger := AsyncLogger(wandb.init())).log(1, 3)
        wandb.log(dict(own=2), step=3)
        {ending}
    """)
    assert (curve(rows(tmp_path), "loss"), curve(rows(tmp_path), "own")) == ([(3, 1)], [(3, 2)])


def test_reading_the_summary_changes_no_point(run, memory):
    with AsyncLogger(Wandb(run, every=5), memory) as logger:
        for step in range(10):
            with logger.timer("work"):
                pass
            run.summary.get("loss")
            logger.log(step, step)
    assert [step for step, _ in memory.history["time/work"]] == list(range(10))
    assert logger.stats()["Wandb"]["written"] == 2 * 2


def test_a_curve_that_began_before_the_logger_warns(run):
    run.log({"val": 1, "other": 1})
    with pytest.warns(AsyncLogWarning, match="'val' has rows from before"), AsyncLogger(run) as log:
        log.log({"val": 2}, 5)


def test_a_nested_key_that_wandb_spells_with_a_dot_warns(run):
    run.define_metric("val.acc", summary="max")
    with pytest.warns(AsyncLogWarning, match=r"flat key 'val\.acc'"), AsyncLogger(run) as logger:
        logger.log({"val": {"acc": 1}}, 0)


def test_an_object_that_wandb_refuses_holds_up_nothing(run, tmp_path, monkeypatch):
    monkeypatch.setattr(wandb.Html, "bind_to_run", lambda *_, **__: int("refused"))
    with pytest.warns(AsyncLogWarning) as caught, AsyncLogger(run) as logger:
        logger.log({"page": wandb.Html("a")}, 0)
        logger.log(1, 1)
    run.finish()
    assert "wandb refuses 'page'" in str(caught[0].message)
    assert curve(rows(tmp_path), "loss") == [(1, 1)]


def test_a_signal_handler_can_flush_in_the_middle_of_the_users_call(run, monkeypatch):
    monkeypatch.setattr(shared_run, "_LOCK_TIMEOUT_S", 0.01)
    monkeypatch.setattr(UserRows, "log", lambda *_: flushed.append(logger.flush(20)))
    flushed = []
    with AsyncLogger(run) as logger:
        logger.log(1, 0)
        run.log({"own": 1})
    assert flushed == [True]


def test_a_logger_in_a_forked_child_has_its_axis(tmp_path):
    run_script("""
        import multiprocessing, wandb
        from asynclog import AsyncLogger

        def evaluate():
            with AsyncLogger(run) as logger:
                logger.log({"val": 1}, 100)

        with wandb.init() as run, AsyncLogger(run) as logger:
            logger.log(1, 0)
            logger.flush()
            child = multiprocessing.get_context("fork").Process(target=evaluate)
            child.start()
            child.join()
    """)
    assert curve(rows(tmp_path), "val") == [(100, 1)]
    assert axes(tmp_path)["val"] == "global_step"


@pytest.mark.parametrize("began_with_logger", [False, True])
def test_a_resumed_run_goes_on(began_with_logger):
    with online() as backend:
        with wandb.init(id="first") as run, AsyncLogger(run if began_with_logger else None) as log:
            log.log(1, 10) if began_with_logger else run.log({"loss": 1}, step=10)
        told = pytest.warns(AsyncLogWarning, match="'loss' has rows from before")
        with wandb.init(id="first", resume="must") as run:
            step = run.step
            with nullcontext() if began_with_logger else told, AsyncLogger(run) as logger:
                assert run.step == step
                logger.log(2, 20)
                run.log({"val": 3})
    assert backend.charts()["loss"][-1] == (20, 2)
    assert backend.charts()["val"] == [(20, 3)]


def test_a_point_that_is_held_goes_before_the_scripts_own_use_of_its_name(run):
    with AsyncLogger(run, reduce={"rows": "sum"}) as logger:
        logger.log({"accuracy": 0.5, "rows": 1}, 0)
        run.log({"accuracy": 0.9})
        logger.log({"rows": 1, "f1": 0.25}, 0)
        assert (run.summary["f1"], run.summary["rows"]) == (0.25, 2)
    assert run.summary["accuracy"] == 0.9
    run.finish()
    assert curve(rows("."), "rows") == [(0, 2)]


def test_ctrl_c_in_the_scripts_own_call_leaves_no_lock_held(run):
    with AsyncLogger(run):
        shared = run._asynclog_shared
        for point in each_point():
            point.run(lambda: shared._on_loop_log(0))
            assert not shared._lock._is_owned(), point.where
