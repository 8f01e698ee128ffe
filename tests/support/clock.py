"""A clock for the ranks of one job, on which deadlines pass quickly and never by accident.

It stands still unless every rank is inside `running()`. It then ticks as soon as each has talked to
the store and taken a worker's tick, so a slow machine cannot make a healthy rank look late. The
ranks may be in one process or in several: the time is the least of their entries in a shared file.
"""

import dataclasses
import mmap
import threading
from contextlib import contextmanager
from unittest import mock

from asynclog import AsyncLogger
from asynclog.distributed import find_job
from asynclog.distributed import rank as rank_module
from asynclog.engine import worker
from support.waiting import eventually

_TICK_S = 0.125
_NEVER_S = 1e6
_REAL_PAUSE_S = 0.01


class JobClock:
    def __init__(self, world):
        with open("clock", "a+b") as file:
            file.truncate(8 * world)
            self._ready_for = memoryview(mmap.mmap(file.fileno(), 8 * world)).cast("d")
        self._running = False
        self._lock = threading.Lock()

    def __call__(self):
        return min(self._ready_for)

    @staticmethod
    def shorten_pauses(patch=setattr):
        """Of the threads between their rounds, which set the clock's real pace."""
        patch(rank_module, "ROUND_S", _REAL_PAUSE_S)
        patch(worker, "TICK_S", _REAL_PAUSE_S)

    def logger(self, *targets, **options):
        """A distributed logger on this clock, for a process that is one rank."""

        def find_job_on_this_clock(*arguments):
            return dataclasses.replace(find_job(*arguments), clock=self)

        self.shorten_pauses()
        with mock.patch("asynclog.logger.find_job", find_job_on_this_clock):
            logger = AsyncLogger(*targets, distributed=True, **options)
        self.follow(logger._pipeline)
        return logger

    def follow(self, pipeline):
        """Let this rank's progress move the clock."""
        ranks, last_began = pipeline.ranks, {"_round": -_NEVER_S, "exchange": -_NEVER_S}

        def followed(name, method):
            def call(*arguments):
                began, result = self(), method(*arguments)
                last_began[name] = began
                if not ranks._connected:
                    self.leave(ranks.rank)
                elif self._running:
                    self._allow(ranks.rank, min(last_began.values()) + _TICK_S)
                return result

            return call

        for name in last_began:
            setattr(ranks, name, followed(name, getattr(ranks, name)))

    def leave(self, rank):
        """Do not wait for this rank any more."""
        self._allow(rank, _NEVER_S)

    @contextmanager
    def running(self):
        self._running = True
        try:
            yield
        finally:
            self._running = False

    def run_until(self, condition):
        with self.running():
            return eventually(condition)

    def _allow(self, rank, time):
        with self._lock:
            self._ready_for[rank] = max(self._ready_for[rank], time)
