"""The process around the loggers: its exit, its forks, and SIGTERM."""

import atexit
import multiprocessing
import multiprocessing.util
import os
import signal
import sys
import threading
import uuid
from types import FrameType
from typing import Any, Protocol
from weakref import WeakSet, WeakValueDictionary

from asynclog.core.state import CloseReason
from asynclog.runtime import terminal
from asynclog.runtime.diagnostics import warn

_BEFORE_MULTIPROCESSING_JOINS = 100


class Managed(Protocol):
    def drain(self) -> bool: ...

    def close(self, reason: CloseReason) -> bool: ...

    def orphan(self) -> None: ...


# Weak, or no logger could ever be collected. One that has work is held by its threads.
_open: WeakValueDictionary[str, Managed] = WeakValueDictionary()
_catching: WeakSet[Managed] = WeakSet()
_finalizer_pid = 0


def register(pipeline: Managed, token: str | None = None) -> str:
    """Have the pipeline closed at exit. Gives its token, for pickles and compiled code."""
    global _finalizer_pid
    if token is not None:
        _open[token] = pipeline
        return token
    # Handlers run last to first, and ours must come before that of a wandb run started since.
    atexit.unregister(_close_all)
    atexit.register(_close_all)
    if multiprocessing.parent_process() is not None and _finalizer_pid != os.getpid():
        _finalizer_pid = os.getpid()  # a forked child of multiprocessing never runs atexit
        multiprocessing.util.Finalize(None, _close_all, exitpriority=_BEFORE_MULTIPROCESSING_JOINS)
    return register(pipeline, uuid.uuid4().hex)


def unregister(token: str) -> None:
    _open.pop(token, None)
    if not _any_catching() and threading.current_thread() is threading.main_thread():
        _restore_handler()


def find(token: str) -> Any:
    return _open.get(token)


def catch_sigterm(pipeline: Managed) -> None:
    _catching.add(pipeline)
    installed = signal.getsignal(signal.SIGTERM)
    if not isinstance(installed, _SigtermHandler):
        try:
            signal.signal(signal.SIGTERM, _SigtermHandler(installed or signal.SIG_DFL))
        except ValueError:
            warn("catch_sigterm=True has no effect: only the main thread may handle signals")


class _SigtermHandler:
    def __init__(self, earlier: Any) -> None:
        self.earlier = earlier

    def __call__(self, number: int, frame: FrameType | None) -> None:
        # If a later handler has replaced this one and only calls it, as Lightning's does, then that
        # handler decides when the process ends.
        process_ends = self.earlier is signal.SIG_DFL and signal.getsignal(number) is self
        try:
            with terminal.avoiding_locks():
                for pipeline in _newest_first():
                    if process_ends:
                        pipeline.close(CloseReason.SIGNAL)
                    else:
                        pipeline.drain()
        finally:
            if process_ends:
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)
        if callable(self.earlier):
            self.earlier(number, frame)


def _newest_first() -> list[Managed]:
    """In this order, a logger that writes to another is closed before it."""
    return [pipeline for ref in _open.valuerefs()[::-1] if (pipeline := ref()) is not None]


def _any_catching() -> bool:
    return any(pipeline in _catching for pipeline in _newest_first())


def _close_all() -> None:
    uncaught = hasattr(sys, "last_value")  # Python sets it as it prints the traceback
    for pipeline in _newest_first():
        pipeline.close(CloseReason.EXCEPTION if uncaught else CloseReason.EXIT)


def _restore_handler() -> None:
    installed = signal.getsignal(signal.SIGTERM)
    if isinstance(installed, _SigtermHandler):
        signal.signal(signal.SIGTERM, installed.earlier)


def _after_fork_in_child() -> None:
    for pipeline in _newest_first():
        pipeline.orphan()
    _open.clear()
    _restore_handler()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)
