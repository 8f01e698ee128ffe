"""Finds or starts the run to log to, finishes it, and names the commands that complete it."""

import os
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from asynclog.core.media import GPU_HANG, Media, Text, is_notice
from asynclog.core.state import Outcome
from asynclog.errors import Gone, needs_extra
from asynclog.limits import STALL_S
from asynclog.runtime.terminal import command_line
from asynclog.sinks.binding import uploading
from asynclog.sinks.wandb import hooks, service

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
    """Yield whether the block must finish the run. That may take hours, so no lock is held."""
    with _lock:
        _started.get(id(run), set()).add(outcome)
        _sinks[id(run)] -= 1
        if is_last := _sinks[id(run)] <= 0:
            del _sinks[id(run)]
        if must_finish := is_last and id(run) in _started:
            _finishing.add(id(run))
    try:
        yield must_finish
    finally:
        if must_finish:
            with _lock:
                del _started[id(run)]
                _finishing.remove(id(run))
                _lock.notify_all()


def finish(run: Any, outcome: Outcome | None) -> None:
    """Wait for the upload as wandb does. Raise Gone if that fails, as it cannot be repeated."""
    if hooks.is_finished(run):
        return
    if run.disabled:
        run.finish()
        return
    delay_s = 0.0 if outcome == "killed" else STALL_S  # at exit, after `close` has given up
    try:
        with uploading(sync_advice(run)), service.delaying_teardown(run, delay_s):
            run.finish(_exit_code({outcome, *_started.get(id(run), ())}))
    except Exception as error:
        raise Gone(f"wandb could not finish the run ({error!r})") from error
    check_upload(run)


def alert_if_notice(run: Any, media: Media) -> None:
    """wandb itself leaves out repeats of a title within a minute, as from a retry or two sinks."""
    if is_notice(media) and isinstance(media.content, Text) and not hooks.is_finished(run):
        title, level = (
            ("GPU hang", "ERROR") if media.name == GPU_HANG else ("GPU recovered", "INFO")
        )
        run.alert(title, media.content.text, level)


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


def sync_advice(run: Any) -> str:
    """Tell the user how to upload what is in the run's file, but perhaps not on the server."""
    directory = os.path.abspath(run.settings.sync_dir)
    command = command_line(["wandb", "sync", "--include-online", directory])
    return f"to upload what wandb has on disk, run\n    {command}\n"


def replay_arguments(run: Any, *, native: bool) -> list[str]:
    """Return the arguments that follow the file in `asynclog replay`."""
    if run.disabled:
        return []
    path = filter(None, (run.entity, run.project or "uncategorized", run.id))
    options = {"--offline": run.offline, "--native-step": native}
    return [f"wandb:{'/'.join(path)}", *(option for option in options if options[option])]
