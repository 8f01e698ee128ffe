"""Tracks the open loggers, and acts on them at exit, at a fork and on SIGTERM."""

import atexit
import ctypes
import multiprocessing
import multiprocessing.util
import os
import sys
import threading
import uuid
from typing import Any, Protocol
from weakref import WeakKeyDictionary, WeakValueDictionary

from asynclog.core.state import CloseReason
from asynclog.runtime import sigterm
from asynclog.runtime.diagnostics import warn

_BEFORE_MULTIPROCESSING_JOINS = 100
_INTERRUPTED_EXIT_S = 1.0  # enough for the sinks that are healthy


class Managed(Protocol):
    def drain_or_save(self) -> None: ...

    def close(self, reason: CloseReason, timeout: float | None = None) -> bool: ...

    def expect_child(self) -> None: ...

    def orphan(self) -> None: ...


# Weak, or no logger could ever be collected. One that has work is held by its threads.
_open: WeakValueDictionary[str, Managed] = WeakValueDictionary()
_catching: WeakKeyDictionary[Managed, bool] = WeakKeyDictionary()  # whether it was asked to
_finalizer_pid = 0


def register(pipeline: Managed, token: str | None = None) -> str:
    """Have the pipeline closed at exit. Returns its token, for pickles and compiled code."""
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
    _UPDATE_SIGTERM.on_main_thread()


def find(token: str) -> Any:
    return _open.get(token)


def catch_sigterm(pipeline: Managed, was_asked: bool) -> None:
    """Catches SIGTERM for the pipeline, except on Windows, where no other process can send it."""
    if sys.platform != "win32":
        _catching[pipeline] = was_asked
        _UPDATE_SIGTERM.on_main_thread()
    if was_asked and threading.current_thread() is not threading.main_thread():
        warn("catch_sigterm=True may take no effect: only the main thread may handle signals")


class _UpdateSigterm:
    """Installs the handler while an open pipeline wants it. Only the main thread can do that."""

    def on_main_thread(self) -> None:
        """Runs the update at once or, from another thread, when the main one next runs Python.

        Python runs pending calls one at a time, and accepts only a C function. `PyObject_IsTrue`
        is one that calls our `__bool__`, and passes on an exception such as Ctrl-C.
        """
        ctypes.pythonapi.Py_AddPendingCall(ctypes.pythonapi.PyObject_IsTrue, ctypes.py_object(self))

    def __bool__(self) -> bool:
        if catching := [_catching[each] for each in _newest_first() if each in _catching]:
            sigterm.catch(_on_sigterm, shows_handler=any(catching))
        else:
            sigterm.release()
        return False


_UPDATE_SIGTERM = _UpdateSigterm()
# The methods that Python calls in the middle of whatever the main thread runs.
INTERRUPTIONS = (sigterm._Handler, "__call__"), (_UpdateSigterm, "__bool__")


def _on_sigterm(process_ends: bool) -> None:
    for pipeline in _newest_first():
        if process_ends:
            pipeline.close(CloseReason.SIGNAL)
        else:
            pipeline.drain_or_save()


def _newest_first() -> list[Managed]:
    """In this order, a logger that writes to another is closed before it."""
    return [pipeline for ref in _open.valuerefs()[::-1] if (pipeline := ref()) is not None]


def _close_all() -> None:
    try:
        for pipeline in _newest_first():
            pipeline.close(CloseReason.EXIT)
    except KeyboardInterrupt:  # the user will wait no longer, and there is no later chance to save
        for pipeline in _newest_first():
            pipeline.close(CloseReason.EXIT, _INTERRUPTED_EXIT_S)
        raise


def _before_fork() -> None:
    for pipeline in _newest_first():
        pipeline.expect_child()


def _after_fork_in_child() -> None:
    for pipeline in _newest_first():
        pipeline.orphan()
    _open.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork_in_child)
