"""Runs a script in this process, as `python script.py arguments` would."""

import builtins
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import SourceFileLoader
from types import ModuleType, TracebackType

from asynclog.runtime.frames import belongs_to

_INTERRUPTED = 128 + signal.SIGINT
_STOP_AGAIN_S = 10  # a bare `except:` or a `__del__` may swallow the exception


class _TimeIsUp(BaseException):
    """Stops the script. On a KeyboardInterrupt, many scripts would overwrite their checkpoint."""


def run_script(path: str, arguments: list[str], seconds: float | None) -> int:
    """Returns the script's exit status, or 0 if it was stopped after `seconds`."""
    try:
        with _time_limit(seconds):
            _run_as_main(path, arguments)
    except _TimeIsUp:
        print(f"asynclog: stopped the script after {seconds:g} s.", file=sys.stderr)
    except SystemExit as request:
        if request.code is None or isinstance(request.code, int):
            return request.code or 0
        print(request.code, file=sys.stderr)
        return 1
    except BaseException as error:
        error.__traceback__ = _without_finder(error.__traceback__)
        sys.excepthook(type(error), error, error.__traceback__)
        return _INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1
    return 0


def _run_as_main(path: str, arguments: list[str]) -> None:
    """Unlike `runpy`, this leaves the script as `__main__`, for its threads and exit handlers."""
    file = os.path.abspath(path)
    loader = SourceFileLoader("__main__", file)
    main = ModuleType("__main__")
    sys.modules["__main__"] = sys.modules["__mp_main__"] = main  # its name in spawned children
    vars(main).update(__file__=file, __loader__=loader, __builtins__=builtins, __cached__=None)
    sys.argv = [path, *arguments]
    if not sys.flags.safe_path:
        sys.path[0] = os.path.dirname(os.path.realpath(file))
    exec(compile(loader.get_data(file), file, "exec", dont_inherit=True), vars(main))


@contextmanager
def _time_limit(seconds: float | None) -> Iterator[None]:
    def stop(*_: object) -> None:
        raise _TimeIsUp

    if seconds is None:
        yield
        return
    signal.signal(signal.SIGALRM, stop)
    signal.setitimer(signal.ITIMER_REAL, seconds, _STOP_AGAIN_S)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def _without_finder(traceback: TracebackType | None) -> TracebackType | None:
    entries = []
    while traceback is not None:
        if not belongs_to(traceback.tb_frame, "asynclog.syncs"):
            entries.append(traceback)
        traceback = traceback.tb_next
    for entry in reversed(entries):
        traceback = TracebackType(traceback, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return traceback
