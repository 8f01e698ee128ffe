"""Measurements that have no step yet, and take that of the next `log`."""

from typing import Protocol

_MOST = 1_000


class AwaitsStep(Protocol):
    ended: bool
    span_id: int

    def place(self, step: int) -> None: ...


class AwaitingStep(dict[AwaitsStep, None]):
    """An ordered set. Any thread may add and discard; placing is under the recorder's lock."""

    @property
    def crowded(self) -> bool:
        """No `log` seems to be coming."""
        return len(self) >= _MOST

    def add(self, waiter: AwaitsStep) -> None:
        self[waiter] = None

    def discard(self, waiter: AwaitsStep) -> None:
        self.pop(waiter, None)

    def place_all(self, step: int) -> None:
        for waiter in list(self):
            self._place(waiter, step)

    def place_ended(self, step: int, span_id: int | None = None) -> None:
        """When no `log` can be waited for. Those that still run may yet see one."""
        for waiter in list(self):
            if waiter.ended and span_id in (None, waiter.span_id):
                self._place(waiter, max(step, 0))

    def _place(self, waiter: AwaitsStep, step: int) -> None:
        if self.pop(waiter, True) is None:
            waiter.place(step)
