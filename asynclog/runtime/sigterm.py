"""Runs an action on SIGTERM, before the signal does what it would have done.

The program must not notice our handler. Libraries install their own only if they find none, and a
handler that calls the one before it acts differently if that is the default. So while we catch the
signal, the `signal` module shows and sets the program's handler, and ours stays in front of that.

Python runs a handler only when the main thread gets back to it, and one that waits in a collective
may never do so. So a thread watches for the signal too, and takes over if the handler is late.
"""

import _signal  # type: ignore[import-not-found]
import ctypes
import math
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from signal import SIG_DFL, SIG_IGN, SIGTERM
from types import FrameType
from typing import Any

from asynclog.core.locks import Flag
from asynclog.runtime import terminal

Action = Callable[[bool], None]  # is told whether the process ends afterwards

_HANDLER_GRACE_S = 1.0

_real_getsignal, _real_signal = _signal.getsignal, _signal.signal
_real_set_wakeup_fd = signal.set_wakeup_fd
_received_at = -math.inf
_catcher: "_Catcher | None" = None
_forking = threading.local()


def received_at() -> float:
    """Returns when SIGTERM last came, by `time.monotonic`."""
    return _received_at


def catch(action: Action, shows_handler: bool) -> None:
    """Call on the main thread. With `shows_handler`, the program sees a function, not SIG_DFL."""
    global _catcher
    if _catcher is not None and _catcher.is_stopping:
        release()
    _catcher = _catcher or _Catcher(action)
    _catcher.shown_default = _default if shows_handler else SIG_DFL
    _catcher.install()
    _signal.getsignal, _signal.signal = _get_handler, _set_handler
    signal.set_wakeup_fd = _set_wakeup_fd


def release() -> None:
    """Call on the main thread. If Ctrl-C stops this during `close`, the next call finishes it."""
    global _catcher
    if _catcher is not None:
        _catcher.is_stopping = True
        _signal.getsignal, _signal.signal = _real_getsignal, _real_signal
        signal.set_wakeup_fd = _real_set_wakeup_fd
        if isinstance(installed := _real_getsignal(SIGTERM), _Handler):
            installed.remove()
        _catcher.stop()
        _catcher = None


def _get_handler(number: int) -> Any:
    installed = _real_getsignal(number)
    if _catcher is None or not isinstance(installed, _Handler):
        return installed
    return _catcher.shown_default if installed.user_handler == SIG_DFL else installed.user_handler


def _set_handler(number: int, handler: Any) -> Any:
    earlier = _get_handler(number)
    _real_signal(number, int(SIG_DFL) if handler is _default else handler)
    if _catcher is not None and number == SIGTERM:
        _catcher.install()
    return earlier


def _set_wakeup_fd(fd: int, /, *, warn_on_full_buffer: bool = True) -> int:
    earlier = _real_set_wakeup_fd(fd, warn_on_full_buffer=warn_on_full_buffer)
    return earlier if _catcher is None else _catcher.take_wakeup_fd()


def _default(number: int, frame: FrameType | None) -> None:
    """A later handler may call this. It ends the process only if it is put back after `release`."""
    if _real_getsignal(SIGTERM) is _default:
        signal.signal(SIGTERM, SIG_DFL)
        signal.raise_signal(SIGTERM)


@contextmanager
def _deferring(number: int) -> Iterator[None]:
    """Delays a signal. Schedulers also end DataLoader workers, and torch raises on that SIGCHLD."""
    received: list[int] = []
    if callable(handler := _real_getsignal(number)):
        _real_signal(number, lambda *_: received.append(number))
    try:
        yield
    finally:
        if callable(handler):
            _real_signal(number, handler)
    if received:
        handler(number, None)


def _sigaction(new: Any = None) -> Any:
    """Returns the previous `struct sigaction`, which begins with the address of the C handler."""
    ctypes.CDLL(None).sigaction(SIGTERM, new, old := (ctypes.c_void_p * 64)())
    return old


class _Handler:
    """Installs itself in front of the program's handler."""

    def __init__(self, catcher: "_Catcher") -> None:
        self.user_handler = _real_getsignal(SIGTERM)
        self._catcher = catcher
        self._is_acting = False
        self._before = _sigaction()  # Python does not know of one in C, such as faulthandler's
        _real_signal(SIGTERM, self)
        self._address = _sigaction()[0]

    def remove(self) -> None:
        if _sigaction()[0] == self._address:  # else a later handler in C may still call this one
            _real_signal(SIGTERM, self.user_handler or int(SIG_DFL))
            _sigaction(self._before)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self._catcher.handler_ran.set()
        if self._is_acting:  # a second signal must not cut the saving short
            return
        try:
            self._is_acting = True
            with _deferring(signal.SIGCHLD):
                self.act()
        finally:
            self._is_acting = False
            if callable(self.user_handler):
                self.user_handler(number, frame)

    def act(self) -> None:
        """Runs the action on any thread, then resends the signal unless Python has a handler."""
        global _received_at
        _received_at = time.monotonic()
        survives = os.getpid() == 1  # SIGTERM does not end a container's first process
        try:
            with terminal.avoiding_locks():
                self._catcher.action(not self._before[0] and not survives)
        finally:
            if not callable(self.user_handler):
                ours = _sigaction(self._before)
                signal.raise_signal(SIGTERM)
                _sigaction(ours)


class _Catcher:
    """Python writes each signal's number to one descriptor at once, which its thread watches.

    If the program asks for those numbers, as asyncio does, the thread passes them on.
    """

    shown_default: Any = SIG_DFL
    is_stopping = False

    def __init__(self, action: Action) -> None:
        self.action = action
        self.handler_ran = Flag()
        self._reader, self._writer = socket.socketpair()
        self._reader.setblocking(True)  # whatever `socket.setdefaulttimeout` says
        self._writer.setblocking(False)
        self._user_fd = -1
        self._thread = threading.Thread(target=self._watch, name="asynclog-sigterm", daemon=True)
        self._thread.start()
        self.take_wakeup_fd()

    def install(self) -> None:
        """An ignored signal stays ignored, also for the programs that this one starts."""
        if not isinstance(installed := _real_getsignal(SIGTERM), _Handler) and installed != SIG_IGN:
            _Handler(self)

    def take_wakeup_fd(self) -> int:
        """Puts our descriptor in place of the program's new one, and returns its previous one."""
        earlier = self._user_fd
        self._user_fd = _real_set_wakeup_fd(self._writer.fileno(), warn_on_full_buffer=False)
        return earlier

    def stop(self) -> None:
        installed = _real_set_wakeup_fd(-1)
        if installed == self._writer.fileno():
            installed = self._user_fd
        with suppress(OSError, ValueError):  # its owner has closed it
            _real_set_wakeup_fd(installed)
        self._writer.close()
        self._thread.join(_HANDLER_GRACE_S)
        self._reader.close()

    def _watch(self) -> None:
        with suppress(OSError):  # `stop` has given up waiting for this thread
            while numbers := self._reader.recv(64):
                if self._user_fd != -1:
                    with suppress(OSError):
                        os.write(self._user_fd, numbers)
                if SIGTERM in numbers:
                    is_late = not self.handler_ran.wait(_HANDLER_GRACE_S)
                    self.handler_ran = Flag()
                    if is_late and isinstance(installed := _real_getsignal(SIGTERM), _Handler):
                        installed.act()


def _before_fork() -> None:
    """Until the child has let go of our descriptor, its signals would pass for the parent's."""
    _forking.mask = _catcher and signal.pthread_sigmask(signal.SIG_BLOCK, [SIGTERM])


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
