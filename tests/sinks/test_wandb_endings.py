"""How a wandb run ends: its exit code, and its last upload."""

import re
import shlex
import signal
import subprocess
import sys
import time
from contextlib import suppress

import pytest
import wandb

from asynclog import AsyncLogger, AsyncLogWarning
from asynclog.engine import barriers
from asynclog.sinks import Wandb
from sinks.test_wandb import identity
from support.waiting import environment, eventually, run_script, start_python, write_script
from support.wandb import Backend, curve, exit_code, online, rows

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("errors", "code"),
    [
        ([StopIteration], 0),
        ([ValueError], 1),
        ([KeyboardInterrupt], 255),
        ([ValueError, StopIteration], 1),
        ([StopIteration, KeyboardInterrupt], 255),
        ([ValueError, KeyboardInterrupt], 1),
    ],
)
def test_the_worst_outcome_of_its_loggers_ends_a_run(tmp_path, errors, code):
    loggers = [AsyncLogger(Wandb(dir=str(tmp_path))) for _ in errors]
    for logger, error in zip(loggers, errors, strict=True):
        with suppress(error), logger:
            raise error
    assert exit_code(tmp_path) == code


def test_an_exit_that_was_caught_is_no_failure(tmp_path):
    with AsyncLogger(Wandb(dir=str(tmp_path))), suppress(SystemExit):
        sys.exit(2)
    assert exit_code(tmp_path) == 0
    wandb.teardown()  # wandb remembers the code for as long as its service runs


@pytest.mark.parametrize(
    ("target", "ending", "status", "code"),
    [
        ("Wandb()", "sys.exit(3)", 3, 3),
        ("Wandb()", "signal.raise_signal(signal.SIGTERM)", -signal.SIGTERM, 255),
        ("wandb.init()", "signal.raise_signal(signal.SIGTERM)", -signal.SIGTERM, 255),
        ("Tracker(wandb.init())", "signal.raise_signal(signal.SIGTERM)", -signal.SIGTERM, 255),
    ],
)
def test_the_end_of_the_script_ends_the_run(tmp_path, target, ending, status, code):
    source = f"""
        import signal, sys, wandb
        from asynclog import AsyncLogger
        from asynclog.sinks import Tracker, Wandb

        logger = AsyncLogger({target}, catch_sigterm=True)
        logger.log(0, 0)
        {ending}
    """
    run_script(source, status=status)
    assert exit_code(tmp_path) == code
    assert curve(rows(tmp_path), "loss", "_step") == identity(1)


def log_steps(logger):
    for step in range(100):
        logger.log(step, step)


def sync(advice, backend):
    """Runs the command in a warning."""
    command = shlex.split(re.search(r"wandb sync .*", str(advice))[0])
    env = environment(**backend.environment())
    subprocess.run([sys.executable, "-m", *command], env=env, check=True, timeout=120)


def test_close_waits_for_a_backend_that_comes_back(monkeypatch):
    with online() as backend:
        backend.stream_status = 500
        logger = AsyncLogger(sink := Wandb(project="tests", id="run1"))
        log_steps(logger)
        assert logger.flush()
        finish = sink.run.finish

        def finish_after_outage(*arguments):
            time.sleep(3.5)
            backend.stream_status = 200
            finish(*arguments)

        monkeypatch.setattr(barriers, "STALL_S", 2.5)
        monkeypatch.setattr(sink.run, "finish", finish_after_outage)
        assert logger.close()
        assert backend.charts()["loss"] == identity(100) and backend.exit_code == 0
        assert sink._replay_arguments() == ["wandb:team/tests/run1"]


def test_after_a_deadline_the_advice_delivers_and_so_does_the_exit():
    source = """
        import os, warnings
        from asynclog import AsyncLogger
        from asynclog.sinks import Wandb
        from asynclog.sinks.wandb import runs

        runs.STALL_S = 600  # however long the other upload takes
        os.mkdir("it's $here")
        logger = AsyncLogger(Wandb(project="tests", dir="it's $here"))
        for step in range(100):
            logger.log(step, step)
        logger.flush()
        with warnings.catch_warnings(record=True) as caught:
            print(logger.close(2), *(each.message for each in caught), "\\nend", flush=True)
    """
    with Backend() as down, Backend() as other:
        down.stream_status = 500
        with start_python(write_script(source), **down.environment()) as child:
            try:
                said = "".join(iter(child.stdout.readline, "end\n"))
                assert said.startswith("False")
                sync(said, other)
                assert other.charts()["loss"] == identity(100)
                down.stream_status = 200
                eventually(lambda: child.poll() is not None)
            finally:
                child.kill()
            assert child.returncode == 0 and "Traceback" not in child.stderr.read()
        assert down.charts()["loss"] == identity(100)


@pytest.mark.parametrize("cause", ["refusal", "refusal of a given run", "timeout"])
def test_close_is_false_if_wandb_gives_up(cause):
    if cause == "timeout" and "finish_timeout" not in wandb.Settings.model_fields:
        pytest.skip("this wandb has no finish_timeout")
    with online() as backend:
        backend.stream_status = 500 if cause == "timeout" else 400
        settings = {"finish_timeout": 0.2} if cause == "timeout" else {}
        run = wandb.init() if "given" in cause else None
        logger = AsyncLogger(run or Wandb(project="tests", settings=settings))
        log_steps(logger)
        with pytest.warns(AsyncLogWarning, match="gave up uploading.*\n? *wandb sync"):
            if run:
                run.finish()
            assert not logger.close()
