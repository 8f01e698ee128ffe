"""The process around the loggers: its exit, its forks, and SIGTERM."""

import atexit
import multiprocessing
import multiprocessing.util
import os
import threading
import uuid
from typing import Any, Protocol
from weakref import WeakSet, WeakValueDictionary

from asynclog.core.state import CloseReason
from asynclog.runtime import sigterm
from asynclog.runtime.diagnostics import warn

_BEFORE_MULTIPROCESSING_JOINS = 100
_INTERRUPTED_EXIT_S = 1.0  # enough for the sinks that are healthy


class Managed(Protocol):
    def drain_or_save(self) -> None: ...

    def close(self, reason: CloseReason, timeout: float | None = None) -> bool: ...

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
        sigterm.release()


def find(token: str) -> Any:
    return _open.get(token)


def catch_sigterm(pipeline: Managed) -> None:
    _catching.add(pipeline)
    try:
        sigterm.catch(_on_sigterm)
    except ValueError:
        warn("catch_sigterm=True has no effect: only the main thread may handle signals")


def _on_sigterm(process_ends: bool) -> None:
    for pipeline in _newest_first():
        if process_ends:
            pipeline.close(CloseReason.SIGNAL)
        else:
            pipeline.drain_or_save()


def _newest_first() -> list[Managed]:
    """In this order, a logger that writes to another is closed before it."""
    return [pipeline for ref in _open.valuerefs()[::-1] if (pipeline := ref()) is not None]


def _any_catching() -> bool:
    return any(pipeline in _catching for pipeline in _newest_first())


def _close_all() -> None:
    try:
        for pipeline in _newest_first():
            pipeline.close(CloseReason.EXIT)
    except KeyboardInterrupt:  # the user will wait no longer, and there is no later chance to save
        for pipeline in _newest_first():
            pipeline.close(CloseReason.EXIT, _INTERRUPTED_EXIT_S)
        raise


def _after_fork_in_child() -> None:
    for pipeline in _newest_first():
        pipeline.orphan()
    _open.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)
