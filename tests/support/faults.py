"""A sink that fails as the test says, and ways to see what became of its values."""

import json
import re
import shlex
import threading
from pathlib import Path

from asynclog.sinks import Memory


class Faulty(Memory):
    """Blocks while `gate` is clear, and raises while `error` is set. `arrived` keeps the order."""

    def __init__(self, error=None):
        super().__init__()
        self.error = self.media_error = error
        self.gate = threading.Event()
        self.gate.set()
        self.tries = 0
        self.arrived = []

    def write(self, batch):
        self.tries += 1
        self.gate.wait()
        if self.error:
            raise self.error
        super().write(batch)
        self.arrived += [(name, row.step) for row in batch.rows() for name in row.values]

    def write_media(self, media):
        self.gate.wait()
        if self.media_error:
            raise self.media_error
        super().write_media(media)
        self.arrived.append((media.name, media.step))

    def recover(self):
        self.error = self.media_error = None
        self.gate.set()


class Tee:
    """A user's wrapper of several sinks, which passes on only `write`."""

    def __init__(self, *sinks):
        self.sinks = sinks

    def write(self, batch):
        for sink in self.sinks:
            sink.write(batch)


def hung():
    sink = Faulty()
    sink.gate.clear()
    return sink


def identity(count):
    return [(step, step) for step in range(count)]


def run_a_tick(logger):
    """Reading a summary makes the worker take all that was logged."""
    with logger.epoch(0) as empty:
        empty.summary()


def log_in_batches(logger, steps):
    for step in steps:
        logger.log(step, step)
        run_a_tick(logger)


def replay_command(warnings):
    """The words of the one command in these warnings, or in this text."""
    text = warnings if isinstance(warnings, str) else "\n".join(str(w.message) for w in warnings)
    [command] = re.findall(r"^ +(asynclog replay .*)$", text, re.MULTILINE)
    return shlex.split(command)


def rows_in(path):
    return list(map(json.loads, Path(path).read_text().splitlines()))


def spilled_files(directory="asynclog-spill"):
    return sorted(Path(directory).glob("*/*"))
