"""Counting the waits for the GPU, to compare a framework with and without logging."""

import warnings
from collections import Counter
from contextlib import contextmanager

import torch

from asynclog import AsyncLogWarning


@contextmanager
def no_syncs(device="cuda"):
    """A wait for the GPU raises."""
    if device != "cuda":
        yield
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


class Waits:
    """Within its block, it counts by place from `start` to `stop`."""

    def __enter__(self):
        self._catcher = warnings.catch_warnings(record=True)
        self._caught = self._catcher.__enter__()
        warnings.simplefilter("always")
        return self

    def __exit__(self, *error):
        self.stop()
        self._catcher.__exit__(*error)
        assert not [str(w.message) for w in self._caught if w.category is AsyncLogWarning]
        found = (w for w in self._caught if "called a synchronizing" in str(w.message))
        self.places = Counter(f"{w.filename}:{w.lineno}" for w in found)

    def start(self):
        torch.cuda.set_sync_debug_mode("warn")

    def stop(self):
        torch.cuda.set_sync_debug_mode("default")


def assert_adds_none(ours, *, stock, none):
    found = f"\nnone: {none}\nstock: {stock}\nours: {ours}"
    assert stock - none, found
    assert not ours - none, found
