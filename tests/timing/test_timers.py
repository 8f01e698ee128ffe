"""Timers and tracked epochs, on a device whose clock the test sets."""

import os
import pty
import subprocess
import sys
import termios
import threading
import time
from contextlib import suppress

import pytest

from asynclog import AsyncLogWarning
from support.waiting import environment, write_script


@pytest.mark.parametrize("users_first", [True, False])
def test_timings_are_renamed_for_the_users_names(fake_device, logger, history, users_first):
    fake_device.resume()
    mine = {"time/block": 7.0, "time/data_wait": 8.0}
    with pytest.warns(AsyncLogWarning, match="is now written as 'time/.*_measured'") as caught:
        if users_first:
            logger.log(mine, 0)
        with logger.epoch(0) as epoch:
            for step in epoch.track([1, 2], quiet=True):
                with logger.timer("block", step):
                    fake_device.work(2)
                logger.log(mine, step)
    curves = history()
    assert len(caught) == 1
    assert curves["time/block"][-2:] == [(1, 7), (2, 7)]
    assert curves["time/data_wait"][-2:] == [(1, 8), (2, 8)]
    assert curves["time/block_measured"] == [(1, 2), (2, 2)]
    assert len(curves["time/data_wait_measured"]) == 2


def test_a_timer_and_track_never_share_a_curve(fake_device, logger, history):
    fake_device.resume()
    with pytest.warns(AsyncLogWarning, match=r"what timer\(\) measures"), logger.epoch(0) as epoch:
        for step in epoch.track([0], quiet=True):
            with logger.timer("data_wait", step):
                fake_device.work(2_000)
    assert history()["time/data_wait_measured"] == [(0, 2_000)]
    assert history()["time/data_wait"][0][1] < 1_000


def test_timers_nest_and_take_the_step_of_the_next_log(fake_device, logger, history):
    for step in (10, 20):
        with logger.timer("step"):
            with logger.timer("forward"):
                fake_device.work(step)
            logger.log(1, step)
            fake_device.work(1)
    with logger.timer("given", 15):
        fake_device.work(2)
    with logger.timer("last"):
        fake_device.work(3)
    assert logger.step == 20
    fake_device.resume()
    assert history() == {
        "loss": [(10, 1), (20, 1)],
        "time/forward": [(10, 10), (20, 20)],
        "time/step": [(10, 11), (20, 21)],
        "time/given": [(15, 2)],
        "time/last": [(20, 3)],
    }


def test_a_timer_can_be_kept_and_a_failed_block_is_not_timed(fake_device, logger, history):
    fake_device.resume()
    timer = logger.timer("block")
    with logger.epoch(0) as epoch:
        for ms in (1, 3):
            with timer:
                fake_device.work(ms)
        with suppress(KeyError), timer:
            fake_device.work(100)
            raise KeyError
    assert epoch["time/block"] == 2
    assert history()["time/block"] == [(0, 2)]


def test_on_the_cpu_it_is_host_time(logger, history):
    with logger.timer("block"):
        time.sleep(0.02)
    assert history()["time/block"][0][1] >= 20


def test_track_logs_the_devices_rate_and_the_hosts_wait(fake_device, logger, history):
    def loader():
        for ms in (10, 40):
            time.sleep(0.005)
            yield ms

    with logger.epoch(0) as train:
        for step, ms in enumerate(train.track(loader())):
            fake_device.work(ms)
            logger.log(1, step)
    with logger.epoch(0, "val") as val:
        for ms in val.track(loader()):
            fake_device.work(ms)
    fake_device.resume()
    curves = history()
    assert curves["time/steps_per_second"] == [(0, 100), (1, 25)]
    assert curves["time/val/steps_per_second"] == [(1, pytest.approx(2 / 0.05))]
    waits = curves["time/data_wait"] + curves["time/val/data_wait"]
    assert [step for step, _ in waits] == [0, 1, 1] and min(ms for _, ms in waits) >= 5
    assert train.summary() == {"loss": 1}


