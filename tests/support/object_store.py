"""An fsspec file system that notes its uploads, and fails on demand."""

import time

import fsspec
from fsspec.implementations.memory import MemoryFileSystem

from asynclog.sinks.tensorboard import files
from support.tensorboard import accumulate


class ObjectStore:
    """`failure` is None, "refuse", or "lose the reply" for an upload that arrives all the same."""

    def __init__(self, name, monkeypatch):
        self.url, self.uploads, self.failure, self.failures = f"memory://{name}", [], None, 0
        self._copies = 0
        pipe_file = MemoryFileSystem.pipe_file

        def upload(system, path, content, **options):
            failure = self.failure
            if failure != "refuse":
                pipe_file(system, path, content, **options)
                self.uploads.append((path, time.monotonic(), len(content)))
            if failure:
                self.failures += 1
                raise ConnectionError("503")

        monkeypatch.setattr(MemoryFileSystem, "pipe_file", upload)
        self.set_interval = lambda seconds: monkeypatch.setattr(files, "_INTERVAL_S", seconds)

    def download(self):
        self._copies += 1
        fsspec.filesystem("memory").get(self.url, copy := f"copy{self._copies}", recursive=True)
        return accumulate(copy)

    def steps(self, tag="loss"):
        events = self.download()
        return (
            [each.step for each in events.Scalars(tag)] if tag in events.Tags()["scalars"] else []
        )
