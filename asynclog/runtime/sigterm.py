"""Running an action on SIGTERM, before the signal does what it would have done.

Python runs a handler only when the main thread gets back to it, and one that waits in a collective
may never do so. So a thread watches for the signal too, and takes over if the handler is late.
"""

import ctypes
import math
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any

from asynclog.runtime import terminal

Action = Callable[[bool], None]  # is told whether the process ends afterwards

_HANDLER_GRACE_S = 1.0

_received_at = -math.inf
_watcher: "_Watcher | None" = None
_forking = threading.local()


def received_at() -> float:
    """When it last came, by `time.monotonic`."""
    return _received_at


def catch(action: Action) -> None:
    """Raises ValueError off the main thread."""
    global _watcher
    installed = signal.getsignal(signal.SIGTERM)
    if not isinstance(installed, _Handler):
        handler = _Handler(action, installed or signal.SIG_DFL)
        signal.signal(signal.SIGTERM, handler)
        _watcher = _watcher or _Watcher()
        _watcher.handler = handler


def release() -> None:
    """From the main thread."""
    global _watcher
    installed = signal.getsignal(signal.SIGTERM)
    if isinstance(installed, _Handler):
        signal.signal(signal.SIGTERM, installed.earlier)
    if _watcher is not None:
        watcher, _watcher = _watcher, None
        watcher.stop()


class _Handler:
    def __init__(self, action: Action, earlier: Any) -> None:
        self.earlier = earlier
        self._action = action

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self.act()
        if callable(self.earlier):
            self.earlier(number, frame)

    @property
    def ends_process(self) -> bool:
        """If a later handler has replaced this one and only calls it, as Lightning's does, then
        that handler decides when the process ends. A container's first process is spared."""
        is_last = self.earlier is signal.SIG_DFL and signal.getsignal(signal.SIGTERM) is self
        return is_last and os.getpid() != 1

    def act(self, may_end: bool = True) -> None:
        """On any thread."""
        global _received_at
        ends_process = may_end and self.ends_process
        if self.earlier is not signal.SIG_IGN:
            _received_at = time.monotonic()
        try:
            with terminal.avoiding_locks():
                self._action(ends_process)
        finally:
            if ends_process:
                ctypes.pythonapi.PyOS_setsig(signal.SIGTERM, None)  # the default, from any thread
                signal.raise_signal(signal.SIGTERM)


class _Watcher:
    """Python writes each signal's number to one descriptor at once. If another library had asked
    for that, as asyncio does, it is passed on."""

    handler: _Handler

    def __init__(self) -> None:
        self._reader, self._writer = socket.socketpair()
        self._reader.setblocking(True)  # whatever `socket.setdefaulttimeout` says
        self._writer.setblocking(False)
        self._earlier = signal.set_wakeup_fd(self._writer.fileno(), warn_on_full_buffer=False)
        threading.Thread(target=self._watch, name="asynclog-sigterm", daemon=True).start()

    def stop(self) -> None:
        installed = signal.set_wakeup_fd(-1)
        if installed == self._writer.fileno():
            installed = self._earlier
        with suppress(OSError, ValueError):  # its owner has closed it
            signal.set_wakeup_fd(installed)
        self._writer.close()

    def _watch(self) -> None:
        with self._reader:
            while numbers := self._reader.recv(64):
                if self._earlier != -1:
                    with suppress(OSError):
                        os.write(self._earlier, numbers)
                if signal.SIGTERM in numbers and _watcher is self:
                    self._stand_in()

    def _stand_in(self) -> None:
        """Only while the main thread stands in one call. One that moves has run some handler,
        which may have been a later one that has put ours back since."""
        since, place = time.monotonic() - _HANDLER_GRACE_S, _place_of_main_thread()
        may_end = self.handler.ends_process
        time.sleep(_HANDLER_GRACE_S)
        if _received_at < since and place == _place_of_main_thread():
            self.handler.act(may_end)


def _place_of_main_thread() -> object:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    return frame and (frame.f_code, frame.f_lasti)


def _before_fork() -> None:
    """Until the child has let go of our descriptor, its signals would pass for the parent's."""
    _forking.mask = _watcher and signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])


def _after_fork() -> None:
    if (mask := vars(_forking).pop("mask", None)) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _after_fork_in_child() -> None:
    release()
    _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child
    )
