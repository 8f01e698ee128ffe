"""What travels in the queue besides scalars, and keeps its place among them."""

import threading
from typing import Any


class Task:
    """The user's thread submits it. From then on it is the worker's."""

    order = 0  # its first position
    size = 1  # how many positions it takes
    nbytes = 0  # media memory that it holds

    def has_arrived(self) -> bool:
        return True

    def snapshots(self) -> list[Any]:
        """Any scalars that it has measured."""
        return []

    def conclude(self) -> None:
        """Called once all that was logged before it has been accumulated."""

    def abandon(self) -> None:
        """It will never be handled: let go whoever waits for it."""


class Barrier(Task):
    """Everything before it is to reach the sinks, which are then told each of `methods`."""

    def __init__(self, *methods: str, hasty: bool = False) -> None:
        self.methods = methods
        self.closes = "close" in methods
        self.hasty = hasty  # the run has failed, so ranks that go on are not waited for
        self.passed = threading.Event()  # the worker has handed all before it to the lanes
        self.marks: list[threading.Event] = []  # by then, one for each lane
        self.overdue = False  # its deadline is over: pass it without waiting for other ranks
