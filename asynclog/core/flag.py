"""An event that the user's thread can wait for, whatever interrupts it."""

from contextlib import suppress
from queue import Empty, SimpleQueue


class Flag:
    """As `threading.Event`, whose lock stays held if Ctrl-C comes at the wrong moment of a wait.

    Setting it wakes only one waiter early. Others see it when their wait is over.
    """

    def __init__(self) -> None:
        self._is_set = False
        self._bell: SimpleQueue[None] = SimpleQueue()

    def is_set(self) -> bool:
        return self._is_set

    def set(self) -> None:
        self._is_set = True
        self._bell.put(None)

    def wait(self, seconds: float) -> bool:
        if not self._is_set:
            with suppress(Empty):
                self._bell.get(timeout=seconds)
        return self._is_set
