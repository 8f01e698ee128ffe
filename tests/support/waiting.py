"""Waiting for conditions and for child processes, with deadlines."""

import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
DEADLINE_S = 60


def eventually(condition):
    """The first true result of `condition`."""
    deadline = time.monotonic() + DEADLINE_S
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return result


def environment(**extra):
    paths = [str(ROOT), str(ROOT / "tests"), os.environ.get("PYTHONPATH")]
    inherited = {k: v for k, v in os.environ.items() if k != "WANDB_SERVICE"}  # it starts its own
    return {**inherited, "PYTHONPATH": os.pathsep.join(filter(None, paths)), **extra}


def write_script(source):
    path = Path("script.py").resolve()
    path.write_text(textwrap.dedent(source))
    return path


def start_python(*arguments, **env):
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env=environment(**env),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def wait_for(process, status=0):
    """Its standard output and error. `status=None` accepts any exit status."""
    try:
        out, err = process.communicate(timeout=4 * DEADLINE_S)
    finally:
        process.kill()
    assert status is None or process.returncode == status, f"{process.returncode}\n{out}\n{err}"
    return out, err


def run_python(*arguments, status=0, **env):
    return wait_for(start_python(*arguments, **env), status)


def run_script(source, *arguments, status=0, **env):
    return run_python(write_script(source), *arguments, status=status, **env)


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
