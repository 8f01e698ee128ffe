"""Noticing that a loop logs fast."""


class Rate:
    """Notices, once, that `count` things were logged within `seconds`."""

    def __init__(self, count: int, seconds: float) -> None:
        self._count, self._seconds = count, seconds
        self._seen, self._since = 0, 0.0
        self._exceeded = False

    def first_exceeded(self, count: int, first: float, last: float) -> bool:
        if self._exceeded:
            return False
        if not self._seen:
            self._since = first
        self._seen += count
        if self._seen >= self._count:
            self._exceeded = (last - self._since) * self._count < self._seconds * self._seen
            self._seen = 0
        return self._exceeded
