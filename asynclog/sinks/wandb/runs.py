"""Finding or starting the run to log to, and finishing a started one after its last sink."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from asynclog.core.state import Outcome
from asynclog.errors import Gone, needs_extra
from asynclog.limits import STALL_S
from asynclog.sinks.binding import uploading
from asynclog.sinks.wandb import commands, hooks, service

_FAILED, _KILLED = 1, 255  # wandb's own exit codes for an exception and for Ctrl-C

# wandb.init() gives back the live run if there is one, so a logger that replaces another shares
# the run that the other started, and is still closing. Runs are known here by their id().
_lock = threading.Condition()
_sinks: Counter[int] = Counter()
_started: dict[int, set[Outcome | None]] = {}  # with the outcomes of the loggers that have left
_finishing: set[int] = set()


def acquire(given: Any, init: dict[str, Any]) -> Any:
    with needs_extra("wandb"):
        import wandb
    with _lock:
        _lock.wait_for(lambda: given or not _finishing)
        run = given or (None if init else wandb.run)
        if run is None:
            live = wandb.run
            run = wandb.init(**init)
            if run is not live:
                _started[id(run)] = set()
        _sinks[id(run)] += 1
        return run


@contextmanager
def releasing(run: Any, outcome: Outcome | None) -> Iterator[bool]:
    """Tells whether the block is to finish the run. That may take hours, so it holds no lock."""
    with _lock:
        _started.get(id(run), set()).add(outcome)
        _sinks[id(run)] -= 1
        if is_last := _sinks[id(run)] <= 0:
            del _sinks[id(run)]
        if is_to_finish := is_last and id(run) in _started:
            _finishing.add(id(run))
    try:
        yield is_to_finish
    finally:
        if is_to_finish:
            with _lock:
                del _started[id(run)]
                _finishing.remove(id(run))
                _lock.notify_all()


def finish(run: Any, outcome: Outcome | None) -> None:
    """Waits for the upload as wandb does. Raises Gone if that fails, as it cannot be repeated."""
    if hooks.is_finished(run):
        return
    if run.disabled:
        run.finish()
        return
    patience_s = 0.0 if outcome == "killed" else STALL_S  # at exit, after `close` has given up
    try:
        with uploading(commands.sync_advice(run)), service.delaying_teardown(run, patience_s):
            run.finish(_exit_code({outcome, *_started.get(id(run), ())}))
    except Exception as error:
        raise Gone(f"wandb could not finish the run ({error!r})") from error
    check_upload(run)


def check_upload(run: Any) -> None:
    if not (run.disabled or run.offline) and service.gave_up_uploading(run):
        raise Gone("wandb gave up uploading the run")


def _exit_code(outcomes: set[Outcome | None]) -> int:
    """The worst outcome counts. Only wandb sees a `sys.exit(3)` outside the logger's block."""
    if "failed" in outcomes:
        seen = service.exit_code_seen()
        return _FAILED if seen in (0, _KILLED) else seen
    if "killed" in outcomes:
        return _KILLED
    is_script_over = not threading.main_thread().is_alive()
    return service.exit_code_seen() if is_script_over else 0