@pytest.mark.parametrize(("idle_ms", "advised"), [(0, False), (7, True)])
def test_the_last_line_advises_only_when_the_device_sat_idle(
    fake_device, logger, capsys, idle_ms, advised
):
    def loader():
        for _ in range(4):
            time.sleep(0.01)
            fake_device.work(idle_ms)
            yield

    fake_device.resume()
    with logger.epoch(3) as epoch:
        for _ in epoch.track(loader()):
            fake_device.work(10 - idle_ms)
            logger.log(0.5)
    logger.flush()
    line, *advice = capsys.readouterr().err.splitlines()
    assert line.startswith("epoch 3: loss=0.5; 4 steps in 0.04 s (100.0/s); data wait ")
    assert line.endswith(f"GPU idle for data {idle_ms * 10}%")
    assert bool(advice) == advised


def test_breaking_out_and_quiet(logger, history, capsys):
    with logger.epoch(0) as epoch:
        for step in epoch.track(iter(range(100)), quiet=True):
            logger.log(1, step)
            if step == 2:
                break
    assert [step for step, _ in history()["time/data_wait"]] == [0, 1]
    assert capsys.readouterr().err == ""


def test_in_a_terminal_the_bar_shows_running_values():
    script = write_script("""
        import time
        from asynclog import AsyncLogger

        with AsyncLogger(None) as logger, logger.epoch(0, "val") as epoch:
            for _ in epoch.track(range(3)):
                epoch.add({"loss": 0.25, "a_name_that_does_not_fit": 1})
                epoch.summary()
                time.sleep(0.3)
    """)
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    subprocess.run(
        [sys.executable, script], stderr=theirs, env=environment(COLUMNS="80"), check=True
    )
    shown = os.read(ours, 2**16).decode()
    for descriptor in (ours, theirs):
        os.close(descriptor)
    assert any("2/3" in frame and "loss=0.25, +1 more]" in frame for frame in shown.split("\r")), (
        shown
    )


def test_a_running_timer_waits_for_its_log_through_epochs_and_flushes(logger, history):
    for step in (0, 10, 20):
        with logger.timer("evaluation"), logger.epoch(step, "val"):
            logger.flush()
        logger.log(1, step)
    assert [step for step, _ in history()["time/evaluation"]] == [0, 10, 20]


def test_leaving_while_another_thread_is_fetching(logger):
    fetching, release = threading.Event(), threading.Event()

    def loader():
        fetching.set()
        yield release.wait()

    with logger.epoch(0) as epoch:
        thread = threading.Thread(target=next, args=[epoch.track(loader(), quiet=True)])
        thread.start()
        fetching.wait()
        epoch.add(1)
    release.set()
    thread.join()
    assert epoch["loss"] == 1


def test_a_timer_around_the_setting_of_the_step_takes_the_new_one(logger, history):
    for step in (10, 20):
        with logger.timer("with_log"), logger.timer("outer"):
            logger.step = step
            logger.log(1)
            logger.step += 1
        with logger.timer("without"):
            logger.step += 1
    assert [step for step, _ in history()["time/with_log"]] == [10, 20]
    assert [step for step, _ in history()["time/without"]] == [12, 22]


def test_a_timer_that_waits_takes_the_step_that_is_set(logger, history):
    with logger.timer("setup"):
        pass
    logger.step = 10
    logger.step = 11
    logger.log(1)
    assert [step for step, _ in history()["time/setup"]] == [10]


def test_a_timer_follows_its_loop_when_that_starts_again(logger, history):
    with pytest.warns(AsyncLogWarning, match="went back"):
        for step in (0, 1, 2, 0, 1):
            with logger.timer("block"):
                pass
            logger.log(1, step)
        assert [step for step, _ in history()["time/block"]] == [0, 1, 2, 0, 1]


def test_timers_do_not_pile_up_behind_late_steps(logger, history):
    for name, step in [("loss", 500), *(("late", step) for step in range(100))]:
        with logger.timer("block"):
            pass
        logger.log(1, step, name=name)
    assert len(logger._recorder.log_listeners) < 20
    assert [step for step, _ in history()["time/block"]] == [500]
